"""Build the cohort from the final selection of scans: its features, confounds, families and cohort.tsv."""

import logging
from collections import defaultdict
from dataclasses import replace

import pandas as pd

from bids_cad.cohort.cohort import Cohort
from bids_cad.cohort.columns.feature_columns import find_copies
from bids_cad.cohort.columns.names import ACQUISITION_COLUMNS, ETIV
from bids_cad.cohort.columns.roles import Assignment, Role, Roles
from bids_cad.cohort.columns.variables import DECLARED_FAMILY, FAMILY, ORIGIN, select_measured_features
from bids_cad.cohort.families import assign_families, select_declared_ids
from bids_cad.cohort.screen.policy import Screening, screen_columns
from bids_cad.cohort.selection import ScanSelection
from bids_cad.cohort.statuses import Exclusion, ExclusionKind
from bids_cad.cohort.tables.descriptions import get_levels
from bids_cad.cohort.tables.participants import format_participant_id
from bids_cad.cohort.tables.values import get_level_key, is_number
from bids_cad.config import CohortConfig
from bids_cad.derivatives.dataset import is_simulated
from bids_cad.derivatives.scan import ScanFiles
from bids_cad.design_matrix import SITE, is_continuous
from bids_cad.errors import BadDataError
from bids_cad.size_limits import check_confound_levels

log = logging.getLogger(__name__)
# A longer entry in `Levels` is a description, and no name.
MAX_CLASS_NAME_LENGTH = 60


def build_cohort(selection: ScanSelection) -> Cohort:
    """Return the cohort of `selection`, which must have no `required_scans` left.

    The unused columns are screened for confounds and family IDs, unless a scan is still pending.
    """
    settings = selection.inputs.settings
    selection = _add_origin_confound(selection)
    check_confound_levels(selection.confounds.loc[selection.included_rows])
    features, roles = _select_features(selection)
    pending_count = sum(selection.features[row].is_pending for row in selection.included_rows)
    screening = Screening() if pending_count else _screen_unused_columns(selection, features)
    selection = _add_screened_confounds(selection, screening)
    check_confound_levels(selection.confounds.loc[selection.included_rows])

    rows = selection.included_rows
    results = [selection.features[row] for row in rows]
    scans = [selection.inputs.sources.scans[row] for row in rows]
    features = features.loc[rows].reset_index(drop=True)
    if not pending_count and (missing_count := features.isna().sum().sum()):
        log.info(
            "%d cells of the features are missing. Each model imputes them from its own training set.",
            missing_count,
        )
    declared_families = selection.inputs.variables.families.assign(**screening.families).loc[rows]
    family_ids = assign_families(declared_families, features, selection.confounds.loc[rows])
    return Cohort(
        columns=_build_cohort_config(selection, screening),
        task=selection.inputs.variables.task,
        table=_build_cohort_table(selection, family_ids),
        exclusions={
            index: selection.exclusions[row]
            for index, row in enumerate(selection.participant_rows)
            if row in selection.exclusions
        },
        scans=scans,
        files=[
            ScanFiles(settings.output_dir, scan.path)
            for scan in scans
            if settings.analysis_config.needs_scans
        ],
        features=features,
        quality=pd.DataFrame([result.quality for result in results]),
        scores=pd.DataFrame([result.scores for result in results]),
        clinical=selection.inputs.variables.clinical.loc[rows].reset_index(drop=True),
        class_names=_read_class_names(selection),
        pending_count=pending_count,
        origins=["; ".join(result.origins) for result in results if result.origins],
        is_simulated=is_simulated(settings.bids_dir),
        roles=roles.add_columns(screening.measured_columns).assign(screening.assignments).to_frame(),
        omitted=pd.DataFrame(screening.omitted, rows).reset_index(drop=True),
        suspects=pd.DataFrame(screening.suspects, rows).reset_index(drop=True),
    )


def _read_class_names(selection: ScanSelection) -> dict[str, str]:
    columns = selection.inputs.variables.columns
    levels = get_levels(selection.inputs.sources.phenotypes.get_description(str(columns.target)))
    names = {code: levels.get(get_level_key(code), "") for code in (*columns.control, *columns.case)}
    return {
        code: name
        for code, name in names.items()
        if is_number(code) and 0 < len(name) <= MAX_CLASS_NAME_LENGTH
    }


