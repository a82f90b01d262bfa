"""The variance of a continuous target that predictions explain, in all and beyond the confounds."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from bids_cad.audit.association import compute_general_associations
from bids_cad.audit.classification import NO_ESTIMATE, estimate_mean
from bids_cad.audit.interval import Z_TWO_SIDED, compute_limits, compute_p_value
from bids_cad.audit.residualization import Residualization
from bids_cad.audit.scorer import (
    CROSS_VALIDATION_FACTOR,
    MIN_EFFECTIVE_N,
    Influence,
    Scorer,
    Statistic,
    compute_standard_error,
)
from bids_cad.audit.terms import MAX_CLUSTER_LEVERAGE
from bids_cad.thresholds import R2, SIGNIFICANCE

# The first two columns of a regression model's outputs.
PREDICTION, BRAIN_TERM = range(2)
MIN_SUBGROUP_SIZE = 10
MAX_CORRELATION = 1 - 1e-9


@dataclass(frozen=True, repr=False)
class RegressionScorer(Scorer):
    """The deconfounded R2 is the squared partial correlation of `y` with the brain's term, with its sign.

    Both are residualized on the confounds, so a term that the model of the confounds misses does harm only if
    it matters to both (Shah and Peters 2020).
    """

    metric = R2
    leading_columns = (
        "r2",
        "mae",
        "r2_deconfounded",
        "r2_deconfounded_low",
        "r2_deconfounded_high",
        "r2_low",
        "r2_high",
    )

    @cached_property
    def residualization(self) -> Residualization:
        """The model of `y` on the confounds."""
        return Residualization(self.y, self.confounds, self.groups)

    @property
    def weights(self) -> np.ndarray:
        """The share of each row's degree of freedom that the confounds leave."""
        return 1 - self.residualization.leverages

    @property
    def effective_n(self) -> float:
        return self.residualization.effective_n if self.is_scorable else 0

    def estimate_ordinary(self, outputs: np.ndarray, is_frozen: bool = False) -> Statistic:
        errors = (self.y - outputs[:, PREDICTION]) ** 2
        deviations = (self.y - self.y.mean()) ** 2
        unexplained = float(errors.sum() / deviations.sum())
        terms = (errors - unexplained * deviations) / deviations.sum()
        margin = Z_TWO_SIDED * compute_standard_error(terms, len(self.y), self.groups, is_frozen)
        return Statistic(
            1 - unexplained, 1 - unexplained - margin, min(1 - unexplained + margin, 1), len(self.y)
        )

    def estimate_deconfounded(self, outputs: np.ndarray, is_frozen: bool = False) -> Statistic:
        effective_n = self.effective_n
        if effective_n < MIN_EFFECTIVE_N:
            return Statistic(math.nan, math.nan, math.nan, effective_n)
        correlation, terms = self.compute_partial_correlation(outputs[:, BRAIN_TERM])
        # On Fisher's scale. A sandwich estimate can be far too small for a skewed target, so it has a floor.
        standard_error = max(
            compute_standard_error(terms / (1 - correlation**2), effective_n, self.groups, is_frozen),
            (1 if is_frozen else CROSS_VALIDATION_FACTOR)
            / math.sqrt(self.residualization.degrees_of_freedom),
        )
        z = math.atanh(correlation) / standard_error
        low, high = (_square_with_sign(math.tanh(standard_error * limit)) for limit in compute_limits(z))
        return Statistic(
            _square_with_sign(correlation), low, high, effective_n, compute_p_value(z), standard_error
        )

    def compute_partial_correlation(self, scores: np.ndarray) -> Influence:
        """Return the correlation of `scores` with `y`, given the confounds. It is 0 if either is constant."""
        model = self.residualization
        target, score = (
            residuals / (np.linalg.norm(residuals) or 1)
            for residuals in (model.residuals, model.compute_residuals(scores))
        )
        correlation = float(np.clip(target @ score, -MAX_CORRELATION, MAX_CORRELATION))
        terms = target * score - correlation * (target**2 + score**2) / 2
        return Influence(correlation, terms / np.sqrt(1 - model.leverages.clip(max=MAX_CLUSTER_LEVERAGE)))

    def compute_influence(self, outputs: np.ndarray) -> Influence:
        correlation, terms = self.compute_partial_correlation(outputs[:, BRAIN_TERM])
        return Influence(_square_with_sign(correlation), 2 * abs(correlation) * terms)

    def compute_remainder(self, outputs: np.ndarray) -> float:
        """Return the share of the target's whole variance that `outputs` explain beyond the confounds."""
        correlation = self.compute_partial_correlation(outputs[:, PREDICTION]).value
        model = self.residualization
        residual_variance = model.residuals @ model.residuals / model.degrees_of_freedom
        return max(correlation, 0) ** 2 * float(residual_variance / self.y.var(ddof=1))

    def summarize_outputs(self, outputs: np.ndarray) -> dict[str, float]:
        return estimate_mean(np.abs(self.y - outputs[:, PREDICTION]), self.groups).to_columns("mae")

    def summarize_subgroup(self, outputs: np.ndarray, rows: np.ndarray, is_frozen: bool) -> dict[str, Any]:
        subgroup = self.refit(rows)
        row = {"n": rows.sum(), **NO_ESTIMATE.to_columns("r2"), "r2_deconfounded": math.nan}
        if subgroup.is_scorable and len(np.unique(subgroup.groups)) >= MIN_SUBGROUP_SIZE:
            row |= subgroup.estimate_ordinary(outputs[rows], is_frozen).to_columns("r2")
            row["r2_deconfounded"] = subgroup.estimate_deconfounded(outputs[rows]).value
        errors = outputs[rows, PREDICTION] - subgroup.y
        return row | {"mae": np.abs(errors).mean(), "mean_error": errors.mean()}

    def compute_associations(self) -> pd.DataFrame:
        return compute_general_associations(pd.Series(self.y), self.confounds, None)

    def fit_uncertainty(self, outputs: np.ndarray) -> dict[str, Any]:
        limits = np.quantile(self.y - outputs[:, PREDICTION], [SIGNIFICANCE / 2, 1 - SIGNIFICANCE / 2])
        return {"recalibration": {"error_limits": limits.tolist()}}


def _square_with_sign(value: float) -> float:
    return value * abs(value)
