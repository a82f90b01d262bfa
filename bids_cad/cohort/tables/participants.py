"""Identify the participant and session of each row of a table."""

import dataclasses
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from bids_cad.cohort.phenotypes.visit_codes import (
    VISIT_NAMES,
    advance_baseline_ages,
    count_months,
    parse_visit_label,
)
from bids_cad.cohort.tables.descriptions import Description, apply_descriptions, read_descriptions
from bids_cad.cohort.tables.reader import get_column_key, read_table
from bids_cad.cohort.tables.values import get_level_key, is_missing
from bids_cad.errors import BadDataError

ID_NAMES = ("participant_id", "subject_id", "sub_id", "subject", "participant", "id")
# The ID columns of ADNI, NDA, ENIGMA, DLMUSE, OASIS, UK Biobank and CAT12.
STUDY_ID_NAMES = (
    *("ptid", "rid", "subjectkey", "src_subject_id", "subjid", "subjectid", "participantid", "mrid"),
    *("oasisid", "oasis_id", "mri_id", "mr_id", "eid", "names"),
)
FREESURFER_ID_NAMES = (
    "Measure:volume",
    *(f"{side}.aparc.{measure}" for side in ("lh", "rh") for measure in ("volume", "thickness")),
)
# An image's path, as SynthSeg and CAT12 write it. OASIS-1's images end in _mpr_n4_anon_sbj_111.
IMAGE_PATH = re.compile(r"(?i)(?:.*[/\\])?(.+?)(?:_T1|_mpr_n\d_anon\w*)?\.(?:nii(?:\.gz)?|mg[zh]|img)")
# A participant, optionally followed by a session (_MR_d0129 in OASIS), entities and FreeSurfer's .long.BASE.
SCAN_ID = re.compile(
    r"(?:(?:.*[/\\])?(?:cat(?:ROIs?)?_)?sub-)?(.+?)(?:(?:[_/]ses-|(?-i:_MR)_?(?=d?\d))([^\W_]+))?"
    r"(?:_(?:run|acq|rec|ce|part|echo|space|res|desc)-[^\W_]+)*"
    r"(?:_(?:T1w|UNIT1)(?:_(?:synthseg|brain|LPS|DLMUSE))*)?(?:\.long\..+)?",
    re.IGNORECASE | re.DOTALL,
)
Key = tuple[str, str | None]
"""A participant label and a session label."""


def format_participant_id(subject: str) -> str:
    """Return `subject` with the prefix sub-, or unchanged if it is not a valid BIDS label."""
    return f"sub-{subject}" if subject.isalnum() else subject


def parse_session_label(text: str) -> str | None:
    """Return the session_id cell `text` without its prefix ses-, or None if it is missing."""
    return None if is_missing(text) else re.sub("(?i)^ses-", "", text)


def parse_scan_id(text: str) -> Key:
    """Return the participant and session labels in `text`, an ID or the name of an image."""
    image = IMAGE_PATH.fullmatch(text)
    match = SCAN_ID.fullmatch(image[1] if image else text)
    return (match[1], match[2]) if match else (text, None)


def _get_subject_key(label: str) -> str:
    """Return `label` without separators or a Clinica prefix: Clinica writes 002_S_0295 as ADNI002S0295."""
    key = re.sub(r"[-_\s]", "", label.casefold())
    return re.sub(r"^oasis(?=\d{5}$)", "oas", re.sub(r"^adni(?=\d{3}s\d+$)", "", key))


def _get_session_key(label: str) -> str:
    """Return a key for the session `label` that equates ADNI's bl and m06 with Clinica's M000 and M006."""
    months = count_months(label)
    return _get_subject_key(label) if months is None else f"m{months}"


