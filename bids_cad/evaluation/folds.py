"""The folds of the outer cross-validation, and the pooling of their predictions over the repeats."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from bids_cad.classifiers.calibration import Calibration
from bids_cad.classifiers.registry import ModelSpec
from bids_cad.evaluation.dataset import Dataset
from bids_cad.evaluation.ensemble import compute_ensemble_weights
from bids_cad.evaluation.explanation import Explanation, explain_network
from bids_cad.evaluation.names import SELECTED
from bids_cad.evaluation.options import TrainingOptions
from bids_cad.evaluation.training import (
    FittedPipeline,
    VoxelOptions,
    build_objective,
    fit_and_score,
    train_models,
)
from bids_cad.splitting import get_fold_indices
from bids_cad.tasks import BINARY, PredictionTask
from bids_cad.tasks.base import Outputs


@dataclass(frozen=True)
class FoldResult:
    """One tuned model in one fold.

    Attributes:
        rows: the indices of the fold's test participants.
        scores: their scores, before `calibrator`.
        offsets: the part of their linear predictors that is due to their confounds.
        effective_n: the effective sample size behind `inner_score`.
    """

    model: str
    fold: int
    hyperparameter: Any
    feature_count: int
    inner_score: float
    effective_n: float
    rows: np.ndarray
    scores: np.ndarray
    calibrator: Calibration
    offsets: np.ndarray | float = 0.0
    explanation: Explanation | None = None


@dataclass(frozen=True)
class PooledPredictions:
    """Arrays and a table with a row for each participant, which is NaN for one who was not tested.

    Attributes:
        outputs: those of `selected` and of each model.
        weights: each model's weight in `selected`.
    """

    outputs: Outputs
    weights: pd.DataFrame


def train_fold(
    dataset: Dataset,
    folds: np.ndarray,
    fold: int,
    options: TrainingOptions,
    voxels: VoxelOptions | None = None,
) -> tuple[dict[str, FittedPipeline], float]:
    """Train on the rows of `dataset` whose entry in `folds` is not `fold`.

    Returns the models, and the effective sample size of those rows.
    """
    training_rows = dataset[get_fold_indices(folds, fold, dataset.groups)[0]]
    objective = build_objective(training_rows, options.weighting)
    return train_models(training_rows, options, voxels, objective), objective.effective_n


def run_fold(
    dataset: Dataset,
    folds: np.ndarray,
    fold: int,
    options: TrainingOptions,
    voxels: VoxelOptions | None = None,
    explains: bool = False,
) -> list[FoldResult]:
    """Train as `train_fold` does, and predict `fold`. With `explains`, each network is explained too."""
    is_test = folds == fold
    network_names = {spec.name for spec in options.models if spec.is_network}
    pipelines, effective_n = train_fold(dataset, folds, fold, options, voxels)
    all_scores = FittedPipeline.score_together(list(pipelines.values()), dataset[is_test])
    results = []
    for (name, pipeline), scores in zip(pipelines.items(), all_scores, strict=True):
        explanation = None
        if explains and name in network_names and pipeline.feature_count:
            explanation = explain_network(pipeline, dataset, is_test, [options.random_state, fold])
        results.append(
            FoldResult(
                name,
                fold,
                pipeline.hyperparameter,
                pipeline.feature_count,
                pipeline.inner_score,
                effective_n,
                np.flatnonzero(is_test),
                scores,
                pipeline.calibrator,
                pipeline.calibrator.compute_offsets(dataset.confounds[is_test]),
                explanation,
            )
        )
    return results


def run_untuned_repeat(
    dataset: Dataset, folds: np.ndarray, options: TrainingOptions
) -> dict[str, np.ndarray]:
    """Return the out-of-fold scores, for `folds`, of the table models in `options`, which have no grid."""
    scores = np.empty((len(options.models), *dataset.task.build_contrasts(dataset.y).shape))
    for fold in np.unique(folds).tolist():
        train, test = get_fold_indices(folds, fold, dataset.groups)
        scores[:, test] = fit_and_score(dataset[train], dataset[test], options)
    return {spec.name: values for spec, values in zip(options.models, scores, strict=True)}


def pool_predictions(
    specs: Sequence[ModelSpec],
    results: Sequence[FoldResult],
    row_count: int,
    untuned_scores: Sequence[Mapping[str, np.ndarray]] = (),
    task: PredictionTask = BINARY,
) -> PooledPredictions:
    """Average each participant's predictions by `specs` over the folds in `results` that tested them.

    `untuned_scores` are from `run_untuned_repeat`. A participant's scores, calibration and ensemble weights
    all come from training sets without that participant's family.
    """
    predictors = {}
    inner_scores = {}
    sizes = {}
    for name in (spec.name for spec in specs):
        tests = [result for result in results if result.model == name]
        rows = [test.rows for test in tests]
        scores = [test.scores for test in tests]
        if further_scores := [repeat[name] for repeat in untuned_scores if name in repeat]:
            all_rows = rows + [np.arange(len(values)) for values in further_scores]
            means = _average_by_row(scores + further_scores, all_rows, row_count)
            scores = [means[indices] for indices in rows]
        calibrated = [
            test.calibrator.transform(values) + test.offsets
            for test, values in zip(tests, scores, strict=True)
        ]
        predictors[name] = _average_by_row(calibrated, rows, row_count)
        evidence = [np.tile([test.inner_score, test.effective_n], (len(test.rows), 1)) for test in tests]
        inner_scores[name], sizes[name] = _average_by_row(evidence, rows, row_count).T
    weights = compute_ensemble_weights(
        specs, pd.DataFrame(inner_scores), pd.DataFrame(sizes).mean(axis=1), task
    )
    selected = np.einsum("rm,mr...->r...", weights.to_numpy(), np.stack(list(predictors.values())))
    outputs = {
        name: task.compute_outputs(values) for name, values in ({SELECTED: selected} | predictors).items()
    }
    return PooledPredictions(outputs, weights)


def _average_by_row(parts: Sequence[np.ndarray], rows: Sequence[np.ndarray], row_count: int) -> np.ndarray:
    """Return the mean of the `parts` that hold each row, or NaN. `rows` has each part's distinct indices."""
    sums = np.zeros((row_count, *parts[0].shape[1:]))
    for values, indices in zip(parts, rows, strict=True):
        sums[indices] += values
    counts = np.bincount(np.concatenate(rows), minlength=row_count)
    return (sums.T / np.where(counts, counts, np.nan)).T


def summarize_fold_choices(
    results: Sequence[FoldResult], weights: pd.DataFrame, task: PredictionTask = BINARY
) -> pd.DataFrame:
    """Return the content of folds.tsv, for the `results` of one repeat and the pooled ensemble `weights`.

    `selected` marks each fold's model with the largest weight, or in a tie the first in `results`.
    """
    rows = [
        (
            result.fold,
            result.model,
            None if result.hyperparameter == {} else result.hyperparameter,
            result.feature_count,
            result.inner_score,
            weights[result.model].iloc[result.rows].mean(),
        )
        for result in sorted(results, key=lambda result: result.fold)
    ]
    table = pd.DataFrame(
        rows, columns=["fold", "model", "setting", "features", task.inner_score_column, "weight"]
    )
    table.insert(5, "selected", table.index.isin(table.groupby("fold")["weight"].idxmax()))
    return table
