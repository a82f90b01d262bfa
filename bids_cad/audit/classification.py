"""Measures of probabilities and of the decisions made from them, with 95% confidence intervals.

Rows with the same value of `groups` are relatives, and count as one cluster.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import betaincinv, expit, logit

from bids_cad.audit.interval import Z_TWO_SIDED
from bids_cad.splitting import encode_groups
from bids_cad.thresholds import SIGNIFICANCE

POSTERIOR_GRID_SIZE = 200


class Estimate(NamedTuple):
    """A value, and the limits of its 95% confidence interval."""

    value: float
    low: float
    high: float

    def to_columns(self, key: str) -> dict[str, float]:
        """Return the value and its limits, under the names that the tables give those of `key`."""
        return {key: self.value, f"{key}_low": self.low, f"{key}_high": self.high}


NO_ESTIMATE = Estimate(math.nan, math.nan, math.nan)


class Proportion(NamedTuple):
    """A proportion `value`, with the information of `size` independent rows."""

    value: float
    size: float

    @classmethod
    def from_outcomes(cls, outcomes: np.ndarray, groups: np.ndarray) -> Proportion:
        """Return the share of `outcomes` that are true. Its size is divided by their design effect."""
        value = float(outcomes.mean())
        # Where all outcomes agree, relatives are taken to be perfectly correlated.
        errors = outcomes - value if 0 < value < 1 else np.ones(len(outcomes))
        sums = np.bincount(encode_groups(groups, len(outcomes)), errors)
        return cls(value, len(outcomes) / max(float(sums @ sums / (errors @ errors)), 1))

    def compute_wilson_interval(self) -> Estimate:
        """Return the proportion with the score interval of Wilson 1927."""
        value, size = self
        correction = Z_TWO_SIDED**2 / size
        centre = (value + correction / 2) / (1 + correction)
        margin = math.sqrt(correction * (value * (1 - value) + correction / 4)) / (1 + correction)
        return Estimate(value, min(max(centre - margin, 0), value), max(min(centre + margin, 1), value))

    def list_posterior_quantiles(self) -> np.ndarray:
        """Return evenly spaced quantiles of the proportion's posterior under Jeffreys' prior."""
        levels = (np.arange(POSTERIOR_GRID_SIZE) + 0.5) / POSTERIOR_GRID_SIZE
        return betaincinv(self.value * self.size + 0.5, (1 - self.value) * self.size + 0.5, levels)


def compute_rates(
    labels: np.ndarray, is_positive: np.ndarray, groups: np.ndarray | None
) -> tuple[Proportion, Proportion]:
    """Return the sensitivity and the specificity of the decisions `is_positive`."""
    groups = encode_groups(groups, len(labels))
    return (
        Proportion.from_outcomes(is_positive[labels], groups[labels]),
        Proportion.from_outcomes(~is_positive[~labels], groups[~labels]),
    )


def compute_predictive_value(own_rate: Proportion, other_rate: Proportion, prior: float) -> Estimate:
    """Return the probability of a class, given that it was predicted, by Bayes' rule from its `prior`.

    `own_rate` and `other_rate` are the rates of correct decisions in that class and in the other: the
    sensitivity and the specificity for the positive predictive value, and the reverse for the negative.
    """

    def apply_bayes_rule(own: Any, other: Any) -> Any:
        return prior * own / (prior * own + (1 - prior) * (1 - other))

    if own_rate.value == 0 and other_rate.value == 1:
        return NO_ESTIMATE
    value = float(apply_bayes_rule(own_rate.value, other_rate.value))
    draws = apply_bayes_rule(
        own_rate.list_posterior_quantiles()[:, None], other_rate.list_posterior_quantiles()
    )
    low, high = np.quantile(draws, [SIGNIFICANCE / 2, 1 - SIGNIFICANCE / 2]).tolist()
    return Estimate(value, min(low, value), max(high, value))


def shift_prior(probabilities: ArrayLike, prior: float, new_prior: float) -> np.ndarray:
    """Return the `probabilities`, which assume the share of cases `prior`, for the share `new_prior`."""
    return expit(logit(probabilities) - logit(prior) + logit(new_prior))


def compute_brier_score(labels: np.ndarray, probabilities: np.ndarray, groups: np.ndarray | None) -> Estimate:
    """Return the mean squared error of `probabilities`."""
    estimate = estimate_mean((probabilities - labels) ** 2, groups)
    return estimate._replace(high=min(estimate.high, 1))


def estimate_mean(errors: np.ndarray, groups: np.ndarray | None) -> Estimate:
    """Return the mean of `errors`, none of which is negative."""
    value = float(errors.mean())
    sums = np.bincount(encode_groups(groups, len(errors)), errors - value)
    margin = Z_TWO_SIDED * math.sqrt(sums @ sums) / len(errors)
    return Estimate(value, max(value - margin, 0), value + margin)


def compute_net_benefit(
    labels: np.ndarray, probabilities: np.ndarray, prevalence: float, thresholds: np.ndarray
) -> np.ndarray:
    """Return the net benefit (Vickers and Elkin 2006) of acting on `probabilities` above each threshold.

    The classes are reweighted to `prevalence`, which `probabilities` must assume.
    """
    true_rates, false_rates = (
        (probabilities[rows] > thresholds[:, None]).mean(1) for rows in (labels, ~labels)
    )
    return prevalence * true_rates - (1 - prevalence) * false_rates * thresholds / (1 - thresholds)
