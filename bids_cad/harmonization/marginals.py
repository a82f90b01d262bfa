"""The marginal distribution of each feature, as a few quantiles: the margins of a Gaussian copula."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import ndtr, ndtri

from bids_cad.harmonization import algebra

MAX_QUANTILES = 50
# Each quantile summarizes at least this many values, so that none is one participant's measurement.
MIN_BIN_SIZE = 3


@dataclass(frozen=True)
class Marginals:
    """Maps features to normal scores and back. Skew, discrete levels and a mass at zero are preserved.

    Attributes:
        quantiles: (quantiles, features), one for each bin of equal probability. Padded with NaN.
        is_tied: (quantiles, features), whether the quantile is a value that several participants share.
    """

    quantiles: np.ndarray
    is_tied: np.ndarray

    @classmethod
    def fit(cls, values: np.ndarray) -> Self:
        """Estimate the quantiles of each column of `values`, ignoring NaN. An empty column is constant."""
        ordered = np.sort(values, axis=0)
        observed_counts = algebra.count_observed(values)
        quantiles = np.full((MAX_QUANTILES, values.shape[1]), np.nan)
        quantiles[0] = 0
        is_tied = np.zeros(quantiles.shape, bool)
        for count in np.unique(observed_counts[observed_counts > 0]):
            columns = observed_counts == count
            observed = ordered[:count, columns]
            bin_count = np.clip(count // MIN_BIN_SIZE, 1, MAX_QUANTILES)
            edges = np.arange(bin_count + 1) * count // bin_count
            means = np.add.reduceat(observed, edges[:-1]) / np.diff(edges)[:, None]
            centres = (edges[:-1] + edges[1:]) // 2
            offsets = np.arange(1 - MIN_BIN_SIZE, MIN_BIN_SIZE)[:, None]
            neighbours = observed[np.clip(centres + offsets, 0, count - 1)]
            is_level = (neighbours == observed[centres]).sum(0) >= MIN_BIN_SIZE
            quantiles[:bin_count, columns] = np.where(is_level, observed[centres], means)
            is_tied[:bin_count, columns] = is_level
        return cls(quantiles, is_tied)

    def compute_ranks(self, values: np.ndarray) -> np.ndarray:
        """Return twice the mid-rank of each cell of `values` among its column's quantiles; 0 for NaN."""
        ranks = np.zeros(values.shape, np.uint8)
        for quantile in self.quantiles:
            ranks += values > quantile
            ranks += values >= quantile
        return ranks

    def to_scores(self, ranks: np.ndarray) -> np.ndarray:
        """Return the normal scores of `ranks`, the result of `compute_ranks`."""
        return ndtri((ranks / 2 + 0.5) / (algebra.count_observed(self.quantiles) + 1))

    def to_values(self, scores: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Return the feature value of each of `scores`, whose column indices are `columns`."""
        bin_counts = algebra.count_observed(self.quantiles)[columns]
        position = ndtr(scores) * bin_counts - 0.5
        lower = np.clip(np.floor(position).astype(int), 0, np.maximum(bin_counts - 2, 0))
        upper = np.minimum(lower + 1, bin_counts - 1)
        fraction = position - lower
        low = self.quantiles[lower, columns]
        high = self.quantiles[upper, columns]
        # A value between two discrete levels would identify the cell as imputed.
        is_discrete = self.is_tied[lower, columns] | self.is_tied[upper, columns]
        return np.where(is_discrete, np.where(fraction < 0.5, low, high), low + fraction * (high - low))
