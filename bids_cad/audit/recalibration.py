"""Logistic regression of the labels on out-of-sample log odds: how far a probability can be believed."""

import math
from typing import Any

import numpy as np
from scipy.special import expit, logit

from bids_cad.audit.classification import NO_ESTIMATE, Estimate
from bids_cad.audit.interval import Z_TWO_SIDED
from bids_cad.audit.propensity import solve_logistic
from bids_cad.design_matrix import compute_balanced_weights
from bids_cad.splitting import encode_groups

MIN_PROBABILITY = 1e-6
# A weak prior toward perfect calibration, which keeps the fit finite where the scores separate the classes.
PRIOR_SD = 2.5


def compute_calibration_line(
    labels: np.ndarray, probabilities: np.ndarray, groups: np.ndarray | None
) -> tuple[Estimate, Estimate]:
    """Return the calibration intercept, with the slope fixed at 1, and the calibration slope.

    The slope has no estimate if `probabilities` separate the classes, or are constant.
    """
    log_odds = compute_log_odds(probabilities)
    is_finite = (
        log_odds[labels].min() < log_odds[~labels].max() and log_odds[~labels].min() < log_odds[labels].max()
    )
    estimates = [NO_ESTIMATE, NO_ESTIMATE]
    for index in range(2 if is_finite else 1):
        shifts, covariance = _fit_shifts(labels, log_odds, index + 1, np.ones(len(labels)), groups, 1e-9)
        value = float(index + shifts[index])
        margin = Z_TWO_SIDED * math.sqrt(covariance[index, index])
        estimates[index] = Estimate(value, value - margin, value + margin)
    return estimates[0], estimates[1]


def fit_recalibration(
    labels: np.ndarray, probabilities: np.ndarray, weights: np.ndarray, groups: np.ndarray | None
) -> dict[str, Any]:
    """Return, as JSON types, what `compute_probability_range` needs to know of these `probabilities`.

    They are for equal priors, so the classes get equal totals of the rows' `weights`.
    """
    weights = compute_balanced_weights(labels, weights)
    weights *= weights.sum() / (weights @ weights)
    shifts, covariance = _fit_shifts(
        labels, compute_log_odds(probabilities), 2, weights, groups, PRIOR_SD**-2
    )
    return {"intercept": float(shifts[0]), "slope": float(1 + shifts[1]), "covariance": covariance.tolist()}


def compute_probability_range(probability: float, recalibration: dict[str, Any]) -> Estimate:
    """Return `probability` with the 95% interval of the share of cases among participants who have it.

    The interval is extended to `probability` itself, so a miscalibrated model has a wide one.
    """
    terms = np.array([1, compute_log_odds(np.array(probability))])
    centre = terms @ [recalibration["intercept"], recalibration["slope"]]
    margin = Z_TWO_SIDED * math.sqrt(terms @ np.array(recalibration["covariance"]) @ terms)
    low, high = expit([centre - margin, centre + margin]).tolist()
    return Estimate(probability, min(low, probability), max(high, probability))


def compute_log_odds(probabilities: np.ndarray) -> np.ndarray:
    """Return the log odds of `probabilities`, which are finite at 0 and 1 too. NaN stays NaN."""
    return logit(probabilities.clip(MIN_PROBABILITY, 1 - MIN_PROBABILITY))


def _fit_shifts(
    labels: np.ndarray,
    log_odds: np.ndarray,
    count: int,
    weights: np.ndarray,
    groups: np.ndarray | None,
    precision: float,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the first `count` of the intercept and the slope less 1, and their cluster-robust covariance.

    Both have a normal prior of this `precision`.
    """
    design = np.column_stack([np.ones(len(labels)), log_odds])[:, :count]
    prior = precision * np.eye(count)
    shifts = solve_logistic(design, labels, prior.diagonal(), weights, log_odds)
    fitted = expit(log_odds + design @ shifts)
    scores = design * (weights * (labels - fitted))[:, None]
    inverse = np.linalg.inv(design.T @ (design * (weights * fitted * (1 - fitted))[:, None]) + prior)
    codes = encode_groups(groups, len(labels))
    sums = np.array([np.bincount(codes, column) for column in scores.T])
    robust = inverse @ (sums @ sums.T + prior) @ inverse
    # Where the scores nearly separate the classes, the residuals vanish, and the robust variance with them.
    return shifts, max(robust, inverse, key=np.trace)
