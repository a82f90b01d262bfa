"""--qc-override: the decisions of a visual inspection, which overrule the automatic quality control."""

from collections import defaultdict
from itertools import chain
from pathlib import Path

from bids_cad.cohort.scans.discovery import Scan
from bids_cad.cohort.scans.metadata import list_images
from bids_cad.cohort.statuses import Exclusion, ExclusionKind
from bids_cad.cohort.tables.participants import Key, ParticipantIndex, ParticipantTable, format_participant_id
from bids_cad.cohort.tables.reader import get_column_key
from bids_cad.cohort.tables.values import get_level_key, is_missing
from bids_cad.config import Settings
from bids_cad.errors import BadDataError

DECISION_NAMES = ("passed", "pass", "qc", "include", "included")
PASS_VALUES = ("true", "pass", "passed", "ok", "yes", "include", "1")
FAIL_VALUES = ("false", "fail", "failed", "no", "exclude", "0")


def read_overrides(
    path: Path, settings: Settings, participant_index: ParticipantIndex, scans: list[Scan]
) -> dict[Scan, Exclusion | None]:
    """Return the decision for each of `scans` in the table at `path`: its exclusion, or None if it passes."""
    table = ParticipantTable.read(path, settings.tables.id_column, participant_index)
    decisions = table.find_column(*DECISION_NAMES)
    comments = table.find_column("reason", "comment")
    if decisions is None:
        raise BadDataError(f"{path} needs a column `passed`, with true or false.")
    scans_by_subject = defaultdict(list)
    for scan in scans:
        scans_by_subject[scan.subject].append(scan)
    overrides: dict[Key, dict[frozenset[str], Exclusion | None]] = defaultdict(dict)
    for (line, decision), (subject, session) in zip(decisions.items(), table.keys, strict=True):
        if is_missing(decision):
            continue
        location = f"{path}, line {line}"
        if get_level_key(decision) not in PASS_VALUES + FAIL_VALUES:
            raise BadDataError(f"{location}: {decisions.name} is {decision!r}. Write true or false.")
        exclusion = None
        if get_level_key(decision) in FAIL_VALUES:
            exclusion = _build_exclusion(None if comments is None else comments[line])
        written_id = table.cells.iloc[:, 0][line]
        entities = _parse_entities(written_id)
        is_known = subject in participant_index.subjects.known_labels
        if not is_known or _is_mistyped(session, entities, scans_by_subject[subject], settings):
            name = " ".join(filter(None, [format_participant_id(subject), session, *sorted(entities)]))
            raise BadDataError(f"{location}: there is no scan of {name}.")
        first_exclusion = overrides[subject, session].setdefault(entities, exclusion)
        if (first_exclusion is None) != (exclusion is None):
            raise BadDataError(f"{location}: {written_id} both passes and fails.")
    # A row for the scan's session overrules one for the whole participant.
    return {
        scan: exclusion
        for scan in scans
        for session in (None, scan.session)
        for entities, exclusion in overrides[scan.subject, session].items()
        if _matches_scan(scan, session, entities)
    }


def _build_exclusion(comment: str | None) -> Exclusion:
    detail = "" if comment is None or is_missing(comment) else f": {comment.rstrip('.')}"
    return Exclusion(ExclusionKind.VISUAL_FAILURE, f"Fails the visual check{detail}.")


def _parse_entities(written_id: str) -> frozenset[str]:
    """Return the entities other than subject and session: the ID sub-01_run-2 refers to that run alone."""
    pairs = written_id.split("_")[1:]
    return frozenset(pair for pair in pairs if "-" in pair and not get_column_key(pair).startswith("ses_"))


def _matches_scan(scan: Scan, session: str | None, entities: frozenset[str]) -> bool:
    return session in (None, scan.session) and entities <= set(scan.path.name.split("_"))


def _is_mistyped(
    session: str | None, entities: frozenset[str], selected_scans: list[Scan], settings: Settings
) -> bool:
    """Return whether a row matches none of a participant's scans, including those that a filter hides."""
    if not selected_scans or (
        settings.selection.sessions and session and not settings.analysis_config.needs_scans
    ):
        return False
    bids_directory = settings.bids_dir
    image_paths = list_images(bids_directory / format_participant_id(selected_scans[0].subject), "**/anat/")
    all_scans = (Scan.from_path(path.relative_to(bids_directory)) for path in image_paths)
    return not any(_matches_scan(scan, session, entities) for scan in chain(selected_scans, all_scans))
