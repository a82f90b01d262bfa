"""Parse the text of table cells: missing values, categories, dates and numbers."""

import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd

from bids_cad.cohort.tables.missing_codes import CODES, NINES, find_missing_codes
from bids_cad.errors import BadDataError

MISSING = {"", "n/a", "na", "n.a.", "nan", "null", "#n/a", "<na>", "-", "--", ".", "?"}
MISSING |= {"\N{EN DASH}", "\N{EM DASH}", "#div/0!", "#value!", "#num!", "#ref!", "#null!"}
# A point may mark thousands if the column's other numbers are this large, and this many times as large.
MIN_UNGROUPED_MAGNITUDE = 100
MIN_UNGROUPED_RATIO = 30
MISSING_SPELLINGS = frozenset(
    "".join(letters)
    for text in MISSING
    for letters in itertools.product(*zip(text, text.upper(), strict=True))
)
SEXES = dict.fromkeys(("m", "male", "males", "man", "men", "boy"), "M")
SEXES |= dict.fromkeys(("f", "female", "females", "woman", "women", "w", "girl"), "F")
NUMBER = r"(?:\d+(?:[.,]\d*)?|[.,]\d+)(?:[eE][-+]?\d+)?"
PLAIN_NUMBER = re.compile(rf"[-+]?{NUMBER}")
NUMBER_RANGE = re.compile(rf"([-+]?{NUMBER})(?:\s*-\s*({NUMBER})|\+)")
GROUPED_NUMBER = re.compile(r"([-+]?[1-9]\d{0,2}([,.'\u2019\s])\d{3}(?:\2\d{3})*)(?:(?!\2)[.,](\d+))?")
DATE = re.compile(
    r"(?:19|20)\d\d[-/](?:0?[1-9]|1[0-2])|(?:0?[1-9]|1[0-2])[-/](?:19|20)\d\d"
    r"|(?:\d{4}([-/.])\d\d?\1\d\d?|\d\d?([-/.])\d\d?\2(?:\d\d){1,2}"
    r"|(?:\d{1,4}[-/. ]*)?(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*[-/., ]*"
    r"(?:\d\d?[-/., ]+)?(?:\d\d){1,2})(?:[T ]\d\d?:\d\d.*)?",
    re.IGNORECASE,
)


def _compile_ambiguous(mark: str) -> re.Pattern[str]:
    return re.compile(rf"^[-+]?[1-9]\d{{0,2}}[{mark}]\d{{3}}$", re.MULTILINE)


def _compile_evidence(decimal_mark: str, thousands_mark: str) -> re.Pattern[str]:
    """Return a pattern for the lines that are numbers only if `decimal_mark` marks decimals."""
    return re.compile(
        rf"^(?!{_compile_ambiguous(decimal_mark).pattern})[-+]?(?:\d*[{decimal_mark}]\d+(?:[eE][-+]?\d+)?"
        rf"|[1-9]\d{{0,2}}(?:[{thousands_mark}]\d{{3}}){{2,}}"
        rf"|[1-9]\d{{0,2}}(?:[{thousands_mark} '\xa0\u202f\u2019]\d{{3}})+[{decimal_mark}]\d+)$",
        re.MULTILINE,
    )


AMBIGUOUS = {mark: _compile_ambiguous(mark) for mark in ".,"}
"""For each mark, a pattern for numbers in which it could be a decimal or a thousands separator."""
DECIMAL_EVIDENCE = {".": _compile_evidence(".", ","), ",": _compile_evidence(",", ".")}
"""For each mark, a pattern for numbers in which it must be the decimal separator."""


def is_missing(text: str) -> bool:
    """Return whether `text` is empty, or is a spelling of a missing value such as n/a."""
    return text in MISSING_SPELLINGS


def mask_missing(texts: np.ndarray) -> np.ndarray:
    """Return a copy of `texts`, an array of any shape, with NaN for the missing cells."""
    mask = np.fromiter(map(MISSING_SPELLINGS.__contains__, texts.ravel().tolist()), bool, texts.size)
    return np.where(mask.reshape(texts.shape), np.nan, texts)


def mask_missing_cells(cells: pd.Series) -> pd.Series:
    """Return a copy of `cells` with NaN for the missing ones."""
    return pd.Series(mask_missing(cells.to_numpy(object)), cells.index, object, cells.name)


def get_level_key(text: str) -> str:
    """Return a key that is equal for all spellings of the level or ID `text`.

    Letter case is ignored, and so is the format of a number: 1, 01 and 1.0; or 0.5, 0,50 and 5E-01.
    """
    text = unicodedata.normalize("NFKC", text)
    if re.fullmatch(r"-?(?:\d+[.,]?\d*|[.,]\d+)(?:[eE][-+]\d\d?)?", text):
        digits = f"{Decimal(text.replace(',', '.')):f}"
        return digits.rstrip("0").rstrip(".") if "." in digits else digits
    return " ".join(text.casefold().split())


