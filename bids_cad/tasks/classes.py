"""Classification: cases against controls, or several classes."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.special import expit, logit, softmax

from bids_cad.audit.auc import compute_auc_influence
from bids_cad.audit.class_scorers import BASELINE_DECIMAL_COUNT, BinaryScorer, MulticlassScorer
from bids_cad.audit.propensity import PropensityModel, compute_effective_size
from bids_cad.audit.scorer import Scorer
from bids_cad.classifiers.calibration import Calibration
from bids_cad.design_matrix import compute_balanced_weights
from bids_cad.tasks.base import MIN_N_TO_WEIGHT, Comparison, PredictionTask
from bids_cad.thresholds import AUC, MEAN_AUC, OPERATING_POINT

# Every pair of classes has its own weights and verdict.
MAX_CLASS_COUNT = 10
# A probability that has rounded to 0 or 1 would outvote every other member of an ensemble.
EPSILON = np.finfo(float).eps


class ClassTask(PredictionTask):
    """`y` holds class indices. Outputs are probabilities for equal priors."""

    estimator_type = "classifier"
    inner_score_column = "inner_auc"

    @property
    def class_count(self) -> int:
        """The number of classes."""
        return len(self.stratum_names)

    def build_objective(self, scorer: Scorer, is_deconfounded: bool = True) -> ClassObjective:
        y = scorer.y
        weights = scorer.weights
        if compute_effective_size(weights) < MIN_N_TO_WEIGHT:
            # The overlap weights of a cohort without confounds.
            inverse_shares = len(y) / np.bincount(y)
            weights = self.class_count / 2 * inverse_shares[y.astype(int)] / inverse_shares.sum()
        return ClassObjective(self, y, scorer.groups, weights, is_deconfounded)

    def estimate_inner_errors(self, scores: pd.Series, sizes: pd.Series) -> pd.Series:
        return np.sqrt((scores * (1 - scores) + 1 / sizes) * 4 / (3 * sizes))

    def predict_from_confounds(self, y: np.ndarray, training: pd.DataFrame, test: pd.DataFrame) -> np.ndarray:
        log_odds = np.zeros((len(test), self.class_count))
        for index in range(1, self.class_count):
            rows = np.isin(y, (0, index))
            labels = y[rows] == index
            propensities = PropensityModel().fit(training[rows], labels).predict(test)
            log_odds[:, index] = logit(propensities.clip(EPSILON, 1 - EPSILON)) - logit(labels.mean())
        return self._select_outputs(softmax(log_odds, 1).round(BASELINE_DECIMAL_COUNT))

    def predict_from_measures(self, y: np.ndarray, training: np.ndarray, test: np.ndarray) -> np.ndarray:
        from sklearn.linear_model import LogisticRegression

        probabilities = LogisticRegression(class_weight="balanced").fit(training, y).predict_proba(test)
        return self._select_outputs(probabilities.round(BASELINE_DECIMAL_COUNT))

    def fit_calibrator(self, scores: np.ndarray, y: np.ndarray, weights: np.ndarray) -> Calibration:
        """Return the calibrator for the held-out `scores` of the classes `y`, with the rows' `weights`."""
        raise NotImplementedError

    def compute_mean_auc(self, scores: np.ndarray, y: np.ndarray, weights: np.ndarray) -> float:
        """Return the mean weighted AUC of the pairs of classes, for the same arguments."""
        raise NotImplementedError

    def _select_outputs(self, probabilities: np.ndarray) -> np.ndarray:
        """Return the outputs that stand for the `probabilities` of all classes."""
        return probabilities


