"""Read numeric inputs from tables: features, as from asegstats2table."""

import contextlib
import functools
import math
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pandas as pd

from bids_cad.cohort.columns.names import ETIV
from bids_cad.cohort.freesurfer.stats import normalize_feature_name
from bids_cad.cohort.scans.discovery import get_natural_sort_key
from bids_cad.cohort.tables.descriptions import Description
from bids_cad.cohort.tables.missing_codes import list_ordinary_integers
from bids_cad.cohort.tables.participants import Key, ParticipantIndex, ParticipantTable, format_participant_id
from bids_cad.cohort.tables.reader import get_column_key
from bids_cad.cohort.tables.values import (
    get_level_key,
    has_decimal_commas,
    mask_missing,
    parse_number,
    parse_numbers,
    parse_unambiguous_columns,
)
from bids_cad.errors import BadDataError


class FeatureTables:
    """Feature tables joined by their IDs. Each may add columns, participants, or both."""

    def __init__(
        self, paths: Iterable[Path], id_column: str | None, known_keys: list[Key], as_written: bool = False
    ) -> None:
        """Read `paths`, and match their IDs to `known_keys`. With `as_written`, apply no sidecar or unit."""
        self.rows: dict[Key, int] = {}
        """The row index in `cells` of each participant and session."""
        self.table_names: dict[str, str] = {}
        """For each column of `cells`, the name of the first file that has it."""
        self.headings: list[tuple[str, str, str]] = []
        """For each column of each file: the file's name, the heading as written, and the name in `cells`."""
        self.id_columns: list[tuple[str, str]] = []
        """The name of each file, and of its ID column."""
        self.descriptions: dict[str, Description] = {}
        """The entries of the files' JSON sidecars, by column key."""
        self._column_indices: dict[str, int] = {}
        self._names_by_key: dict[str, str] = {}
        self._texts = np.empty((0, 0), object)
        self._table_contents: list[tuple[Path, set[int], set[str]]] = []
        self._layout_names: dict[frozenset[str], str] = {}
        self._layout_names_by_membership: dict[tuple[bool, ...], str] = {}
        for path in paths:
            table = ParticipantTable.read(path, id_column, ParticipantIndex([*known_keys, *self.rows]))
            self._add_table(table if as_written else table.apply_sidecar())
        self.cells = pd.DataFrame(self._texts, columns=list(self.table_names), dtype=object, copy=False)
        """The joined cells as text, or NaN where missing, with one row for each of `rows`."""

    def _add_table(self, table: ParticipantTable) -> None:
        self.id_columns.append((table.path.name, str(table.cells.columns[0])))
        self.descriptions = table.descriptions | self.descriptions
        selected_indices = _select_rows(table)
        texts = mask_missing(table.cells.to_numpy()[selected_indices, 1:])
        row_indices = np.array(
            [self.rows.setdefault(table.keys[index], len(self.rows)) for index in selected_indices], int
        )
        first_index = len(self._column_indices)
        self._resize(first_index + texts.shape[1])
        # The strings were allocated row by row, and a pass in that order is several times as fast.
        self._texts[row_indices, first_index:] = texts
        column_keys = set()
        for index, heading in enumerate(table.cells.columns[1:].tolist()):
            column = texts[:, index]
            name = normalize_feature_name(heading)
            key = get_column_key(name)
            if (
                key in self._column_indices
                and name != ETIV
                and _have_different_values(self._texts[row_indices, self._column_indices[key]], column)
            ):
                # For example, the tables of the two hemispheres may use the same headings.
                name = f"{table.path.parent.name}/{table.path.name}:{name}"
                key = get_column_key(name)
            if key in self._column_indices:
                is_empty = pd.isna(self._texts[row_indices, self._column_indices[key]])
                self._texts[row_indices[is_empty], self._column_indices[key]] = column[is_empty]
            else:
                self._column_indices[key] = first_index + index
                self.table_names[name] = table.path.name
            self.headings.append((table.path.name, heading, self._names_by_key.setdefault(key, name)))
            column_keys.add(key)
        if len(self._column_indices) < self._texts.shape[1]:
            self._texts = self._texts.take(list(self._column_indices.values()), axis=1)
            self._column_indices = {key: index for index, key in enumerate(self._column_indices)}
        self._table_contents.append((table.path, set(row_indices.tolist()), column_keys))

    def _resize(self, column_count: int) -> None:
        """Enlarge the cell array to `column_count` columns and all of `rows`, filled with NaN."""
        resized = np.full((len(self.rows), column_count), np.nan, object)
        resized[: len(self._texts), : self._texts.shape[1]] = self._texts
        self._texts = resized

    def get_layout_name(self, row_index: int) -> str:
        """Return a name for the set of columns that the row at `row_index` has.

        Different releases of a program write different sets. Raises BadDataError if the row lacks most
        columns of one of the tables.
        """
        contents = self._table_contents
        membership = tuple(row_index in row_indices for _, row_indices, _ in contents)
        if membership not in self._layout_names_by_membership:
            row_keys = frozenset().union(
                *(keys for _, row_indices, keys in contents if row_index in row_indices)
            )
            missing_tables = [path.name for path, _, keys in contents if len(keys & row_keys) < len(keys) / 2]
            if missing_tables:
                raise BadDataError(f"Not in {', '.join(missing_tables)}.")
            name = self._layout_names.setdefault(row_keys, f"layout {len(self._layout_names) + 1}")
            self._layout_names_by_membership[membership] = name
        return self._layout_names_by_membership[membership]

    def read_numbers(self, names: Iterable[str]) -> pd.DataFrame:
        """Return the columns `names` of `cells` as floats, with NaN for missing cells.

        Raises BadDataError for text, an ambiguous separator or a missing-value code.
        """
        names = list(names)
        texts = self._texts.take([self._column_indices[get_column_key(name)] for name in names], axis=1)
        numbers, is_parsed = parse_unambiguous_columns(texts)
        row_names = pd.Index([format_participant_id(subject) for subject, _ in self.rows])
        filenames = np.array([self.table_names[name] for name in names])
        has_commas = {
            filename: has_decimal_commas(texts[:50, filenames == filename].ravel().tolist())
            for filename in set(filenames[~is_parsed])
        }
        list_integers = functools.cache(lambda: list_ordinary_integers(_parse_plain_columns(texts)))
        for index in np.flatnonzero(~is_parsed).tolist():
            name = names[index]
            parse = functools.partial(
                parse_numbers, texts[:, index], name, row_names, decimal_commas=has_commas[filenames[index]]
            )
            try:
                numbers[:, index] = parse()
            except BadDataError:
                # Listing the ordinary integers parses the whole table, so it is deferred until needed.
                try:
                    numbers[:, index] = parse(ordinary_integers=list_integers())
                except BadDataError as error:
                    raise BadDataError(f"{filenames[index]}: {error}") from None
        return pd.DataFrame(numbers, columns=names, copy=False)


