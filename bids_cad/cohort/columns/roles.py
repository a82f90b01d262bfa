"""The role of every input column, and the reason for it: the content of columns.tsv."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

import pandas as pd

from bids_cad.cohort.columns.vocabulary import Kind


class Role(StrEnum):
    """How the analysis uses a column. The values are written to columns.tsv."""

    ID = "id"
    TARGET = "target"
    SITE = "site"
    CONFOUND = "confound"
    FAMILY = "family"
    FEATURE = "feature"
    CLINICAL = "clinical"
    IGNORED = "ignored"


class Guess(NamedTuple):
    """What a column probably holds, and a sentence that gives the evidence."""

    kind: Kind
    reason: str


class Assignment(NamedTuple):
    """The role of a column, and the sentences that explain it in columns.tsv."""

    role: Role
    reason: str


class InputColumn(NamedTuple):
    """The column that `table` heads with `heading`. The analysis calls it `name`."""

    table: str
    heading: str
    name: str


# The role of a column that the analysis does not use.
UNUSED_ROLES = {Kind.ID: Role.ID} | dict.fromkeys(
    [Kind.CLINICAL, Kind.SCORE, Kind.DEMOGRAPHIC], Role.CLINICAL
)


@dataclass(frozen=True)
class Roles:
    """A column has the role in `assignments`, or else is unused and keeps the reason of its guess."""

    columns: list[InputColumn]
    guesses: dict[str, Guess]
    assignments: dict[str, Assignment]

    def assign(self, assignments: dict[str, Assignment]) -> Roles:
        """Return a copy in which `assignments` replace the earlier ones of the same columns."""
        return Roles(self.columns, self.guesses, self.assignments | assignments)

    def add_columns(self, columns: list[InputColumn]) -> Roles:
        """Return a copy that lists `columns` too. Each must be assigned a role."""
        return Roles([*self.columns, *columns], self.guesses, self.assignments)

    def get_assignment(self, name: str) -> Assignment:
        """Return the role and the reason of the column `name`."""
        if name in self.assignments:
            return self.assignments[name]
        kind, reason = self.guesses[name]
        return Assignment(UNUSED_ROLES.get(kind, Role.IGNORED), reason)

    def list_unused(self) -> list[str]:
        """Return the columns that neither an option nor a default has assigned."""
        return [name for name in self.guesses if name not in self.assignments]

    def to_frame(self) -> pd.DataFrame:
        """Return `table`, `column`, `role` and `reason` for each input column."""
        rows = [
            (table, heading, *map(str, self.get_assignment(name))) for table, heading, name in self.columns
        ]
        return pd.DataFrame(rows, columns=["table", "column", "role", "reason"])


def assign_role(names: Iterable[str], role: Role, reason: str) -> dict[str, Assignment]:
    """Return the same assignment for each of `names`."""
    return dict.fromkeys(names, Assignment(role, reason))
