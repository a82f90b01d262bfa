"""Family-wise error control by the permutation distribution of the largest statistic.

The diagnosis's residuals on the confounds are permuted and made orthogonal to the confounds again, which is
the Smith procedure of Winkler et al. 2014. Unlike Freedman and Lane's, it leaves the data alone, so all
permutations are one matrix product.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from bids_cad.design_matrix import get_site_names
from bids_cad.disk_array import split_rows
from bids_cad.thresholds import SIGNIFICANCE
from bids_cad.univariate.linear_model import LinearModel, combine_correlations

# A site is divided into bands of similar propensity, each with at least this many families.
MIN_BAND_SIZE = 20
# The tiles of the matrix product, which fit a core's cache.
PERMUTATION_BATCH_SIZE = 256
COLUMN_BATCH_SIZE = 1024
# Statistics that differ by rounding alone are ties.
TIE_TOLERANCE = 1e-5


@dataclass(frozen=True)
class PermutationResult:
    """Each column's signed `statistics`, and the sorted `maxima` of their magnitude in each permutation.

    Without missing cells, a statistic is the partial correlation with the diagnosis. The unpermuted data
    count as one permutation.
    """

    statistics: np.ndarray
    maxima: np.ndarray

    @property
    def p_values(self) -> np.ndarray:
        """Each column's two-sided p value, corrected for the family-wise error over all columns."""
        smaller_counts = self.maxima.searchsorted(np.abs(self.statistics) * (1 - TIE_TOLERANCE))
        return 1 - smaller_counts / len(self.maxima)

    @property
    def threshold(self) -> float:
        """The magnitude that a statistic must exceed for a corrected p value under 0.05."""
        return float(self.maxima[-int(np.ceil(SIGNIFICANCE * len(self.maxima)))])


def draw_contrasts(
    model: LinearModel, labels: np.ndarray, confounds: pd.DataFrame, groups: np.ndarray, count: int, seed: int
) -> np.ndarray:
    """Return (`count`, rank, rows) orthonormal vectors: the contrast of `model`, and then permutations of it.

    Whole families in `groups` are exchanged with others of the same size, sites and similar propensity, and
    relatives at one site with each other (Winkler et al. 2015). A family with no such partner has its sign
    flipped at random.
    """
    rng = np.random.default_rng(seed)
    sites = np.unique(get_site_names(confounds), return_inverse=True)[1]
    families = np.unique(groups, return_inverse=True)[1]
    order = np.lexsort((sites, families))
    sizes = np.bincount(families)
    starts = np.cumsum(sizes) - sizes
    layouts = pd.factorize(pd.Series([tuple(part) for part in np.split(sites[order], starts[1:])]))[0]
    summed = labels.reshape(len(labels), -1).sum(1, dtype=float)
    fitted = (summed - model.remove_nuisance(summed)) / np.ptp(summed).clip(np.finfo(float).tiny)
    propensities = pd.Series(np.bincount(families, fitted)).round(9).groupby(layouts)
    layout_sizes = np.bincount(layouts)[layouts]
    ranks = propensities.rank(method="first").to_numpy(int) - 1
    bands = ranks * np.maximum(layout_sizes // MIN_BAND_SIZE, 1) // layout_sizes
    blocks = layouts * len(sizes) + bands
    positions = np.argsort(order) - starts[families]
    has_no_partner = (layout_sizes == 1) & (sizes > 1)

    columns = model.contrast.reshape(len(labels), -1).T.astype(np.float32)
    contrasts = np.empty((count, *columns.shape), np.float32)
    for rows in split_rows(count, PERMUTATION_BATCH_SIZE):
        batch_size = len(contrasts[rows])
        sources = order[starts[_shuffle_within(blocks, batch_size, rng)][:, families] + positions]
        permuted = columns[:, sources]
        if len(sizes) < len(labels):
            relatives = _shuffle_within(families * len(sites) + sites, batch_size, rng)
            signs = np.where(has_no_partner, rng.choice([-1, 1], (batch_size, len(sizes))), 1)
            permuted = np.take_along_axis(permuted, relatives[None], 2) * signs[:, families]
        if not rows.start:
            permuted[:, 0] = columns
        batch = contrasts[rows]
        for index, vectors in enumerate(permuted):
            earlier = batch[:, :index]
            vectors -= np.einsum("ij,ijk->ik", np.einsum("ijk,ik->ij", earlier, vectors), earlier)
            batch[:, index] = model.compute_unit_residuals(vectors.T).T
    return contrasts


def _shuffle_within(blocks: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Return `count` permutations, as rows of indices, that exchange only items with equal `blocks`."""
    permutations = np.tile(np.arange(len(blocks)), (count, 1))
    order = np.argsort(blocks, kind="stable")
    sizes = np.bincount(np.unique(blocks, return_inverse=True)[1])
    sizes = np.repeat(sizes, sizes)
    for size in np.unique(sizes[sizes > 1]):
        members = order[sizes == size].reshape(-1, size)
        permutations[:, members] = rng.permuted(np.tile(members, (count, 1, 1)), axis=2)
    return permutations


def run_permutation_test(contrasts: np.ndarray, residual_chunks: Iterable[np.ndarray]) -> PermutationResult:
    """Test each column of `residual_chunks` with `contrasts`, the result of `draw_contrasts`.

    A chunk is (rows, columns), from `LinearModel.compute_unit_residuals`, with NaN in the missing cells.
    """
    statistics = []
    maxima = np.zeros(len(contrasts), np.float32)
    for chunk in residual_chunks:
        for columns in split_rows(chunk.shape[1], COLUMN_BATCH_SIZE):
            residuals = np.ascontiguousarray(chunk[:, columns], np.float32)
            shares = None
            if (is_missing := np.isnan(residuals)).any():
                residuals = np.nan_to_num(residuals)
                shares = (~is_missing * len(residuals) / np.maximum((~is_missing).sum(0), 1)).astype(
                    np.float32
                )
            for rows in split_rows(len(contrasts), PERMUTATION_BATCH_SIZE):
                vectors = contrasts[rows].reshape(-1, len(residuals))
                products = vectors @ residuals
                if shares is not None:
                    # This gives every column the same null variance, whichever rows it has.
                    products /= np.sqrt(np.maximum(vectors**2 @ shares, np.finfo(np.float32).eps))
                products = combine_correlations(products.reshape(-1, contrasts.shape[1], products.shape[1]))
                if not rows.start:
                    statistics.append(products[0].copy())
                np.maximum(maxima[rows], np.abs(products, out=products).max(1), out=maxima[rows])
    return PermutationResult(np.concatenate(statistics), np.sort(maxima))
