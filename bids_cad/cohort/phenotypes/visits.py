"""Join clinical visits to scans by the nearest date or day count."""

import datetime
import math
import re
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pandas as pd

from bids_cad.cohort.columns.names import is_sex
from bids_cad.cohort.scans.discovery import Scan
from bids_cad.cohort.tables.ages import DAYS_PER_YEAR
from bids_cad.cohort.tables.missing_codes import find_missing_codes
from bids_cad.cohort.tables.participants import ParticipantTable, format_participant_id
from bids_cad.cohort.tables.reader import get_column_key
from bids_cad.cohort.tables.values import (
    get_level_key,
    is_number,
    looks_numeric,
    mask_missing_cells,
    parse_number,
    to_numbers,
)
from bids_cad.config import format_suggestion
from bids_cad.design_matrix import is_age
from bids_cad.errors import BadDataError, UsageError

DATE_FORMATS = ("%Y-%m-%d", "%Y%m%d", "%d-%m-%Y", "%m-%d-%Y", "%d-%b-%Y", "%d-%B-%Y", "%b-%d-%Y", "%B-%d-%Y")
TIME_OF_DAY = r"[T ]\d{1,2}:\d\d.*"


def _are_dates(cells: pd.Series) -> bool:
    """Return whether most of `cells` are dates rather than day counts. Eight digits are a date."""
    is_date = cells.dropna().map(lambda text: not is_number(text) or bool(re.fullmatch(r"\d{8}", text)))
    return is_date.mean() > 0.5


def to_days(cells: pd.Series) -> pd.Series:
    """Return `cells`, which are dates or day counts indexed by participant ID, as numbers of days.

    Raises BadDataError if no single date format fits all cells, or if two formats give different dates.
    """
    if not _are_dates(cells):
        return to_numbers(cells)
    texts = cells.dropna().unique()
    days_by_format = [
        {text: _parse_date_ordinal(text, date_format) for text in texts} for date_format in DATE_FORMATS
    ]
    complete_parses = [days for days in days_by_format if None not in days.values()]
    if not complete_parses:
        best_parse = min(days_by_format, key=lambda days: list(days.values()).count(None))
        text = next(text for text in texts if best_parse[text] is None)
        raise BadDataError(
            f"The column {cells.name!r} has {text!r} for {cells.index[cells == text][0]}, which is not a day "
            "count, or a date like the others. Write dates as YYYY-MM-DD."
        )
    if ambiguous_texts := [text for text in texts if complete_parses[0][text] != complete_parses[-1][text]]:
        raise BadDataError(
            f"The column {cells.name!r} has {ambiguous_texts[0]!r}, where the day or the month could "
            "come first. Write dates as YYYY-MM-DD."
        )
    return cells.map(complete_parses[0]).astype(float)


def _parse_date_ordinal(text: str, date_format: str) -> int | None:
    with suppress(ValueError):
        date = re.sub(r"[\s/.,]+", "-", re.sub(TIME_OF_DAY, "", text))
        return datetime.datetime.strptime(date, date_format).toordinal()
    return None


class VisitOffset(NamedTuple):
    """The time from a scan to one visit. The natural order is nearest first, and then earliest first."""

    gap_days: float
    offset_days: float
    """Negative if the visit precedes the scan."""
    row_index: int


