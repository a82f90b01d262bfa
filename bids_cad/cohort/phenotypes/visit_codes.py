"""Parse columns such as `Visit` and `VISCODE`, which name the session of each row."""

import re
from typing import Any

import pandas as pd

from bids_cad.cohort.scans.discovery import get_natural_sort_key
from bids_cad.cohort.tables.reader import get_column_key
from bids_cad.cohort.tables.values import get_level_key, is_missing, parse_number

# ADNI's VISCODE2 counts months in every phase, and VISCODE does not.
VISIT_NAMES = (
    *("viscode2", "viscode", "visit", "visit_id", "visit_code", "visit_number", "visit_name"),
    *("session", "ses", "timepoint", "time_point", "wave", "eventname", "event_id", "redcap_event_name"),
)
MONTHS_BY_CODE = {"sc": -2, "screening": -2, "scmri": -1, "bl": 0, "baseline": 0}
ELAPSED_TIME = re.compile(r"(m|months?|y|years?)(\d+)|(\d+)(m|months?|y|years?)(?:follow.*)?")


def parse_visit_label(text: str) -> str | None:
    """Return the session label for the cell `text` of a visit column: its letters and digits."""
    if is_missing(text):
        return None
    if re.fullmatch(r"\d+[.,]0+", text):
        text = get_level_key(text)
    return re.sub(r"(?i)^ses-|[\W_]", "", text) or None


def count_months(label: str) -> int | None:
    """Return the months since baseline that the session `label` names, as `bl`, `m06` and `M006` do."""
    label = label.casefold()
    if match := ELAPSED_TIME.fullmatch(label):
        return int(match[2] or match[3]) * (12 if (match[1] or match[4]).startswith("y") else 1)
    return 0 if label.startswith("baseline") else MONTHS_BY_CODE.get(label)


def get_visit_sort_key(label: str | None) -> tuple[float, list[Any]]:
    """Return a key that sorts session labels in time: sc, bl, m06, y1, m18, then others by name."""
    months = count_months(label or "")
    return float("inf") if months is None else months, get_natural_sort_key(label or "")


def advance_baseline_ages(table: pd.DataFrame, subjects: list[str]) -> pd.DataFrame:
    """Return `table` with the age at each visit, if like ADNIMERGE it repeats the baseline age in `AGE`.

    `subjects` has the participant of each row.
    """
    headings = {get_column_key(name): name for name in table.columns.tolist()}
    code_heading = headings.get("viscode2") or headings.get("viscode")
    if not code_heading or "age" not in headings:
        return table
    ages = pd.Series(map(parse_number, table[headings["age"]]), subjects, float)
    months = [count_months(code) for code in table[code_heading]]
    years = pd.Series(months, subjects, float).clip(lower=0) / 12
    if "years_bl" in headings:
        exact_years = pd.Series(map(parse_number, table[headings["years_bl"]]), subjects, float)
        years = exact_years.where(exact_years.notna().to_numpy(), years.to_numpy())
    else:
        # A constant age shows that it is the baseline age only if some visits are at least a year apart.
        years_by_subject = years.where(ages.notna().to_numpy()).groupby(level=0)
        if not (years_by_subject.max() - years_by_subject.min() >= 1).any():
            return table
    if ages.groupby(level=0).nunique().max() > 1:
        return table
    texts = [
        f"{age + elapsed:.2f}" if age > 0 and elapsed > 0 else text
        for text, age, elapsed in zip(table[headings["age"]], ages, years, strict=True)
    ]
    return table.assign(**{headings["age"]: pd.Series(texts, table.index, object)})
