"""Assign the roles that follow from the options and the defaults, and select the feature columns."""

from collections.abc import Iterable

from bids_cad.cohort.columns.catalog import ColumnCatalog
from bids_cad.cohort.columns.chooser import ChosenColumns
from bids_cad.cohort.columns.names import ACQUISITION_COLUMNS
from bids_cad.cohort.columns.patterns import check_patterns, match_keys, match_patterns, select_features
from bids_cad.cohort.columns.roles import Assignment, Role, Roles, assign_role
from bids_cad.cohort.tables.features import FeatureTables
from bids_cad.config import CohortConfig
from bids_cad.errors import BadDataError

TRAINED_REASON = "The model was trained with it."


def assign_chosen_roles(
    catalog: ColumnCatalog, chosen: ChosenColumns, requested: CohortConfig, is_trained: bool
) -> Roles:
    """Return the roles of the `chosen` columns and the ID columns.

    The reason cites the option in `requested`, or else the saved model if `is_trained`, or else the guess.
    """
    assignments = assign_role(chosen.ignored, Role.IGNORED, "--ignore-columns names it.")
    default_reason = TRAINED_REASON if is_trained else None
    for names, role, option, option_value in (
        (chosen.clinical, Role.CLINICAL, "--clinical", requested.clinical),
        (chosen.families, Role.FAMILY, "--family", requested.family),
        (chosen.confounds, Role.CONFOUND, "--confounds", requested.confounds),
        (chosen.sites, Role.SITE, "--site", requested.site),
    ):
        reason = f"{option} names it." if option_value else default_reason
        assignments |= {
            name: Assignment(role, reason or catalog.guesses[name].reason)
            for name in names
            if name in catalog.guesses
        }
    assignments |= assign_role(catalog.id_names, Role.ID, "It has the participants' IDs.")
    target_reason = "--target names it." if requested.target else "By its name, it is the diagnosis."
    assignments[chosen.target] = Assignment(Role.TARGET, target_reason)
    return Roles(catalog.columns, catalog.guesses, assignments)


def assign_trained_features(
    roles: Roles, catalog: ColumnCatalog, tables: FeatureTables, trained: CohortConfig
) -> tuple[Roles, list[str]]:
    """Return `roles` with the features of a saved model, `trained`, and their headings in `tables`."""
    required_headings = match_keys(trained.feature_columns, tables.cells.columns)
    headings = [heading for heading in tables.cells if heading in required_headings]
    names = [catalog.phenotypes.find_column(heading) or heading for heading in headings]
    return roles.assign(assign_role(names, Role.FEATURE, TRAINED_REASON)), headings


def assign_features(
    roles: Roles,
    catalog: ColumnCatalog,
    tables: FeatureTables,
    chosen: ChosenColumns,
    requested: CohortConfig,
    where_names: Iterable[str],
) -> tuple[Roles, list[str]]:
    """Return `roles` with the features of a new model, and their headings in `tables`.

    A column that has another role is never a feature. One that --match, --categorical or --where
    (`where_names`) reads is a feature only if --feature-columns names it.
    """
    used_names = roles.assignments.keys() - chosen.ignored
    available = [name for name in catalog.feature_headings if name not in used_names]
    check_patterns("--feature-columns", requested.feature_columns, available)
    check_patterns(
        "--ignore-columns", requested.ignore_columns, [*catalog.guesses, *ACQUISITION_COLUMNS.values()]
    )
    options_by_name = (
        dict.fromkeys(chosen.match, "--match")
        | dict.fromkeys(chosen.categorical, "--categorical")
        | dict.fromkeys(where_names, "--where")
    )
    defaults = set(catalog.list_default_features()) - used_names
    selected = select_features(
        defaults.difference(options_by_name), available, requested.feature_columns, chosen.ignored
    )
    if not selected:
        raise BadDataError(
            f"{tables.id_columns[0][0]} has no column of numbers that can be a feature. "
            "If a column was misjudged, name it in --feature-columns."
        )

    assignments = assign_role(defaults - chosen.ignored, Role.IGNORED, "--feature-columns does not name it.")
    for name in defaults.intersection(options_by_name):
        assignments[name] = Assignment(Role.IGNORED, f"{options_by_name[name]} uses it.")
    named = match_patterns(requested.feature_columns, selected)
    for name in selected:
        reason = "--feature-columns names it." if name in named else catalog.guesses[name].reason
        assignments[name] = Assignment(Role.FEATURE, reason)
    return roles.assign(assignments), [catalog.feature_headings[name] for name in selected]
