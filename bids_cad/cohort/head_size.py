"""Detect invalid head sizes. FreeSurfer's eTIV comes from a registration, which often fails unnoticed."""

import pandas as pd

from bids_cad.cohort.columns.names import ETIV

BRAIN_VOLUME_NAMES = ("BrainSegVol", "BrainSegVolNotVent", "SupraTentorialVol")
# Relative to the cohort's median, so that it holds in any unit.
VALID_RATIO_RANGE = (0.4, 2.0)
ADVICE = "Correct it, or leave eTIV out of --confounds."


def find_invalid_head_sizes(etiv: pd.Series, volumes: pd.DataFrame) -> dict[int, str]:
    """Return the exclusion reason of each row whose `etiv` is missing or impossible.

    `volumes` has the same rows. Its columns in `BRAIN_VOLUME_NAMES` must not exceed `etiv`.
    """
    reasons = dict.fromkeys(
        etiv.index[etiv.isna()], f"{ETIV} cannot be measured on a skull-stripped scan. Give it as a column."
    )
    is_outlier = etiv.notna() & ~(etiv / etiv.median()).between(*VALID_RATIO_RANGE)
    reasons |= dict.fromkeys(
        etiv.index[is_outlier], f"{ETIV} is impossible: it is far from everyone else's. {ADVICE}"
    )
    for name in volumes.columns.intersection(BRAIN_VOLUME_NAMES):
        brain_fraction = volumes[name] / etiv
        # A median outside this range means that the two columns have different units.
        if 0.5 < brain_fraction.median() < 1:
            reasons |= dict.fromkeys(
                brain_fraction.index[brain_fraction > 1],
                f"{ETIV} is impossible: the brain is larger. {ADVICE}",
            )
    return reasons