def _parse_plain_columns(texts: np.ndarray) -> np.ndarray:
    """Return the numbers in those columns of `texts` that have no separator or text, in one flat array."""
    columns = [np.empty(0)]
    for column in texts.T:
        with contextlib.suppress(ValueError):
            columns.append(column.astype(float))
    return np.concatenate(columns)


def _select_rows(table: ParticipantTable) -> list[int]:
    """Return the index of one row for each session: the first run, and not FreeSurfer's longitudinal one."""
    if len(set(table.keys)) == len(table.keys):
        return list(range(len(table.keys)))
    texts = table.cells.to_numpy()
    ids = texts[:, 0].tolist()
    first_indices: dict[tuple[Key, str], int] = {}
    for index, key in enumerate(table.keys):
        if (texts[first_indices.setdefault((key, ids[index]), index)] != texts[index]).any():
            raise BadDataError(
                f"{table.path}, line {table.cells.index[index]}: {ids[index]} has two rows that differ. "
                "Keep one, or distinguish them with a session_id column."
            )
    selected_indices: dict[Key, int] = {}
    for index in sorted(
        first_indices.values(), key=lambda index: (".long." in ids[index], get_natural_sort_key(ids[index]))
    ):
        selected_indices.setdefault(table.keys[index], index)
    return list(selected_indices.values())


def _have_different_values(first: np.ndarray, second: np.ndarray) -> bool:
    """Return whether `first` and `second` differ by more than rounding in a row where both have a value."""
    differs = pd.notna(first) & pd.notna(second) & (first != second)
    for first_text, second_text in zip(first[differs], second[differs], strict=True):
        if get_level_key(first_text) == get_level_key(second_text):
            continue
        first_number = parse_number(first_text)
        second_number = parse_number(second_text)
        if first_number is None or second_number is None:
            return True
        if not math.isclose(first_number, second_number, rel_tol=1e-4):
            return True
    return False
