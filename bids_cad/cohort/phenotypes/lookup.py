"""Look up the phenotype values of each scan across all tables and sidecars."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from enum import IntEnum
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd

from bids_cad.cohort.columns.names import is_sex
from bids_cad.cohort.columns.vocabulary import Kind, classify_name
from bids_cad.cohort.phenotypes.tables import PhenotypeTable, read_phenotype_directory, read_sessions
from bids_cad.cohort.phenotypes.visit_codes import VISIT_NAMES, get_visit_sort_key, parse_visit_label
from bids_cad.cohort.phenotypes.visits import Visits
from bids_cad.cohort.scans.discovery import Scan, list_subjects
from bids_cad.cohort.scans.sidecars import Sidecars
from bids_cad.cohort.tables.descriptions import Description, get_levels, get_sex_codes
from bids_cad.cohort.tables.participants import (
    ID_NAMES,
    Key,
    ParticipantIndex,
    ParticipantTable,
    format_participant_id,
)
from bids_cad.cohort.tables.reader import get_column_key, get_column_level_key
from bids_cad.cohort.tables.values import get_level_key, is_missing, to_categories
from bids_cad.config import TableInputs, format_suggestion
from bids_cad.errors import BadDataError, UsageError

Cells = list[str | None]
"""The text of one column for each scan, or None where it is missing."""
CONFOUND_KINDS = (Kind.AGE, Kind.SEX, Kind.SITE, Kind.HEAD_SIZE)
# A day count or a date as a session label, such as ses-d0129 or ses-20190314.
TIME_IN_LABEL = re.compile(r"(?i)(?:d|days?)(\d+)|(\d{8})")


class Precedence(IntEnum):
    """The rank of a table. A column is read from the tables of the lowest rank that have it."""

    PRIMARY = 0
    """--phenotype and the feature tables. Without --phenotype, or with --visit-column, also DATASET's."""
    DATASET = 1
    """participants.tsv and the sessions.tsv files."""
    SUPPLEMENTARY = 2
    """The tables in phenotype/."""