class IdMatcher:
    """Matches the labels in a table to `known_labels`, ignoring letter case and leading zeros.

    A label without such a match is matched to the known label with the same `get_loose_key`.
    """

    def __init__(
        self, known_labels: Iterable[str], get_loose_key: Callable[[str], str] = _get_subject_key
    ) -> None:
        self.known_labels = set(known_labels)
        self._get_loose_key = get_loose_key
        self._labels_by_key = defaultdict(list)
        self._labels_by_loose_key = defaultdict(list)
        for label in sorted(self.known_labels):
            self._labels_by_key[get_level_key(label)].append(label)
            self._labels_by_loose_key[get_loose_key(label)].append(label)

    def list_candidates(self, label: str) -> list[str]:
        """Return the known labels that `label` could mean."""
        if label in self.known_labels:
            return [label]
        return self._labels_by_key.get(get_level_key(label)) or self._labels_by_loose_key.get(
            self._get_loose_key(label), []
        )

    def match(self, labels: list[str], path: Path) -> list[str]:
        """Return the known label for each of `labels`. A label without a match is unchanged.

        Raises BadDataError, which names the file `path`, if a match is ambiguous.
        """
        matches = dict(zip(labels, labels, strict=True))
        labels_by_match: dict[str, str] = {}
        for label in matches:
            candidates = self.list_candidates(label)
            if len(candidates) > 1:
                raise BadDataError(f"{path}: {label!r} could be {' or '.join(candidates)}. Write it in full.")
            if candidates and candidates[0] not in matches:
                if get_level_key(
                    first_label := labels_by_match.setdefault(candidates[0], label)
                ) != get_level_key(label):
                    raise BadDataError(
                        f"{path}: both {first_label!r} and {label!r} could be {candidates[0]}. Rename one."
                    )
                matches[label] = candidates[0]
        return [matches[label] for label in labels]


class ParticipantIndex:
    """The participants and sessions in `keys`, to which the IDs of a table are matched."""

    def __init__(self, keys: Iterable[Key]) -> None:
        sessions: dict[str, list[str]] = defaultdict(list)
        for subject, session in keys:
            sessions[subject] += [session] if session else []
        self.subjects = IdMatcher(sessions)
        self._sessions = {
            subject: IdMatcher(labels, _get_session_key) for subject, labels in sessions.items() if labels
        }

    def has_sessions(self, subject: str) -> bool:
        """Return whether `subject` has any known session."""
        return subject in self._sessions

    def has_session(self, subject: str, session: str | None) -> bool:
        """Return whether `session` is a spelling of one of the known sessions of `subject`."""
        return bool(
            session and subject in self._sessions and self._sessions[subject].list_candidates(session)
        )

    def match_session(self, subject: str, session: str | None, path: Path) -> str | None:
        """Return the known spelling of `session` for `subject`, or else `session`. Errors name `path`."""
        matcher = self._sessions.get(subject)
        return matcher.match([session], path)[0] if matcher and session else session


