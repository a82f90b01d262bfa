"""Map a regression model's scores to the target's unit, beside the part that the confounds predict."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

import numpy as np
import pandas as pd

from bids_cad.classifiers.calibration import Calibration
from bids_cad.design_matrix import DesignMatrix

OUTPUT_COUNT = 4
# As the lower of `SLOPE_BOUNDS` does, this keeps a poor validation result from reversing the ranking.
MIN_CORRELATION = 0.1
TINY = 1e-9


class ConfoundSmoother:
    """A ridge regression on the sites and splines of `confounds`, with the penalties that suit `y`."""

    def __init__(self, y: np.ndarray, confounds: pd.DataFrame) -> None:
        # It loads scikit-learn.
        from bids_cad.harmonization.shrink import estimate_prior_variances

        self.design = DesignMatrix(confounds)
        columns = _build_columns(self.design, confounds)[:, 1:]
        self._means = columns.mean(0)
        columns -= self._means
        variances = estimate_prior_variances((y - y.mean())[:, None], columns, self.design)
        self._solver = np.linalg.solve(columns.T @ columns + np.diag(1 / variances), columns.T)

    def fit_coefficients(self, values: np.ndarray) -> np.ndarray:
        """Return the intercept, the sites' terms and the other coefficients of `values`."""
        slopes = self._solver @ (values - values.mean())
        return np.r_[values.mean() - self._means @ slopes, slopes]

    def predict(self, values: np.ndarray, confounds: pd.DataFrame) -> np.ndarray:
        """Return the fit of the training rows' `values` at other `confounds`."""
        return _build_columns(self.design, confounds) @ self.fit_coefficients(values)


@dataclass(frozen=True)
class RegressionCalibration(Calibration):
    """A partially linear model: the prediction is the brain's term plus a smooth function of the confounds.

    Its four linear predictors are the prediction, the brain's term, and the offset and the slope of the
    prediction that is expected for a true target. The gap is the prediction less that expectation, so it has
    no bias with the target.

    Attributes:
        coefficients: (terms of `design`, 2), of the prediction and of the expected one.
    """

    design: DesignMatrix
    coefficients: np.ndarray
    expected_slope: float

    @classmethod
    def from_scores(
        cls,
        scores: np.ndarray,
        y: np.ndarray,
        compute_residuals: Callable[[np.ndarray], np.ndarray],
        smoother: ConfoundSmoother,
    ) -> RegressionCalibration:
        """Fit to the held-out `scores` for `y`. `compute_residuals` removes the confounds from a vector."""
        score_residuals, target_residuals = map(compute_residuals, (scores, y))
        score_norm, target_norm = map(np.linalg.norm, (score_residuals, target_residuals))
        slope = expected_slope = 0.0
        if score_norm > TINY and target_norm:
            correlation = score_residuals @ target_residuals / (score_norm * target_norm)
            slope = max(correlation, MIN_CORRELATION) * target_norm / score_norm
            expected_slope = slope * correlation * score_norm / target_norm
        brain_terms = slope * (scores - scores.mean())
        baseline = smoother.fit_coefficients(y - brain_terms)
        expected = baseline + smoother.fit_coefficients(brain_terms - expected_slope * y)
        coefficients = np.column_stack([baseline, expected])
        return cls(float(scores.mean()), float(slope), smoother.design, coefficients, float(expected_slope))

    def transform(self, scores: np.ndarray) -> np.ndarray:
        """Return the part of the linear predictors that is due to `scores`."""
        return np.outer(super().transform(scores), [1, 1, 0, 0])

    def compute_offsets(self, confounds: pd.DataFrame) -> np.ndarray:
        """Return the part that is due to `confounds`. An unseen site has no term."""
        baseline, expected = (_build_columns(self.design, confounds) @ self.coefficients).T
        return np.column_stack(np.broadcast_arrays(baseline, 0, expected, self.expected_slope))

    def remove_sites(self, sites: Collection[str]) -> None:
        """Delete the terms of `sites`."""
        self.coefficients[1 + np.flatnonzero(np.isin(self.design.site_levels, list(sites)))] = 0


def _build_columns(design: DesignMatrix, confounds: pd.DataFrame) -> np.ndarray:
    terms = [design.build_site_indicators(confounds), design.build_spline_matrix(confounds)]
    return np.column_stack([np.ones(len(confounds)), *terms])
