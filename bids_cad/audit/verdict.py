"""The verdict on a model, and its reason, from its ordinary and deconfounded score."""

import math
from typing import NamedTuple

from bids_cad.audit.interval import compute_settling_margin
from bids_cad.audit.scorer import MIN_EFFECTIVE_N, Statistic
from bids_cad.thresholds import AUC, Metric

# With a smaller effective sample, an interval that includes chance is uninformative.
MIN_N_FOR_NO_SIGNAL = 50


class Verdict(NamedTuple):
    """`participants_needed` is the cohort size that would settle an open question, or else None."""

    verdict: str
    reason: str
    participants_needed: int | None = None


def is_mostly_lost(score: float, balanced_score: float, chance: float) -> bool:
    """Return whether `balanced_score` keeps less than half of the margin that `score` has over `chance`."""
    return balanced_score - chance < (score - chance) / 2


def determine_verdict(
    ordinary: Statistic, deconfounded: Statistic, participant_count: int, metric: Metric = AUC
) -> Verdict:
    """Return the verdict, given a model's `ordinary` and `deconfounded` score in `participant_count` rows."""
    if math.isnan(deconfounded.value):
        return Verdict(
            "inconclusive",
            f"{metric.overlap_problem.format('their confounds')} to compare them fairly: the effective "
            f"sample is {math.floor(deconfounded.effective_n)}, and {MIN_EFFECTIVE_N} are needed.",
        )
    if deconfounded.low > metric.chance:
        return Verdict("signal", "It does better than chance once the listed confounds are balanced.")
    is_large_enough = deconfounded.effective_n >= MIN_N_FOR_NO_SIGNAL
    needed_count = None
    limit_text = f"An {metric.name} of {metric.smallest_relevant:.2f} or more is excluded."
    if deconfounded.high >= metric.smallest_relevant or not is_large_enough:
        needed_count = estimate_settling_count(deconfounded, participant_count, metric)
        limit_text = f"About {needed_count:,} participants like these would settle it."
    if deconfounded.high >= metric.smallest_relevant:
        limit_text = f"An {metric.name} of up to {deconfounded.high:.2f} cannot be excluded. {limit_text}"
    if not is_large_enough:
        size = math.floor(deconfounded.effective_n)
        reason = f"The effective sample, {size}, is too small to tell a signal from chance."
        return Verdict("inconclusive", f"{reason} {limit_text}", needed_count)
    if ordinary.low > metric.chance and is_mostly_lost(ordinary.value, deconfounded.value, metric.chance):
        reason = (
            "The ordinary score is above chance, but most of that goes once the confounds are balanced, and "
            "what is left may be chance."
        )
        return Verdict("confounded", f"{reason} {limit_text}", needed_count)
    reason = f"The deconfounded score may be chance. {limit_text}"
    return Verdict("inconclusive" if needed_count else "no-signal", reason, needed_count)


def estimate_settling_count(score: Statistic, participant_count: int, metric: Metric) -> int:
    """Return how many participants, like the `participant_count` behind `score`, would give a firm verdict.

    Whatever their score, its interval would exclude either chance or the smallest relevant value.
    """
    settling_standard_error = metric.relevant_margin / compute_settling_margin()
    count = participant_count * (score.null_standard_error / settling_standard_error) ** 2
    return 10 * math.ceil(count / 10)
