"""Every split of a cohort. Rows that share a value of `groups` are never on both sides of one.

The splitters have scikit-learn's interface, with the table of confounds as `X`. `make_splitter` creates them.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from bids_cad.design_matrix import get_site_names, group_rows_by_site, is_continuous
from bids_cad.errors import BadDataError

OUTER_FOLDS = 5
INNER_FOLDS = 3
AUDIT_FOLDS = 5
SITE_FOLDS = 5
HOLDOUT_FOLDS = 5
# The fold number of a row that is in every training set and no test set, and of one that is in neither.
TRAIN_ONLY = -1
EXCLUDED = -2
# A set of sites is held out only if this many groups of each class remain for training.
MIN_TRAINING_GROUPS = 5
# Groups of one size are permuted among themselves only if there are this many.
MIN_EXCHANGEABLE_GROUPS = 5

RandomState = int | np.random.Generator
SplitKind = Literal["outer", "inner", "sites", "audit", "learner", "holdout"]


def encode_groups(groups: ArrayLike | None, row_count: int) -> np.ndarray:
    """Return the `groups` of `row_count` rows as consecutive integers from 0, in order of appearance.

    A row whose value is missing is a group of its own, and so is every row if `groups` is None.
    """
    if groups is None:
        return np.arange(row_count)
    codes = pd.Series(groups).factorize()[0]
    return pd.factorize(np.where(codes < 0, -1 - np.arange(row_count), codes))[0]


def has_relatives(groups: np.ndarray | None) -> bool:
    """Return whether any two rows share a value of `groups`."""
    return groups is not None and len(np.unique(groups)) < len(groups)


def count_groups_per_class(labels: np.ndarray, groups: np.ndarray, class_count: int = 2) -> list[int]:
    """Return how many `groups` contain each of `class_count` classes. `labels` are booleans or indices."""
    return [len(np.unique(groups[labels == index])) for index in range(class_count)]


def check_disjoint_groups(train_groups: np.ndarray, test_groups: np.ndarray) -> None:
    """Raise a ValueError if any value is in both `train_groups` and `test_groups`."""
    shared = np.intersect1d(train_groups, test_groups)
    if len(shared):
        raise ValueError(
            f"{len(shared)} groups are in both the training set and the test set, such as group {shared[0]}."
        )


def get_fold_indices(folds: np.ndarray, fold: int, groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the training and test indices of `fold`, after checking that they share none of `groups`.

    `folds` has each row's fold number, `TRAIN_ONLY` or `EXCLUDED`.
    """
    train = np.flatnonzero((folds != fold) & (folds != EXCLUDED))
    test = np.flatnonzero(folds == fold)
    check_disjoint_groups(groups[train], groups[test])
    return train, test


def exclude_relatives(folds: np.ndarray, fold: int, groups: np.ndarray) -> np.ndarray:
    """Return `folds`, with `EXCLUDED` for each row outside `fold` that shares one of `groups` with it."""
    is_test = folds == fold
    return np.where(~is_test & np.isin(groups, groups[is_test]), EXCLUDED, folds)