def normalize_sex(text: str) -> str:
    """Return M or F if `text` is a word for that sex, and otherwise `text`."""
    return SEXES.get(text.casefold(), text)


def to_categories(cells: pd.Series, is_sex: bool = False) -> pd.Series:
    """Return `cells` with each level in its most frequent spelling. With `is_sex`, sexes become M and F."""
    cells = cells.map(normalize_sex, na_action="ignore") if is_sex else cells
    counts = Counter(cells.dropna().tolist())
    keys = {text: get_level_key(text) for text in counts}
    distinct_keys = set(keys.values())
    if is_sex and distinct_keys & {"m", "f"} and (codes := sorted(filter(str.isdigit, distinct_keys))):
        raise BadDataError(
            f"The column {cells.name!r} has both letters and the code {codes[0]}. Use M and F."
        )
    spellings: dict[str, str] = {}
    for text in sorted(counts, key=lambda text: (-counts[text], text)):
        spellings.setdefault(keys[text], text)
    return cells.map({text: spellings[key] for text, key in keys.items()}).astype(object)


def is_date(text: str) -> bool:
    """Return whether `text` is a date, such as 2019-03, 2019-03-14T10:00, 3/14/19 or 14-Mar-2019.

    Digits without separators, such as 20190314, are a number.
    """
    return DATE.fullmatch(text) is not None


def parse_number(text: str) -> float | None:
    """Return the number in `text`, or None. A range such as 20-25 gives its midpoint, and 89+ gives 89."""
    text = text.replace("\N{MINUS SIGN}", "-").replace("\N{EN DASH}", "-")
    if PLAIN_NUMBER.fullmatch(text):
        return float(text.replace(",", "."))
    if match := GROUPED_NUMBER.fullmatch(text):
        return float(f"{match[1].replace(match[2], '')}.{match[3] or 0}")
    if is_date(text) or not (match := NUMBER_RANGE.fullmatch(text)):
        return None
    bounds = [float(bound.replace(",", ".")) for bound in match.groups() if bound]
    # A range must ascend, which excludes codes such as 2019-13 and 555-0100.
    return sum(bounds) / len(bounds) if bounds == sorted(bounds) else None


def is_number(text: str) -> bool:
    """Return whether `parse_number` accepts `text`."""
    return parse_number(text) is not None


def looks_numeric(cells: pd.Series) -> bool:
    """Return whether most of `cells` start like a number and are not dates.

    The test is lenient, so that a typo in a numeric column is an error and does not make it categorical.
    """
    texts = list(map(str, cells.dropna().tolist()))
    return sum(bool(re.match(r"[-+]?[.,]?\d", text)) and not is_date(text) for text in texts) > len(texts) / 2


def has_decimal_commas(texts: Iterable[object]) -> bool:
    """Return whether some comma in `texts` cannot mark thousands."""
    return any(isinstance(text, str) and "," in text and DECIMAL_EVIDENCE[","].match(text) for text in texts)


def to_numbers(cells: pd.Series, positive: bool = False) -> pd.Series:
    """Return `cells`, indexed by participant ID, as floats. See `parse_numbers` for `positive` and errors."""
    numbers = parse_numbers(cells.to_numpy(object), str(cells.name), cells.index, positive=positive)
    return pd.Series(numbers, cells.index, name=cells.name)


def parse_numbers(
    texts: np.ndarray,
    name: str,
    row_names: pd.Index,
    *,
    positive: bool = False,
    decimal_commas: bool = False,
    ordinary_integers: Collection[float] = (),
) -> np.ndarray:
    """Return `texts`, the cells of the column `name`, as floats. Missing cells are None or NaN, and give NaN.

    Args:
        row_names: the participant of each cell, for messages.
        positive: whether any negative value is a missing-value code.
        decimal_commas: whether the rest of the file shows that a comma marks decimals.
        ordinary_integers: values that are not missing-value codes in a column of integers.

    Raises:
        BadDataError: for text, an ambiguous separator or a missing-value code.
    """
    filled_indices = np.flatnonzero(pd.notna(texts))
    filled_texts = texts[filled_indices]

    def reject_cells(is_invalid: Iterable[object], advice: str) -> None:
        for index in itertools.compress(filled_indices, is_invalid):
            raise BadDataError(f"The column {name!r} has {texts[index]!r} for {row_names[index]}, {advice}")

    try:
        numbers = filled_texts.astype(float)
    except ValueError:
        numbers = np.array(list(map(parse_number, filled_texts)), float)
        if not decimal_commas and not has_decimal_commas(filled_texts):
            reject_cells(
                map(AMBIGUOUS[","].match, filled_texts),
                "where the comma could mark decimals or thousands. Use a point, or nothing.",
            )
    if not np.isfinite(numbers).all():
        reject_cells(
            ~np.isfinite(numbers),
            "which is not a number. Correct it, write n/a, or name the column in --categorical.",
        )
    is_code = find_missing_codes(numbers, name)
    if is_code.any() and (numbers == np.round(numbers)).all():
        is_code &= ~np.isin(numbers, list(ordinary_integers))
    if positive and len(numbers):
        is_code |= (numbers < 0) | np.isin(numbers, NINES[1:]) & (numbers > 3 * np.median(numbers))
    if is_code.any():
        reject_cells(is_code, "which looks like a code for a missing value. Write n/a.")
    if _has_thousands_points(filled_texts, numbers):
        reject_cells(
            map(AMBIGUOUS["."].match, filled_texts),
            "where the point could mark decimals or thousands. Save it without thousands separators.",
        )
    result = np.full(len(texts), np.nan)
    result[filled_indices] = numbers
    return result


