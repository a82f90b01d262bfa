"""The area under the ROC curve, ordinary and deconfounded, with a 95% interval and a p value."""

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from bids_cad.audit.interval import compute_limits, compute_p_value, compute_settling_margin
from bids_cad.audit.propensity import compute_effective_size, compute_overlap_weights
from bids_cad.audit.scorer import (
    CROSS_VALIDATION_FACTOR,
    MIN_EFFECTIVE_N,
    Influence,
    Statistic,
    compute_standard_error,
)
from bids_cad.design_matrix import check_confounds, validate_binary_labels
from bids_cad.errors import BadDataError
from bids_cad.splitting import encode_groups
from bids_cad.thresholds import CHANCE, SIGNIFICANCE


@dataclass(frozen=True)
class Auc(Statistic):
    """An AUC, whose chance level is 0.5."""


def deconfounded_auc(
    labels: ArrayLike,
    scores: ArrayLike,
    confounds: pd.DataFrame,
    groups: ArrayLike | None = None,
    *,
    is_frozen: bool = False,
) -> Auc:
    """Return the AUC of out-of-fold `scores`, with cases and controls weighted to have equal `confounds`.

    `labels` is 1 for a case and 0 for a control. Rows are matched by position.
    With an effective sample under 20 the classes barely overlap, and the value and its interval are NaN.
    `groups` has a family ID for each row, or a missing value for a participant without relatives. The
    interval and the effective sample then count each family as one cluster.
    `is_frozen` says that the model saw none of these participants, which makes the interval narrower.
    """
    is_case = validate_binary_labels(labels)
    try:
        values = np.asarray(scores, float)
    except (TypeError, ValueError) as error:
        raise BadDataError(f"scores must be an array of numbers: {error}") from error
    if values.shape != is_case.shape:
        raise BadDataError(f"scores must have shape {is_case.shape}, as labels has; got {values.shape}.")
    if not np.isfinite(values).all():
        raise BadDataError(f"scores must be finite; got {values[~np.isfinite(values)][0]}.")
    check_confounds(confounds, len(is_case))
    if groups is not None and (shape := np.asarray(groups, object).shape) != is_case.shape:
        raise BadDataError(f"groups must have shape {is_case.shape}, as labels has; got {shape}.")
    try:
        codes = encode_groups(groups, len(is_case))
    except TypeError as error:
        raise BadDataError(f"groups must hold one family ID for each row: {error}") from error
    return compute_overlap_weighted_auc(
        is_case, values, compute_overlap_weights(is_case, confounds, codes), codes, is_frozen
    )


def compute_overlap_weighted_auc(
    labels: np.ndarray,
    scores: np.ndarray,
    weights: np.ndarray,
    groups: np.ndarray | None = None,
    is_frozen: bool = False,
    comparison_count: int = 1,
) -> Auc:
    """Return `deconfounded_auc` for precomputed overlap `weights`. See `summarize_auc`."""
    effective_n = compute_effective_size(weights, labels, groups)
    if effective_n < MIN_EFFECTIVE_N:
        return Auc(math.nan, math.nan, math.nan, effective_n)
    influence = compute_auc_influence(labels, scores, weights)
    return summarize_auc(influence, effective_n, groups, is_frozen, comparison_count)


def compute_ordinary_auc(
    labels: np.ndarray,
    scores: np.ndarray,
    groups: np.ndarray | None = None,
    is_frozen: bool = False,
    comparison_count: int = 1,
) -> Auc:
    """Return the AUC of `scores` without balancing. See `summarize_auc`."""
    weights = np.abs(labels - labels.mean())
    influence = compute_auc_influence(labels, scores, weights)
    effective_n = compute_effective_size(weights, labels, groups)
    return summarize_auc(influence, effective_n, groups, is_frozen, comparison_count)


def summarize_auc(
    influence: Influence,
    effective_n: float,
    groups: np.ndarray | None,
    is_frozen: bool,
    comparison_count: int = 1,
) -> Auc:
    """Return an AUC with its interval and p value, Bonferroni-corrected for `comparison_count` tests.

    The terms of `influence` are summed within each of `groups`, as Obuchowski 1997 does for clustered data.
    Unless `is_frozen`, the scores are taken to be cross-validated on these rows.
    """
    significance = SIGNIFICANCE / comparison_count
    standard_error = compute_standard_error(influence.terms, effective_n, groups, is_frozen)
    z = (influence.value - CHANCE) / standard_error
    low, high = (CHANCE + standard_error * limit for limit in compute_limits(z, significance))
    factor = 1 if is_frozen else CROSS_VALIDATION_FACTOR
    null_standard_error = max(standard_error, factor / math.sqrt(3 * effective_n))
    null_standard_error *= compute_settling_margin(significance) / compute_settling_margin()
    p_value = min(comparison_count * compute_p_value(z), 1)
    return Auc(influence.value, max(low, 0), min(high, 1), effective_n, p_value, null_standard_error)


def compute_auc_influence(labels: np.ndarray, scores: np.ndarray, weights: np.ndarray) -> Influence:
    """Return the weighted AUC for the boolean `labels`, with the placement values of DeLong et al. 1988."""
    case, control = (weights[rows] / weights[rows].sum() for rows in (labels, ~labels))
    case_placements = _compute_weight_below(scores[labels], scores[~labels], control)
    control_placements = 1 - _compute_weight_below(scores[~labels], scores[labels], case)
    value = float(np.clip(case @ case_placements, 0, 1))
    influence = np.empty(len(labels))
    influence[labels] = case * (case_placements - value)
    influence[~labels] = control * (control_placements - value)
    return Influence(value, influence)


def _compute_weight_below(scores: np.ndarray, other_scores: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """For each score, the weight of `other_scores` below it. Ties count half."""
    order = np.argsort(other_scores)
    ranked = other_scores[order]
    cumulative = np.r_[0, np.cumsum(weights[order])]
    return (
        cumulative[ranked.searchsorted(scores, "left")] + cumulative[ranked.searchsorted(scores, "right")]
    ) / 2
