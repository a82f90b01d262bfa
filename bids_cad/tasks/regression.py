"""Regression on a continuous target, such as a cognitive score or age."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from bids_cad.audit.regression_scorer import PREDICTION, RegressionScorer
from bids_cad.audit.scorer import Scorer
from bids_cad.classifiers.partial_linear import OUTPUT_COUNT, ConfoundSmoother, RegressionCalibration
from bids_cad.tasks.base import MIN_N_TO_WEIGHT, Comparison, PredictionTask
from bids_cad.thresholds import R2


@dataclass(frozen=True)
class RegressionTask(PredictionTask):
    """`y` holds numbers. The outputs are those of `RegressionCalibration`."""

    name = "regression"
    metric = R2
    label_type = float
    contrast_phrase = "participants with high and low targets"
    estimator_type = "regressor"
    inner_score_column = "inner_correlation"
    has_controls = False

    @property
    def stratum_names(self) -> Sequence[str]:
        return "in the lower half", "in the upper half"

    def stratify(self, y: np.ndarray) -> np.ndarray:
        """Split at the median. Rows that tie with it, as at a score's ceiling, join the smaller side."""
        median = np.median(y) if len(y) else 0
        return y > median if (y > median).sum() >= (y < median).sum() else y >= median

    @property
    def output_shape(self) -> tuple[int, ...]:
        return (OUTPUT_COUNT,)

    def select_predictions(self, outputs: np.ndarray) -> np.ndarray:
        return outputs[:, PREDICTION]

    def describe_shortage(self, counts: Sequence[int], minimum: int) -> str:
        return (
            f"A regression needs at least {minimum} participants on each side of the target's median. "
            f"There are {counts[0]} below and {counts[1]} above."
        )

    def name_groups(self, labels: pd.Series) -> pd.Series:
        return pd.Series(
            pd.Categorical.from_codes(-labels.isna().astype(int), ["participants"]), labels.index
        )

    def find_controls(self, y: np.ndarray) -> np.ndarray:
        return ~np.isnan(y)

    def build_contrasts(self, y: np.ndarray) -> np.ndarray:
        return y > y.sum() / max(len(y), 1)

    def list_comparisons(self, y: np.ndarray) -> dict[str, Comparison]:
        return {"": Comparison(slice(None), y / y.std())}

    def build_scorer(self, y: np.ndarray, confounds: pd.DataFrame, groups: np.ndarray) -> Scorer:
        return RegressionScorer(y, confounds, groups)

    def build_objective(self, scorer: RegressionScorer, is_deconfounded: bool = True) -> RegressionObjective:
        if scorer.effective_n < MIN_N_TO_WEIGHT:
            return RegressionObjective(
                scorer.refit(slice(None), scorer.confounds[[]]), scorer.confounds, False
            )
        return RegressionObjective(scorer, scorer.confounds, is_deconfounded)

    def estimate_inner_errors(self, scores: pd.Series, sizes: pd.Series) -> pd.Series:
        return np.sqrt(((1 - scores**2) ** 2 + 1 / sizes) / sizes)

    def compute_outputs(self, predictors: np.ndarray) -> np.ndarray:
        return predictors

    def predict_from_confounds(self, y: np.ndarray, training: pd.DataFrame, test: pd.DataFrame) -> np.ndarray:
        return _build_outputs(ConfoundSmoother(y, training).predict(y, test), np.zeros(len(test)))

    def predict_from_measures(self, y: np.ndarray, training: np.ndarray, test: np.ndarray) -> np.ndarray:
        from sklearn.linear_model import Ridge

        predictions = Ridge().fit(training, y).predict(test)
        return _build_outputs(predictions, predictions - y.mean())

    def tabulate_outputs(self, outputs: np.ndarray, labels: ArrayLike) -> dict[str, np.ndarray]:
        prediction, brain_term, expected_offset, expected_slope = outputs.T
        gap = prediction - expected_offset - expected_slope * np.asarray(labels, float)
        return {"prediction": prediction, "brain_term": brain_term, "gap": gap}

    def _average_outputs(self, outputs: np.ndarray, weights: list[float]) -> np.ndarray:
        return np.average(outputs, 0, weights)


@dataclass(frozen=True, repr=False)
class RegressionObjective:
    """The `Objective` for the rows of `scorer`. With `is_deconfounded`, models fit its residuals."""

    scorer: RegressionScorer
    confounds: pd.DataFrame
    is_deconfounded: bool

    @property
    def effective_n(self) -> float:
        """That of `scorer`."""
        return self.scorer.effective_n

    def build_targets(self, rows: np.ndarray | slice) -> tuple[np.ndarray, np.ndarray]:
        """Return the standardized targets of `rows`, and equal weights."""
        targets = (self.scorer.residualization.residuals if self.is_deconfounded else self.scorer.y)[rows]
        return (targets - targets.mean()) / (targets.std() or 1), np.ones(len(targets))

    def compute_score(self, scores: np.ndarray) -> float:
        """Return the partial correlation of `scores` with the target."""
        return self.scorer.compute_partial_correlation(scores).value

    def fit_calibrator(self, scores: np.ndarray) -> RegressionCalibration:
        """Return the calibrator from `scores` to the target's unit."""
        model = self.scorer.residualization
        return RegressionCalibration.from_scores(
            scores, self.scorer.y, model.compute_residuals, self._smoother
        )

    @cached_property
    def _smoother(self) -> ConfoundSmoother:
        return ConfoundSmoother(self.scorer.y, self.confounds)


def _build_outputs(predictions: np.ndarray, brain_terms: np.ndarray) -> np.ndarray:
    """Return the outputs of a model that has no correction of the gap."""
    return np.column_stack([predictions, brain_terms, np.full((len(predictions), OUTPUT_COUNT - 2), np.nan)])
