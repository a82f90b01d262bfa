"""Fit the models and make every choice about them, on training data alone.

`train_models` sees only the training set, so nothing can leak from a test set. Hyperparameters, the t
threshold, the calibration and the evidence for the ensemble's weights come from an inner cross-validation,
which refits the preprocessing in each of its folds.
"""

import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn.model_selection import ParameterGrid

from bids_cad.classifiers.adapter import compute_scores, fit_estimator
from bids_cad.classifiers.calibration import Calibration
from bids_cad.classifiers.registry import T_THRESHOLD, InputType, ModelSpec, select_specs
from bids_cad.evaluation.dataset import Dataset
from bids_cad.evaluation.options import TrainingOptions
from bids_cad.evaluation.preprocessing import Preprocessor, VoxelPreprocessor
from bids_cad.imaging.device import resolve_device
from bids_cad.splitting import make_splitter
from bids_cad.tasks.base import Objective

Params = dict[str, Any]


@dataclass(frozen=True)
class FittedPipeline:
    """A preprocessor, a classifier and a calibrator that were fitted on the same participants.

    Attributes:
        hyperparameter: the value that the inner cross-validation chose, such as the SVM's cost or the t
            threshold. If the grid has no parameter or several, it is a dict of them.
        inner_score: the deconfounded score of that choice in the inner cross-validation.
        feature_count: how many features or voxels the classifier sees.
    """

    preprocessor: Preprocessor | VoxelPreprocessor
    classifier: Any
    calibrator: Calibration
    hyperparameter: Any
    inner_score: float
    feature_count: int

    def predict(self, dataset: Dataset) -> np.ndarray:
        """Return the outputs for `dataset`, such as the probability of being a case for equal priors."""
        return dataset.task.compute_outputs(
            self.calibrate(self.score_together([self], dataset)[0], dataset.confounds)
        )

    def calibrate(self, scores: np.ndarray, confounds: pd.DataFrame) -> np.ndarray:
        """Return the linear predictors of rows that have the uncalibrated `scores` and the `confounds`."""
        return self.calibrator.transform(scores) + self.calibrator.compute_offsets(confounds)

    @staticmethod
    def score_together(pipelines: Sequence[FittedPipeline], dataset: Dataset) -> np.ndarray:
        """Return the uncalibrated scores of each of `pipelines`, which share one preprocessor."""
        classifiers = [pipeline.classifier for pipeline in pipelines]
        return _score_dataset(pipelines[0].preprocessor, classifiers, dataset)


@dataclass(frozen=True)
class VoxelOptions:
    """Marks a dataset's features as voxels.

    Attributes:
        brain_mask: (maps, X, Y, Z), true at the voxels that the features stand for, in C order.
        scratch_directory: where the preprocessed voxels are stored during training.
    """

    brain_mask: np.ndarray
    device: str = "cpu"
    scratch_directory: Path | None = None


class _Tuning(NamedTuple):
    """The best parameters, their inner score, and their held-out scores."""

    params: Params
    score: float
    scores: np.ndarray


class _TableTrainingSet:
    """A preprocessed training set, which every table model and every candidate in its grid shares."""

    def __init__(
        self, dataset: Dataset, targets: np.ndarray, weights: np.ndarray, options: TrainingOptions
    ) -> None:
        self.y = targets
        self.weights = weights
        self.random_state = options.random_state
        self.preprocessor = Preprocessor(options.harmonization)
        self.X = self.preprocessor.fit_transform(
            dataset.X, dataset.y, dataset.confounds, dataset.is_reference, dataset.task
        )

    def count_features(self, params: Params) -> int:
        return self.X.shape[1]

    def fit_classifier(self, spec: ModelSpec, params: Params) -> Any:
        return fit_estimator(spec.build_estimator(), params, self.X, self.y, self.weights, self.random_state)


class _VoxelTrainingSet:
    """The same for the image models. Its voxels are stored in `directory`."""

    def __init__(
        self,
        dataset: Dataset,
        targets: np.ndarray,
        weights: np.ndarray,
        options: TrainingOptions,
        voxels: VoxelOptions,
        directory: Path,
    ) -> None:
        self.y = targets
        self.weights = weights
        self.random_state = options.random_state
        self.groups = dataset.groups
        self.voxels = voxels
        self.preprocessor = VoxelPreprocessor(options.harmonization)
        self.X = self.preprocessor.fit_transform(dataset, directory / "voxels", voxels.device)

    def count_features(self, params: Params) -> int:
        return int(self.preprocessor.build_t_mask(params[T_THRESHOLD]).sum())

    def fit_classifier(self, spec: ModelSpec, params: Params) -> Any:
        t_mask = self.preprocessor.build_t_mask(params[T_THRESHOLD])
        classifier = spec.load_estimator()(
            self.voxels.brain_mask, t_mask, self.random_state, self.voxels.device
        )
        return classifier.fit(self.X, self.y, self.weights, self.groups)


