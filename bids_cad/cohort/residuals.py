"""Standardized features without the confounds' effects, for comparing participants with one another."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from scipy import sparse

from bids_cad.design_matrix import DesignMatrix, get_site_names
from bids_cad.disk_array import split_rows

# Unrelated participants often tie in a feature with fewer values.
MIN_DISTINCT_VALUES = 5
# More features are hashed into this many, which preserves correlations (Weinberger et al. 2009).
MAX_DIMENSIONS = 512
BLOCK_VALUES = 2**22
ROWS_PER_TERM = 5
HUBER_STEPS = 4
HUBER_SD = 2
# Failed segmentations resemble one another in their extreme cells, so such cells count as missing.
OUTLIER_SD = 5
MAD_TO_SD = 1.4826


@dataclass(frozen=True)
class ConfoundProjection:
    """The least-squares projection on site and smooth functions of the other confounds."""

    site_codes: np.ndarray
    site_basis: sparse.csr_array
    """Orthonormal indicators. A site of one row has none, as its residuals would be zero."""
    term_basis: np.ndarray
    """Orthonormal columns for the intercept and the other confounds, orthogonal to `site_basis`."""

    @classmethod
    def fit(cls, confounds: pd.DataFrame) -> ConfoundProjection:
        """Return the projection for the rows of `confounds`. With few rows, the last terms are dropped."""
        row_count = len(confounds)
        _, codes, counts = np.unique(get_site_names(confounds), return_inverse=True, return_counts=True)
        rows = np.flatnonzero(counts[codes] > 1)
        sites = sparse.csr_array((counts[codes[rows]] ** -0.5, (rows, codes[rows])), (row_count, len(counts)))
        term_count = (row_count - (counts > 1).sum()) // ROWS_PER_TERM
        terms = DesignMatrix(confounds).build_spline_matrix(confounds)[:, :term_count]
        if (counts == 1).sum() > 1:
            terms = np.c_[np.ones(row_count), terms]
        basis, singular_values, _ = np.linalg.svd(terms - sites @ (sites.T @ terms), full_matrices=False)
        return cls(codes, sites, basis[:, singular_values > 1e-6])

    def project(self, values: np.ndarray) -> np.ndarray:
        """Return the fitted values of each centered column of `values`."""
        return self.site_basis @ (self.site_basis.T @ values) + self.term_basis @ (self.term_basis.T @ values)

    def compute_residual_correlations(self, rows: np.ndarray, other_rows: np.ndarray | slice) -> np.ndarray:
        """Return the correlation that the fit induces between the residuals of `rows` and of `other_rows`."""
        hat = (self.site_basis[rows] @ self.site_basis[other_rows].T).toarray()
        hat += self.term_basis[rows] @ self.term_basis[other_rows].T
        return -hat / self._residual_sds[rows, None] / self._residual_sds[other_rows]

    @cached_property
    def _residual_sds(self) -> np.ndarray:
        leverages = self.site_basis.power(2).sum(1) + np.square(self.term_basis).sum(1)
        return np.sqrt(np.maximum(1 - leverages, 1e-6))


def compute_residuals(values: np.ndarray, projection: ConfoundProjection) -> tuple[np.ndarray, np.ndarray]:
    """Return the standardized residuals of `values` from `projection`, in at most `MAX_DIMENSIONS` columns.

    The second array has a column for each usable feature, and marks its cells that are neither missing nor
    outliers. The other cells have a residual of zero.
    """
    row_count, feature_count = values.shape
    rng = np.random.default_rng(0)
    dimension_count = min(feature_count, MAX_DIMENSIONS)
    hashed = np.zeros((row_count, dimension_count))
    masks = [np.zeros((row_count, 0), bool)]
    for columns in split_rows(feature_count, BLOCK_VALUES // row_count + 1):
        block = np.where(np.isfinite(values[:, columns]), values[:, columns], np.nan)
        distinct_counts = 1 + (np.diff(np.sort(block, axis=0), axis=0) > 0).sum(0)
        indices = np.flatnonzero(distinct_counts >= MIN_DISTINCT_VALUES)
        block = block[:, indices] - _compute_medians(block[:, indices])
        scales = MAD_TO_SD * _compute_medians(np.abs(block))
        indices = indices[scales > 0]
        if not len(indices):
            continue
        residuals, is_usable = _residualize(block[:, scales > 0] / scales[scales > 0], projection)
        masks.append(is_usable)
        entries = np.arange(len(indices)), (columns.start + indices) % dimension_count
        signs = rng.choice([-1.0, 1.0], len(indices))
        hashed += residuals @ sparse.csr_array((signs, entries), (len(indices), dimension_count))
    return hashed[:, hashed.any(0)], np.hstack(masks)


def _residualize(values: np.ndarray, projection: ConfoundProjection) -> tuple[np.ndarray, np.ndarray]:
    """Fit standardized `values` by Huber's regression, then refit without the outliers and missing cells."""
    site_medians = pd.DataFrame(values).groupby(projection.site_codes).median().to_numpy()
    fitted = np.nan_to_num(site_medians)[projection.site_codes]
    for _ in range(HUBER_STEPS):
        fitted = projection.project(fitted + np.nan_to_num(np.clip(values - fitted, -HUBER_SD, HUBER_SD)))
    residuals = values - fitted
    # The lower bound keeps rounding error from being amplified where the confounds explain a feature.
    residuals /= np.maximum(MAD_TO_SD * _compute_medians(np.abs(residuals)), 1e-3)
    is_usable = np.abs(residuals) < OUTLIER_SD
    residuals[~is_usable] = 0
    return (residuals - projection.project(residuals)) * is_usable, is_usable


def _compute_medians(values: np.ndarray) -> np.ndarray:
    """Return the same as `np.nanmedian(values, axis=0)`, which is several times slower on wide tables."""
    counts = np.isfinite(values).sum(0)
    return np.take_along_axis(np.sort(values, axis=0), np.stack([(counts - 1) // 2, counts // 2]), 0).mean(0)
