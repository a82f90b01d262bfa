"""Split a text file or a workbook into rows of cells."""

import datetime
import itertools
import re
from collections.abc import Iterator
from pathlib import Path

from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, SheetVisibleEnum

from bids_cad.cohort.tables.values import AMBIGUOUS
from bids_cad.errors import BadDataError
from bids_cad.size_limits import check_table_size

# In order of precedence. The comma has a low one, because it may be a decimal separator.
DELIMITERS = "\t;|, "
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
READ_BLOCK_LENGTH = 2**22
MAX_TITLE_LINE_COUNT = 20
ENCODING_ADVICE = (
    'Excel\'s "CSV" is Windows-1252 or another code page, and its "Unicode Text" is UTF-16. '
    'Save the table as "CSV UTF-8", or as a workbook named .xlsx.'
)
Row = tuple[int, list[str]]
"""A line number, and the stripped cells of the row that starts there."""


def read_text(path: Path) -> str:
    """Return the UTF-8 text of `path`. The size limits are checked before the whole file is in memory."""
    row_count = 0
    column_count = 0
    try:
        with path.open(encoding="utf-8-sig") as file:
            for line in itertools.islice(file, MAX_TITLE_LINE_COUNT):
                delimiter = next(filter(line.__contains__, DELIMITERS.strip(" ")), None)
                column_count = len(line.split(delimiter))
                check_table_size(path, 0, column_count)
            file.seek(0)
            while block := file.read(READ_BLOCK_LENGTH):
                row_count += block.count("\n")
                # The header is not a row.
                check_table_size(path, row_count - 1, column_count)
            file.seek(0)
            text = file.read() + "\n"
    except UnicodeDecodeError as error:
        raise BadDataError(f"{path} is not UTF-8 text. {ENCODING_ADVICE}") from error
    if "\0" in text:
        raise BadDataError(f"{path} is not UTF-8 text: it has null bytes. {ENCODING_ADVICE}")
    return text


def split_rows(text: str, delimiter: str) -> Iterator[Row]:
    """Yield the non-blank rows of `text`, which must end in a newline, split at `delimiter`.

    A quote that opens a cell and never closes it is part of the cell. The csv module would instead
    append the following rows to that cell.
    """
    separator = re.escape(delimiter)
    cell = rf' *+(?:"([^"]*+(?:""[^"]*+)*+)" *(?=[{separator}\n])|([^{separator}\n]*+))'
    cell_pattern = re.compile(rf"{cell}[{separator}\n]")
    record_pattern = re.compile(rf"(?:(?>{cell}){separator})*+(?>{cell})\n")
    start = 0
    line_number = 1
    column_count = 0
    while start < len(text):
        record = text[start : text.index("\n", start) + 1]
        if '"' in record:
            matches = cell_pattern.findall(record)
            if any(unquoted.startswith('"') for _, unquoted in matches):
                multiline_record = record_pattern.match(text, start)
                if multiline_record and not _has_several_rows(multiline_record[0], delimiter, column_count):
                    record = multiline_record[0]
                    matches = cell_pattern.findall(record)
            cells = [(unquoted or quoted.replace('""', '"')).strip() for quoted, unquoted in matches]
        else:
            cells = list(map(str.strip, record.split(delimiter.strip(" ") or None)))
        if any(cells):
            column_count = max(column_count, len(cells))
            yield line_number, cells
        start += len(record)
        line_number += record.count("\n")


def _has_several_rows(record: str, delimiter: str, column_count: int) -> bool:
    """Return whether `record` is several rows of `column_count` cells, joined by unpaired quotes."""
    is_complete = [line.count(delimiter) + 1 >= column_count for line in record.split("\n")[:-1]]
    return column_count > 1 and is_complete[0] and any(is_complete[1:])


def read_sheets(path: Path) -> dict[str, list[Row]]:
    """Return the non-blank rows of each visible, non-empty sheet of the workbook `path`, by sheet name."""
    try:
        with path.open("rb") as file, CalamineWorkbook.from_filelike(file) as workbook:
            sheets = {
                sheet.name: _read_sheet(path, workbook.get_sheet_by_name(sheet.name, load_merged_cells=True))
                for sheet in workbook.sheets_metadata
                if sheet.visible == SheetVisibleEnum.Visible
            }
    except CalamineError as error:
        raise BadDataError(
            f"{path} cannot be read as a workbook: {error}. Save it again, without a password."
        ) from error
    return {name: rows for name, rows in sheets.items() if rows}


def _read_sheet(path: Path, sheet: CalamineSheet) -> list[Row]:
    check_table_size(path, sheet.height - 1, sheet.width)
    rows = [list(map(_format_cell, row)) for row in sheet.to_python(skip_empty_area=False)]
    # A cell that is merged downward, such as a site's name, applies to each of its rows.
    for (top, left), (bottom, right) in sheet.merged_cell_ranges or ():
        for row in rows[top + 1 : bottom + 1]:
            if left == right < len(row) and any(row):
                row[left] = rows[top][left]
    return [(line_number, row) for line_number, row in enumerate(rows, 1) if any(row)]


def _format_cell(value: object) -> str:
    if isinstance(value, float):
        # Spreadsheets keep 15 significant digits. A long integer may be an ID.
        text = str(int(value)) if value.is_integer() else f"{value:.15g}"
        # In a numeric cell the point is always a decimal separator. A trailing zero makes that unambiguous.
        return f"{text}0" if AMBIGUOUS["."].match(text) else text
    if isinstance(value, datetime.date):
        return value.isoformat().removesuffix("T00:00:00")
    return str(value).strip()