def _add_origin_confound(selection: ScanSelection) -> ScanSelection:
    """Add the processing pipeline as a confound if it varies: two pipelines differ as two scanners do."""
    origins = pd.Series(
        {row: "; ".join(selection.features[row].origins) or None for row in selection.included_rows},
        dtype=object,
    )
    if origins.nunique() <= 1 or origins.hasnans:
        return selection
    log.warning("The scans were not all processed alike, so %s is a confound too.", ORIGIN)
    return replace(selection, confounds=selection.confounds.assign(**{ORIGIN: origins}))


def _select_features(selection: ScanSelection) -> tuple[pd.DataFrame, Roles]:
    """Return the features of the included scans, by row, and the roles with any copied column ignored."""
    variables = selection.inputs.variables
    rows = selection.included_rows
    features = pd.DataFrame([selection.features[row].volumes for row in rows], rows)
    if not variables.feature_headings:
        return select_measured_features(features, variables), variables.roles
    if selection.inputs.rules.keeps_all_features or features.columns.empty:
        return features, variables.roles
    phenotypes = selection.inputs.sources.phenotypes
    subjects = pd.Series([scan.subject for scan in phenotypes.scans])
    originals = pd.concat([variables.diagnosis.rename(variables.columns.target), selection.confounds], axis=1)
    originals["the ID"] = pd.to_numeric(subjects, errors="coerce")
    copies = find_copies(features, originals.loc[rows])
    if len(copies) == features.shape[1]:
        raise BadDataError("The feature tables hold nothing but copies of the diagnosis and the confounds.")
    assignments = {}
    for heading, original_name in copies.items():
        log.warning("The column %s only repeats %s, so it is not a feature.", heading, original_name)
        name = phenotypes.find_column(heading) or heading
        assignments[name] = Assignment(Role.IGNORED, f"It only repeats {original_name}.")
    return features.drop(columns=list(copies)), variables.roles.assign(assignments)


def _screen_unused_columns(selection: ScanSelection, features: pd.DataFrame) -> Screening:
    inputs = selection.inputs
    rows = selection.included_rows
    results = [selection.features[row] for row in rows]
    if inputs.sources.scores is not None:
        scores = pd.DataFrame([result.scores for result in results], rows)
        features = features.join(scores.add_prefix("the score "))
    return screen_columns(
        inputs.variables,
        features,
        selection.confounds.loc[rows],
        measured_etiv=pd.Series([result.volumes.get(ETIV) for result in results], rows, float),
        acquisition=pd.DataFrame([result.quality for result in results], rows).rename(
            columns=ACQUISITION_COLUMNS
        ),
        can_add_confounds=inputs.rules.adds_confounds and inputs.settings.columns.confounds is None,
        can_add_site=inputs.settings.columns.site is None,
    )


def _add_screened_confounds(selection: ScanSelection, screening: Screening) -> ScanSelection:
    """Add the confounds and site columns of `screening`, and exclude the participants who lack a value."""
    exclusions = dict(selection.exclusions)
    for name, values in (screening.site_parts | screening.confounds).items():
        exclusion = Exclusion(ExclusionKind.MISSING_CONFOUND, f"No value for {name}.")
        exclusions |= dict.fromkeys(values.index[values.isna()], exclusion)
    confounds = selection.confounds.copy()
    for name, values in screening.confounds.items():
        confounds[name] = values
    for values in screening.site_parts.values():
        sites = confounds.get(SITE)
        confounds[SITE] = values if sites is None else (sites + "/" + values).fillna(sites)
    included_rows = [row for row in selection.included_rows if row not in exclusions]
    return replace(selection, exclusions=exclusions, confounds=confounds, included_rows=included_rows)


def _build_cohort_config(selection: ScanSelection, screening: Screening) -> CohortConfig:
    """Return the column options with the screen's findings, and without any confound that has no values."""
    columns = selection.inputs.variables.columns
    confound_names = [*(columns.confounds or ()), *screening.confounds, ORIGIN]
    categorical_names = [name for name, values in screening.confounds.items() if not is_continuous(values)]
    return replace(
        columns,
        site=(*(columns.site or ()), *screening.site_parts),
        confounds=tuple(name for name in confound_names if name in selection.confounds),
        categorical=(*columns.categorical, *categorical_names),
    )