_TrainingSet = _TableTrainingSet | _VoxelTrainingSet


def build_objective(dataset: Dataset, weighting: str = "overlap") -> Objective:
    """Return what to train, tune and calibrate by on `dataset`, for `TrainingOptions.weighting`."""
    return dataset.task.build_objective(dataset.build_scorer(), is_deconfounded=weighting == "overlap")


def fit_and_score(training_rows: Dataset, test_rows: Dataset, options: TrainingOptions) -> np.ndarray:
    """Return the uncalibrated scores for `test_rows` of each table model in `options`, without tuning.

    Each model is fitted to `training_rows` with the first candidate of its grid.
    """
    targets, weights = build_objective(training_rows, options.weighting).build_targets(slice(None))
    training_set = _TableTrainingSet(training_rows, targets, weights, options)
    classifiers = [
        training_set.fit_classifier(spec, ParameterGrid(spec.param_grid)[0]) for spec in options.models
    ]
    return _score_dataset(training_set.preprocessor, classifiers, test_rows)


def train_models(
    dataset: Dataset,
    options: TrainingOptions,
    voxels: VoxelOptions | None = None,
    objective: Objective | None = None,
) -> dict[str, FittedPipeline]:
    """Tune and fit the image models in `options` if there are `voxels`, and otherwise its table models.

    `objective` is the result of `build_objective` for `dataset`, if the caller has it.
    """
    specs = select_specs(options.models, InputType.IMAGES if voxels else InputType.TABLES)
    if voxels:
        voxels = VoxelOptions(voxels.brain_mask, resolve_device(voxels.device), voxels.scratch_directory)
    objective = objective or build_objective(dataset, options.weighting)
    tunings = _tune_models(dataset, objective, specs, options, voxels)
    with ExitStack() as cleanup:
        training_set = _build_training_set(dataset, objective, slice(None), options, voxels, cleanup)
        pipelines = {}
        for spec in specs:
            params, inner_score, scores = tunings[spec.name]
            pipelines[spec.name] = FittedPipeline(
                training_set.preprocessor,
                training_set.fit_classifier(spec, params),
                objective.fit_calibrator(scores),
                next(iter(params.values())) if len(params) == 1 else params,
                inner_score,
                training_set.count_features(params),
            )
        return pipelines


def _tune_models(
    dataset: Dataset,
    objective: Objective,
    specs: Sequence[ModelSpec],
    options: TrainingOptions,
    voxels: VoxelOptions | None,
) -> dict[str, _Tuning]:
    splits = make_splitter("inner", options.random_state).split(
        dataset.confounds, dataset.strata, dataset.groups
    )

    def list_candidates(spec: ModelSpec) -> list[Params]:
        if voxels and options.t_threshold is not None:
            return [{T_THRESHOLD: options.t_threshold}]
        return list(ParameterGrid(spec.param_grid))

    candidates = [(spec, params) for spec in specs for params in list_candidates(spec)]
    scores = np.zeros((len(candidates), *dataset.task.build_contrasts(dataset.y).shape))
    for train, test in splits:
        with ExitStack() as cleanup:
            training_set = _build_training_set(dataset, objective, train, options, voxels, cleanup)
            classifiers = [training_set.fit_classifier(*candidate) for candidate in candidates]
            scores[:, test] = _score_dataset(training_set.preprocessor, classifiers, dataset[test])
    tunings: dict[str, _Tuning] = {}
    for (spec, params), row in zip(candidates, scores, strict=True):
        score = objective.compute_score(row)
        if spec.name not in tunings or score > tunings[spec.name].score:
            tunings[spec.name] = _Tuning(params, score, row)
    return tunings


def _build_training_set(
    dataset: Dataset,
    objective: Objective,
    rows: np.ndarray | slice,
    options: TrainingOptions,
    voxels: VoxelOptions | None,
    cleanup: ExitStack,
) -> _TrainingSet:
    """Return the training set of the `rows` of `dataset`. `cleanup` removes the voxels' file."""
    targets, weights = objective.build_targets(rows)
    if not voxels:
        return _TableTrainingSet(dataset[rows], targets, weights, options)
    directory = cleanup.enter_context(tempfile.TemporaryDirectory(dir=voxels.scratch_directory))
    return _VoxelTrainingSet(dataset[rows], targets, weights, options, voxels, Path(directory))


def _score_dataset(
    preprocessor: Preprocessor | VoxelPreprocessor, classifiers: Sequence[Any], dataset: Dataset
) -> np.ndarray:
    """Return the scores of each of `classifiers`, stacked. Each batch is preprocessed once."""
    batches = (preprocessor.transform(batch.X, batch.confounds) for batch in dataset.iterate_batches())
    return np.hstack([[compute_scores(classifier, X) for classifier in classifiers] for X in batches])
