"""What the audit needs of a task's metric. Each task has a subclass of `Scorer`."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import numpy as np
import pandas as pd

from bids_cad.audit.classification import Estimate
from bids_cad.audit.interval import Z_TWO_SIDED
from bids_cad.design_matrix import get_site_names
from bids_cad.splitting import encode_groups
from bids_cad.thresholds import Metric

if TYPE_CHECKING:
    from bids_cad.audit.class_scorers import Pair

MIN_EFFECTIVE_N = 20
# In a cross-validation, each of two participants' labels trains the model that scores the other. Every pair
# thus enters a score twice, which doubles its variance under the null hypothesis.
CROSS_VALIDATION_FACTOR = math.sqrt(2)


@dataclass(frozen=True)
class Statistic:
    """A score or a difference of two, with its 95% confidence interval and its effective sample size.

    `p_value` is one-sided, and is under 0.05 exactly when `low` is above chance. It is NaN for a difference,
    as is `null_standard_error`, which is the standard error of scores that are at chance.
    """

    value: float
    low: float
    high: float
    effective_n: float
    p_value: float = math.nan
    null_standard_error: float = math.nan

    def to_columns(self, key: str) -> dict[str, float]:
        """Return the value and its limits, under the names that the tables give those of `key`."""
        return Estimate(self.value, self.low, self.high).to_columns(key)


class Influence(NamedTuple):
    """A `value`, and each row's term in its first-order error."""

    value: float
    terms: np.ndarray


@dataclass(frozen=True, repr=False)
class Scorer:
    """Scores a model's outputs for the targets `y`, with and without the effect of `confounds`.

    Each of `groups` is one cluster. Unless `is_frozen`, outputs are taken to be cross-validated on these
    rows.
    """

    y: np.ndarray
    confounds: pd.DataFrame
    groups: np.ndarray

    metric: ClassVar[Metric]
    # The first columns of scores.tsv, after `model`.
    leading_columns: ClassVar[tuple[str, ...]]

    @property
    def weights(self) -> np.ndarray:
        """Each row's weight in the deconfounded score, or in training."""
        raise NotImplementedError

    @property
    def effective_n(self) -> float:
        """The size of an unconfounded study with as much information."""
        raise NotImplementedError

    @property
    def is_scorable(self) -> bool:
        """Whether the targets vary enough for an ordinary score."""
        return len(np.unique(self.y)) > 1

    def estimate_ordinary(self, outputs: np.ndarray, is_frozen: bool = False) -> Statistic:
        """Return the score of `outputs`, regardless of the confounds."""
        raise NotImplementedError

    def estimate_deconfounded(self, outputs: np.ndarray, is_frozen: bool = False) -> Statistic:
        """Return the deconfounded score of `outputs`. It is NaN if `effective_n` is too small."""
        raise NotImplementedError

    def estimate_balance(self, outputs: np.ndarray) -> Statistic:
        """Return the deconfounded score of `confounds-only`, which has the `outputs`."""
        return self.estimate_deconfounded(outputs)

    def compute_influence(self, outputs: np.ndarray) -> Influence:
        """Return the deconfounded score of `outputs`, with each row's influence on it."""
        raise NotImplementedError

    def compute_remainder(self, outputs: np.ndarray) -> float:
        """Return the part of the ordinary score of `outputs` that is not due to the confounds."""
        return self.compute_influence(outputs).value

    def summarize_outputs(self, outputs: np.ndarray) -> dict[str, float]:
        """Return the further columns of scores.tsv for `outputs`."""
        raise NotImplementedError

    def summarize_subgroup(self, outputs: np.ndarray, rows: np.ndarray, is_frozen: bool) -> dict[str, Any]:
        """Return the columns of subgroups.tsv for the `rows` of `outputs`, as a part of this cohort."""
        raise NotImplementedError

    def summarize_discordance(self, outputs: np.ndarray, confound: pd.Series) -> dict[str, float] | None:
        """Return the score among the rows that are atypical in `confound`, if the task has that test."""
        return None

    def compute_associations(self) -> pd.DataFrame:
        """Return how each varying confound is related to the targets."""
        raise NotImplementedError

    def count_unbalanced_rows(self) -> int:
        """Return how many rows are at a site where the target does not vary, and so say nothing of it."""
        return int(pd.Series(self.y).groupby(get_site_names(self.confounds)).transform("nunique").eq(1).sum())

    def fit_uncertainty(self, outputs: np.ndarray) -> dict[str, Any]:
        """Return the entries of verdict.json from which one participant's output gets its range."""
        return {}

    def iterate_pairs(self) -> Iterator[Pair]:
        """Yield the pairs of classes that get a verdict of their own."""
        return iter(())

    def refit(self, rows: np.ndarray | slice, confounds: pd.DataFrame | None = None) -> Self:
        """Return the scorer of `rows` alone. `confounds` replace its own, and have all rows."""
        table = self.confounds if confounds is None else confounds
        return replace(self, y=self.y[rows], confounds=table.iloc[rows], groups=self.groups[rows])

    def estimate_difference(
        self, outputs: np.ndarray, other: np.ndarray, is_frozen: bool = False
    ) -> Statistic:
        """Return the paired difference in the deconfounded score, of `outputs` minus `other`."""
        first, second = map(self.compute_influence, (outputs, other))
        difference = first.value - second.value
        margin = Z_TWO_SIDED * compute_standard_error(
            first.terms - second.terms, self.effective_n, self.groups, is_frozen
        )
        return Statistic(difference, difference - margin, difference + margin, self.effective_n)


def compute_standard_error(
    terms: np.ndarray, effective_n: float, groups: np.ndarray | None, is_frozen: bool
) -> float:
    """Return the standard error of a score whose rows have the influence `terms`, summed within `groups`."""
    cluster_sums = np.bincount(encode_groups(groups, len(terms)), terms)
    # The error vanishes as a score becomes perfect, which no finite sample can justify. The floor is the
    # share of one participant in a class.
    standard_error = max(math.sqrt(cluster_sums @ cluster_sums), 2 / effective_n)
    return standard_error if is_frozen else CROSS_VALIDATION_FACTOR * standard_error
