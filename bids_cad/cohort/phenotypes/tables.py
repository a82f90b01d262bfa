"""Find and read a dataset's phenotype tables, and index their rows by scan."""

import logging
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from bids_cad.cohort.tables.descriptions import apply_descriptions, read_descriptions
from bids_cad.cohort.tables.participants import Key, ParticipantIndex, ParticipantTable, parse_session_label
from bids_cad.cohort.tables.reader import get_column_key, read_table
from bids_cad.cohort.tables.values import is_missing
from bids_cad.errors import BadDataError, BidsCadError

log = logging.getLogger(__name__)


class PhenotypeTable:
    """The rows of `table` that describe each scan.

    Args:
        name: the table's name in messages and outputs.
        scan_keys: the participant and session of each scan.
    """

    def __init__(self, name: str, table: ParticipantTable, scan_keys: list[Key]) -> None:
        self.name = name
        self.table = table
        self.column_indices = {
            get_column_key(heading): index for index, heading in enumerate(table.cells.columns.tolist())
        }
        self._texts = table.cells.to_numpy()
        self._rows: dict[str, dict[str | None, list[int]]] = defaultdict(dict)
        for index, (subject, session) in enumerate(table.keys):
            self._rows[subject].setdefault(session, []).append(index)
        self.assign_rows(scan_keys)

    def assign_rows(self, scan_keys: list[Key], visits: dict[str, set[str]] | None = None) -> None:
        """Index the rows by `scan_keys`.

        `visits` restricts a participant's rows to these sessions, for scans that match none by label.
        """
        self._session_rows = [
            self._rows[subject].get(session, []) if session else [] for subject, session in scan_keys
        ]
        # If no visit label matches a session, every visit applies to every session, where they agree.
        is_unmatched = self.table.has_visit_sessions and not any(self._session_rows)
        self._participant_rows = []
        for subject, session in scan_keys:
            rows = self._rows[subject]
            labels = set(rows) if is_unmatched or not session else {None}
            if visits and subject in visits and labels & visits[subject]:
                labels &= {None, *visits[subject]}
            self._participant_rows.append(sorted(index for label in labels for index in rows.get(label, [])))

    def list_unassigned_visits(self, scan_index: int) -> list[str]:
        """Return the sessions of the rows that apply to the scan at `scan_index` at participant level."""
        sessions = (self.table.keys[index][1] for index in self._participant_rows[scan_index])
        return list(dict.fromkeys(filter(None, sessions)))

    def list_values(self, key: str, per_session: bool) -> list[list[str]]:
        """Return each scan's non-missing cells in the column `key`.

        They are from its session's rows with `per_session`, and otherwise from its participant's.
        """
        texts = self._texts[:, self.column_indices[key]].tolist()
        return [
            [texts[index] for index in rows if not is_missing(texts[index])]
            for rows in (self._session_rows if per_session else self._participant_rows)
        ]


def read_sessions(
    root: Path, subjects: list[str], participant_index: ParticipantIndex, as_written: bool
) -> ParticipantTable | None:
    """Return the sessions.tsv files of `subjects` as one table, or None if there are none.

    With `as_written`, no sidecar or unit is applied.
    """
    shared_descriptions = {} if as_written else read_descriptions(root / "sessions.json")
    all_descriptions = dict(shared_descriptions)
    headings: dict[str, str] = {}
    keys: list[Key] = []
    records = []
    for subject in subjects:
        if not (path := root / f"sub-{subject}" / f"sub-{subject}_sessions.tsv").exists():
            continue
        cells = read_table(path, ["session_id"])
        labels = [parse_session_label(text) for text in cells.iloc[:, 0]]
        if None in labels:
            raise BadDataError(f"{path}, line {cells.index[labels.index(None)]}: session_id is missing.")
        if not as_written:
            descriptions = shared_descriptions | read_descriptions(path.with_suffix(".json"))
            all_descriptions |= descriptions
            cells = apply_descriptions(cells, descriptions)
        names = [headings.setdefault(get_column_key(name), name) for name in cells]
        keys += [(subject, participant_index.match_session(subject, label, path)) for label in labels]
        records += [dict(zip(names, row, strict=True)) for row in cells.to_numpy().tolist()]
    if not records:
        return None
    cells = pd.DataFrame(records, dtype=object).fillna("")
    return ParticipantTable(
        Path("sessions.tsv"), keys, [subject for subject, _ in keys], cells, descriptions=all_descriptions
    )


def read_phenotype_directory(
    root: Path, participant_index: ParticipantIndex, excluded_path: Path | None, as_written: bool
) -> Iterator[ParticipantTable]:
    """Yield the tables in `root`/phenotype other than `excluded_path`. An invalid one is logged and skipped.

    With `as_written`, no sidecar or unit is applied.
    """
    for path in sorted((root / "phenotype").glob("[!.]*.tsv")):
        if excluded_path and path.resolve() == excluded_path.resolve():
            continue
        try:
            table = ParticipantTable.read(path, None, participant_index, strict=True)
            yield table if as_written else table.apply_sidecar()
        except BidsCadError as error:
            log.warning("phenotype/%s is not used. %s", path.name, error)
