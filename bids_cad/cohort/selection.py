"""Select one scan for each participant, and record why any other cannot be used.

A participant's scan is the earliest that has a label and all confounds, meets --where and passes quality
control. Selection processes no scan and reads no features. It lists the scans that it requires, and the
caller supplies their results, so a later session or an unmatched control is never processed:

    selection = select_scans(inputs)
    while selection.required_scans:
        selection = update_selection(selection, results_by_scan)
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd

from bids_cad.cohort.columns.names import ETIV
from bids_cad.cohort.feature_loader import ScanFeatures
from bids_cad.cohort.head_size import BRAIN_VOLUME_NAMES, find_invalid_head_sizes
from bids_cad.cohort.inputs import CohortInputs
from bids_cad.cohort.matching import match_controls
from bids_cad.cohort.scan_order import list_candidate_rows
from bids_cad.cohort.scans.discovery import Scan
from bids_cad.cohort.statuses import Exclusion, ExclusionKind
from bids_cad.cohort.tables.participants import format_participant_id
from bids_cad.errors import BadDataError

# One for each fold.
MIN_CLASS_SIZE = 5
MAX_LISTED_REASONS = 5
ENHANCED_EXCLUSION = Exclusion(ExclusionKind.CONTRAST_ENHANCED, "The scan is contrast-enhanced.")


@dataclass(frozen=True)
class ScanSelection:
    """The selection, given the results known so far. A row is an index into `inputs.sources.scans`."""

    inputs: CohortInputs
    candidate_rows: list[list[int]]
    """Each participant's scans, in the order in which they are tried."""
    exclusions: dict[int, Exclusion]
    """By row, for each scan that cannot be used."""
    confounds: pd.DataFrame
    """For every scan. It gains the measured eTIV, if that is a confound."""
    matching: pd.DataFrame
    """The same, for the columns of --match."""
    features: dict[int, ScanFeatures] = field(default_factory=dict)
    """By row, for each scan that has been read."""
    participant_rows: list[int] = field(default_factory=list)
    """One scan for each participant, whether included or not."""
    included_rows: list[int] = field(default_factory=list)
    """The `participant_rows` that are included."""

    @property
    def required_rows(self) -> list[int]:
        """The included rows whose results are unknown. The selection is final once there are none."""
        return [row for row in self.included_rows if row not in self.features]

    @property
    def required_scans(self) -> list[Scan]:
        """The scans of `required_rows`."""
        return [self.inputs.sources.scans[row] for row in self.required_rows]


def select_scans(inputs: CohortInputs) -> ScanSelection:
    """Return the selection that the tables alone give. Raise BadDataError if a class is too small."""
    variables = inputs.variables
    exclusions = _find_table_exclusions(inputs)
    candidate_rows = list_candidate_rows(inputs.sources.phenotypes, variables)
    return _reselect(
        ScanSelection(inputs, candidate_rows, exclusions, variables.confounds, variables.matching)
    )


def update_selection(
    selection: ScanSelection, results: Mapping[Scan, ScanFeatures | Exclusion]
) -> ScanSelection:
    """Return the selection that follows from `results`, which must cover `selection.required_scans`.

    An excluded scan is replaced by the participant's next scan, or by the next best matched control.
    Raise BadDataError if a class becomes too small.
    """
    features = dict(selection.features)
    exclusions = dict(selection.exclusions)
    for row, scan in zip(selection.required_rows, selection.required_scans, strict=True):
        result = results[scan]
        if isinstance(result, Exclusion):
            exclusions[row] = result
        else:
            features[row] = result
    return _reselect(replace(selection, features=features, exclusions=exclusions))


def _find_table_exclusions(inputs: CohortInputs) -> dict[int, Exclusion]:
    """Return the exclusions that are known before any scan is processed, by row."""
    is_missing = pd.concat([inputs.variables.confounds, inputs.variables.matching], axis=1).isna()
    scan_exclusions = inputs.overrides | dict.fromkeys(inputs.sources.enhanced, ENHANCED_EXCLUSION)
    exclusions = {}
    for row, (scan, missing_mask) in enumerate(zip(inputs.sources.scans, is_missing.to_numpy(), strict=True)):
        missing_names = list(dict.fromkeys(is_missing.columns[missing_mask])) if missing_mask.any() else []
        if exclusion := _find_phenotype_exclusion(inputs, row, missing_names) or scan_exclusions.get(scan):
            exclusions[row] = exclusion
    return exclusions


def _find_phenotype_exclusion(inputs: CohortInputs, row: int, missing_names: list[str]) -> Exclusion | None:
    variables = inputs.variables
    columns = variables.columns
    if variables.needs_label and pd.isna(variables.diagnosis[row]):
        reason = inputs.sources.phenotypes.get_missing_reason(row) or f"No value for {columns.target}."
        return Exclusion(ExclusionKind.NO_LABEL, reason)
    if variables.needs_label and math.isnan(variables.label[row]):
        reason = f"{variables.task.unlabelled_reason}: {columns.target} is {variables.diagnosis[row]}."
        return Exclusion(ExclusionKind.NO_LABEL, reason)
    if variables.inclusion_mask[row] is pd.NA:
        return Exclusion(ExclusionKind.WHERE_CONDITION, f"Lacks a value that --where needs: {columns.where}.")
    if not variables.inclusion_mask[row]:
        return Exclusion(ExclusionKind.WHERE_CONDITION, f"Does not meet --where: {columns.where}.")
    if missing_names:
        return Exclusion(ExclusionKind.MISSING_CONFOUND, f"No value for {', '.join(missing_names)}.")
    # An imputed predictor would weaken the clinical model, and so flatter the MRI.
    if names := [name for name in columns.clinical if pd.isna(variables.clinical[name][row])]:
        return Exclusion(ExclusionKind.MISSING_CLINICAL, f"No value for {', '.join(names)}.")
    return None


