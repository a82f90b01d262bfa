"""The scorers of two classes, and of several."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from bids_cad.audit import association
from bids_cad.audit.auc import (
    compute_auc_influence,
    compute_ordinary_auc,
    compute_overlap_weighted_auc,
    summarize_auc,
)
from bids_cad.audit.classification import NO_ESTIMATE, compute_rates
from bids_cad.audit.discordance import MIN_GROUP_SIZE, compute_discordant_auc
from bids_cad.audit.propensity import compute_effective_size, compute_overlap_weights, fit_logistic
from bids_cad.audit.recalibration import fit_recalibration
from bids_cad.audit.scorer import MIN_EFFECTIVE_N, Influence, Scorer, Statistic
from bids_cad.design_matrix import DesignMatrix
from bids_cad.splitting import count_groups_per_class
from bids_cad.thresholds import AUC, MEAN_AUC, OPERATING_POINT

# Without information, all probabilities should tie. Rounding keeps the solver's tolerance from ranking them.
BASELINE_DECIMAL_COUNT = 4
_AUC_COLUMNS = (
    "auc",
    "bac",
    "auc_deconfounded",
    "auc_deconfounded_low",
    "auc_deconfounded_high",
    "auc_low",
    "auc_high",
)


def get_decision_threshold(scores: np.ndarray) -> float:
    """Return the score above which a case is predicted, or NaN if `scores` are not probabilities."""
    return OPERATING_POINT if scores.min() >= 0 and scores.max() <= 1 else math.nan


@dataclass(frozen=True, repr=False)
class BinaryScorer(Scorer):
    """The AUC of a score for the boolean `y`, with overlap weights.

    Attributes:
        comparison_count: the number of tests for which intervals and p values are corrected.
    """

    comparison_count: int = 1

    metric = AUC
    leading_columns = (*_AUC_COLUMNS, "sensitivity", "specificity")

    @cached_property
    def weights(self) -> np.ndarray:
        return compute_overlap_weights(self.y, self.confounds, self.groups)

    @property
    def effective_n(self) -> float:
        return compute_effective_size(self.weights, self.y, self.groups)

    @cached_property
    def balance_scores(self) -> np.ndarray:
        """The whole cohort's logistic fit of `y` on the confounds, as a check of the weights' balance.

        Out-of-fold scores would fall far below chance: the weights balance the whole cohort exactly, so a
        training set's chance pattern is reversed in its test fold.
        """
        design = DesignMatrix(self.confounds)
        columns = np.hstack(
            [design.build_site_indicators(self.confounds), design.build_linear_matrix(self.confounds)]
        )
        return (columns @ fit_logistic(columns, self.y)[1:]).round(BASELINE_DECIMAL_COUNT)

    def estimate_ordinary(self, outputs: np.ndarray, is_frozen: bool = False) -> Statistic:
        return compute_ordinary_auc(self.y, outputs, self.groups, is_frozen, self.comparison_count)

    def estimate_deconfounded(self, outputs: np.ndarray, is_frozen: bool = False) -> Statistic:
        return compute_overlap_weighted_auc(
            self.y, outputs, self.weights, self.groups, is_frozen, self.comparison_count
        )

    def estimate_balance(self, outputs: np.ndarray) -> Statistic:
        return self.estimate_deconfounded(self.balance_scores)

    def compute_influence(self, outputs: np.ndarray) -> Influence:
        return compute_auc_influence(self.y, outputs, self.weights)

    def summarize_outputs(self, outputs: np.ndarray) -> dict[str, float]:
        sensitivity = specificity = NO_ESTIMATE
        if not math.isnan(threshold := get_decision_threshold(outputs)):
            rates = compute_rates(self.y, outputs > threshold, self.groups)
            sensitivity, specificity = (rate.compute_wilson_interval() for rate in rates)
        return {
            "bac": (sensitivity.value + specificity.value) / 2,
            **sensitivity.to_columns("sensitivity"),
            **specificity.to_columns("specificity"),
        }

    def summarize_subgroup(self, outputs: np.ndarray, rows: np.ndarray, is_frozen: bool) -> dict[str, Any]:
        y = self.y[rows]
        values = outputs[rows]
        groups = self.groups[rows]
        row = {"cases": y.sum(), "controls": (~y).sum(), **NO_ESTIMATE.to_columns("auc")}
        row |= dict.fromkeys(["auc_deconfounded", "sensitivity", "specificity"], math.nan)
        if min(count_groups_per_class(y, groups)) >= MIN_GROUP_SIZE:
            row |= compute_ordinary_auc(y, values, groups, is_frozen).to_columns("auc")
            row["auc_deconfounded"] = compute_overlap_weighted_auc(
                y, values, self.weights[rows], groups
            ).value
        if not math.isnan(threshold := get_decision_threshold(outputs)):
            row["sensitivity"] = pd.Series(values[y] > threshold).mean()
            row["specificity"] = pd.Series(values[~y] <= threshold).mean()
        return row

    def summarize_discordance(self, outputs: np.ndarray, confound: pd.Series) -> dict[str, float]:
        return compute_discordant_auc(self.y, outputs, confound)

    def compute_associations(self) -> pd.DataFrame:
        return association.compute_associations(self.y, self.confounds, self.weights)

    def fit_uncertainty(self, outputs: np.ndarray) -> dict[str, Any]:
        return {"recalibration": fit_recalibration(self.y, outputs, self.weights, self.groups)}


class Pair(NamedTuple):
    """Two classes of a multiclass target, by index, with their `rows` and the `scorer` of those."""

    first: int
    second: int
    rows: np.ndarray
    scorer: BinaryScorer

    def select_outputs(self, probabilities: np.ndarray) -> np.ndarray:
        """Return the probability of `second` in `rows`, given one of the two classes."""
        first, second = probabilities[self.rows][:, [self.first, self.second]].T + np.finfo(float).tiny
        return second / (first + second)


@dataclass(frozen=True, repr=False)
class MulticlassScorer(Scorer):
    """The mean AUC over the pairs of `class_count` classes (Hand and Till 2001), from their probabilities.

    Each pair is balanced by its own overlap weights, so a site that lacks a third class still counts for it.
    A pair that overlaps too little is left out of the deconfounded mean.
    """

    class_count: int

    metric = MEAN_AUC
    leading_columns = _AUC_COLUMNS

    @cached_property
    def _pairs(self) -> list[Pair]:
        """The pairs of the classes that are present."""
        pairs = []
        for first, second in combinations(np.unique(self.y).tolist(), 2):
            rows = np.isin(self.y, (first, second))
            scorer = BinaryScorer(
                self.y[rows] == second,
                self.confounds[rows],
                self.groups[rows],
                math.comb(self.class_count, 2),
            )
            pairs.append(Pair(first, second, rows, scorer))
        return pairs

    @cached_property
    def _overlapping_pairs(self) -> list[Pair]:
        return [pair for pair in self._pairs if pair.scorer.effective_n >= MIN_EFFECTIVE_N]

    @cached_property
    def weights(self) -> np.ndarray:
        """The generalized overlap weights of Li and Li 2019, scaled to 0.5 in a balanced, unconfounded study.

        A row's is 1 over the sum of its class's odds against every class, which the pairs' weights give. It
        is zero at a site that lacks a class.
        """
        odds = np.ones(len(self.y))
        with np.errstate(divide="ignore"):
            for pair in self._pairs:
                odds[pair.rows] += 1 / pair.scorer.weights - 1
        return len(np.unique(self.y)) / 2 / odds

    @property
    def effective_n(self) -> float:
        if pairs := self._overlapping_pairs:
            return _pool_sizes(pairs, [pair.scorer.effective_n for pair in pairs])
        return max((pair.scorer.effective_n for pair in self._pairs), default=0)

    def iterate_pairs(self) -> Iterator[Pair]:
        return iter(self._pairs)

    def estimate_ordinary(self, outputs: np.ndarray, is_frozen: bool = False) -> Statistic:
        scorers = [pair.scorer for pair in self._pairs]
        weights = [np.abs(scorer.y - scorer.y.mean()) for scorer in scorers]
        sizes = [compute_effective_size(w, s.y, s.groups) for w, s in zip(weights, scorers, strict=True)]
        influences = [
            compute_auc_influence(pair.scorer.y, pair.select_outputs(outputs), pair_weights)
            for pair, pair_weights in zip(self._pairs, weights, strict=True)
        ]
        mean = self._average_influences(self._pairs, influences)
        return summarize_auc(mean, _pool_sizes(self._pairs, sizes), self.groups, is_frozen)

    def estimate_deconfounded(self, outputs: np.ndarray, is_frozen: bool = False) -> Statistic:
        return self._summarize_influence(self.compute_influence(outputs), is_frozen)

    def estimate_balance(self, outputs: np.ndarray) -> Statistic:
        pairs = self._overlapping_pairs
        influences = [pair.scorer.compute_influence(pair.scorer.balance_scores) for pair in pairs]
        return self._summarize_influence(self._average_influences(pairs, influences), is_frozen=False)

    def compute_influence(self, outputs: np.ndarray) -> Influence:
        pairs = self._overlapping_pairs
        influences = [pair.scorer.compute_influence(pair.select_outputs(outputs)) for pair in pairs]
        return self._average_influences(pairs, influences)

    def summarize_outputs(self, outputs: np.ndarray) -> dict[str, float]:
        return {"bac": float(pd.Series(outputs.argmax(1) == self.y).groupby(self.y).mean().mean())}

    def summarize_subgroup(self, outputs: np.ndarray, rows: np.ndarray, is_frozen: bool) -> dict[str, Any]:
        subgroup = self.refit(rows)
        row = {"n": rows.sum(), **NO_ESTIMATE.to_columns("auc"), "auc_deconfounded": math.nan}
        if min(count_groups_per_class(subgroup.y, subgroup.groups, self.class_count)) >= MIN_GROUP_SIZE:
            row |= subgroup.estimate_ordinary(outputs[rows], is_frozen).to_columns("auc")
            row["auc_deconfounded"] = subgroup.estimate_deconfounded(outputs[rows]).value
        return row | subgroup.summarize_outputs(outputs[rows])

    def compute_associations(self) -> pd.DataFrame:
        return association.compute_general_associations(
            pd.Series(self.y).astype(str), self.confounds, self.weights
        )

    def _average_influences(self, pairs: list[Pair], influences: list[Influence]) -> Influence:
        terms = np.zeros(len(self.y))
        for pair, influence in zip(pairs, influences, strict=True):
            terms[pair.rows] += influence.terms / len(pairs)
        return Influence(float(np.mean([value for value, _ in influences] or math.nan)), terms)

    def _summarize_influence(self, influence: Influence, is_frozen: bool) -> Statistic:
        if not self._overlapping_pairs:
            return Statistic(math.nan, math.nan, math.nan, self.effective_n)
        return summarize_auc(influence, self.effective_n, self.groups, is_frozen)


def _pool_sizes(pairs: list[Pair], sizes: list[float]) -> float:
    """Return the effective size of the classes in `pairs`, from the harmonic mean of their `sizes`."""
    class_count = len({index for pair in pairs for index in (pair.first, pair.second)})
    return class_count / 2 * len(sizes) / sum(1 / size for size in sizes)
