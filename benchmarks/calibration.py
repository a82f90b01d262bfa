"""Measure the verdict's false positive rate, on sham diagnoses that depend only on confounds.

Usage: python benchmarks/calibration.py TABLES_DIR RESULTS.tsv [--draws N] [--repeats N] [--weighting NAME]

The cohort "files" is written to disk and read as the command reads it, with default options: see study_files.
Each draw is added to RESULTS.tsv when it finishes, so an interrupted run resumes.
"""

import argparse
import itertools
import logging
import tempfile
from functools import cache, partial
from pathlib import Path

import cohorts
import numpy as np
import pandas as pd
import study_files
from draws import build_cross_validation, run_missing_draws, score_outer_folds
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import StratifiedKFold, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC

from bids_cad.analysis.cross_validation import CrossValidationAnalysis
from bids_cad.cli.options import build_parser, build_settings
from bids_cad.cohort.selection import select_scans
from bids_cad.config import TABLE_MODELS, WEIGHTINGS, AnalysisConfig
from bids_cad.evaluation.baselines import CONFOUNDS_ONLY
from bids_cad.evaluation.dataset import Dataset
from bids_cad.harmonization import ComBat
from bids_cad.splitting import OUTER_FOLDS
from bids_cad.workflows.group import build_expected_cohort, read_cohort_inputs

COHORTS = ("FCON1000", "ABIDE controls", "180 people", "50 small sites")
PLANTED = "planted"
KINDS = (*cohorts.SHAMS, PLANTED)
FILES = "files"
CELLS = [*itertools.product(COHORTS, KINDS), *((FILES, kind) for kind in study_files.KINDS)]
MODELS = ("selected", *TABLE_MODELS, CONFOUNDS_ONLY)
COMBAT = "ComBat, ordinary"


@cache
def _load_cohorts(tables_directory: Path) -> tuple[cohorts.Cohort, cohorts.Cohort]:
    return cohorts.load_fcon1000(tables_directory), cohorts.load_abide(tables_directory)


def _draw_cohort(tables_directory: Path, name: str, draw: int, rng: np.random.Generator) -> cohorts.Cohort:
    """Return the cohort `name`. The last two of `COHORTS` are subsampled, from alternate tables by `draw`."""
    source_cohorts = _load_cohorts(tables_directory)
    if name in COHORTS[:2]:
        return source_cohorts[COHORTS.index(name)]
    draw_subsample = cohorts.draw_participants if name == "180 people" else cohorts.draw_small_sites
    return draw_subsample(source_cohorts[draw % 2], rng)


def _run_combat_baseline(x: np.ndarray, confounds: pd.DataFrame, labels: np.ndarray) -> tuple[float, bool]:
    """Fit ComBat on the whole cohort, keeping the covariates, and then cross-validate an SVM.

    Returns the AUC, and whether it is significantly above chance.
    """
    harmonized = ComBat(keep_covariates=True).fit_transform(x, confounds)
    model = make_pipeline(StandardScaler(), LinearSVC(C=0.01, dual=False, class_weight="balanced"))
    folds = StratifiedKFold(OUTER_FOLDS, shuffle=True, random_state=0)
    auc = roc_auc_score(
        labels, cross_val_predict(model, harmonized, labels, cv=folds, method="decision_function")
    )
    case_count = labels.sum()
    control_count = (~labels).sum()
    return auc, auc - 1.96 * np.sqrt(
        (case_count + control_count + 1) / (12 * case_count * control_count)
    ) > 0.5


def _summarize_scores(scores: pd.DataFrame) -> list[tuple]:
    return [
        (row.model, row.auc, row.auc_deconfounded, row.verdict == "signal", row.effective_n)
        for row in scores.itertuples()
    ]