class Phenotypes:
    """The phenotype columns of `scans`, joined from all tables of a dataset.

    A scan takes its session's value, or else its nearest visit's, or else its participant's.

    Args:
        root: the BIDS directory.
        scans: the scans to describe. Each returned series has their order.
        tables: the tables and table options that the user specified.
        feature_cells: the columns of the feature tables as text, with one row per scan.
        feature_descriptions: the sidecar entries of those columns, by column key.
        as_written: whether to apply no sidecar or unit, for a model that was trained without them.
    """

    def __init__(
        self,
        root: Path,
        scans: list[Scan],
        tables: TableInputs | None = None,
        feature_cells: pd.DataFrame | None = None,
        feature_descriptions: dict[str, Description] | None = None,
        as_written: bool = False,
    ) -> None:
        self._root = root
        self._inputs = tables or TableInputs()
        self._as_written = as_written
        self.path = self._inputs.phenotype or root / "participants.tsv"
        """The main phenotype table, which messages name."""
        self.scans = scans
        self.columns: dict[str, str] = {}
        """Each column's name as it is written, by key."""
        self.subjects: Counter[str] = Counter()
        """The row count of each participant in the primary tables, whether or not they have a scan."""
        self.full_labels: dict[str, str] = {}
        """The table's spelling of each participant label that lacks its leading zeros elsewhere."""
        self.visits: Visits | None = None
        """The clinical visits, with --visit-column."""
        self._table_columns: list[tuple[str, str]] = []
        self._descriptions: dict[str, Description] = {}
        self._tables: list[PhenotypeTable] = []
        self._tables_by_column: dict[str, list[PhenotypeTable]] = defaultdict(list)
        self._required_keys: set[str] = set()
        self._participant_ids = pd.Index([format_participant_id(scan.subject) for scan in scans])
        self._sidecars = Sidecars(root, scans)

        feature_names = [] if feature_cells is None else feature_cells.columns.tolist()
        self._index_feature_columns(feature_names, feature_cells)
        self._index_participants()
        self._read_tables()
        # The phenotype tables' names and descriptions override those of the feature tables.
        self.columns = dict(zip(self._feature_column_indices, feature_names, strict=True)) | self.columns
        self._descriptions = (feature_descriptions or {}) | self._descriptions

    def _index_feature_columns(self, names: list[str], cells: pd.DataFrame | None) -> None:
        """Register `cells`, the columns `names` of the feature tables, with primary precedence."""
        self._feature_column_indices = {get_column_key(name): index for index, name in enumerate(names)}
        self._feature_texts = (
            np.empty((len(self.scans), 0), object) if cells is None else cells.to_numpy(object)
        )
        self._precedences = dict.fromkeys(self._feature_column_indices, Precedence.PRIMARY)

    def _index_participants(self) -> None:
        """Index the participants and sessions to which the IDs in the tables are matched."""
        self._bids_subjects = list_subjects(self._root)
        subject_keys = [(subject, None) for subject in self._bids_subjects]
        keys = [(scan.subject, scan.session) for scan in self.scans]
        self.participant_index = ParticipantIndex([*subject_keys, *keys])
        self._scan_keys = self._fill_feature_visits(keys)
        self._visit_index = ParticipantIndex([*subject_keys, *self._scan_keys])

    def _read_tables(self) -> None:
        """Read and register the phenotype tables, in the order of their precedence."""
        inputs = self._inputs
        dataset_precedence = Precedence.PRIMARY
        if inputs.phenotype and not inputs.visit_column:
            self._add_table(self.path.name, self._read_table(self.path, inputs.id_column), Precedence.PRIMARY)
            dataset_precedence = Precedence.DATASET
        supplementary_tables = list(
            read_phenotype_directory(self._root, self._visit_index, inputs.phenotype, self._as_written)
        )
        has_other_tables = bool(inputs.phenotype or self._feature_column_indices or supplementary_tables)
        self._add_participants_table(dataset_precedence, is_required=not has_other_tables)
        self._add_sessions_tables(dataset_precedence)
        if inputs.visit_column:
            self._add_visits_table(inputs.visit_column)
        if not self.columns:
            # There is no main table, so messages name the other source of phenotypes.
            self.path = inputs.feature_files[0] if inputs.feature_files else self._root / "phenotype"
            self.subjects.update({scan.subject for scan in self.scans})
        for table in supplementary_tables:
            self._add_table(f"phenotype/{table.path.name}", table, Precedence.SUPPLEMENTARY)

    def _add_participants_table(self, precedence: Precedence, is_required: bool) -> None:
        """Add participants.tsv, unless --phenotype named it. With `is_required`, its absence is an error."""
        path = self._root / "participants.tsv"
        if not is_required and not path.exists():
            return
        if precedence is Precedence.DATASET and path.samefile(self.path):
            return
        id_column = self._inputs.id_column if path == self.path else None
        self._add_table(path.name, self._read_table(path, id_column or ID_NAMES[0]), precedence)

    def _add_sessions_tables(self, precedence: Precedence) -> None:
        """Add the sessions.tsv files of the scanned participants as one table."""
        subjects = sorted({scan.subject for scan in self.scans}.intersection(self._bids_subjects))
        if table := read_sessions(self._root, subjects, self._visit_index, self._as_written):
            self._add_table(table.path.name, table, precedence)

    def _add_visits_table(self, visit_column: str) -> None:
        """Add the main table as clinical visits, whose dates or day counts are in `visit_column`."""
        table = self._read_table(self.path, self._inputs.id_column)
        self._count_new_subjects(table)
        scan_times = self._iterate_scan_times(visit_column)
        self.visits = Visits(table, visit_column, self._inputs.max_gap_days, self.scans, scan_times)
        self._register_columns(self.path.name, table, Precedence.PRIMARY)

    def _count_new_subjects(self, table: ParticipantTable) -> None:
        """Add the participants of `table` that `subjects` lacks, each with a count of 1."""
        self.subjects.update({subject for subject, _ in table.keys} - set(self.subjects))

    def _read_table(self, path: Path, id_column: str | None) -> ParticipantTable:
        table = ParticipantTable.read(path, id_column, self._visit_index, strict=True)
        return table if self._as_written else table.apply_sidecar()

    def _fill_feature_visits(self, keys: list[Key]) -> list[Key]:
        """Return `keys` with each missing session taken from the feature tables' visit column, if any."""
        if not (name := next(filter(self._feature_column_indices.__contains__, VISIT_NAMES), None)):
            return keys
        pairs = zip(keys, self._get_feature_table_values(name), strict=True)
        return [(subject, session or parse_visit_label(text or "")) for (subject, session), text in pairs]

    def _add_table(self, name: str, table: ParticipantTable, precedence: Precedence) -> None:
        """Index the rows of `table` by scan, and register its columns under `name` with `precedence`."""
        indexed_table = PhenotypeTable(name, table, self._scan_keys)
        self._tables.append(indexed_table)
        for key in self._register_columns(name, table, precedence):
            self._tables_by_column[key].append(indexed_table)
        if precedence is not Precedence.PRIMARY:
            return
        if len(self._tables) > 1:
            self._count_new_subjects(table)
        else:
            self.subjects.update(subject for subject, _ in table.keys)
            pairs = zip(table.keys, table.labels, strict=True)
            self.full_labels = {
                subject: label for (subject, _), label in pairs if label.endswith(f"0{subject}")
            }

    def _register_columns(
        self, table_name: str, table: ParticipantTable, precedence: Precedence
    ) -> list[str]:
        """Register the columns of `table`, and return the keys of those that it supplies at `precedence`."""
        keys = []
        for name in table.cells.columns.tolist():
            self._table_columns.append((table_name, name))
            if self._precedences.setdefault(key := get_column_key(name), precedence) == precedence:
                keys.append(key)
                self.columns.setdefault(key, name)
                if key in table.descriptions:
                    self._descriptions.setdefault(key, table.descriptions[key])
        return keys

    def select_visits(self, evaluate: Callable[[list[int], list[Scan]], pd.Series]) -> None:
        """Restrict the rows of each scan that has no session and matches several visits.

        `evaluate` takes one scan index per candidate visit, and the same scans with the visit as their
        session. It returns whether each is selected. A scan with no selected visit keeps its first.
        """
        indices = []
        candidates = []
        tables = [table for table in self._tables if any(session for _, session in table.table.keys)]
        for index, scan in enumerate(self.scans):
            labels = {label for table in tables for label in table.list_unassigned_visits(index)}
            if scan.session or len(labels) < 2:
                continue
            for label in sorted(labels, key=get_visit_sort_key):
                indices.append(index)
                candidates.append(Scan(scan.path, scan.subject, label))
        if not candidates:
            return
        selected_visits: dict[str, set[str]] = defaultdict(set)
        for scan, is_selected in zip(candidates, evaluate(indices, candidates).fillna(False), strict=True):
            if is_selected:
                selected_visits[scan.subject].add(str(scan.session))
        for scan in candidates:
            selected_visits.setdefault(scan.subject, {str(scan.session)})
        for table in tables:
            table.assign_rows(self._scan_keys, selected_visits)

    def list_columns(self) -> list[tuple[str, str]]:
        """Return (table name, column name) for each column of each phenotype table."""
        return list(self._table_columns)

    def get_description(self, name: str) -> Description:
        """Return the entry of the column `name` in its table's JSON sidecar, or an empty dict."""
        return self._descriptions.get(get_column_key(name), {})

    def get_precedence(self, name: str) -> Precedence:
        """Return the precedence of the tables that supply the column `name`. A sidecar field's is last."""
        return self._precedences.get(get_column_key(name), Precedence.SUPPLEMENTARY)

    def get_level_meaning(self, name: str, level: str) -> str:
        """Return what the sidecar says that `level` of the column `name` means, or else `level`."""
        return get_levels(self.get_description(name)).get(get_level_key(level), level)

    def resolve_level(self, name: str, text: str) -> str:
        """Return the key of the level of the column `name` that `text` is the code or the meaning of."""
        description = self.get_description(name)
        levels = get_levels(description)
        code = get_level_key(text)
        if code not in levels:
            codes = [
                code
                for code, meaning in levels.items()
                if get_column_level_key(name, meaning) == get_column_level_key(name, text)
            ]
            code = codes[0] if len(codes) == 1 else code
        return get_column_level_key(name, get_sex_codes(description).get(code, code))

    def get_session_times(self) -> pd.Series:
        """Return the time of each scan's session, from scans.tsv or the sidecars, as text or None."""
        return self._coalesce("acq_time", [self._sidecars.session_times])

    def list_sidecar_fields(self) -> list[str]:
        """Return the names of the fields in the scans' JSON sidecars and scans.tsv files."""
        return list(dict.fromkeys(name for fields in self._sidecars.fields for name in fields))

    @cached_property
    def _sidecar_names(self) -> dict[str, str]:
        return {get_column_key(name): name for name in self.list_sidecar_fields()}

    def _iterate_scan_times(self, visit_column: str) -> Iterator[pd.Series]:
        """Yield each possible source of the scans' dates or day counts, in order of preference."""
        for name in (visit_column, "acq_time"):
            yield self._coalesce(name, [self._get_session_values(get_column_key(name))])
        label_matches = [TIME_IN_LABEL.fullmatch(scan.session or "") for scan in self.scans]
        yield self._coalesce("session", [[match and (match[1] or match[2]) for match in label_matches]])
        for name in ("acq_time", "AcquisitionDateTime"):
            yield self._coalesce(name, [self._get_sidecar_values(name)])
        # A date in a participant-level row is valid only if the participant has one session.
        session_counts = Counter(
            subject for subject, _ in {(scan.subject, scan.session) for scan in self.scans}
        )
        is_only_session = [session_counts[scan.subject] == 1 for scan in self.scans]
        yield self._coalesce(
            visit_column, [self._get_participant_values(get_column_key(visit_column))]
        ).where(is_only_session)

    def find_column(self, *names: str) -> str | None:
        """Return the heading of the first of `names` among the columns of best precedence, or None."""
        keys = [key for key in map(get_column_key, names) if key in self.columns]
        return self.columns[min(keys, key=self._precedences.__getitem__)] if keys else None

    def find_column_or_field(self, *names: str) -> str | None:
        """Return `find_column(*names)`, or else the sidecar field that matches the first name, or None."""
        if heading := self.find_column(*names):
            return heading
        return self._sidecar_names.get(get_column_key(names[0]))

    def require_column(self, name: str, option: str, *aliases: str) -> str:
        """Return the heading of the column `name`, or else of one of its `aliases`.

        Raises UsageError, which names `option`, if there is none. After this call, rows that disagree on the
        column are an error.
        """
        if heading := self.find_column(name) or self.find_column_or_field(name, *aliases):
            self._required_keys.add(get_column_key(heading))
            return heading
        hint = format_suggestion(name, [*self.columns.values(), *self._sidecar_names.values()])
        raise UsageError(f"{option}: {self.path} has no column {name!r}. {hint}")

    def get_cells(self, name: str, is_diagnosis: bool = False) -> pd.Series:
        """Return the text of the column or sidecar field `name` for each scan, or None where it is missing.

        With `is_diagnosis`, a column of the visits table is read from the visits alone, because a diagnosis
        from another date may be outdated. Rows that disagree are an error for a diagnosis, a column that an
        option names, and a standard confound outside phenotype/. In any other column they give a missing
        value, because the column may never be used.
        """
        key = get_column_key(name)
        if key not in self.columns:
            return self._coalesce(name, [self._get_sidecar_values(name)])
        if is_diagnosis:
            self._required_keys.add(key)
        visit_layers = []
        if self.visits and key in self.visits.columns:
            visit_layers = [self.visits.get_cells(key, self._must_agree(key))]
        if visit_layers and is_diagnosis:
            return self._coalesce(name, visit_layers)
        return self._coalesce(
            name, [self._get_session_values(key), *visit_layers, self._get_participant_values(key)]
        )

    def get_categories(self, name: str, is_diagnosis: bool = False) -> pd.Series:
        """Return `get_cells(name, is_diagnosis)` with one spelling per level, indexed by scan index."""
        cells = self.get_cells(name, is_diagnosis)
        return to_categories(cells, is_sex(name)).reset_index(drop=True)

    def list_participant_keys(self) -> list[str]:
        """Return a key for the participant of each scan.

        It is the scan's label, unless --id-column identifies scans and there is a participant_id column.
        """
        subjects = [scan.subject for scan in self.scans]
        if get_column_key(self._inputs.id_column or ID_NAMES[0]) == ID_NAMES[0] or not self.find_column(
            ID_NAMES[0]
        ):
            return subjects
        pairs = zip(self.get_cells(ID_NAMES[0]), subjects, strict=True)
        return [get_level_key(text.removeprefix("sub-")) if text else subject for text, subject in pairs]

    def get_missing_reason(self, scan_index: int) -> str:
        """Return why no row describes the scan at `scan_index`, or an empty string if one does."""
        if self.scans[scan_index].subject not in self.subjects:
            return f"Not in {self.path.name}."
        return self.visits.get_missing_reason(scan_index) if self.visits else ""

    def _coalesce(self, name: str, layers: list[Cells]) -> pd.Series:
        """Return a series called `name` with each scan's first non-missing value in `layers`."""
        values = layers[0]
        for layer in layers[1:]:
            values = [value or fallback for value, fallback in zip(values, layer, strict=True)]
        return pd.Series(values, self._participant_ids, object, name)

    def _get_session_values(self, key: str) -> Cells:
        values = self._merge_rows(key, per_session=True)
        rows = zip(self._scan_keys, values, self._get_feature_table_values(key), strict=True)
        return [session and (text or feature_text) for (_, session), text, feature_text in rows]

    def _get_participant_values(self, key: str) -> Cells:
        pairs = zip(
            self._merge_rows(key, per_session=False), self._get_feature_table_values(key), strict=True
        )
        return [text or feature_text for text, feature_text in pairs]

    def _get_feature_table_values(self, key: str) -> Cells:
        if key not in self._feature_column_indices:
            return [None] * len(self.scans)
        texts = self._feature_texts[:, self._feature_column_indices[key]].tolist()
        return [text if isinstance(text, str) else None for text in texts]

    def _get_sidecar_values(self, name: str) -> Cells:
        return [
            None if is_missing(text := fields.get(name, "")) else text for fields in self._sidecars.fields
        ]

    def _must_agree(self, key: str) -> bool:
        """Return whether rows that disagree on the column `key` are an error."""
        if key in self._required_keys:
            return True
        is_confound = classify_name(self.columns.get(key, key)) in CONFOUND_KINDS
        return is_confound and self.get_precedence(key) is not Precedence.SUPPLEMENTARY

    def _merge_rows(self, key: str, per_session: bool) -> Cells:
        """Return each scan's value in the column `key`, from its session's rows or its participant's."""
        tables = self._tables_by_column.get(key, [])
        cells: Cells = [None] * len(self.scans)
        values_by_table = [table.list_values(key, per_session) for table in tables]
        for index, value_lists in enumerate(zip(*values_by_table, strict=True)):
            values = (
                value_lists[0]
                if len(value_lists) == 1
                else [value for values in value_lists for value in values]
            )
            if (
                len(values) == 1
                or len(distinct_values := {get_level_key(text): text for text in values}) == 1
            ):
                cells[index] = values[0]
            elif values and self._must_agree(key):
                names = [table.name for table, values in zip(tables, value_lists, strict=True) if values]
                examples = ", ".join(map(repr, list(distinct_values.values())[:2]))
                advice = (
                    "Name the table to use with --phenotype, or rename one of the columns."
                    if len(names) > 1
                    else "Keep one, add a session_id column that names the scans' sessions, "
                    "select a visit with --where, or name their dates with --visit-column."
                )
                raise BadDataError(
                    f"{' and '.join(names)}: {self._participant_ids[index]} has rows that disagree on "
                    f"{self.columns[key]!r} ({examples}). {advice}"
                )
        return cells
