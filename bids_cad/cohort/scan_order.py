"""The order in which each participant's scans are tried."""

import datetime
import logging
from collections import defaultdict

import pandas as pd

from bids_cad.cohort.columns.variables import Variables
from bids_cad.cohort.phenotypes.lookup import Phenotypes
from bids_cad.cohort.phenotypes.visits import to_days
from bids_cad.cohort.scans.discovery import Scan
from bids_cad.design_matrix import is_age, is_continuous

log = logging.getLogger(__name__)
# `to_days` counts from the year 1.
UNIX_EPOCH_ORDINAL = datetime.date(1970, 1, 1).toordinal()


def list_candidate_rows(phenotypes: Phenotypes, variables: Variables) -> list[list[int]]:
    """Return each participant's indices into `phenotypes.scans`, earliest scan first.

    With the session policy `first-case`, a participant who is ever a case has only the scans as a case.
    """
    rows_by_participant = defaultdict(list)
    for row, participant_key in enumerate(phenotypes.list_participant_keys()):
        rows_by_participant[participant_key].append(row)
    if len(rows_by_participant) == len(phenotypes.scans):
        return list(rows_by_participant.values())
    sort_keys = _list_time_sort_keys(phenotypes, variables.confounds, len(rows_by_participant))
    labels = variables.label.tolist()
    prefers_cases = variables.columns.session_policy == "first-case"
    candidate_rows = []
    for rows in rows_by_participant.values():
        complete_keys = [times for times in sort_keys if not any(pd.isna(times[row]) for row in rows)]
        times_by_row = {row: [times[row] for times in complete_keys] for row in rows}
        rows.sort(key=times_by_row.__getitem__)
        case_rows = [row for row in rows if labels[row] == 1]
        candidate_rows.append(case_rows if case_rows and prefers_cases else rows)
    return candidate_rows


def _list_time_sort_keys(
    phenotypes: Phenotypes, confounds: pd.DataFrame, participant_count: int
) -> list[list[float]]:
    """Return lists with a time or an age for each scan, most reliable first.

    Session labels alone are not enough: ses-post sorts before ses-pre.
    """
    sort_keys = []
    if phenotypes.visits:
        sort_keys.append(phenotypes.visits.scan_days.tolist())
    if len({(scan.subject, scan.session) for scan in phenotypes.scans}) > participant_count:
        session_days = _parse_times(phenotypes.get_session_times())
        if phenotypes.find_column("acq_time"):
            table_days = _parse_times(phenotypes.get_cells("acq_time"))
            sort_keys.append(table_days.combine_first(session_days).tolist())
        sort_keys.append(session_days.tolist())
    for name, values in confounds.items():
        if is_age(name) and is_continuous(values):
            sort_keys.append(values.tolist())
            _warn_if_age_is_constant(values, phenotypes.scans)
    return sort_keys


def _warn_if_age_is_constant(ages: pd.Series, scans: list[Scan]) -> None:
    sessions = pd.DataFrame({"age": ages, "session": [scan.session for scan in scans]})
    max_counts = sessions.groupby([scan.subject for scan in scans]).nunique().max()
    if max_counts["session"] > 1 and max_counts["age"] == 1:
        log.warning(
            "Each participant's %s is the same in all their sessions. Is it the age at the scan?", ages.name
        )


def _parse_times(cells: pd.Series) -> pd.Series:
    """Return the dates, times or day counts in `cells` as days, with NaN where a cell is missing."""
    times = pd.to_datetime(cells, format="ISO8601", utc=True, errors="coerce")
    if times.count() < cells.count():
        return to_days(cells).reset_index(drop=True)
    days = (times - pd.Timestamp(0, unit="s", tz="UTC")) / pd.Timedelta(days=1)
    return days.reset_index(drop=True) + UNIX_EPOCH_ORDINAL