@dataclass(frozen=True)
class ParticipantTable:
    """A table with a row for each participant, session or visit."""

    path: Path
    keys: list[Key]
    """The participant and session of each row, as the dataset spells them."""
    labels: list[str]
    """The participant label of each row, as this table spells it."""
    cells: pd.DataFrame
    """Text, by line number. The first column has the IDs as they are written."""
    has_visit_sessions: bool = False
    """Whether the sessions come from a column such as `Visit`, which need not name the scans' sessions."""
    descriptions: dict[str, Description] = dataclasses.field(default_factory=dict)
    """The entries of its JSON sidecar, by column key, after `apply_sidecar`."""

    @classmethod
    def read(
        cls, path: Path, id_column: str | None, participant_index: ParticipantIndex, strict: bool = False
    ) -> ParticipantTable:
        """Read the table `path`, and match its IDs to `participant_index`.

        The IDs are in `id_column`, or else under a conventional name, or else in the first column. With
        `strict`, the table must have rows, and `id_column` if that is given, or else a conventional name.
        """
        id_names = [*filter(None, [id_column]), *ID_NAMES, *FREESURFER_ID_NAMES, *STUDY_ID_NAMES]
        cells = read_table(
            path, id_names[:1] if strict and id_column else id_names, default_to_first=not strict
        )
        if cells.index.empty and strict:
            raise BadDataError(f"{path} has a header, and no row.")
        headings = {get_column_key(name): name for name in cells.columns.tolist()}
        if get_column_key(cells.columns[0]) not in (get_column_key(id_column or ID_NAMES[0]), ID_NAMES[0]):
            id_headings = [headings[key] for key in id_names if key in headings]
            cells = _move_matching_ids_first(cells, id_headings, participant_index)
        _check_ids(path, cells.iloc[:, 0])
        parsed_ids = list(map(parse_scan_id, cells.iloc[:, 0]))
        labels = [label for label, _ in parsed_ids]
        subjects = participant_index.subjects.match(labels, path)
        keys = [(subject, session) for subject, (_, session) in zip(subjects, parsed_ids, strict=True)]
        has_visit_sessions = False
        if "session_id" in headings:
            keys = _fill_sessions(keys, map(parse_session_label, cells[headings["session_id"]]))
        elif visit_name := next((headings[key] for key in VISIT_NAMES if key in headings), None):
            visit_keys = _fill_sessions(keys, map(parse_visit_label, cells[visit_name]))
            has_visit_sessions = len(set(visit_keys)) > len(set(keys))
            # A phenotype table with one row per participant describes all of their sessions.
            if has_visit_sessions or (
                not strict and all(participant_index.has_session(*key) for key in visit_keys)
            ):
                keys = visit_keys
        keys = [
            (subject, participant_index.match_session(subject, session, path)) for subject, session in keys
        ]
        return cls(path, keys, labels, cells, has_visit_sessions)

    def apply_sidecar(self) -> ParticipantTable:
        """Return this table with its sidecar's `Levels` and `Units` applied, and each visit's own age."""
        descriptions = read_descriptions(self.path.with_suffix(".json"))
        cells = apply_descriptions(self.cells, descriptions)
        cells = advance_baseline_ages(cells, [subject for subject, _ in self.keys])
        return dataclasses.replace(self, cells=cells, descriptions=descriptions)

    def find_column(self, *names: str) -> pd.Series | None:
        """Return the cells of the first of the column keys `names` that the table has, or None."""
        by_key = {get_column_key(name): name for name in self.cells}
        return next((self.cells[by_key[name]] for name in names if name in by_key), None)


def _check_ids(path: Path, ids: pd.Series) -> None:
    """Raise BadDataError if `ids`, the ID column of `path`, has a missing cell or holds row numbers."""
    missing_lines = ids.index[ids.map(is_missing).astype(bool)]
    if len(missing_lines):
        raise BadDataError(
            f"{path}, line {missing_lines[0]}: {ids.name or 'the ID'} is missing. "
            "Fill it in, or remove the row."
        )
    row_numbers = (list(map(str, range(start, start + len(ids)))) for start in (0, 1))
    if not ids.name and ids.tolist() in row_numbers:
        raise BadDataError(f"{path} begins with row numbers. Name the ID column with --id-column.")


def _fill_sessions(keys: list[Key], sessions: Iterable[str | None]) -> list[Key]:
    """Return `keys` with each missing session taken from `sessions`."""
    return [(subject, session or default) for (subject, session), default in zip(keys, sessions, strict=True)]


def _move_matching_ids_first(
    cells: pd.DataFrame, id_names: list[str], participant_index: ParticipantIndex
) -> pd.DataFrame:
    """Return `cells` with an ID column first that matches `participant_index`.

    `id_names` are the alternatives to the present first column, such as ADNI's PTID and RID.
    """
    for name in (cells.columns[0], *id_names):
        if any(participant_index.subjects.list_candidates(parse_scan_id(text)[0]) for text in cells[name]):
            return cells if name == cells.columns[0] else cells[[name, *cells.columns.drop(name)]]
    return cells
