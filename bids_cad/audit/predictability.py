"""The second check: can the confounds be predicted from the adjusted features of controls?

The protocol is that of Touvron et al. 2019, section 3.1: 40% of the controls fit the adjustment, 40% train a
learner, and 20% test it. The permutation baseline repeats this with the confounds permuted among families.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn.preprocessing import StandardScaler

from bids_cad.audit.discordance import find_discordant_samples
from bids_cad.audit.learners import fit_and_predict
from bids_cad.design_matrix import is_age, is_continuous
from bids_cad.harmonization import algebra
from bids_cad.harmonization.diagnosis import remove_target_effect
from bids_cad.harmonization.imputation import Imputer, impute_and_harmonize
from bids_cad.splitting import (
    check_disjoint_groups,
    encode_groups,
    has_relatives,
    make_splitter,
    permute_groups,
)

REPEATS = 10
MIN_CONTROLS = 15
# A level with fewer participants cannot be in all three sets.
MIN_LEVEL_SIZE = 5
COMPONENTS = 32
LEARNER_KINDS = ("linear", "nonlinear")
ADJUST, LEARN, TEST = range(3)
Adjust = Callable[[np.ndarray, pd.DataFrame], Any]
"""Fits an adjustment, which has transform(features, confounds)."""


class PredictabilityScore(NamedTuple):
    """One learner's score for one confound. With `is_floor`, it is the permutation baseline."""

    confound: object
    learner: str
    metric: str
    value: float
    chance: float
    is_floor: bool = False


def predict_confounds(
    features: np.ndarray,
    confounds: pd.DataFrame,
    adjust: Adjust,
    seed: list[int],
    reduce: bool = False,
    groups: np.ndarray | None = None,
    has_baseline: bool = True,
    target: np.ndarray | None = None,
) -> list[PredictabilityScore]:
    """Return the scores of one repeat, on controls. One seed gives every adjustment the same splits.

    With `reduce`, the learners see the adjusted features' principal components. Each of `groups` stays in
    one set. `has_baseline` adds the scores of the permutation baseline. The effect of the regressors `target`
    is estimated without the test set, and removed first.
    """

    def score_split(table: pd.DataFrame) -> Iterator[PredictabilityScore]:
        set_indices = split_audit_sets(table, rng, codes)
        x = (
            features
            if target is None
            else remove_target_effect(features, target, confounds, set_indices != TEST)
        )
        x = adjust_features(x, table, set_indices, adjust)
        x = _project_on_components(x, set_indices == LEARN) if reduce else x
        return _predict_each(x, table, set_indices == LEARN, set_indices == TEST, rng, codes)

    rng = np.random.default_rng(seed)
    codes = encode_groups(groups, len(features))
    if len(np.unique(codes)) < MIN_CONTROLS:
        return []
    if not has_baseline:
        return list(score_split(confounds))
    return _score_with_permutation_baseline(score_split, confounds, rng, codes)


def probe_features(
    features: np.ndarray,
    confounds: pd.DataFrame,
    labels: np.ndarray,
    is_test: np.ndarray,
    seed: list[int],
    groups: np.ndarray | None = None,
) -> list[PredictabilityScore]:
    """Predict the confounds of the rows `is_test` from a model's `features`, after training on the rest.

    The effect of `labels`, which has one column or several, is taken out first, since the target alone says
    something of a confound.
    """
    codes = encode_groups(groups, len(labels))
    if len(labels) < 2 * MIN_CONTROLS:
        return []
    rng = np.random.default_rng(seed)
    centred = features.astype(float)
    design = np.column_stack([np.ones(len(labels)), labels])
    for rows in (is_test, ~is_test):
        centred[rows] -= design[rows] @ np.linalg.lstsq(design[rows], centred[rows])[0]
    x = _project_on_components(centred, ~is_test)
    return _score_with_permutation_baseline(
        lambda table: _predict_each(x, table, ~is_test, is_test, rng, codes), confounds, rng, codes
    )


def predict_diagnosis(
    features: np.ndarray,
    confounds: pd.DataFrame,
    labels: np.ndarray,
    adjust: Adjust,
    seed: list[int],
    groups: np.ndarray | None = None,
) -> list[PredictabilityScore]:
    """Return the scores of one repeat of section 3.2. `diag-biased` uses the age-discordant test rows."""
    rng = np.random.default_rng(seed)
    set_indices = np.empty(len(labels), int)
    groups = encode_groups(groups, len(labels))
    if has_relatives(groups):
        # A family may have both classes, so they are split together.
        set_indices = split_audit_sets(confounds, rng, groups, labels)
    else:
        set_indices[~labels] = split_audit_sets(confounds[~labels], rng)
        set_indices[labels] = split_audit_sets(confounds[labels], rng)
    set_indices[labels & (set_indices == ADJUST)] = LEARN
    check_disjoint_groups(groups[set_indices != TEST], groups[set_indices == TEST])
    x, is_train, is_test = (
        adjust_features(features, confounds, set_indices, adjust),
        set_indices == LEARN,
        set_indices == TEST,
    )
    subsets = {"diag-std": np.ones(is_test.sum(), bool)}
    if ages := [values for name, values in confounds.items() if is_age(name) and is_continuous(values)]:
        subsets["diag-biased"] = find_discordant_samples(labels, ages[0])[is_test]
    predictions = {
        kind: fit_and_predict(kind, x[is_train], labels[is_train], x[is_test], rng, groups[is_train])
        for kind in LEARNER_KINDS
    }
    return [
        PredictabilityScore(
            name, kind, "bac", compute_balanced_accuracy(labels[is_test][rows], predictions[kind][rows]), 0.5
        )
        for name, rows in subsets.items()
        if len(set(labels[is_test][rows])) == 2
        for kind in LEARNER_KINDS
    ]


