"""Locate the header and the data rows of a table. The cells are returned as text."""

import itertools
import logging
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from bids_cad.cohort.columns.names import is_sex
from bids_cad.cohort.tables.files import (
    DELIMITERS,
    MAX_TITLE_LINE_COUNT,
    WORKBOOK_SUFFIXES,
    Row,
    read_sheets,
    read_text,
    split_rows,
)
from bids_cad.cohort.tables.values import (
    get_level_key,
    is_missing,
    is_number,
    normalize_sex,
    remove_thousands_separators,
)
from bids_cad.config import format_suggestion
from bids_cad.errors import BadDataError, MissingInputError

log = logging.getLogger(__name__)
PUNCTUATION = re.compile(r"[\W_]+")
SUMMARY_NAMES = (
    "total",
    "grand_total",
    "sum",
    "mean",
    "average",
    "median",
    "sd",
    "std",
    "stdev",
    "min",
    "max",
)
MAX_ID_HEADING_LENGTH = 200
# The minimum fraction of non-empty cells in a header or a data row. A title row has fewer.
MIN_FILLED_FRACTION = 0.75


def get_column_key(name: str) -> str:
    """Return the lookup key of the column `name`, which ignores case, spaces and punctuation."""
    return PUNCTUATION.sub("_", name.casefold()).strip("_")


def get_column_level_key(column: str, text: str) -> str:
    """Return the level key of the value `text` in `column`. In a sex column, `male` equals `M`."""
    return get_level_key(normalize_sex(text) if is_sex(column) else text)


def read_table(path: Path, id_names: Sequence[str], default_to_first: bool = False) -> pd.DataFrame:
    """Return the stripped cells of the text file or workbook `path`, by line number, with the IDs first.

    The ID column is the first of `id_names` that the table has. If it has none, its first column is used
    with `default_to_first`, and BadDataError is raised without.
    """
    try:
        if path.suffix.lower() in WORKBOOK_SUFFIXES:
            rows = _select_sheet(path, read_sheets(path), id_names)
            delimiter = None
        else:
            text = read_text(path)
            delimiter = _select_delimiter(text, id_names)
            rows = list(split_rows(text, delimiter))
    except OSError as error:
        raise MissingInputError(f"Cannot read {path}: {error.strerror}.") from error

    leading_rows = rows[:MAX_TITLE_LINE_COUNT]
    if id_location := _find_id_heading(leading_rows, id_names):
        _, header_index, id_index = id_location
    else:
        header_index = _find_full_row(leading_rows)
        id_index = 0
        header = leading_rows[header_index][1] if leading_rows else []
        if len(header) < 2 or sum(map(is_number, header)) > len(header) / 2:
            raise BadDataError(f"{path} has no column {id_names[0]}. Is it a table, with a header line?")
        if not default_to_first:
            hint = format_suggestion(id_names[0], filter(None, header))
            raise BadDataError(
                f"{path} has no column {id_names[0]}. Name the ID column with --id-column. {hint}"
            )
    _check_title_rows(path, rows[:header_index], rows[header_index], id_index)
    table = _build_frame(path, rows[header_index][1], id_index, rows[header_index + 1 :])
    return remove_thousands_separators(path, table, delimiter)


def _select_delimiter(text: str, id_names: Sequence[str]) -> str:
    """Return the delimiter that gives a header with one of `id_names`, or else one that splits rows."""

    def split_leading_rows(delimiter: str) -> list[Row]:
        return list(itertools.islice(split_rows(text, delimiter), MAX_TITLE_LINE_COUNT))

    def has_columns(rows: list[Row]) -> bool:
        return bool(rows) and len(rows[-1][1]) > 1

    candidates = {delimiter: split_leading_rows(delimiter) for delimiter in DELIMITERS[:-1]}
    default = next((delimiter for delimiter, rows in candidates.items() if has_columns(rows)), None)
    if default is None:
        # A title may contain spaces and any word, so spaces separate columns only if nothing else does.
        candidates[" "] = split_leading_rows(" ")
        default = " " if has_columns(candidates[" "]) else DELIMITERS[0]
    ranks = {}
    for delimiter in dict.fromkeys([default, *candidates]):
        if id_location := _find_id_heading(candidates[delimiter], id_names):
            rank, header_index, _ = id_location
            _, header = candidates[delimiter][header_index]
            if delimiter == default or len(header) > 1:
                ranks[delimiter] = rank
    return min(ranks, key=ranks.__getitem__, default=default)


def _select_sheet(path: Path, sheets: dict[str, list[Row]], id_names: Sequence[str]) -> list[Row]:
    """Return the rows of the one sheet that holds the table. Others may hold notes or a data dictionary."""
    scores = {}
    for name, rows in sheets.items():
        leading_rows = rows[:MAX_TITLE_LINE_COUNT]
        id_location = _find_id_heading(leading_rows, id_names)
        is_header = id_location is not None and id_location[1] == _find_full_row(leading_rows)
        scores[name] = (is_header, id_location is not None, len(rows) > 1 and len(rows[0][1]) > 1)
    best_names = [name for name in sheets if scores[name] == max(scores.values())]
    if len(best_names) > 1:
        raise BadDataError(
            f"{path} has a table in each of the sheets {', '.join(map(repr, best_names))}. "
            "Save the one to read as a file of its own, or hide the others."
        )
    if len(sheets) > 1:
        log.warning("%s has several sheets. Only %r is read.", path, best_names[0])
    return sheets[best_names[0]] if best_names else []


