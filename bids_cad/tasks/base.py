"""The interface of a task. It loads no library of models until one is fitted.

A model fits one or several *contrasts* of the target, and gives a score for each. A calibrator turns the
scores into *linear predictors*, which an ensemble averages, and the task turns those into *outputs*.
"""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from bids_cad.audit.scorer import Scorer
from bids_cad.classifiers.calibration import Calibration
from bids_cad.thresholds import Metric

Outputs = dict[str, np.ndarray]
"""Each model's outputs by name, with a row for each participant."""
# Below this effective sample size, training and tuning do not allow for the confounds: it would be too noisy.
MIN_N_TO_WEIGHT = 10


class Comparison(NamedTuple):
    """A test of each feature: the effect of `labels` among `rows`."""

    rows: np.ndarray | slice
    labels: np.ndarray


class Objective(Protocol):
    """What models are fitted to, tuned by and calibrated for, on one training set."""

    @property
    def effective_n(self) -> float:
        """The effective sample size behind `compute_score`."""

    def build_targets(self, rows: np.ndarray | slice) -> tuple[np.ndarray, np.ndarray]:
        """Return the contrasts and the weights of `rows`.

        Boolean contrasts take a classifier's loss, and numbers the squared error.
        """

    def compute_score(self, scores: np.ndarray) -> float:
        """Return the deconfounded measure of held-out `scores`, by which a candidate is chosen."""

    def fit_calibrator(self, scores: np.ndarray) -> Calibration:
        """Return the calibrator of the model whose held-out scores are `scores`."""


class PredictionTask:
    """The loss, the weights, the metric and the outputs of one kind of target `y`."""

    name: ClassVar[str]
    metric: ClassVar[Metric]
    label_type: ClassVar[type]
    # scikit-learn's word for an estimator that suits the task.
    estimator_type: ClassVar[str]
    # The column of folds.tsv that holds `Objective.compute_score`.
    inner_score_column: ClassVar[str]
    # Who is compared, for a sentence such as "The scans of ... differ".
    contrast_phrase: ClassVar[str]
    # Why a participant with another value of the target is excluded.
    unlabelled_reason: ClassVar[str] = "In none of the classes"
    # Whether the rows of `find_controls` are free of disease, so that they can serve as norms.
    has_controls: bool

    @property
    def stratum_names(self) -> Sequence[str]:
        """The name of each value of `stratify`, as a plural or a heading."""
        raise NotImplementedError

    def stratify(self, y: np.ndarray) -> np.ndarray:
        """Return the classes over which folds are spread. Each needs a family in every fold."""
        return y

    @property
    def output_shape(self) -> tuple[int, ...]:
        """The shape of one participant's outputs."""
        return ()

    def list_classes(self) -> np.ndarray:
        """Return the labels that `select_predictions` gives."""
        raise AttributeError("A regression has no classes.")

    def expand_probabilities(self, outputs: np.ndarray) -> np.ndarray:
        """Return the probability of each class, from a classifier's `outputs`."""
        return outputs

    def select_predictions(self, outputs: np.ndarray) -> np.ndarray:
        """Return the most probable class, or the predicted number. It is NaN where `outputs` are."""
        probabilities = self.expand_probabilities(outputs)
        return np.where(np.isnan(probabilities[:, 0]), np.nan, self.list_classes()[probabilities.argmax(1)])

    def describe_shortage(self, counts: Sequence[int], minimum: int) -> str:
        """Return the message for strata of the sizes `counts`, one of which is under `minimum`."""
        raise NotImplementedError

    def get_label_name(self, label: Any) -> str:
        """Return the text for a value of `y`."""
        return self.stratum_names[int(label)]

    def name_groups(self, labels: pd.Series) -> pd.Series:
        """Return the group under which tables count each of `labels`, as a category. NaN stays NaN."""
        return pd.Series(
            pd.Categorical.from_codes(labels.fillna(-1).astype(int), self.stratum_names), labels.index
        )

    def find_controls(self, y: np.ndarray) -> np.ndarray:
        """Return the rows from which a site's effect can be estimated, without a model of the classes."""
        return y == 0

    def encode_effects(self, y: np.ndarray) -> np.ndarray:
        """Return `y` as the regressors of a linear model of a feature: one as a vector, or several."""
        return y

    def build_contrasts(self, y: np.ndarray) -> np.ndarray:
        """Return which rows are on the positive side of each contrast."""
        raise NotImplementedError

    def list_comparisons(self, y: np.ndarray) -> dict[str, Comparison]:
        """Return the tests of feature_effects.tsv, by name."""
        raise NotImplementedError

    def build_scorer(self, y: np.ndarray, confounds: pd.DataFrame, groups: np.ndarray) -> Scorer:
        """Return the scorer of outputs for `y`."""
        raise NotImplementedError

    def build_objective(self, scorer: Any, is_deconfounded: bool = True) -> Objective:
        """Return the objective for the rows of `scorer`.

        Only tuning is deconfounded without `is_deconfounded`.
        """
        raise NotImplementedError

    def estimate_inner_errors(self, scores: pd.Series, sizes: pd.Series) -> pd.Series:
        """Return the standard errors of results of `Objective.compute_score`, for the effective `sizes`."""
        raise NotImplementedError

    def compute_outputs(self, predictors: np.ndarray) -> np.ndarray:
        """Return the outputs for the linear `predictors`."""
        raise NotImplementedError

    def combine_outputs(self, outputs: Mapping[str, np.ndarray], weights: Mapping[str, float]) -> np.ndarray:
        """Return the outputs of the ensemble of the models in `outputs` that have the relative `weights`."""
        members = {name: weight for name, weight in weights.items() if weight > 0}
        arrays = [np.asarray(outputs[name], float) for name in members]
        return (
            arrays[0] if len(arrays) == 1 else self._average_outputs(np.stack(arrays), list(members.values()))
        )

    def compute_loadings(self, outputs: np.ndarray) -> np.ndarray:
        """Return (rows, contrasts): the weight of each contrast in what is explained of `outputs`."""
        return np.ones((len(outputs), 1))

    def predict_from_confounds(self, y: np.ndarray, training: pd.DataFrame, test: pd.DataFrame) -> np.ndarray:
        """Return the outputs, for the confounds `test`, of a model of `y` on the confounds `training`."""
        raise NotImplementedError

    def predict_from_measures(self, y: np.ndarray, training: np.ndarray, test: np.ndarray) -> np.ndarray:
        """Return the same for a linear model of a few standardized measures."""
        raise NotImplementedError

    def tabulate_outputs(self, outputs: np.ndarray, labels: ArrayLike) -> dict[str, np.ndarray]:
        """Return the columns of predictions.tsv for `outputs`. `labels` is NaN where it is unknown."""
        raise NotImplementedError

    def tabulate_decisions(self, outputs: np.ndarray) -> dict[str, np.ndarray]:
        """Return the columns that a saved model adds to those."""
        return {}

    def count_confusions(
        self, y: np.ndarray, outputs: np.ndarray, weights: np.ndarray
    ) -> pd.DataFrame | None:
        """Return the content of confusion.tsv, if the task has that file."""
        return None

    def _average_outputs(self, outputs: np.ndarray, weights: list[float]) -> np.ndarray:
        """`outputs` has a model's on each index of its first axis."""
        raise NotImplementedError
