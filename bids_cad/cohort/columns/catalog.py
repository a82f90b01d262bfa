"""Every input column, with a guess at what it holds from its name, its JSON description and its values."""

import re
from collections.abc import Iterator

import numpy as np
import pandas as pd

from bids_cad.cohort.columns.feature_columns import FEATURE_KINDS, refine_guesses
from bids_cad.cohort.columns.names import ETIV, SEX_NAMES, SITE_NAMES
from bids_cad.cohort.columns.roles import Guess, InputColumn
from bids_cad.cohort.columns.vocabulary import Kind, classify_description, classify_name, get_site_rank
from bids_cad.cohort.phenotypes.lookup import Phenotypes, Precedence
from bids_cad.cohort.tables.descriptions import has_only_levels
from bids_cad.cohort.tables.features import FeatureTables
from bids_cad.cohort.tables.reader import get_column_key
from bids_cad.cohort.tables.values import get_level_key, is_date, looks_numeric, normalize_sex, parse_number
from bids_cad.errors import BadDataError, UsageError

SIDECARS = "sidecars"
# The BIDS fields that tell one scanner from another.
SCANNER_FIELDS = (
    "InstitutionName",
    "Manufacturer",
    "ManufacturersModelName",
    "DeviceSerialNumber",
    "StationName",
    "MagneticFieldStrength",
)
SCANNER_VALUE = re.compile(
    r"(?i)siemens|philips|toshiba|hitachi|prisma|skyra|verio|avanto|achieva|ingenia|intera\b|signa\b|\btrio"
    r"|^ge\b|scanner|^(1\.5|3|3\.0|7) ?(t|tesla)$"
)
# The values of a feature table are judged on this many cells, in evenly spaced rows.
SAMPLE_CELL_COUNT = 2_000_000
SAMPLE_ROW_RANGE = (40, 1000)
# A default must not cost participants: a participant who lacks a confound is excluded.
MIN_COMPLETENESS = 0.9
SAME_AGE_CORRELATION = 0.999