def _build_cohort_table(selection: ScanSelection, family_ids: pd.Series) -> pd.DataFrame:
    """Return a row for each participant with a scan, then one for each other ID that was selected."""
    table = _build_scanned_rows(selection, family_ids)
    if exclusions := _find_unscanned_exclusions(selection):
        unscanned = table.iloc[:0].reindex(range(len(table), len(table) + len(exclusions)))
        unscanned = unscanned.assign(
            participant_id=list(map(format_participant_id, exclusions)),
            included=False,
            reason=[exclusion.reason for exclusion in exclusions.values()],
            exclusion=[exclusion.kind.name.lower() for exclusion in exclusions.values()],
        )
        table = pd.concat([table, unscanned])
    families = selection.inputs.variables.families
    if len(families.columns):
        # A declared ID links relatives across runs, such as a training participant and a new one.
        declared_ids = select_declared_ids(families.loc[selection.included_rows])
        table[DECLARED_FAMILY] = declared_ids.set_axis(table.index[table["included"]])
    return table


def _build_scanned_rows(selection: ScanSelection, family_ids: pd.Series) -> pd.DataFrame:
    sources = selection.inputs.sources
    variables = selection.inputs.variables
    rows = selection.participant_rows
    scans = [sources.scans[row] for row in rows]
    full_labels = (
        {} if selection.inputs.settings.analysis_config.needs_scans else sources.phenotypes.full_labels
    )
    columns = {
        "participant_id": [
            format_participant_id(full_labels.get(scan.subject, scan.subject)) for scan in scans
        ],
        "session_id": [scan.session and f"ses-{scan.session}" for scan in scans],
        "label": variables.label.convert_dtypes(),
        SITE: None,
        **selection.confounds,
        FAMILY: family_ids,
        "included": [row not in selection.exclusions for row in rows],
        "reason": [selection.exclusions[row].reason if row in selection.exclusions else None for row in rows],
        "scan": [None if scan.is_row else scan.path.as_posix() for scan in scans],
    }
    columns["exclusion"] = [
        selection.exclusions[row].kind.name.lower() if row in selection.exclusions else None for row in rows
    ]
    if any(len(candidates) > 1 for candidates in selection.candidate_rows):
        columns["unused_scans"] = [
            ", ".join(sources.scans[other].path.name for other in candidates if other != row) or None
            for row, candidates in zip(rows, selection.candidate_rows, strict=True)
        ]
    if sources.enhanced:
        columns["enhanced_scans"] = _list_enhanced_scans(selection)
    return pd.DataFrame(columns, rows).reset_index(drop=True)


def _list_enhanced_scans(selection: ScanSelection) -> list[str | None]:
    """Return the paths of each participant's contrast-enhanced scans, joined by commas, or None."""
    sources = selection.inputs.sources
    participant_keys = sources.phenotypes.list_participant_keys()
    paths = defaultdict(list)
    for participant_key, scan in zip(participant_keys, sources.scans, strict=True):
        if scan in sources.enhanced:
            paths[participant_key].append(scan.path.as_posix())
    return [", ".join(paths[participant_keys[row]]) or None for row in selection.participant_rows]


def _find_unscanned_exclusions(selection: ScanSelection) -> dict[str, Exclusion]:
    """Return the exclusion of each subject label that has no scan in `participant_rows`."""
    sources = selection.inputs.sources
    row_counts = sources.phenotypes.subjects
    participant_keys = sources.phenotypes.list_participant_keys()
    selected_subjects = {
        participant_keys[row]: sources.scans[row].subject for row in selection.participant_rows
    }
    # Where the IDs name scans, one participant can have several of them.
    aliases = {
        scan.subject: selected_subjects[participant_key]
        for scan, participant_key in zip(sources.scans, participant_keys, strict=True)
    }
    requested_subjects = set(selection.inputs.settings.selection.participants or row_counts)
    exclusions = {}
    for subject in sorted(requested_subjects.difference(selected_subjects.values())):
        if subject in aliases:
            reason = f"The same person as {format_participant_id(aliases[subject])}."
            exclusions[subject] = Exclusion(ExclusionKind.SAME_PERSON, reason)
        else:
            note = f" {row_counts[subject]} rows have this ID." if row_counts[subject] > 1 else ""
            exclusions[subject] = Exclusion(ExclusionKind.NO_SCAN, sources.missing_reason + note)
    return exclusions