def _reselect(selection: ScanSelection) -> ScanSelection:
    """Select until more results are required, or the selection is final."""
    variables = selection.inputs.variables
    # Matching on a measured head size requires that of every eligible participant.
    defers_matching = ETIV in variables.columns.match and ETIV not in variables.matching
    while True:
        selection = _select_participant_rows(selection)
        _check_class_counts(selection)
        if not defers_matching:
            selection = _match_participants(selection)
        if selection.required_rows:
            return selection
        exclusion_count = len(selection.exclusions)
        selection = _apply_head_sizes(selection)
        if len(selection.exclusions) == exclusion_count:
            break
    if defers_matching:
        selection = _match_participants(selection)
    selection = _exclude_unmatched(selection)
    _check_class_counts(selection)
    return selection


def _select_participant_rows(selection: ScanSelection) -> ScanSelection:
    """Select each participant's first usable scan. If there is none, prefer an unenhanced scan's reason."""
    sources = selection.inputs.sources

    def get_sort_key(row: int) -> tuple[bool, bool]:
        return row in selection.exclusions, sources.scans[row] in sources.enhanced

    participant_rows = [min(rows, key=get_sort_key) for rows in selection.candidate_rows]
    included_rows = [row for row in participant_rows if row not in selection.exclusions]
    return replace(selection, participant_rows=participant_rows, included_rows=included_rows)


def _match_participants(selection: ScanSelection) -> ScanSelection:
    variables = selection.inputs.variables
    if not variables.columns.match:
        return selection
    rows = selection.included_rows
    matched_rows = match_controls(variables.label[rows], selection.matching.loc[rows])
    return replace(selection, included_rows=matched_rows.tolist())


def _exclude_unmatched(selection: ScanSelection) -> ScanSelection:
    variables = selection.inputs.variables
    exclusions = dict(selection.exclusions)
    for row in set(selection.participant_rows).difference(selection.included_rows, selection.exclusions):
        partner = "control" if variables.label[row] else "case"
        reason = f"No {partner} is left to match on {', '.join(variables.columns.match)}."
        exclusions[row] = Exclusion(ExclusionKind.UNMATCHED, reason)
    return replace(selection, exclusions=exclusions)


def _apply_head_sizes(selection: ScanSelection) -> ScanSelection:
    """Fill in the measured eTIV where it is used, and exclude the scans whose head size is invalid."""
    variables = selection.inputs.variables
    if not variables.head_size or any(result.is_pending for result in selection.features.values()):
        return selection
    names = [ETIV, *BRAIN_VOLUME_NAMES]
    volumes = pd.DataFrame(
        [[result.volumes.get(name) for name in names] for result in selection.features.values()],
        index=list(selection.features),
        columns=names,
        dtype=float,
    )
    table_values = pd.concat([variables.confounds, variables.matching], axis=1)
    if variables.head_size in table_values:
        # The column occurs twice if it is both a confound and matched on.
        etiv = table_values[[variables.head_size]].iloc[:, 0][volumes.index]
    else:
        etiv = volumes[ETIV]
        if variables.head_size_is_optional and etiv.isna().all():
            return selection
        if ETIV in (variables.columns.confounds or ()):
            selection = replace(selection, confounds=selection.confounds.assign(**{ETIV: etiv}))
        if ETIV in variables.columns.match:
            selection = replace(selection, matching=selection.matching.assign(**{ETIV: etiv}))
    exclusions = {
        row: Exclusion(ExclusionKind.INVALID_HEAD_SIZE, reason)
        for row, reason in find_invalid_head_sizes(etiv, volumes).items()
    }
    return replace(selection, exclusions=exclusions | selection.exclusions)


def _check_class_counts(selection: ScanSelection) -> None:
    """Raise BadDataError, with the most common exclusion reasons, if too few participants are included."""
    variables = selection.inputs.variables
    if variables.needs_label:
        task = variables.task
        strata = task.stratify(variables.label[selection.included_rows].to_numpy(task.label_type))
        counts = np.bincount(strata, minlength=len(task.stratum_names)).tolist()
        if min(counts) >= MIN_CLASS_SIZE:
            return
        headline = task.describe_shortage(counts, MIN_CLASS_SIZE)
    elif selection.included_rows:
        return
    else:
        headline = "No participant can be scored."
    raise BadDataError("\n".join([headline, *_summarize_exclusions(selection)]))


def _summarize_exclusions(selection: ScanSelection) -> list[str]:
    """Return a line for each of the most common reasons, with its count and one participant's ID."""
    rows_by_reason = defaultdict(list)
    for row in selection.participant_rows:
        if row in selection.exclusions:
            rows_by_reason[selection.exclusions[row].reason].append(row)
    lines = []
    for reason, rows in sorted(rows_by_reason.items(), key=lambda item: -len(item[1]))[:MAX_LISTED_REASONS]:
        participant_id = format_participant_id(selection.inputs.sources.scans[rows[0]].subject)
        ellipsis = ", ..." if len(rows) > 1 else ""
        lines.append(f"  {len(rows)} left out: {reason} ({participant_id}{ellipsis})")
    return lines
