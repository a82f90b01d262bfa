"""Read a table's JSON sidecar, and apply its `Levels` and `Units` to the cells."""

import re
from pathlib import Path
from typing import Any

import pandas as pd

from bids_cad.cohort.tables.ages import convert_to_years, get_units_per_year, parse_age_level
from bids_cad.cohort.tables.reader import get_column_key
from bids_cad.cohort.tables.values import get_level_key, is_missing, is_number, normalize_sex
from bids_cad.derivatives.writing import read_json
from bids_cad.design_matrix import is_age
from bids_cad.errors import BadDataError

Description = dict[str, Any]
"""One column's entry in a sidecar."""
MISSING_LEVEL = re.compile(
    r"(?i)\b(missing|unknown|refused?|declined?|no (data|answer|response)|n/a|do(n.t| not) know|prefer not"
    r"|not (available|applicable|collected|known|reported|recorded|assessed|measured|done))\b"
)


def read_descriptions(*paths: Path) -> dict[str, Description]:
    """Return the entries of the existing sidecars in `paths`, by column key. Later ones take precedence."""
    descriptions: dict[str, Description] = {}
    for path in filter(Path.is_file, paths):
        try:
            entries = read_json(path).items()
        except (OSError, ValueError, AttributeError) as error:
            raise BadDataError(f"The sidecar {path} is not a JSON object: {error}. Correct it.") from error
        descriptions |= {get_column_key(name): entry for name, entry in entries if isinstance(entry, dict)}
    return descriptions


def get_levels(description: Description) -> dict[str, str]:
    """Return the meaning of each level in `description`, by level key."""
    levels = description.get("Levels")
    return {
        get_level_key(code): str(
            meaning.get("Description", "") if isinstance(meaning, dict) else meaning
        ).strip()
        for code, meaning in (levels.items() if isinstance(levels, dict) else ())
    }


def get_sex_codes(description: Description) -> dict[str, str]:
    """Return M or F for each level key, if the levels in `description` name both sexes."""
    levels = get_levels(description)
    sexes = {code: normalize_sex(meaning) for code, meaning in levels.items()}
    if not {"M", "F"} <= set(sexes.values()):
        return {}
    return {
        code: sex if sex in ("M", "F") or code.lstrip("-").isdigit() else code for code, sex in sexes.items()
    }


def has_only_levels(texts: list[str], description: Description) -> bool:
    """Return whether the levels in `description` are the categories of a column with the cells `texts`.

    Levels may instead describe a few special codes of a numeric column, or the two ends of a scale.
    """
    codes = get_levels(description).keys()
    keys = {get_level_key(text) for text in set(texts) if not is_missing(text)} if codes else set()
    # With more than two described values, one undescribed value is tolerated as an omission.
    max_undescribed_count = 1 if len(keys & codes) > 2 else 0
    return bool(keys & codes) and len(keys - codes) <= max_undescribed_count


def apply_descriptions(table: pd.DataFrame, descriptions: dict[str, Description]) -> pd.DataFrame:
    """Return `table` with ages in years, sexes as M and F, and n/a for described missing-value codes.

    `descriptions` are its sidecar's entries, by column key. The first column has IDs, and is unchanged.
    """
    texts = table.to_numpy(object, copy=True)
    for index, name in enumerate(table.columns[1:].tolist(), 1):
        description = descriptions.get(get_column_key(name), {}) if descriptions else {}
        if "Levels" in description or is_age(name):
            texts[:, index] = _convert_column(name, texts[:, index].tolist(), description)
    return pd.DataFrame(texts, table.index, table.columns, dtype=object, copy=False)


def _convert_column(name: str, texts: list[str], description: Description) -> list[str]:
    """Return `texts`, the cells of the column `name`, converted according to `description`."""
    levels = get_levels(description)
    is_categorical = has_only_levels(texts, description)
    replacements = get_sex_codes(description)
    if not is_categorical or is_age(name):
        replacements |= {
            code: "n/a"
            for code, meaning in levels.items()
            if is_number(code) and MISSING_LEVEL.search(meaning)
        }
    units_per_year = get_units_per_year(name, str(description.get("Units", ""))) if is_age(name) else 1
    if is_age(name) and is_categorical:
        ages = {
            code: parse_age_level(meaning) for code, meaning in levels.items() if code not in replacements
        }
        if None not in ages.values():
            replacements |= {code: f"{age:g}" for code, age in ages.items()}
            units_per_year = 1
    if replacements:
        texts = [replacements.get(get_level_key(text), text) for text in texts]
    return texts if units_per_year == 1 else convert_to_years(texts, units_per_year)