@dataclass(frozen=True, repr=False)
class ClassObjective:
    """The `Objective` of `task`. `weights` are overlap weights, which training uses if `is_deconfounded`."""

    task: ClassTask
    y: np.ndarray
    groups: np.ndarray
    weights: np.ndarray
    is_deconfounded: bool

    @property
    def effective_n(self) -> float:
        """The effective sample size of `weights`. Relatives of one class count as one."""
        clusters = self.groups * self.task.class_count + self.y
        return compute_effective_size(self.weights, np.zeros(len(self.y), bool), clusters)

    def build_targets(self, rows: np.ndarray | slice) -> tuple[np.ndarray, np.ndarray]:
        """Return the contrasts of `rows`, and weights that have the same sum in each class."""
        y = self.y[rows]
        weights = self.weights[rows]
        is_weighted = self.is_deconfounded and np.bincount(y, weights, self.task.class_count).all()
        return self.task.build_contrasts(y), compute_balanced_weights(y, weights if is_weighted else None)

    def compute_score(self, scores: np.ndarray) -> float:
        """Return the weighted AUC of `scores`."""
        return self.task.compute_mean_auc(scores, self.y, self.weights)

    def fit_calibrator(self, scores: np.ndarray) -> Calibration:
        """Return the calibrator from `scores` to log odds."""
        return self.task.fit_calibrator(scores, self.y, self.build_targets(slice(None))[1])


@dataclass(frozen=True)
class BinaryTask(ClassTask):
    """`y` is true for a case. The output is the probability of being one."""

    name = "binary"
    metric = AUC
    label_type = bool
    unlabelled_reason = "Neither case nor control"
    contrast_phrase = "cases and controls"
    has_controls = True

    @property
    def stratum_names(self) -> Sequence[str]:
        return "controls", "cases"

    def list_classes(self) -> np.ndarray:
        return np.array([0, 1])

    def expand_probabilities(self, outputs: np.ndarray) -> np.ndarray:
        return np.column_stack([1 - outputs, outputs])

    def describe_shortage(self, counts: Sequence[int], minimum: int) -> str:
        return (
            f"Each class needs at least {minimum} participants. "
            f"Cases and controls: {counts[1]} and {counts[0]}."
        )

    def build_contrasts(self, y: np.ndarray) -> np.ndarray:
        return y

    def list_comparisons(self, y: np.ndarray) -> dict[str, Comparison]:
        return {"": Comparison(slice(None), y)}

    def build_scorer(self, y: np.ndarray, confounds: pd.DataFrame, groups: np.ndarray) -> Scorer:
        return BinaryScorer(y, confounds, groups)

    def fit_calibrator(self, scores: np.ndarray, y: np.ndarray, weights: np.ndarray) -> Calibration:
        return Calibration.fit(scores, y, weights)

    def compute_mean_auc(self, scores: np.ndarray, y: np.ndarray, weights: np.ndarray) -> float:
        return compute_auc_influence(y, scores, weights).value

    def compute_outputs(self, predictors: np.ndarray) -> np.ndarray:
        return expit(predictors)

    def tabulate_outputs(self, outputs: np.ndarray, labels: ArrayLike) -> dict[str, np.ndarray]:
        return {"probability": outputs}

    def tabulate_decisions(self, outputs: np.ndarray) -> dict[str, np.ndarray]:
        return {"predicted": (outputs > OPERATING_POINT).astype(int)}

    def _average_outputs(self, outputs: np.ndarray, weights: list[float]) -> np.ndarray:
        return expit(np.average(logit(outputs.clip(EPSILON, 1 - EPSILON)), 0, weights))

    def _select_outputs(self, probabilities: np.ndarray) -> np.ndarray:
        return probabilities[:, 1]


BINARY = BinaryTask()


