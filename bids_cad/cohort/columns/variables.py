"""Give the columns their roles from the options and the defaults, and read the confounds for each scan."""

import dataclasses
from dataclasses import dataclass

import pandas as pd

from bids_cad.cohort.columns.assignments import assign_chosen_roles, assign_features, assign_trained_features
from bids_cad.cohort.columns.catalog import SIDECARS, ColumnCatalog
from bids_cad.cohort.columns.chooser import ChosenColumns, choose_columns
from bids_cad.cohort.columns.confounds import read_confound, read_site
from bids_cad.cohort.columns.diagnosis import Diagnosis
from bids_cad.cohort.columns.names import ACQUISITION_COLUMNS, ETIV
from bids_cad.cohort.columns.patterns import check_patterns, match_patterns, select_features
from bids_cad.cohort.columns.roles import Roles
from bids_cad.cohort.columns.targets import TARGET_READERS
from bids_cad.cohort.columns.vocabulary import Kind
from bids_cad.cohort.phenotypes.where import Condition
from bids_cad.cohort.sources import Sources
from bids_cad.cohort.tables.ages import check_ages
from bids_cad.cohort.tables.reader import get_column_key
from bids_cad.config import CohortConfig
from bids_cad.design_matrix import SITE, is_continuous
from bids_cad.errors import BadDataError, UsageError
from bids_cad.tasks import BINARY, PredictionTask

ORIGIN = "preprocessing"
FAMILY = "family_id"
DECLARED_FAMILY = "declared_family_id"
# The other columns of cohort.tsv.
RESERVED = {
    "participant_id",
    "session_id",
    "scan",
    "label",
    "included",
    "reason",
    "counted",
    "exclusion",
    "unused_scans",
    ORIGIN,
    FAMILY,
    DECLARED_FAMILY,
}


@dataclass(frozen=True)
class Variables:
    """The values of the columns that the analysis uses. Each series and frame has a row for each scan."""

    columns: CohortConfig
    """With every default filled in."""
    diagnosis: pd.Series
    """The target column, as text, or as numbers for a regression."""
    label: pd.Series
    """The index of the class, with 1 for a case and 0 for a control, or the number. NaN if there is none."""
    task: PredictionTask
    confounds: pd.DataFrame
    """The site and the other confounds. eTIV is absent if it is to be measured on the scans."""
    matching: pd.DataFrame
    """The same, for the columns of --match."""
    clinical: pd.DataFrame
    """The columns of --clinical."""
    families: pd.DataFrame
    """A text column for each source of family IDs."""
    inclusion_mask: pd.Series
    """Whether each scan meets --where, or NA if it lacks a value that the condition needs."""
    catalog: ColumnCatalog
    roles: Roles
    """Before the confound screen, which needs the features' values."""
    feature_headings: list[str]
    """The columns of the feature tables that are features."""
    head_size: str | None
    """Which of the confounds or matched columns is the head size."""
    head_size_is_optional: bool
    """The head size is only a default confound, so it is dropped if no scan has one."""
    needs_label: bool
    """A scan without a label is excluded. A saved model needs none."""


def read_variables(
    sources: Sources,
    requested: CohortConfig,
    measures_etiv: bool = True,
    matches_by_default: bool = False,
    trained: CohortConfig | None = None,
    trained_task: PredictionTask = BINARY,
) -> Variables:
    """Choose the columns of `sources` for the analysis, and read their values.

    Args:
        sources: The scans and the tables.
        requested: The user's options.
        measures_etiv: Whether the features come with a measured eTIV.
        matches_by_default: Without --match, match controls on age and sex, as far as those columns exist.
        trained: The columns of a saved model, which are then the defaults.
        trained_task: That model's task.
    """
    phenotypes = sources.phenotypes
    catalog = ColumnCatalog(phenotypes, sources.features)
    condition = Condition(requested.where, phenotypes) if requested.where else None
    inclusion_mask = condition.is_met if condition else pd.Series(True, range(len(phenotypes.scans)))
    if trained:
        diagnosis = TARGET_READERS[trained_task.name].read_trained(catalog, requested, trained, trained_task)
    else:
        diagnosis = TARGET_READERS[requested.task].read(
            catalog, requested, inclusion_mask.fillna(False).astype(bool)
        )
    # Any other column of the age would be the target again.
    predicts_age = is_continuous(diagnosis.values) and catalog.get_kind(diagnosis.target) is Kind.AGE
    chosen = choose_columns(
        catalog, diagnosis.target, requested, trained, measures_etiv, matches_by_default, predicts_age
    )
    values = _read_confound_values(catalog, chosen, requested, trained)

    roles = assign_chosen_roles(catalog, chosen, requested, is_trained=trained is not None)
    feature_headings: list[str] = []
    if sources.features and trained:
        roles, feature_headings = assign_trained_features(roles, catalog, sources.features, trained)
    elif sources.features:
        where_names = condition.columns if condition else []
        roles, feature_headings = assign_features(
            roles, catalog, sources.features, chosen, requested, where_names
        )

    columns = _fill_defaults(requested, diagnosis, chosen)
    return Variables(
        columns=columns,
        diagnosis=diagnosis.values,
        label=diagnosis.labels,
        task=diagnosis.task,
        confounds=values.filter([SITE, *chosen.confounds]),
        matching=values.filter(columns.match),
        clinical=values.filter(columns.clinical),
        families=pd.DataFrame(
            {name: phenotypes.get_categories(name) for name in chosen.families}, values.index
        ),
        inclusion_mask=inclusion_mask,
        catalog=catalog,
        roles=roles,
        feature_headings=feature_headings,
        head_size=_find_head_size(catalog, chosen),
        head_size_is_optional=requested.confounds is None and not trained and ETIV not in chosen.match,
        needs_label=not trained,
    )


