"""Evaluate the --where condition on the tables' columns. It is parsed as Python, and never executed."""

import ast
import operator
import re
from functools import cache, partial, reduce
from typing import Any

import pandas as pd

from bids_cad.cohort.columns.names import is_sex
from bids_cad.cohort.phenotypes.lookup import Phenotypes
from bids_cad.cohort.tables.values import is_number, to_numbers
from bids_cad.config import format_suggestion
from bids_cad.errors import UsageError

ORDER_OPERATORS: dict[type, Any] = {
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
TOKEN = re.compile(r"""'[^']*'|"[^"]*"|`[^`]+`|&+|\|+|~|[=!<>]?=|\b(?:AND|OR|NOT|IN)\b""")
OPERATOR_TRANSLATIONS = {"&": " and ", "&&": " and ", "|": " or ", "||": " or ", "~": " not ", "=": "=="}
EXAMPLE_CONDITION = "age >= 50 and site in ['A', 'B']"


def parse_condition(text: str) -> tuple[ast.expr, dict[str, str]]:
    """Return the syntax tree of `text`, and the column name for each placeholder of a name in backticks."""
    quoted_names: dict[str, str] = {}

    def translate_token(token: re.Match[str]) -> str:
        if token[0].startswith("`"):
            quoted_names[name := f"quoted{len(quoted_names)}_"] = token[0][1:-1]
            return name
        return token[0].lower() if token[0].isalpha() else OPERATOR_TRANSLATIONS.get(token[0], token[0])

    return ast.parse(TOKEN.sub(translate_token, text).strip(), mode="eval").body, quoted_names


class Condition:
    """The condition `text`, evaluated on `phenotypes`.

    With `checks_levels`, comparing a column with a text value that no row has raises UsageError.

    Attributes:
        is_met: a nullable boolean for each scan, which is NA where the result depends on a missing value.
        columns: the headings of the columns that the condition reads.
    """

    def __init__(self, text: str, phenotypes: Phenotypes, checks_levels: bool = True) -> None:
        self.columns: list[str] = []
        self._text = text
        self._phenotypes = phenotypes
        self._checks_levels = checks_levels
        try:
            tree, self._quoted_names = parse_condition(text)
        except SyntaxError, ValueError:
            raise self._build_syntax_error() from None
        self.is_met = self._evaluate(tree)

    def _build_syntax_error(self) -> UsageError:
        return UsageError(
            f'--where: {self._text!r} is not a condition such as "{EXAMPLE_CONDITION}". '
            "Put text in quotes, and a column whose name has spaces in `backticks`."
        )

    def _evaluate(self, node: ast.expr) -> pd.Series:
        match node:
            case ast.BoolOp(op, values):
                combine = operator.and_ if isinstance(op, ast.And) else operator.or_
                return reduce(combine, map(self._evaluate, values))
            case ast.UnaryOp(ast.Not(), operand):
                return ~self._evaluate(operand)
            case ast.Compare(left, ops, rights):
                return reduce(
                    operator.and_, map(self._compare, [left, *rights[:-1]], ops, rights, strict=True)
                )
        raise self._build_syntax_error()

    def _compare(self, left_node: ast.expr, op: ast.cmpop, right_node: ast.expr) -> pd.Series:
        left = self._resolve_operand(left_node, must_be_column=True)
        right = self._resolve_operand(right_node, must_be_column=not isinstance(left, pd.Series))
        if not isinstance(left, pd.Series) and not isinstance(right, pd.Series):
            raise self._build_syntax_error()
        if type(op) in ORDER_OPERATORS:
            return ORDER_OPERATORS[type(op)](self._convert_to_numbers(left), self._convert_to_numbers(right))
        if isinstance(op, ast.Is | ast.IsNot):
            raise self._build_syntax_error()
        column, other = (left, right) if isinstance(left, pd.Series) else (right, left)
        is_equal = _compare_levels(self._phenotypes, column, other, self._checks_levels)
        return ~is_equal if isinstance(op, ast.NotEq | ast.NotIn) else is_equal

    def _resolve_operand(self, node: ast.expr, must_be_column: bool = False) -> Any:
        """Return the cells of the column that `node` names, or else its literal values as a list of texts.

        Unless `must_be_column`, a bare word that is not a column is a literal, because shells remove quotes.
        """
        match node:
            case ast.Name(word):
                name = self._quoted_names.get(word, word)
                aliases = list(filter(is_sex, self._phenotypes.columns.values())) if is_sex(name) else []
                if not (
                    must_be_column
                    or word in self._quoted_names
                    or self._phenotypes.find_column(name, *aliases)
                ):
                    return [word]
                self.columns.append(self._phenotypes.require_column(name, "--where", *aliases))
                return self._phenotypes.get_cells(self.columns[-1])
            case ast.Constant(value):
                return [str(value)]
            case ast.UnaryOp(ast.USub(), ast.Constant(value)):
                return [f"-{value!s}"]
            case ast.List(items) | ast.Tuple(items) | ast.Set(items):
                return [
                    item.id if isinstance(item, ast.Name) else self._resolve_operand(item)[0]
                    for item in items
                ]
        raise self._build_syntax_error()

    def _convert_to_numbers(self, operand: Any) -> Any:
        if isinstance(operand, pd.Series):
            return to_numbers(operand).astype("Float64").reset_index(drop=True)
        if len(operand) != 1 or not is_number(operand[0]):
            raise UsageError(f"--where: < and > compare numbers, and {', '.join(operand)!r} is not one.")
        return to_numbers(pd.Series(operand))[0]


def _compare_levels(phenotypes: Phenotypes, column: pd.Series, other: Any, checks_levels: bool) -> pd.Series:
    """Return whether `column` equals `other`, which is a column or a list of texts, in any spelling.

    With `checks_levels`, a text that no row has raises UsageError, because it is probably a typo.
    """
    get_key = cache(partial(phenotypes.resolve_level, str(column.name)))

    def get_keys(cells: pd.Series) -> pd.Series:
        return cells.map(get_key, na_action="ignore").astype("string").reset_index(drop=True)

    column_keys = get_keys(column)
    if isinstance(other, pd.Series):
        return (column_keys == get_keys(other)).astype("boolean")
    for text in other:
        if checks_levels and not is_number(text) and not column_keys.eq(get_key(text)).any():
            hint = format_suggestion(text, column.dropna().unique())
            raise UsageError(f"--where: no one has {text!r} for {column.name!r}. {hint}")
    return column_keys.isin(list(map(get_key, other))).astype("boolean").mask(column_keys.isna())
