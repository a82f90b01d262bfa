"""The training `--where` condition of a saved model, and its application to new participants."""

import ast
import dataclasses
import logging
from collections.abc import Iterable, Sequence

from bids_cad.cohort.columns.variables import Variables
from bids_cad.cohort.phenotypes.lookup import Phenotypes
from bids_cad.cohort.phenotypes.where import Condition, parse_condition
from bids_cad.cohort.tables.participants import ID_NAMES
from bids_cad.cohort.tables.reader import get_column_key
from bids_cad.errors import UsageError

log = logging.getLogger(__name__)


def split_clauses(text: str | None) -> list[str]:
    """Return the clauses that `and` joins in the condition `text`, each of them a condition."""
    if not text:
        return []
    tree, quoted_names = parse_condition(text)
    for node in ast.walk(tree):
        if isinstance(node, ast.Name) and node.id in quoted_names:
            node.id = f"`{quoted_names[node.id]}`"
    return list(map(ast.unparse, _flatten_conjunction(tree)))


def _flatten_conjunction(node: ast.expr) -> list[ast.expr]:
    if isinstance(node, ast.BoolOp) and isinstance(node.op, ast.And):
        return [clause for value in node.values for clause in _flatten_conjunction(value)]
    return [node]


def _find_names(text: str) -> set[str]:
    """Return the column key of every name in the condition `text`."""
    tree, quoted_names = parse_condition(text)
    return {
        get_column_key(quoted_names.get(node.id, node.id))
        for node in ast.walk(tree)
        if isinstance(node, ast.Name)
    }


def select_saved_clauses(text: str | None, participant_ids: Iterable[str]) -> list[str]:
    """Return the clauses of `text` that a model stores: none on an ID column or on `participant_ids`."""
    id_columns = set(map(get_column_key, ID_NAMES))
    quoted_ids = [
        repr(spelling) for name in participant_ids for spelling in (name, name.removeprefix("sub-"))
    ]
    return [
        clause
        for clause in split_clauses(text)
        if not _find_names(clause) & id_columns
        # A quoted number is more often a code than an ID.
        and not any(spelling in clause for spelling in quoted_ids if not spelling.strip("'").isdigit())
    ]


def apply_saved_clauses(variables: Variables, clauses: Sequence[str], phenotypes: Phenotypes) -> Variables:
    """Return `variables` with a model's `clauses` added to the condition, if `phenotypes` has their columns.

    A clause is skipped if it selects sites, or if this run's `--where` reads one of its columns.
    """
    columns = variables.columns
    applied_clauses = split_clauses(columns.where)
    overridden_columns = {name for text in applied_clauses for name in Condition(text, phenotypes).columns}
    is_selected = variables.inclusion_mask
    for clause in clauses:
        try:
            condition = Condition(clause, phenotypes, checks_levels=False)
        except UsageError as error:
            log.warning("The training condition %s cannot be applied. %s", clause, error)
            continue
        if overridden_columns & set(condition.columns) or set(condition.columns) <= set(columns.site or ()):
            log.info(
                "The training condition %s is not applied: it selects sites, or --where replaces it.", clause
            )
            continue
        log.info("The training condition %s is applied.", clause)
        # A participant without a diagnosis is scored.
        is_met = condition.is_met.fillna(True) if columns.target in condition.columns else condition.is_met
        is_selected = is_selected & is_met
        applied_clauses.append(clause)
    where = (
        " and ".join(f"({text})" if len(applied_clauses) > 1 else text for text in applied_clauses) or None
    )
    return dataclasses.replace(
        variables, inclusion_mask=is_selected, columns=dataclasses.replace(columns, where=where)
    )
