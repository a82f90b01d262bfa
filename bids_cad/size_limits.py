"""The largest inputs that are accepted. Each check is cheap, and runs before the work that it guards."""

import math

import pandas as pd

from bids_cad.design_matrix import AGE_DF, SITE, is_continuous
from bids_cad.errors import BadDataError

# A table may have a row for each visit or model, and rows for participants without a scan.
MAX_ROW_COUNT = 1_000_000
MAX_COLUMN_COUNT = 200_000
# A cell is held as text, in about 100 bytes.
MAX_CELL_COUNT = 100_000_000
# The search for rescans compares every pair of participants.
MAX_PARTICIPANT_COUNT = 100_000
# The propensity model solves a dense system with several unknowns for each site.
MAX_SITE_COUNT = 500
# The score test of an interaction holds a few square matrices of this size.
MAX_INTERACTION_TERM_COUNT = 10_000
# Fitted to tables of 500 by 14,000 and of 50,000 by 110.
BASE_GB = 0.75
PARTICIPANT_GB = 2.3e-5
CELL_GB = 7.5e-8


def check_table_size(name: object, row_count: int, column_count: int) -> None:
    """Raise BadDataError if the table `name` is too large. `row_count` may be a lower bound."""
    if column_count > MAX_COLUMN_COUNT:
        raise BadDataError(
            f"{name} has {column_count:,} columns, and the limit is {MAX_COLUMN_COUNT:,}. "
            "Select or summarize the features first."
        )
    if row_count > MAX_ROW_COUNT:
        raise BadDataError(
            f"{name} has more rows than the limit of {MAX_ROW_COUNT:,}. Remove those that are not analysed."
        )
    if row_count * column_count > MAX_CELL_COUNT:
        raise BadDataError(
            f"{name} has more cells than the limit of {MAX_CELL_COUNT:,}: with {column_count:,} columns, it "
            f"may have {MAX_CELL_COUNT // column_count:,} rows. Select or summarize the features first."
        )


def check_participant_count(participant_count: int) -> None:
    """Raise BadDataError if `participant_count` exceeds the limit."""
    if participant_count > MAX_PARTICIPANT_COUNT:
        raise BadDataError(
            f"There are {participant_count:,} participants, and the limit is {MAX_PARTICIPANT_COUNT:,}. "
            "Analyse a subset, such as all the cases and a sample of the controls."
        )


def check_feature_size(X: object) -> None:
    """Raise BadDataError if the (participants, features) array `X` is too large. It is not converted."""
    shape: tuple[int, ...] = getattr(X, "shape", ())
    if len(shape) == 2:
        check_participant_count(shape[0])
        check_table_size("X", *shape)


def check_confound_levels(confounds: pd.DataFrame) -> None:
    """Raise BadDataError if `confounds` has too many sites, or categories with too many interactions."""
    site_count = confounds[SITE].nunique() if SITE in confounds else 1
    if site_count > MAX_SITE_COUNT:
        raise BadDataError(
            f"There are {site_count:,} sites, and the limit is {MAX_SITE_COUNT:,}. Check that the site "
            "column does not identify participants or scans, or merge the sites that share a scanner model."
        )
    level_counts = {name: values.nunique() for name, values in confounds.items() if not is_continuous(values)}
    widths = {name: count if name == SITE else count - 1 for name, count in level_counts.items()}
    # The widest interaction is that of three categories, or of one category and the spline of age.
    names = sorted(widths, key=widths.__getitem__, reverse=True)[:3]
    term_count = max(
        math.prod(max(widths[name], 1) for name in names), (AGE_DF - 1) * max(widths.values(), default=0)
    )
    if term_count > MAX_INTERACTION_TERM_COUNT:
        listing = ", ".join(f"{name} ({level_counts[name]:,} levels)" for name in names)
        raise BadDataError(
            f"An interaction of the confounds {listing} has {term_count:,} terms, and the limit is "
            f"{MAX_INTERACTION_TERM_COUNT:,}. Merge rare levels, or leave a confound out."
        )


def estimate_memory_gb(participant_count: int, feature_count: int) -> float:
    """Return the peak memory of the main process in an analysis of tables. Workers need more on top."""
    return BASE_GB + participant_count * (PARTICIPANT_GB + feature_count * CELL_GB)