class ColumnCatalog:
    """The columns of `phenotypes` and `features`, and the sidecar fields that vary.

    Attributes:
        columns: each column of each table.
        guesses: by the name that `phenotypes` gives the column.
        feature_headings: for each column of numbers in `features`, its name there.
        id_names: the ID column of each table in `features`.
        sidecar_fields: the names that are fields of the scans' sidecars.
    """

    def __init__(self, phenotypes: Phenotypes, features: FeatureTables | None) -> None:
        self.phenotypes = phenotypes
        self.columns: list[InputColumn] = []
        self.guesses: dict[str, Guess] = {}
        self.feature_headings: dict[str, str] = {}
        self.id_names: list[str] = []
        for table, heading in phenotypes.list_columns():
            self._add_column(table, heading, phenotypes.find_column(heading) or heading)
        if features:
            self._add_features(features)
        self.sidecar_fields = [
            name
            for name in phenotypes.list_sidecar_fields()
            if not phenotypes.find_column(name)
            and phenotypes.get_cells(name).map(get_level_key, "ignore").nunique(dropna=False) > 1
        ]
        for name in self.sidecar_fields:
            self._add_column(SIDECARS, name, name)
        for name, guess in self.guesses.items():
            if guess.kind is Kind.UNKNOWN and name not in self.feature_headings and name not in self.id_names:
                self.guesses[name] = self._guess_from_text(name) or guess

    def get_kind(self, name: str) -> Kind:
        """Return the kind of the column `name`. A constant sidecar field is judged by its name."""
        return self.guesses[name].kind if name in self.guesses else classify_name(name)

    def is_coded(self, name: str) -> bool:
        """Return whether the JSON `Levels` of the column `name` list its values. Age bands stay numbers."""
        description = self.phenotypes.get_description(name)
        if "Levels" not in description or self.get_kind(name) is Kind.AGE:
            return False
        return has_only_levels(self.phenotypes.get_cells(name).dropna().tolist(), description)

    def list_default_features(self) -> list[str]:
        """Return the columns of the feature tables that are features unless an option says otherwise."""
        return [name for name in self.feature_headings if self.guesses[name].kind in FEATURE_KINDS]

    def find_site(self, excluded: set[str]) -> list[str]:
        """Return the columns, other than `excluded`, that together name the site."""
        standard_names = [
            name for name in self._list_filled(Kind.SITE, excluded) if get_column_key(name) in SITE_NAMES
        ]
        other_names = [
            name for name in self._list_complete(Kind.SITE, excluded) if self._has_few_levels(name)
        ]
        if names := standard_names or sorted(other_names, key=get_site_rank):
            return names[:1]
        fields = [name for name in SCANNER_FIELDS if name in self.sidecar_fields and name not in excluded]
        return [name for name in fields if self._has_few_levels(name) and self._count_levels(name) > 1]

    def find_age(self, excluded: set[str]) -> str | None:
        """Return the column, other than `excluded`, that has the age at the scan."""
        ages = self._list_filled(Kind.AGE, excluded)
        top_precedence = min(map(self.phenotypes.get_precedence, ages), default=None)
        ages = [name for name in ages if self.phenotypes.get_precedence(name) is top_precedence]
        if standard_names := [name for name in ages if get_column_key(name) == "age"]:
            return standard_names[0]
        ages = [name for name in ages if looks_numeric(self.phenotypes.get_cells(name))]
        at_scan = [name for name in ages if re.search("(?i)scan|mri", name)]
        ages = at_scan or ages
        numbers = pd.DataFrame(
            {
                name: self.phenotypes.get_cells(name).map(parse_number, "ignore").to_numpy(float)
                for name in ages
            }
        )
        if len(ages) > 1 and not (numbers.corr() > SAME_AGE_CORRELATION).all(axis=None):
            raise UsageError(
                f"The age at the scan could be {' or '.join(map(repr, ages))}. Name it in --confounds."
            )
        return str(numbers.count().idxmax()) if ages else None

    def find_sex(self, excluded: set[str]) -> str | None:
        """Return the column, other than `excluded`, that has the sex."""
        names_by_key = {get_column_key(name): name for name in self._list_filled(Kind.SEX, excluded)}
        names = [names_by_key[key] for key in SEX_NAMES if key in names_by_key] + self._list_complete(
            Kind.SEX, excluded
        )
        return next(iter(names), None)

    def find_head_size(self, excluded: set[str]) -> str | None:
        """Return the column, other than `excluded`, that has the intracranial volume."""
        names = [
            name
            for name in self._list_filled(Kind.HEAD_SIZE, excluded)
            if looks_numeric(self.phenotypes.get_cells(name))
        ]
        return max(
            names, key=lambda name: (name == ETIV, self.phenotypes.get_cells(name).count()), default=None
        )

    def find_families(self, excluded: set[str]) -> list[str]:
        """Return the columns, other than `excluded`, that have family IDs, and not just yes or no."""
        return [name for name in self._list_filled(Kind.FAMILY, excluded) if self._count_levels(name) > 2]

    def _add_column(self, table: str, heading: str, name: str) -> None:
        self.columns.append(InputColumn(table, heading, name))
        if name in self.guesses:
            return
        kind = classify_name(name)
        source = "name"
        if kind in (Kind.UNKNOWN, Kind.MEASURE) and (entry := self.phenotypes.get_description(name)):
            texts = (entry.get("LongName"), entry.get("Description"))
            kinds = (classify_description(text) for text in texts if isinstance(text, str))
            if described := next((kind for kind in kinds if kind is not Kind.UNKNOWN), None):
                kind = described
                source = "description"
        reason = "Its name is not recognized." if kind is Kind.UNKNOWN else f"By its {source}, it is {kind}."
        self.guesses[name] = Guess(kind, reason)

    def _add_features(self, features: FeatureTables) -> None:
        for table, heading in features.id_columns:
            self.id_names.append(self.phenotypes.find_column(heading) or heading)
            self._add_column(table, heading, self.id_names[-1])
        names = {heading: self.phenotypes.find_column(heading) or heading for heading in features.cells}
        for table, written_heading, heading in features.headings:
            self._add_column(table, written_heading, names[heading])
        numbers = _sample_numbers(features.cells)
        self.feature_headings = {names[heading]: heading for heading in numbers}
        for heading in features.cells.columns.difference(numbers.columns):
            if self.guesses[names[heading]].kind in FEATURE_KINDS:
                self.guesses[names[heading]] = Guess(Kind.UNKNOWN, "It does not hold numbers.")
        table_names = {names[heading]: table for heading, table in features.table_names.items()}
        self.guesses |= refine_guesses(
            numbers.rename(columns=names), self.guesses, table_names, len(features.cells)
        )

    def _guess_from_text(self, name: str) -> Guess | None:
        try:
            levels = self.phenotypes.get_cells(name).dropna().unique()
        except BadDataError:
            return None
        if not len(levels):
            return Guess(Kind.UNKNOWN, "It is empty.")
        if {normalize_sex(text) for text in levels} == {"M", "F"}:
            return Guess(Kind.SEX, "Its values are male and female.")
        if np.mean([is_date(text) for text in levels]) > 0.5:
            return Guess(Kind.TIME, "Its values are dates.")
        if np.mean([bool(SCANNER_VALUE.search(text)) for text in levels]) >= 0.5:
            return Guess(Kind.SITE, "Its values name scanners.")
        return None

    def _iterate_kind(self, kind: Kind, excluded: set[str]) -> Iterator[str]:
        for name, guess in self.guesses.items():
            if guess.kind is kind and name not in excluded and self.phenotypes.find_column(name):
                yield name

    def _list_filled(self, kind: Kind, excluded: set[str]) -> list[str]:
        """Return the columns of `kind` that have a value, unless they are incomplete and supplementary."""
        # A questionnaire that few have answered must not exclude the others from the cohort.
        complete = self._list_complete(kind, excluded)
        return [
            name
            for name in self._iterate_kind(kind, excluded)
            if self.phenotypes.get_cells(name).notna().any()
            if kind is Kind.FAMILY
            or name in complete
            or self.phenotypes.get_precedence(name) is not Precedence.SUPPLEMENTARY
        ]

    def _list_complete(self, kind: Kind, excluded: set[str]) -> list[str]:
        return [
            name
            for name in self._iterate_kind(kind, excluded)
            if self.phenotypes.get_cells(name).notna().mean() >= MIN_COMPLETENESS
        ]

    def _count_levels(self, name: str) -> int:
        return self.phenotypes.get_categories(name).nunique()

    def _has_few_levels(self, name: str) -> bool:
        return self._count_levels(name) <= len(self.phenotypes.scans) / 2


def _sample_numbers(cells: pd.DataFrame) -> pd.DataFrame:
    """Return the columns of `cells` that mostly hold numbers, for evenly spaced rows. Other cells are NaN."""
    row_count = np.clip(SAMPLE_CELL_COUNT // max(cells.shape[1], 1), *SAMPLE_ROW_RANGE)
    all_texts = cells.to_numpy(object)
    texts = all_texts[:: -(-len(cells) // row_count)].copy()
    for index in np.flatnonzero(pd.isna(texts).all(0)):
        filled = all_texts[pd.notna(all_texts[:, index]), index][: len(texts)]
        texts[: len(filled), index] = filled
    flat = pd.Series(texts.ravel())
    numbers = pd.to_numeric(flat, errors="coerce").astype(float)
    is_unparsed = flat.notna() & numbers.isna()
    numbers[is_unparsed] = (
        flat[is_unparsed].map({text: parse_number(text) for text in flat[is_unparsed].unique()}).astype(float)
    )
    values = numbers.where(np.isfinite(numbers)).to_numpy().reshape(texts.shape)
    is_numeric = pd.notna(values).sum(0) > pd.notna(texts).sum(0) / 2
    return pd.DataFrame(values[:, is_numeric], columns=cells.columns[is_numeric])
