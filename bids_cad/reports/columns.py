"""Group the rows of columns.tsv for display."""

from typing import NamedTuple

import pandas as pd

from bids_cad.cohort.columns.roles import Role

# The limit for one group. columns.tsv lists all names.
MAX_LISTED_NAMES = 12


class RoleGroup(NamedTuple):
    """The columns that have one `role` for one `reason`. `columns` is their comma-separated names."""

    role: str
    columns: str
    reason: str


def group_roles(roles: pd.DataFrame) -> list[RoleGroup]:
    """Return the rows of columns.tsv in `roles`, merged where the role and the reason are the same."""
    groups = []
    for role in Role:
        for reason, rows in roles[roles["role"] == role].groupby("reason", sort=False):
            names = rows["column"].fillna("").replace("", "(unnamed)").unique().tolist()
            columns = ", ".join(names[:MAX_LISTED_NAMES])
            if len(names) > MAX_LISTED_NAMES:
                columns += f" and {len(names) - MAX_LISTED_NAMES} more"
            groups.append(RoleGroup(role, columns, str(reason)))
    return groups