def _read_confound_values(
    catalog: ColumnCatalog, chosen: ChosenColumns, requested: CohortConfig, trained: CohortConfig | None
) -> pd.DataFrame:
    """Return the site, the confounds, and the matched and clinical columns, without any measured eTIV."""
    phenotypes = catalog.phenotypes
    values = pd.DataFrame(index=range(len(phenotypes.scans)))
    if chosen.sites:
        values[SITE] = read_site(catalog, chosen.sites, keeps_unknown=requested.site is None)
    # A saved model has already decided which of its confounds are numbers. Other columns' values decide.
    is_categorical = dict.fromkeys((trained and trained.confounds) or (), False)
    is_categorical |= dict.fromkeys([*chosen.sites, *chosen.categorical], True)
    for name in dict.fromkeys([*chosen.confounds, *chosen.match, *chosen.clinical]):
        if get_column_key(name) in RESERVED or name == SITE:
            raise UsageError(
                f"A confound cannot be called {name!r}, which the outputs use. Rename the column."
            )
        if name == ETIV and not phenotypes.find_column(name):
            continue
        participant_ids = phenotypes.get_cells(name).index
        try:
            values[name] = read_confound(
                catalog, name, is_categorical.get(name), keeps_unknown=requested.confounds is None
            )
            if catalog.get_kind(name) is Kind.AGE and is_continuous(values[name]):
                check_ages(values[name].set_axis(participant_ids), values.get(SITE))
        except BadDataError as error:
            tables = ", ".join(
                dict.fromkeys(column.table for column in catalog.columns if column.name == name)
            )
            raise BadDataError(f"{tables or SIDECARS}: {error}") from None
    return values


def _fill_defaults(requested: CohortConfig, diagnosis: Diagnosis, chosen: ChosenColumns) -> CohortConfig:
    return dataclasses.replace(
        requested,
        target=diagnosis.target,
        task=diagnosis.task.name,
        control=tuple(diagnosis.control_levels),
        case=tuple(diagnosis.case_levels),
        site=tuple(chosen.sites),
        confounds=tuple(chosen.confounds),
        match=(*chosen.match, *chosen.site_match),
        categorical=tuple(chosen.categorical),
        clinical=tuple(chosen.clinical),
    )


def _find_head_size(catalog: ColumnCatalog, chosen: ChosenColumns) -> str | None:
    for name in (*chosen.confounds, *chosen.match):
        if catalog.get_kind(name) is Kind.HEAD_SIZE and name not in chosen.categorical:
            return name
    return None


def select_measured_features(volumes: pd.DataFrame, variables: Variables) -> pd.DataFrame:
    """Return the features among `volumes`, the atlas's or FreeSurfer's measures. eTIV is never one."""
    columns = variables.columns
    available = [name for name in volumes if name != ETIV]
    if available:
        check_patterns("--feature-columns", columns.feature_columns, available)
        check_patterns(
            "--ignore-columns",
            columns.ignore_columns,
            [*volumes, *variables.catalog.guesses, *ACQUISITION_COLUMNS.values()],
        )
    ignored = match_patterns(columns.ignore_columns, available)
    selected = select_features(available, available, columns.feature_columns, ignored)
    if available and not selected:
        raise UsageError("--ignore-columns leaves no feature.")
    return volumes[selected]
