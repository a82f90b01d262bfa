"""Read the site or a confound for each scan, as numbers or as categories."""

import pandas as pd

from bids_cad.cohort.columns.catalog import ColumnCatalog
from bids_cad.cohort.columns.vocabulary import Kind
from bids_cad.cohort.screen.search import SCANNER_KINDS
from bids_cad.cohort.tables.reader import get_column_key
from bids_cad.cohort.tables.values import looks_numeric, to_categories, to_numbers
from bids_cad.design_matrix import is_age
from bids_cad.errors import BadDataError

# The level of a scanner whose sidecars lack a field that others have.
UNKNOWN_LEVEL = "unknown"


def read_categories(catalog: ColumnCatalog, name: str, keeps_unknown: bool) -> pd.Series:
    """Return the column `name` as text. With `keeps_unknown`, an absent scanner field is a level too."""
    values = catalog.phenotypes.get_categories(name)
    kind = catalog.get_kind(name)
    if keeps_unknown and kind in SCANNER_KINDS and not catalog.phenotypes.find_column(name):
        return values.fillna(UNKNOWN_LEVEL)
    return to_categories(values.rename(name), is_sex=True) if kind is Kind.SEX else values


def read_site(catalog: ColumnCatalog, names: list[str], keeps_unknown: bool) -> pd.Series:
    """Return the combination of the columns `names`, or NaN where one of them is missing."""
    parts = pd.concat([read_categories(catalog, name, keeps_unknown) for name in names], axis=1)
    complete = parts.dropna()
    return pd.Series(["/".join(row) for row in complete.to_numpy()], complete.index, object).reindex(
        parts.index
    )


def read_confound(
    catalog: ColumnCatalog, name: str, is_categorical: bool | None, keeps_unknown: bool
) -> pd.Series:
    """Return the column `name` as numbers or categories. If `is_categorical` is None, its values decide."""
    cells = catalog.phenotypes.get_cells(name)
    kind = catalog.get_kind(name)
    is_positive_quantity = get_column_key(name) == "age" or kind is Kind.HEAD_SIZE
    if is_categorical is None:
        is_categorical = kind is Kind.SEX or catalog.is_coded(name)
    if not is_categorical and (is_positive_quantity or looks_numeric(cells)):
        return to_numbers(cells, positive=is_positive_quantity or is_age(name)).reset_index(drop=True)
    values = read_categories(catalog, name, keeps_unknown)
    if values.nunique() > max(values.count() / 2, 3):
        raise BadDataError(
            f"The confound {name!r} has {values.nunique()} categories, nearly one for each participant."
        )
    return values
