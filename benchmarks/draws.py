"""What the simulation benchmarks share: the default analysis of a table, and a run that can be resumed."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from joblib import Parallel, delayed

from bids_cad.config import TABLE_MODELS, AnalysisConfig
from bids_cad.evaluation.baselines import CONFOUNDS_ONLY
from bids_cad.evaluation.cross_validation import CrossValidation
from bids_cad.evaluation.dataset import Dataset
from bids_cad.evaluation.score_audit import ScoreAudit
from bids_cad.evaluation.tasks import SerialExecutor


def build_cross_validation(dataset: Dataset, **options: Any) -> CrossValidation:
    """Return the default analysis of the table `dataset`. `options` are fields of `AnalysisConfig`."""
    config = AnalysisConfig(**{"models": TABLE_MODELS} | options)
    return CrossValidation(ScoreAudit(dataset, config.training_options))


def score_outer_folds(cross_validation: CrossValidation) -> pd.DataFrame:
    """Return the scores, verdicts and ensemble weights, which no other task of `cross_validation` changes.

    The row `confounds-only` has its deconfounded AUC alone.
    """
    task_results = SerialExecutor().run(cross_validation.build_fold_tasks("outer"))
    pooled = cross_validation.collect_predictions("outer", task_results)
    baseline = np.full(len(pooled.weights), 0.5)
    scores = cross_validation.audit.score_outputs(pooled.outputs | {CONFOUNDS_ONLY: baseline})
    return scores.assign(weight=scores["model"].map(pooled.weights.mean()))


def run_missing_draws(
    draws: dict[tuple, Callable[[], pd.DataFrame]], key_names: list[str], path: Path, job_count: int
) -> pd.DataFrame:
    """Run each of `draws` whose key is not in the table at `path`, append its rows, and return that table."""
    finished_keys = set()
    if path.exists():
        finished_keys = set(pd.read_csv(path, sep="\t")[key_names].itertuples(index=False, name=None))
    jobs = (
        delayed(_run_draw)(function, dict(zip(key_names, key, strict=True)))
        for key, function in draws.items()
        if key not in finished_keys
    )
    for table in Parallel(job_count, return_as="generator_unordered")(jobs):
        table.to_csv(path, sep="\t", mode="a", header=not path.exists(), index=False)
    return pd.read_csv(path, sep="\t")


def _run_draw(function: Callable[[], pd.DataFrame], key: dict[str, Any]) -> pd.DataFrame:
    return function().assign(**key)