def _run_from_files(tables_directory: Path, kind: str, draw: int, options: argparse.Namespace) -> list[tuple]:
    """Write a study of `kind` to files, read it as the command does, and return each model's scores."""
    logging.disable(logging.WARNING)
    kind_index = list(study_files.KINDS).index(
        study_files.PLANTED[0] if kind in study_files.PLANTED else kind
    )
    rng = np.random.default_rng([options.seed, len(COHORTS), kind_index, draw])
    source = (
        cohorts.load_fcon1000(tables_directory, with_euler=True)
        if kind == study_files.EULER
        else _load_cohorts(tables_directory)[draw % 2]
    )
    with tempfile.TemporaryDirectory() as directory:
        study_files.KINDS[kind](source, rng).write(Path(directory), rng)
        arguments = [
            directory,
            f"{directory}/out",
            "group",
            "--features",
            "features.csv",
            "--weighting",
            options.weighting,
            *(["--repeats", str(options.repeats)] if options.repeats else []),
        ]
        inputs = read_cohort_inputs(build_settings(build_parser().parse_args(arguments)))
        analysis = CrossValidationAnalysis(
            build_expected_cohort(select_scans(inputs)), inputs.settings.analysis_config
        )
    return _summarize_scores(score_outer_folds(analysis.build_cross_validation()))


def _run_in_memory(
    tables_directory: Path, name: str, kind: str, draw: int, options: argparse.Namespace
) -> list[tuple]:
    rng = np.random.default_rng([options.seed, COHORTS.index(name), KINDS.index(kind), draw])
    features, confounds = _draw_cohort(tables_directory, name, draw, rng)
    sham = KINDS[draw % len(cohorts.SHAMS)] if kind == PLANTED else kind
    labels = cohorts.draw_labels(cohorts.draw_sham_risk(confounds, sham, rng), rng)
    x = cohorts.plant_effect(features, labels, rng) if kind == PLANTED else features.to_numpy(float)

    dataset = Dataset.from_array(x, confounds, y=labels)
    scores = score_outer_folds(
        build_cross_validation(
            dataset, random_seed=draw, weighting=options.weighting, repeats=options.repeats
        )
    )
    auc, above_chance = _run_combat_baseline(x, confounds, labels)
    return [*_summarize_scores(scores), (COMBAT, auc, auc, above_chance, len(labels))]


def run_draw(
    tables_directory: Path, name: str, kind: str, draw: int, options: argparse.Namespace
) -> pd.DataFrame:
    """Return a row for each model, for one draw of the diagnosis `kind` in the cohort `name`."""
    if name == FILES:
        rows = _run_from_files(tables_directory, kind, draw, options)
    else:
        rows = _run_in_memory(tables_directory, name, kind, draw, options)
    return pd.DataFrame(rows, columns=["model", "ordinary", "reported", "signal", "effective_n"])


def format_summary(results: pd.DataFrame) -> str:
    """Return a table of each model's mean reported AUC, and of how often it reports a signal."""
    groups = results.groupby(["cohort", "kind", "model"], sort=False)
    cells = groups["reported"].mean().map("{:.3f}".format) + groups["signal"].mean().map(" ({:.0%})".format)
    table = cells.unstack().filter([*MODELS, COMBAT])
    selected = results[results["model"] == "selected"].groupby(["cohort", "kind"])
    table = table.assign(
        ordinary=selected["ordinary"].mean().round(3),
        n=selected["effective_n"].mean().round(),
        draws=selected.size(),
    )
    return table.reindex(CELLS).dropna(how="all").fillna("").to_string()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", type=Path)
    parser.add_argument("results", type=Path)
    parser.add_argument("--draws", type=int, default=100)
    parser.add_argument("--weighting", choices=WEIGHTINGS, default=AnalysisConfig.weighting)
    parser.add_argument("--cohorts", nargs="+", choices=[*COHORTS, FILES], default=[*COHORTS, FILES])
    all_kinds = [*KINDS, *study_files.KINDS]
    parser.add_argument("--kinds", nargs="+", choices=all_kinds, default=all_kinds)
    parser.add_argument("--repeats", type=int, help="fewer than the default, for speed")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=-1)
    options = parser.parse_args()

    draws = {
        (draw, name, kind): partial(run_draw, options.tables, name, kind, draw, options)
        for draw, (name, kind) in itertools.product(range(options.draws), CELLS)
        if name in options.cohorts and kind in options.kinds
    }
    print(format_summary(run_missing_draws(draws, ["draw", "cohort", "kind"], options.results, options.jobs)))


if __name__ == "__main__":
    # Importing this module by name lets the workers import it too, and cache the tables between draws.
    import calibration

    calibration.main()
