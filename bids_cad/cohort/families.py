"""Participants who must stay on one side of every split: declared relatives, and rows that are alike."""

import logging
import re

import numpy as np
import pandas as pd
from scipy.cluster.hierarchy import DisjointSet

from bids_cad.cohort.similarity import BACKGROUND_RANK, find_similar_pairs

log = logging.getLogger(__name__)

# These never name a family.
PLACEHOLDER = re.compile(
    r"-\d+(\.0*)?|\W*|n\W?a|nan|nd|no|none|null|missing|unk(nown)?|unrelated|single(ton)?s?"
    r"|(not?|non)[\W_]*(applicable|available|family|related|twin)",
    re.IGNORECASE,
)
# These may be real IDs, so they are placeholders only if far more rows share them than share any other.
NUMERIC_CODE = re.compile(r"(0+|7{2,}|8{2,}|9{2,})(\.0*)?")
NUMERIC_CODE_RATIO = 2
WORD = re.compile(r"\D+")
WORD_RATIO = 5
MIN_WORD_COUNT = 10
# A label that many share may have a few variants, such as one for cases and one for controls.
MAX_PLACEHOLDER_WORDS = 3
SIMILAR = "similar"


def assign_families(declared: pd.DataFrame, features: pd.DataFrame, confounds: pd.DataFrame) -> pd.Series:
    """Return a family name for each row of `declared`, or None for a participant without relatives.

    `declared` has a text column for each source of family IDs, with None where an ID is missing. `features`
    and `confounds` have the same rows, in the same order. Families are the connected components of all the
    shared IDs and of the pairs from `find_similar_pairs`.
    """
    families = DisjointSet(range(len(declared)))
    names: dict[int, str] = {}
    for column, values in declared.reset_index(drop=True).items():
        family_ids, placeholder_counts = drop_placeholders(values)
        for value, count in placeholder_counts[placeholder_counts > 1].items():
            log.info("In the column %s, %r (%d rows) means no family.", column, value, count)
        family_ids = family_ids[family_ids.duplicated(keep=False)]
        first_rows: dict[str, int] = {}
        for row, family_id in zip(family_ids.index, family_ids, strict=True):
            families.merge(first_rows.setdefault(family_id, row), row)
            names.setdefault(row, family_id)
        if first_rows:
            log.info(
                "The column %s puts %d participants in %d families.", column, len(family_ids), len(first_rows)
            )
    pairs = _limit_chains(find_similar_pairs(features, confounds), len(declared))
    if link_count := sum(families.merge(first, second) for first, second in pairs):
        log.warning(
            "%d pairs of participants with no family ID in common are as alike as rescans or twins. They "
            "stay in the same fold, and share a family_id in cohort.tsv.",
            link_count,
        )
    return pd.Series(_name_families(families, names), declared.index, object)


def select_declared_ids(declared: pd.DataFrame) -> pd.Series:
    """Return each row's first family ID in `declared`, or None. An ID that no other row has is kept."""
    result = pd.Series(None, declared.index, object)
    for _, values in declared.items():
        family_ids, _ = drop_placeholders(values)
        result = result.fillna(family_ids)
    return result


def drop_placeholders(values: pd.Series) -> tuple[pd.Series, pd.Series]:
    """Return the entries of `values` that name a family, and the count of each value that means no family."""
    family_ids = values.dropna().astype(str)
    counts = family_ids.value_counts()
    placeholders = [value for value in counts.index if PLACEHOLDER.fullmatch(value)]
    words = counts.drop(placeholders)[:MAX_PLACEHOLDER_WORDS]
    words = words[[bool(WORD.fullmatch(value)) and count >= MIN_WORD_COUNT for value, count in words.items()]]
    codes = counts[counts.index.str.fullmatch(NUMERIC_CODE)]
    other_counts = counts.drop([*placeholders, *words.index, *codes.index])
    largest_family = other_counts.to_numpy().max(initial=1)
    placeholders += list(words.index[words > WORD_RATIO * largest_family])
    placeholders += list(codes.index[codes > NUMERIC_CODE_RATIO * largest_family])
    return family_ids[~family_ids.isin(placeholders)], counts[placeholders]


def _limit_chains(pairs: pd.DataFrame, row_count: int) -> list[tuple[int, int]]:
    """Return the `pairs`, in order, except those that would connect more than `BACKGROUND_RANK` rows."""
    components = DisjointSet(range(row_count))
    accepted_pairs = []
    for first, second in zip(pairs["first"], pairs["second"], strict=True):
        size = components.subset_size(first) + components.subset_size(second)
        if size <= BACKGROUND_RANK and components.merge(first, second):
            accepted_pairs.append((first, second))
    return accepted_pairs


def _name_families(families: DisjointSet, declared_names: dict[int, str]) -> np.ndarray:
    """Name each family after a member's declared ID. A name that is taken or absent gets a number."""
    names = np.full(len(families), None, object)
    reserved_names = set(declared_names.values())
    used_names = set()
    number = 0
    for members in (sorted(subset) for subset in families.subsets() if len(subset) > 1):
        stem = next((declared_names[row] for row in members if row in declared_names), SIMILAR)
        name = stem
        while name in used_names or name == SIMILAR or (name != stem and name in reserved_names):
            number += 1
            name = f"{stem}-{number}"
        used_names.add(name)
        names[members] = name
    return names