def _find_id_heading(leading_rows: list[Row], id_names: Sequence[str]) -> tuple[int, int, int] | None:
    """Return the rank in `id_names`, row index and column index of the best ID heading in `leading_rows`."""
    ranks = {get_column_key(name): rank for rank, name in reversed(list(enumerate(id_names)))}
    is_single_column = all(len(cells) == 1 for _, cells in leading_rows[-2:])
    matches = (
        (ranks[key], row_index, column_index)
        for row_index, (_, cells) in enumerate(leading_rows)
        if len(cells) > 1 or is_single_column
        for column_index, cell in enumerate(cells)
        # The numbers of a wide table are skipped, for speed.
        if len(cell) < MAX_ID_HEADING_LENGTH and cell.strip("0123456789.,-")
        if (key := get_column_key(cell)) in ranks
    )
    return min(matches, default=None)


def _find_full_row(leading_rows: list[Row]) -> int:
    """Return the index of the first row that is nearly as full as any. Its first cell may be empty."""
    counts = [1 + sum(map(bool, cells[1:])) for _, cells in leading_rows]
    return next(
        (i for i, count in enumerate(counts) if count >= max(MIN_FILLED_FRACTION * max(counts), 2)), 0
    )


def _check_title_rows(path: Path, title_rows: list[Row], header: Row, id_index: int) -> None:
    """Raise BadDataError if `title_rows` contain data, as they do when a sheet is sorted with its header."""
    header_line, headings = header
    for line, cells in title_rows:
        if (
            len(cells) == len(headings)
            and re.search(r"\d", cells[id_index])
            and sum(map(bool, cells)) >= max(MIN_FILLED_FRACTION * sum(map(bool, headings)), 2)
        ):
            raise BadDataError(
                f"{path}, line {line}: this row of data is above the header, which is line {header_line}. "
                "Move the header to the top."
            )


def _is_second_header(rows: list[list[str]], id_index: int) -> bool:
    """Return whether the first of `rows` has descriptions or units where the others have IDs and numbers."""
    first_row, *other_rows = rows
    if not other_rows or any(map(is_number, first_row)):
        return False
    if not any(_could_be_id(row[id_index]) for row in other_rows) or _could_be_id(first_row[id_index]):
        return False
    return any(
        not is_missing(text) and sum(is_number(row[index]) for row in other_rows) > len(other_rows) / 2
        for index, text in enumerate(first_row[: min(map(len, other_rows))])
    )


def _drop_summary_rows(path: Path, rows: dict[int, list[str]], id_index: int) -> None:
    """Remove rows such as `Total` from the end of `rows`, unless the IDs are words too."""
    ids = {line: "".join(row[id_index : id_index + 1]) for line, row in rows.items()}
    if not any(map(_could_be_id, ids.values())):
        return
    for line in itertools.takewhile(lambda line: get_column_key(ids[line]) in SUMMARY_NAMES, reversed(ids)):
        log.warning("%s, line %d: %r is a summary, and is not read as data.", path, line, ids[line])
        del rows[line]


def _could_be_id(text: str) -> bool:
    return len(text.split()) == 1 and bool(re.search(r"\d|^s(ub|es)-", text))


def _build_frame(path: Path, header: list[str], id_index: int, data_rows: list[Row]) -> pd.DataFrame:
    """Return the named columns of `data_rows` by line number, with the column at `id_index` first."""
    keys = list(map(get_column_key, header))
    named_indices = [id_index, *(index for index, key in enumerate(keys) if key and index != id_index)]
    # Concatenated tables repeat their header.
    rows = {line: row for line, row in data_rows if row != header and not all(map(is_missing, row))}
    _drop_summary_rows(path, rows, id_index)
    column_count = max(named_indices) + 1
    for line, row in rows.items():
        if len(row) < column_count or any(row[len(header) :]):
            raise BadDataError(
                f"{path}, line {line}: {len(row)} cells under {len(header)} headings. "
                "Check its delimiters and quotes, and write n/a for a missing value."
            )
    if rows and _is_second_header(list(rows.values())[:MAX_TITLE_LINE_COUNT], id_index):
        line = next(iter(rows))
        log.warning("%s, line %d describes the columns, and is not read as data.", path, line)
        description = rows[line]
        rows = {line: row for line, row in rows.items() if row != description}
    cells = np.array([row[:column_count] for row in rows.values()], object).reshape(len(rows), column_count)
    indices: dict[str, int] = {}
    for index in named_indices:
        first_index = indices.setdefault(keys[index], index)
        if first_index != index and (cells[:, first_index] != cells[:, index]).any():
            raise BadDataError(
                f"{path} has more than one column named {header[index]!r}. Rename or remove one."
            )
    kept_indices = list(indices.values())
    return pd.DataFrame(
        cells[:, kept_indices],
        list(rows),
        [header[index] for index in kept_indices],
        dtype=object,
        copy=False,
    )