class Visits:
    """The clinical visits in `table`, joined to `scans`.

    A scan's value in a column is that of the nearest visit that has one. On a tie, the earlier visit is used.

    Args:
        visit_column: the column with each visit's date or day count.
        max_gap_days: the maximum time between a scan and a visit that describes it.
        scan_times: the possible sources of the scans' dates or day counts, in order of preference.
    """

    def __init__(
        self,
        table: ParticipantTable,
        visit_column: str,
        max_gap_days: float,
        scans: list[Scan],
        scan_times: Iterable[pd.Series],
    ) -> None:
        self.table = table
        self.max_gap_days = max_gap_days
        self.scans = scans
        self._cells = table.cells.set_axis([format_participant_id(subject) for subject, _ in table.keys])
        self.columns = {get_column_key(name): name for name in self._cells}
        """Each column's name as it is written, by key."""
        if get_column_key(visit_column) not in self.columns:
            hint = format_suggestion(visit_column, self._cells)
            raise UsageError(f"--visit-column: {table.path} has no column {visit_column!r}. {hint}")
        visit_times = mask_missing_cells(self._cells[self.columns[get_column_key(visit_column)]])
        self.scan_days = self._read_scan_days(scan_times, visit_column, _are_dates(visit_times))
        """The day of each scan on the visits' time scale, or NaN."""
        self._offsets = self._sort_visits(to_days(visit_times))

    def _read_scan_days(
        self, scan_times: Iterable[pd.Series], visit_column: str, uses_dates: bool
    ) -> pd.Series:
        """Return each scan's day from `scan_times`: from dates with `uses_dates`, or else from day counts."""
        scan_days = pd.Series(math.nan, range(len(self.scans)))
        for cells in scan_times:
            if cells.notna().any() and _are_dates(cells) == uses_dates:
                scan_days = scan_days.fillna(to_days(cells).reset_index(drop=True))
            if scan_days.notna().all():
                break
        if scan_days.isna().all():
            time_source = "an acq_time" if uses_dates else "labels such as ses-d0129"
            raise BadDataError(
                f"The scans have no {'dates' if uses_dates else 'day counts'} to join the visits by. "
                f"Give their sessions {time_source}, or a column {visit_column} in the sessions.tsv files. "
                "Write any dates as YYYY-MM-DD, and not as a spreadsheet's serial numbers."
            )
        return scan_days

    def _sort_visits(self, visit_days: pd.Series) -> list[list[VisitOffset]]:
        """Return the dated visits of each scan's participant, nearest first."""
        visits_by_subject: dict[str, list[tuple[float, int]]] = defaultdict(list)
        for row_index, ((subject, _), day) in enumerate(zip(self.table.keys, visit_days, strict=True)):
            if not math.isnan(day):
                visits_by_subject[subject].append((day, row_index))
        return [
            sorted(
                VisitOffset(abs(day - scan_day), day - scan_day, row_index)
                for day, row_index in visits_by_subject[scan.subject]
            )
            for scan, scan_day in zip(self.scans, self.scan_days, strict=True)
        ]

    def get_missing_reason(self, scan_index: int) -> str:
        """Return why the scan at `scan_index` has no visit, or an empty string if it has one."""
        if math.isnan(self.scan_days[scan_index]):
            return "The scan has no date or day count to find its visit by."
        if any(visit.gap_days <= self.max_gap_days for visit in self._offsets[scan_index]):
            return ""
        return f"No visit within {self.max_gap_days:g} days of the scan."

    def get_cells(self, key: str, must_agree: bool) -> list[str | None]:
        """Return each scan's value in the column `key`, or None if no visit within `max_gap_days` has one.

        That limit does not apply to sex. An age at each visit is adjusted to the day of the scan. Visits on
        one day that disagree are an error with `must_agree`, and otherwise give None.
        """
        column = mask_missing_cells(self._cells[self.columns[key]])
        texts = column.tolist()
        is_filled = column.notna().tolist()
        max_gap_days = math.inf if is_sex(self.columns[key]) else self.max_gap_days
        ages = _parse_visit_ages(column)
        cells: list[str | None] = []
        for scan, offsets in zip(self.scans, self._offsets, strict=True):
            visits = [
                visit for visit in offsets if visit.gap_days <= max_gap_days and is_filled[visit.row_index]
            ]
            nearest_values = {
                get_level_key(texts[visit.row_index]): texts[visit.row_index]
                for visit in visits
                if visit.offset_days == visits[0].offset_days
            }
            if len(nearest_values) > 1 and must_agree:
                raise BadDataError(
                    f"{self.table.path}: {format_participant_id(scan.subject)} has visits on one day that "
                    f"disagree on {column.name!r} ({', '.join(nearest_values.values())}). Keep one."
                )
            if len(nearest_values) != 1:
                cells.append(None)
            elif not math.isnan(age := ages[visits[0].row_index]):
                cells.append(f"{age - visits[0].offset_days / DAYS_PER_YEAR:.2f}")
            else:
                cells.append(next(iter(nearest_values.values())))
        return cells


def _parse_visit_ages(column: pd.Series) -> np.ndarray:
    """Return the age in each cell of `column`, or all NaN unless the column is the age at each visit.

    Text and missing-value codes give NaN too, so that they stay as written, and are rejected if used.
    """
    is_visit_age = (
        is_age(column.name)
        and looks_numeric(column)
        and (column.groupby(level=0).nunique().max() > 1 or column.index.is_unique)
    )
    if not is_visit_age:
        return np.full(len(column), np.nan)
    ages = np.array(list(map(parse_number, column.fillna(""))), float)
    return np.where((ages < 0) | find_missing_codes(ages), np.nan, ages)
