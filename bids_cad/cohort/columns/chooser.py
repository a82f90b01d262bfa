"""Choose the site, confound, matching and family columns, from the options or else by default."""

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass

from bids_cad.cohort.columns.catalog import ColumnCatalog
from bids_cad.cohort.columns.names import ETIV
from bids_cad.cohort.columns.patterns import match_keys, match_names, match_patterns
from bids_cad.cohort.columns.vocabulary import Kind, classify_name
from bids_cad.cohort.tables.reader import get_column_key
from bids_cad.config import CohortConfig
from bids_cad.design_matrix import SITE
from bids_cad.errors import UsageError


@dataclass(frozen=True)
class ChosenColumns:
    """The names of the columns that the options and the defaults select, as the tables spell them."""

    target: str
    ignored: set[str]
    sites: list[str]
    confounds: list[str]
    match: list[str]
    """The columns of --match, other than `site_match`."""
    site_match: list[str]
    """`SITE`, if --match names it. It stands for the combination of `sites`, and is not itself a column."""
    families: list[str]
    categorical: list[str]
    clinical: list[str]


def choose_columns(
    catalog: ColumnCatalog,
    target: str,
    requested: CohortConfig,
    trained: CohortConfig | None,
    measures_etiv: bool,
    matches_by_default: bool,
    predicts_age: bool,
) -> ChosenColumns:
    """Return the columns of `catalog` for each option in `requested`. With `predicts_age`, no age is a
    default.

    See `read_variables` for the rest.
    """
    phenotypes = catalog.phenotypes
    ignored = match_patterns(requested.ignore_columns, [*catalog.guesses, *([ETIV] if measures_etiv else [])])
    # A saved model's features are names, and never globs.
    match_features = match_keys if trained else match_names
    named_features = match_features((trained or requested).feature_columns, catalog.feature_headings)
    ages = [name for name, guess in catalog.guesses.items() if predicts_age and guess.kind is Kind.AGE]
    chooser = _ColumnChooser(catalog, {target, *ages, *ignored, *named_features}, measures_etiv)
    config = chooser.apply_trained(requested, trained) if trained else requested

    sites = chooser.choose_site(config.site)
    confounds = [name for name in chooser.choose_confounds(config.confounds) if name not in sites]
    site_aliases = [name for name in config.match if sites and get_column_key(name) == SITE]
    match = chooser.resolve_names([name for name in config.match if name not in site_aliases], "--match")
    if matches_by_default and not config.match:
        match = chooser.choose_age_and_sex(confounds)
    families = chooser.choose_families(config.family, {*sites, *confounds})
    if target in (*sites, *confounds, *match, *families):
        raise UsageError(
            f"{target!r} is the target, so it cannot also be the site, the family, a confound or matched on."
        )
    categorical = [phenotypes.require_column(name, "--categorical") for name in config.categorical]
    site_match = [SITE for _ in site_aliases]
    clinical = [
        phenotypes.require_column(name, "--clinical")
        for name in chooser.resolve_names(config.clinical, "--clinical")
    ]
    if unfit := [name for name in clinical if name in (target, *sites, *families)]:
        raise UsageError(f"--clinical: {unfit[0]!r} is the target, the site or the family, and no predictor.")
    return ChosenColumns(
        target, ignored, sites, confounds, match, site_match, families, categorical, clinical
    )


@dataclass(frozen=True)
class _ColumnChooser:
    """Finds the columns that an option names, or else the defaults, which are never among `excluded`."""

    catalog: ColumnCatalog
    excluded: set[str]
    measures_etiv: bool

    def apply_trained(self, requested: CohortConfig, trained: CohortConfig) -> CohortConfig:
        """Return `requested` with a saved model's columns, `trained`, as its defaults."""
        find_column = self.catalog.phenotypes.find_column_or_field
        has_sites = trained.site and all(map(find_column, trained.site))
        return dataclasses.replace(
            requested,
            site=trained.site if has_sites and requested.site is None else requested.site,
            confounds=trained.confounds if requested.confounds is None else requested.confounds,
            categorical=(*requested.categorical, *filter(find_column, trained.categorical)),
        )

    def choose_site(self, names: Iterable[str] | None) -> list[str]:
        """Return the columns for --site, or the default ones if `names` is None."""
        if names is None:
            return self.catalog.find_site(self.excluded)
        return [self.catalog.phenotypes.require_column(name, "--site") for name in names]

    def choose_confounds(self, names: Iterable[str] | None) -> list[str]:
        """Return the columns for --confounds, or the age, the sex and the head size if `names` is None."""
        if names is not None:
            return self.resolve_names(names, "--confounds")
        head_size = (
            self._get_etiv_name() if self.measures_etiv else self.catalog.find_head_size(self.excluded)
        )
        defaults = self.choose_age_and_sex([])
        return [*defaults, head_size] if head_size and head_size not in self.excluded else defaults

    def choose_age_and_sex(self, confounds: list[str]) -> list[str]:
        """Return the age and sex columns that exist. An age among `confounds` is preferred."""
        ages = [name for name in confounds if self.catalog.get_kind(name) is Kind.AGE]
        age = ages[0] if ages else self.catalog.find_age(self.excluded)
        return [name for name in (age, self.catalog.find_sex(self.excluded)) if name]

    def choose_families(self, name: str | None, used_names: set[str]) -> list[str]:
        """Return the column for --family, or without `name`, the family columns not among `used_names`."""
        if name:
            return [self.catalog.phenotypes.require_column(name, "--family")]
        return self.catalog.find_families(self.excluded | used_names)

    def resolve_names(self, names: Iterable[str], option: str) -> list[str]:
        """Return the distinct columns that `names` refer to. An error message cites `option`."""
        return list(dict.fromkeys(self._resolve_name(name, option) for name in names))

    def _resolve_name(self, name: str, option: str) -> str:
        """Return the column `name`. Any name for the age, the sex or the head size finds that column."""
        catalog = self.catalog
        if get_column_key(name) == get_column_key(ETIV) and self.measures_etiv:
            return self._get_etiv_name()
        if catalog.phenotypes.find_column(name):
            return catalog.phenotypes.require_column(name, option)
        finders = {
            Kind.AGE: catalog.find_age,
            Kind.SEX: catalog.find_sex,
            Kind.HEAD_SIZE: catalog.find_head_size,
        }
        kind = classify_name(name)
        if kind in finders and (synonym := finders[kind](set())):
            return synonym
        if kind is Kind.HEAD_SIZE:
            raise UsageError(
                f"{option}: no table has a column {name}. To measure eTIV, use --features atlas."
            )
        return catalog.phenotypes.require_column(name, option)

    def _get_etiv_name(self) -> str:
        """Return a table's eTIV column, which replaces the measured value, or else `ETIV`."""
        return self.catalog.phenotypes.find_column(ETIV) or ETIV