class Splitter:
    """A scikit-learn cross-validator that is defined by each row's fold number."""

    def assign_folds(
        self, X: pd.DataFrame, y: np.ndarray | None = None, groups: np.ndarray | None = None
    ) -> np.ndarray:
        """Return each row's fold number, for the confounds `X`, the classes `y` and the `groups`."""
        raise NotImplementedError

    def split(
        self, X: pd.DataFrame, y: np.ndarray | None = None, groups: np.ndarray | None = None
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the training and test indices of each fold that `assign_folds(X, y, groups)` fills."""
        groups = encode_groups(groups, len(X))
        folds = self.assign_folds(X, y, groups)
        for fold in np.unique(folds[folds >= 0]).tolist():
            yield get_fold_indices(self._mask_folds(folds, fold, groups), fold, groups)

    def get_n_splits(
        self, X: pd.DataFrame, y: np.ndarray | None = None, groups: np.ndarray | None = None
    ) -> int:
        """Return how many splits `split(X, y, groups)` yields."""
        folds = self.assign_folds(X, y, groups)
        return len(np.unique(folds[folds >= 0]))

    def _mask_folds(self, folds: np.ndarray, fold: int, groups: np.ndarray) -> np.ndarray:
        return folds


@dataclass(frozen=True)
class StratifiedSplitter(Splitter):
    """`n_splits` folds of whole groups, stratified by `y`, and within it by the confounds in `stratify_by`.

    With `requires_all_classes`, each fold has every class. A generator as
    `random_state` is advanced by each call.
    """

    n_splits: int
    random_state: RandomState
    stratify_by: Literal["site", "categories"] | None = None
    requires_all_classes: bool = False

    def assign_folds(
        self, X: pd.DataFrame, y: np.ndarray | None = None, groups: np.ndarray | None = None
    ) -> np.ndarray:
        """Return each row's fold number, for the confounds `X`, the classes `y` and the `groups`."""
        groups = encode_groups(groups, len(X))
        strata = [] if y is None else [np.asarray(y)]
        if self.stratify_by:
            strata.append(get_site_names(X))
        if self.stratify_by == "categories":
            strata += [values.to_numpy(str) for _, values in X.items() if not is_continuous(values)]
        order = np.lexsort([np.random.default_rng(self.random_state).permutation(len(X)), *strata[::-1]])
        folds = np.empty(len(X), int)
        if not has_relatives(groups):
            folds[order] = np.arange(len(X)) % self.n_splits
            return folds
        if self.requires_all_classes:
            _check_group_counts(np.asarray(y, int), groups, self.n_splits)
        sorted_strata = [values[order] for values in strata]
        folds[order] = _assign_groups(sorted_strata, encode_groups(groups[order], len(X)), self.n_splits)
        return folds


class SiteSplitter(Splitter):
    """Holds out whole sites, in up to `SITE_FOLDS` sets of similar size.

    A family may span sites, so `split` drops the test rows' relatives from the training set.
    """

    def assign_folds(
        self, X: pd.DataFrame, y: np.ndarray | None = None, groups: np.ndarray | None = None
    ) -> np.ndarray:
        """Return each row's fold, or `TRAIN_ONLY` if holding it out leaves too few `groups` of a class."""
        groups = encode_groups(groups, len(X))
        labels = np.asarray(y, int)
        class_count = _count_classes(labels)
        folds = np.zeros(len(X), int)
        sizes = np.zeros(SITE_FOLDS)
        for rows in sorted(group_rows_by_site(X).values(), key=len, reverse=True):
            folds[rows] = sizes.argmin()
            sizes[sizes.argmin()] += len(rows)
        for fold in range(SITE_FOLDS):
            train, test = get_fold_indices(exclude_relatives(folds, fold, groups), fold, groups)
            if min(count_groups_per_class(labels[train], groups[train], class_count)) < MIN_TRAINING_GROUPS:
                folds[test] = TRAIN_ONLY
        return folds

    def _mask_folds(self, folds: np.ndarray, fold: int, groups: np.ndarray) -> np.ndarray:
        return exclude_relatives(folds, fold, groups)


@dataclass(frozen=True)
class HoldoutSplitter(Splitter):
    """A test set (fold 0) and a validation set (fold 1) of 20% each, and a training set (`TRAIN_ONLY`).

    Each has as many cases as controls. The surplus of the larger class is `EXCLUDED`.
    """

    random_state: RandomState

    def assign_folds(
        self, X: pd.DataFrame, y: np.ndarray | None = None, groups: np.ndarray | None = None
    ) -> np.ndarray:
        """Return each row's set, for the binary `y` and the `groups`. `X` gives the row count."""
        rng = np.random.default_rng(self.random_state)
        labels = np.asarray(y, bool)
        folds = np.full(len(X), EXCLUDED)
        if has_relatives(groups):
            splitter = StratifiedSplitter(HOLDOUT_FOLDS, rng, requires_all_classes=True)
            unbalanced = splitter.assign_folds(X, labels, groups)
            unbalanced[unbalanced > 1] = TRAIN_ONLY
            for fold in (0, 1, TRAIN_ONLY):
                folds[_draw_balanced_rows(labels, unbalanced == fold, rng)] = fold
            return folds
        rows = _draw_balanced_rows(labels, np.ones(len(X), bool), rng)
        held_out_count = round(rows.shape[1] / HOLDOUT_FOLDS)
        folds[rows] = TRAIN_ONLY
        folds[rows[:, :held_out_count]] = 0
        folds[rows[:, held_out_count : 2 * held_out_count]] = 1
        return folds

    def _mask_folds(self, folds: np.ndarray, fold: int, groups: np.ndarray) -> np.ndarray:
        return np.where(folds == 1 - fold, EXCLUDED, folds)


def make_splitter(kind: SplitKind, random_state: RandomState = 0) -> Splitter:
    """Return the splitter for one `kind` of split, seeded by `random_state`.

    `outer` and `inner` are the nested cross-validation, `sites` holds out sites, `audit` divides the controls
    for the predictability check, `learner` tunes that check's learners, and `holdout` is for the t-masking
    study.
    """
    splitters: dict[SplitKind, Splitter] = {
        "outer": StratifiedSplitter(OUTER_FOLDS, random_state, "site", requires_all_classes=True),
        "inner": StratifiedSplitter(INNER_FOLDS, random_state, "site", requires_all_classes=True),
        "sites": SiteSplitter(),
        "audit": StratifiedSplitter(AUDIT_FOLDS, random_state, "categories"),
        "learner": StratifiedSplitter(INNER_FOLDS, random_state),
        "holdout": HoldoutSplitter(random_state),
    }
    return splitters[kind]


def permute_groups(groups: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return a permutation of the rows, drawn from `rng`, that exchanges whole `groups` of equal size.

    Relatives then still share their permuted site and age. Groups of rare sizes are pooled and reordered.
    """
    groups = encode_groups(groups, len(groups))
    sizes = np.bincount(groups)
    blocks = np.where(np.bincount(sizes)[sizes] >= MIN_EXCHANGEABLE_GROUPS, sizes, 0)[groups]
    ranks = np.argsort(rng.permutation(len(sizes)))
    permutation = np.empty(len(groups), int)
    permutation[np.lexsort([groups, blocks])] = np.lexsort([ranks[groups], blocks])
    return permutation


def _count_classes(labels: np.ndarray) -> int:
    return max(int(labels.max(initial=0)) + 1, 2)


def _check_group_counts(labels: np.ndarray, groups: np.ndarray, n_splits: int) -> None:
    counts = count_groups_per_class(labels, groups, _count_classes(labels))
    if min(counts) < n_splits:
        raise BadDataError(
            f"Cannot give each of {n_splits} folds every class and keep relatives together: a class of "
            f"{(labels == np.argmin(counts)).sum()} participants is in {min(counts)} families, and "
            f"each class needs {n_splits}. The largest family has "
            f"{np.bincount(groups).max()} members. Check that the family column (--family) identifies "
            "relatives, or add unrelated participants."
        )


def _assign_groups(strata: list[np.ndarray], groups: np.ndarray, n_splits: int) -> np.ndarray:
    """Assign each group, largest first, to the fold where it adds least to the strata's chi-square.

    The cells are the whole cohort, the classes (the first of `strata`), and each further subdivision. A fold
    that lacks one of the group's classes takes precedence, so with two classes each fold gets both if it can.
    """
    levels = [np.zeros(len(groups), int)]
    for values in strata:
        codes = np.unique(values, return_inverse=True)[1]
        subdivision = np.unique(levels[-1] * len(groups) + codes, return_inverse=True)[1]
        levels.append(levels[-1].max() + 1 + subdivision)
    cells = np.column_stack(levels)
    classes = cells[:, min(1, len(strata))]
    cell_weights = 1 / np.bincount(cells.ravel())
    sizes = np.bincount(groups)
    members = np.split(np.argsort(groups, kind="stable"), np.cumsum(sizes)[:-1])
    order = np.argsort(-sizes, kind="stable")
    # One group with several classes goes to each fold first, so that none is spent on a fold that has one.
    is_mixed = pd.Series(classes).groupby(groups).nunique().to_numpy() > 1
    order = pd.unique(np.r_[order[is_mixed[order]][:n_splits], order])
    counts = np.zeros((len(cell_weights), n_splits))
    folds = np.empty(len(groups), int)
    for rows in (members[group] for group in order):
        group_cells = cells[rows].ravel()
        cost = cell_weights[group_cells] @ counts[group_cells]
        has_classes = counts[classes[rows]].all(0)
        fold = np.lexsort([cost, has_classes])[0]
        np.add.at(counts[:, fold], group_cells, 1)
        folds[rows] = fold
    return folds


def _draw_balanced_rows(labels: np.ndarray, is_eligible: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return equally many indices of eligible cases and controls, shuffled, in an array with two rows."""
    classes = [rng.permutation(np.flatnonzero(is_eligible & is_member)) for is_member in (labels, ~labels)]
    return np.stack([rows[: min(map(len, classes))] for rows in classes])
