"""A confidence interval that excludes chance exactly where the one-sided test of chance rejects it.

Values are in standard errors above chance. Above chance, this is the unified interval of Feldman and Cousins
1998. It equals the usual symmetric interval from 3.92 standard errors up.
"""

import math
from functools import cache

import numpy as np
from scipy.special import ndtr, ndtri

from bids_cad.thresholds import SIGNIFICANCE

Z_TWO_SIDED = float(ndtri(1 - SIGNIFICANCE / 2))
# The unified interval never falls below chance, but a reversed classifier does. So its upper limit is capped,
# at the cost of this share of the significance level.
UPPER_TAIL_SHARE = 0.01


def compute_p_value(z: float) -> float:
    """Return the one-sided p value of an estimate that is `z` standard errors above chance."""
    return float(ndtr(-z))


def compute_limits(z: float, significance: float = SIGNIFICANCE) -> tuple[float, float]:
    """Return the confidence limits for the estimate `z`.

    The lower is positive if p is under `significance`.
    """
    true_values, lowest, highest = _tabulate_acceptance_regions(significance)
    one_sided, two_sided = _compute_critical_values(significance)
    if z <= one_sided:
        low = z - one_sided
    else:
        low = z - two_sided if z >= highest[-1] else np.interp(z, highest, true_values)
    high = z + two_sided if z >= 0 else np.interp(z, lowest[1:], true_values[1:])
    return float(low), float(min(high, z - ndtri(UPPER_TAIL_SHARE * significance)))


def compute_settling_margin(significance: float = SIGNIFICANCE) -> float:
    """Return the distance from chance past which no interval holds both a value and chance."""
    return sum(_compute_critical_values(significance))


def _compute_critical_values(significance: float) -> tuple[float, float]:
    return float(ndtri(1 - significance)), float(ndtri(1 - significance / 2))


@cache
def _tabulate_acceptance_regions(significance: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return true values from 0 to the two-sided critical value, and the extremes that each accepts."""
    # A region has its upper end `margins` above the true value, and the remaining probability below it.
    upper_tails = significance * (1 - np.r_[0, np.geomspace(1e-12, 0.5, 400)])
    margins = -ndtri(upper_tails)
    lower_margins = np.r_[math.inf, -ndtri(significance - upper_tails[1:])]
    # Both ends have the same likelihood ratio against the best true value that is not negative.
    true_values = margins**2 / (lower_margins + np.sqrt((lower_margins**2 - margins**2).clip(0)))
    return true_values, true_values - lower_margins, true_values + margins
