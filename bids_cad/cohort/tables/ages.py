"""Convert ages to years, and reject impossible ages."""

import re

import numpy as np
import pandas as pd

from bids_cad.cohort.tables.missing_codes import find_missing_codes
from bids_cad.cohort.tables.reader import get_column_key
from bids_cad.cohort.tables.values import parse_number
from bids_cad.errors import BadDataError

DAYS_PER_YEAR = 365.25
UNITS_PER_YEAR = {
    "y|yrs?|years?": 1.0,
    "mos?|mths?|months?": 12.0,
    "w|wks?|weeks?": DAYS_PER_YEAR / 7,
    "d|days?": DAYS_PER_YEAR,
    "h|hours?": DAYS_PER_YEAR * 24,
}
# This excludes names such as age_6_months, which is the age at the six-month visit.
NAME_WITH_UNIT = re.compile(r"(?:[a-z]+_)?age(?:_?at)?(?:_?(?:scan|mri|visit))?_?(?:in_?)?([a-z]{2,})")
MAX_AGE_YEARS = 125
# If over 10% of a site's ages exceed this, they are not in years.
MAX_PLAUSIBLE_AGE_YEARS = 110
UNIT_ADVICE = (
    'Give all ages in one unit. If it is not years, state it as "Units" in the table\'s JSON sidecar.'
)


def get_units_per_year(name: str, units: str = "") -> float:
    """Return the number of age units per year, from the sidecar's `units`, or else the column `name`."""
    key = get_column_key(name)
    match = NAME_WITH_UNIT.fullmatch(key)
    # The NIMH Data Archive defines interview_age in months.
    implied_unit = "months" if key == "interview_age" else match[1] if match else ""
    for word in (*get_column_key(units).split("_"), implied_unit):
        for pattern, units_per_year in UNITS_PER_YEAR.items():
            if re.fullmatch(pattern, word):
                return units_per_year
    return 1.0


def convert_to_years(texts: list[str], units_per_year: float) -> list[str]:
    """Return `texts` divided by `units_per_year`. Text and missing-value codes are unchanged."""
    numbers = np.array(list(map(parse_number, texts)), float)
    is_unchanged = np.isnan(numbers) | (numbers < 0) | find_missing_codes(numbers)
    years = numbers / units_per_year
    return [
        text if unchanged else f"{age:.6f}"
        for text, unchanged, age in zip(texts, is_unchanged, years, strict=True)
    ]


def parse_age_level(description: str) -> float | None:
    """Return the age in years for a level's `description`, such as `6-10 years`, or None."""
    match = re.fullmatch(r"(.*[\d+])\s*([a-z]*)(?: old)?", description.strip().casefold())
    number = parse_number(match[1].replace(" to ", "-")) if match else None
    return number / get_units_per_year("", match[2]) if match and number is not None else None


def check_ages(ages: pd.Series, sites: pd.Series | None = None) -> None:
    """Raise BadDataError if some of `ages` are impossible, or are in another unit than the rest.

    Args:
        ages: numbers or NaN, named after their column. An index of text names the participants.
        sites: the site of each age, in the same order.

    A column that is entirely in a smaller unit than years is accepted.
    """
    values = ages.to_numpy(float)
    sorted_ages = np.sort(values[~np.isnan(values)])

    def reject_age(age: float, advice: str) -> None:
        participant = ages.index[np.argmax(values == age)]
        suffix = f" for {participant}" if isinstance(participant, str) else ""
        raise BadDataError(f"The column {ages.name!r} has {age:g}{suffix}, {advice}")

    if len(codes := sorted_ages[(sorted_ages < 0) | find_missing_codes(sorted_ages)]):
        reject_age(codes[0], "which looks like a code for a missing value. Write n/a.")
    if not len(sorted_ages) or sorted_ages[-1] <= MAX_PLAUSIBLE_AGE_YEARS:
        return
    if get_units_per_year(str(ages.name)) > 1 and np.median(sorted_ages) > MAX_PLAUSIBLE_AGE_YEARS:
        return
    if sites is not None:
        site_statistics = pd.Series(values).groupby(sites.to_numpy()).agg(["median", "max", "count"])
        implausible_fractions = (
            pd.Series(values > MAX_PLAUSIBLE_AGE_YEARS).groupby(sites.to_numpy()).sum()
            / site_statistics["count"]
        )
        sites_in_years = site_statistics[
            (site_statistics["max"] <= MAX_PLAUSIBLE_AGE_YEARS) & (site_statistics["median"] < 95)
        ]
        sites_in_other_units = site_statistics[
            (implausible_fractions > 0.1) & (site_statistics["median"] > 85)
        ]
        if len(sites_in_years) and len(sites_in_other_units):
            suspect_medians = sites_in_other_units["median"]
            reference_medians = sites_in_years["median"]
            raise BadDataError(
                f"The column {ages.name!r} has a median of {suspect_medians.iloc[0]:g} at the site "
                f"{suspect_medians.index[0]!r}, and of {reference_medians.iloc[0]:g} at "
                f"{reference_medians.index[0]!r}. Is one in months? {UNIT_ADVICE}"
            )
    possible_ages = sorted_ages[sorted_ages <= MAX_AGE_YEARS]
    if 0 < len(possible_ages) < len(sorted_ages):
        first_impossible = sorted_ages[len(possible_ages)]
        is_after_gap = (
            possible_ages[-1] <= MAX_PLAUSIBLE_AGE_YEARS and first_impossible > 2 * possible_ages[-1]
        )
        if is_after_gap or np.quantile(sorted_ages, 0.9) < 100:
            reject_age(
                first_impossible, f"which is not an age in years. Correct it, or write n/a. {UNIT_ADVICE}"
            )