@dataclass(frozen=True)
class MulticlassTask(ClassTask):
    """`y` indexes `class_names`. The outputs have a column for each class.

    Without an order, each class is contrasted with the rest. With one, each boundary between two neighbours
    is a contrast of all the classes above it with all those below, and gives the neighbours' log odds.
    """

    class_names: list[str]
    is_ordered: bool = False
    has_controls: bool = False

    name = "multiclass"
    metric = MEAN_AUC
    label_type = int
    contrast_phrase = "the classes"

    @property
    def stratum_names(self) -> Sequence[str]:
        return [f"in class {name}" for name in self.class_names]

    @property
    def output_shape(self) -> tuple[int, ...]:
        return (self.class_count,)

    @cached_property
    def _sides(self) -> np.ndarray:
        """(classes, contrasts), true where a class is on the positive side."""
        count = self.class_count
        return np.tri(count, count - 1, -1, bool) if self.is_ordered else np.eye(count, dtype=bool)

    @property
    def _loadings(self) -> np.ndarray:
        """(classes, contrasts): the logits of the classes, as sums of the contrasts' log odds."""
        # A class's distance from the mean of all is this share of its distance from the mean of the others.
        return self._sides * (1 if self.is_ordered else 1 - 1 / self.class_count)

    def describe_shortage(self, counts: Sequence[int], minimum: int) -> str:
        listing = ", ".join(f"{count} {name}" for name, count in zip(self.stratum_names, counts, strict=True))
        return (
            f"Each class needs at least {minimum} participants: {listing}. Choose the classes with --case, "
            "where a + joins two values, as in 1+2."
        )

    def list_classes(self) -> np.ndarray:
        return np.array(self.class_names, object)

    def get_label_name(self, label: Any) -> str:
        return self.class_names[int(label)]

    def encode_effects(self, y: np.ndarray) -> np.ndarray:
        return y[:, None] == np.arange(1, self.class_count)

    def build_contrasts(self, y: np.ndarray) -> np.ndarray:
        return self._sides[y]

    def list_comparisons(self, y: np.ndarray) -> dict[str, Comparison]:
        return {
            f"{self.class_names[second]} against {self.class_names[first]}": comparison
            for (first, second), comparison in self._compare_pairs(y).items()
        }

    def _compare_pairs(self, y: np.ndarray) -> dict[tuple[int, int], Comparison]:
        """Return the rows of each pair of class indices, and which of them are in the second class."""
        rows = {pair: np.isin(y, pair) for pair in combinations(range(self.class_count), 2)}
        return {pair: Comparison(mask, y[mask] == pair[1]) for pair, mask in rows.items()}

    def build_scorer(self, y: np.ndarray, confounds: pd.DataFrame, groups: np.ndarray) -> Scorer:
        return MulticlassScorer(y, confounds, groups, self.class_count)

    def fit_calibrator(self, scores: np.ndarray, y: np.ndarray, weights: np.ndarray) -> Calibration:
        calibrators = []
        for index, labels in enumerate(self.build_contrasts(y).T):
            rows = np.isin(y, (index, index + 1)) if self.is_ordered else slice(None)
            calibrators.append(Calibration.fit(scores[rows, index], labels[rows], weights[rows]))
        return Calibration(*np.array([(item.midpoint, item.slope) for item in calibrators]).T)

    def compute_mean_auc(self, scores: np.ndarray, y: np.ndarray, weights: np.ndarray) -> float:
        logits = self.fit_calibrator(scores, y, weights).transform(scores) @ self._loadings.T
        aucs = [
            compute_auc_influence(labels, logits[rows, second] - logits[rows, first], weights[rows]).value
            for (first, second), (rows, labels) in self._compare_pairs(y).items()
        ]
        return float(np.mean(aucs))

    def compute_outputs(self, predictors: np.ndarray) -> np.ndarray:
        return softmax(predictors @ self._loadings.T, 1)

    def compute_loadings(self, outputs: np.ndarray) -> np.ndarray:
        """Each row's most probable class is explained, against the mean logit of the others."""
        centred = self._loadings - self._loadings.mean(0)
        return centred[outputs.argmax(1)] * self.class_count / (self.class_count - 1)

    def tabulate_outputs(self, outputs: np.ndarray, labels: ArrayLike) -> dict[str, np.ndarray]:
        columns = {
            f"probability_{name}": values for name, values in zip(self.class_names, outputs.T, strict=True)
        }
        return columns | {"predicted": outputs.argmax(1)}

    def count_confusions(self, y: np.ndarray, outputs: np.ndarray, weights: np.ndarray) -> pd.DataFrame:
        cells = y * self.class_count + outputs.argmax(1)
        table = pd.MultiIndex.from_product([self.class_names] * 2, names=["class", "predicted"]).to_frame(
            False
        )
        for column, values in (("share", None), ("share_weighted", weights)):
            sums = pd.Series(np.bincount(cells, values, len(table)))
            table[column] = sums / sums.groupby(table["class"]).transform("sum")
        table.insert(2, "count", np.bincount(cells, minlength=len(table)))
        return table

    def _average_outputs(self, outputs: np.ndarray, weights: list[float]) -> np.ndarray:
        return softmax(np.average(np.log(outputs.clip(EPSILON)), 0, weights), 1)
