"""--feature-columns and --ignore-columns: columns by name or by glob."""

from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase

from bids_cad.cohort.tables.reader import get_column_key
from bids_cad.config import format_suggestion
from bids_cad.errors import UsageError


def match_keys(exact_names: Iterable[str], names: Collection[str]) -> set[str]:
    """Return the `names` that are among `exact_names`, in any letter case and punctuation."""
    keys = set(map(get_column_key, exact_names))
    return {name for name in names if get_column_key(name) in keys} if keys else set()


def match_names(patterns: Iterable[str], names: Collection[str]) -> set[str]:
    """Return the `names` that one of `patterns` spells out. A glob does so only if it is itself a name."""
    return match_keys((text for text in patterns if not {"*", "?"} & set(text) or text in names), names)


def match_patterns(patterns: Collection[str], names: Collection[str]) -> set[str]:
    """Return the `names` that one of `patterns` spells out, or matches as a glob in any letter case."""
    globs = [pattern.casefold() for pattern in patterns]
    matches = {name for glob in globs for name in names if fnmatchcase(name.casefold(), glob)}
    return matches | match_names(patterns, names)


def check_patterns(option: str, patterns: Iterable[str], names: Collection[str]) -> None:
    """Raise UsageError for the first of `option`'s `patterns` that matches none of `names`."""
    for pattern in patterns:
        if not match_patterns([pattern], names):
            raise UsageError(
                f"{option}: {pattern!r} matches no eligible column. {format_suggestion(pattern, names)}"
            )


def select_features(
    defaults: Collection[str],
    available: Collection[str],
    feature_patterns: Collection[str],
    ignored: Collection[str],
) -> list[str]:
    """Return the features among `available`, in its order.

    If `feature_patterns` match any of `defaults`, their matches replace them, and else they add to them.
    A column in `ignored` is left out, unless a pattern spells out its name.
    """
    matches = match_patterns(feature_patterns, available)
    selected = matches.union(defaults) if matches.isdisjoint(defaults) else matches
    selected = selected.difference(ignored) | match_names(feature_patterns, available)
    return [name for name in available if name in selected]