def _has_thousands_points(texts: np.ndarray, numbers: np.ndarray) -> bool:
    """Return whether each point in `texts` could mark thousands, and the other `numbers` suggest so."""
    is_ambiguous = []
    for text in map(str, texts):
        is_ambiguous.append(text.count(".") == 1 and "," not in text)
        if is_ambiguous[-1] and not AMBIGUOUS["."].match(text):
            return False
    mask = np.array(is_ambiguous, bool)
    other_magnitudes = np.abs(numbers[~mask & (numbers != 0)])
    if not mask.any() or not len(other_magnitudes):
        return False
    # For example, 967 occurs with 1.040, or 1.012.000 with 998.000.
    return bool(_suggests_thousands(np.median(other_magnitudes), np.abs(numbers[mask]).min()))


def _suggests_thousands(ungrouped: np.ndarray, grouped: np.ndarray) -> np.ndarray:
    return (ungrouped > MIN_UNGROUPED_RATIO * grouped) & (ungrouped >= MIN_UNGROUPED_MAGNITUDE)


def parse_unambiguous_columns(texts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the table `texts` as floats, and the mask of the columns that need no check by `parse_numbers`.

    Missing cells are NaN in both. The numbers in the other columns are undefined.
    """
    try:
        numbers = texts.astype(float)
    except ValueError:
        return np.empty(texts.shape, order="F"), np.zeros(texts.shape[1], bool)
    is_suspect = ~np.isfinite(numbers)
    is_suspect[is_suspect] = pd.notna(texts[is_suspect])
    is_suspect |= np.isin(numbers, CODES)
    magnitudes = np.abs(numbers)
    # A number whose point could mark thousands is at least 1.
    smallest = magnitudes.min(0, initial=np.inf, where=magnitudes >= 1)
    is_ambiguous = _suggests_thousands(np.fmax.reduce(magnitudes, initial=0), smallest)
    return np.asfortranarray(numbers), ~(is_suspect.any(0) | is_ambiguous)


def remove_thousands_separators(path: Path, table: pd.DataFrame, delimiter: str | None) -> pd.DataFrame:
    """Return `table` with `1.234` as `1234` if its other cells have decimal commas, and the converse.

    The first column has IDs, and is unchanged. `delimiter` is that of the file `path`, or None for a
    workbook.
    """
    texts = table.to_numpy()[:, 1:]
    lines = ["\n".join(row) for row in texts.tolist()]

    def find_match(pattern: re.Pattern[str], marks: str) -> tuple[int, str] | None:
        matches = (pattern.search(line) if any(mark in line for mark in marks) else None for line in lines)
        return next(((row, match[0]) for row, match in enumerate(matches) if match), None)

    decimal_point_match = find_match(DECIMAL_EVIDENCE["."], ".,")
    # If the file has decimal points, lines without a comma are skipped, for speed.
    decimal_comma_match = find_match(DECIMAL_EVIDENCE[","], "," if decimal_point_match else ".,")
    if bool(decimal_point_match) == bool(decimal_comma_match):
        if (
            not decimal_point_match
            and delimiter == ";"
            and (ambiguous_match := find_match(AMBIGUOUS["."], "."))
        ):
            raise BadDataError(
                f"{path}, line {table.index[ambiguous_match[0]]}: with semicolons, the point in "
                f"{ambiguous_match[1]!r} could mark decimals or thousands. "
                "Save it without thousands separators, and with tabs."
            )
        return table
    mark = "," if decimal_point_match else "."
    if not find_match(AMBIGUOUS[mark], mark):
        return table
    rows = [
        [row[0], *(text.replace(mark, "") if AMBIGUOUS[mark].fullmatch(text) else text for text in row[1:])]
        for row in table.to_numpy().tolist()
    ]
    return pd.DataFrame(rows, table.index, table.columns, dtype=object)