def summarize_predictability(scores: Iterable[PredictabilityScore]) -> pd.DataFrame:
    """Return one row for each confound and learner, with `scores` averaged over the repeats."""
    table = pd.DataFrame(scores, columns=PredictabilityScore._fields)
    keys = ["confound", "learner", "metric"]
    table["floor"] = table["value"].where(table["is_floor"].astype(bool), math.nan)
    table.loc[table["is_floor"].astype(bool), ["value", "chance"]] = math.nan
    columns = {"mean": ("value", "mean"), "sd": ("value", "std"), "chance": ("chance", "mean")}
    summary = table.groupby(keys, sort=False).agg(**columns, floor=("floor", "mean"))
    return summary.dropna(subset="mean").reset_index()


def is_predictable(table: pd.DataFrame) -> pd.Series:
    """Return which rows beat chance by two corrected standard errors (Nadeau and Bengio 2003)."""
    gain = (table["mean"] - table["chance"]) * np.where(table["metric"] == "bac", 1, -1)
    return gain > 2 * table["sd"] * np.sqrt(1 / REPEATS + 20 / 80)


def split_audit_sets(
    confounds: pd.DataFrame,
    rng: np.random.Generator,
    groups: np.ndarray | None = None,
    labels: np.ndarray | None = None,
) -> np.ndarray:
    """Split 40/40/20 by whole `groups`, stratified by any `labels` and the categorical `confounds`."""
    folds = make_splitter("audit", rng).assign_folds(confounds, labels, groups)
    # Interleaved, so that a small stratum is spread over the sets and does not fill the first.
    return np.array([ADJUST, LEARN, TEST, ADJUST, LEARN])[folds]


def adjust_features(
    features: np.ndarray, confounds: pd.DataFrame, set_indices: np.ndarray, adjust: Adjust
) -> np.ndarray:
    """Return `features`, adjusted as fitted on the set `ADJUST` and standardized on the set `LEARN`."""
    training = features[set_indices == ADJUST], confounds[set_indices == ADJUST]
    imputer = Imputer.fit(*training) if algebra.has_missing_values(features) else None
    values = impute_and_harmonize(features, confounds, imputer, adjust(*training))
    return StandardScaler().fit(values[set_indices == LEARN]).transform(values)


def compute_balanced_accuracy(y_true: np.ndarray, predictions: np.ndarray) -> float:
    """Return the mean recall of `predictions` over the classes in `y_true`."""
    return float(np.mean([(predictions[y_true == level] == level).mean() for level in np.unique(y_true)]))


def _score_with_permutation_baseline(
    scores: Callable[[pd.DataFrame], Iterator[PredictabilityScore]],
    confounds: pd.DataFrame,
    rng: np.random.Generator,
    groups: np.ndarray,
) -> list[PredictabilityScore]:
    shuffled = confounds.iloc[permute_groups(groups, rng)]
    return [*scores(confounds), *(score._replace(is_floor=True) for score in scores(shuffled))]


def _project_on_components(x: np.ndarray, is_train: np.ndarray) -> np.ndarray:
    """Return `x`, centred on the rows `is_train`, along their leading axes, with a mean variance of 1."""
    squares, axes = algebra.compute_principal_axes(x[is_train], COMPONENTS)
    if not len(axes):
        return np.zeros((len(x), 1))
    return (x @ axes.T).astype(float) / np.sqrt(squares[:COMPONENTS].mean() / is_train.sum())


def _predict_each(
    x: np.ndarray,
    confounds: pd.DataFrame,
    is_train: np.ndarray,
    is_test: np.ndarray,
    rng: np.random.Generator,
    groups: np.ndarray,
) -> Iterator[PredictabilityScore]:
    check_disjoint_groups(groups[~is_test], groups[is_test])
    for name, values in confounds.items():
        if is_continuous(values):
            yield from _regress(name, x, values.to_numpy(float), is_train, is_test, rng, groups)
        else:
            is_usable = values.map(values.value_counts()).to_numpy(int) >= MIN_LEVEL_SIZE
            yield from _classify(
                name, x, pd.factorize(values)[0], is_usable & is_train, is_usable & is_test, rng, groups
            )


def _regress(
    name: object,
    x: np.ndarray,
    y: np.ndarray,
    is_train: np.ndarray,
    is_test: np.ndarray,
    rng: np.random.Generator,
    groups: np.ndarray,
) -> Iterator[PredictabilityScore]:
    """Yield each learner's fraction of unexplained variance: its squared error over that of the mean."""
    if np.ptp(y[is_train]) and np.ptp(y[is_test]):
        y = (y - y[is_train].mean()) / y[is_train].std()
        for kind in LEARNER_KINDS:
            errors = (
                fit_and_predict(kind, x[is_train], y[is_train], x[is_test], rng, groups[is_train])
                - y[is_test]
            )
            yield PredictabilityScore(name, kind, "fuv", np.mean(errors**2) / np.mean(y[is_test] ** 2), 1.0)


def _classify(
    name: object,
    x: np.ndarray,
    y: np.ndarray,
    is_train: np.ndarray,
    is_test: np.ndarray,
    rng: np.random.Generator,
    groups: np.ndarray,
) -> Iterator[PredictabilityScore]:
    levels = np.intersect1d(y[is_train], y[is_test])
    is_train = is_train & np.isin(y, levels)
    is_test = is_test & np.isin(y, levels)
    for kind in LEARNER_KINDS if len(levels) > 1 else ():
        predictions = fit_and_predict(kind, x[is_train], y[is_train], x[is_test], rng, groups[is_train])
        yield PredictabilityScore(
            name, kind, "bac", compute_balanced_accuracy(y[is_test], predictions), 1 / len(levels)
        )
