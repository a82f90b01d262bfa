"""Statistics of all features at once. Rows are participants, and a missing cell is NaN."""

import math
from collections.abc import Iterator

import numpy as np

Index = np.ndarray | slice


def has_missing_values(values: np.ndarray) -> bool:
    """Return whether any cell of `values` is NaN."""
    return math.isnan(values.sum())


def fill_missing(values: np.ndarray) -> np.ndarray:
    """Return `values` with zero in the missing cells."""
    return np.nan_to_num(values) if has_missing_values(values) else values


def count_observed(values: np.ndarray) -> np.ndarray:
    """Return the number of observed cells in each column of `values`."""
    return (
        len(values) - np.isnan(values).sum(0)
        if has_missing_values(values)
        else np.full(values.shape[1], len(values))
    )


def compute_mean(values: np.ndarray) -> np.ndarray:
    """Return each column's mean, or zero if it has no observed cell."""
    sums = values.sum(0)
    if not has_missing_values(sums):
        return sums / max(len(values), 1)
    return (fill_missing(values).sum(0) / np.maximum(count_observed(values), 1)).astype(values.dtype)


def compute_median(values: np.ndarray) -> np.ndarray:
    """Return each column's median, or zero if it has no observed cell."""
    if not has_missing_values(values):
        return np.median(values, axis=0)
    return np.nanmedian(np.where(count_observed(values), values, 0), axis=0)


def compute_sum_of_squares(values: np.ndarray) -> np.ndarray:
    """Return the sum of squares of each column's observed cells."""
    squares = np.einsum("ij,ij->j", values, values)
    if not has_missing_values(squares):
        return squares
    filled = fill_missing(values)
    return np.einsum("ij,ij->j", filled, filled)


def divide_where(
    numerator: np.ndarray, denominator: np.ndarray, where: np.ndarray, default: float
) -> np.ndarray:
    """Return `numerator / denominator` in the cells `where`, and `default` elsewhere."""
    return np.divide(numerator, denominator, out=np.full_like(numerator, default), where=where)


def iterate_complete_blocks(values: np.ndarray) -> Iterator[tuple[Index, Index]]:
    """Yield the observed rows and the columns of each set of features with one missingness pattern."""
    if not has_missing_values(values):
        yield slice(None), slice(None)
        return
    patterns, pattern_indices = np.unique(~np.isnan(values), axis=1, return_inverse=True)
    for index, rows in enumerate(patterns.T):
        if rows.any():
            yield rows, pattern_indices.ravel() == index


def center_within_sites(columns: np.ndarray, sites: np.ndarray) -> np.ndarray:
    """Return `columns` minus their site means. `sites` has one indicator column for each site."""
    indicators = sites.astype(columns.dtype)
    return columns - indicators @ (indicators.T @ columns / np.maximum(indicators.sum(0), 1)[:, None])


def compute_pseudo_inverse(columns: np.ndarray) -> np.ndarray:
    """Return the pseudo-inverse of unit-scale `columns`. Singular values up to 1e-8 count as zero."""
    left, singular_values, right = np.linalg.svd(columns, full_matrices=False)
    keep = singular_values > 1e-8
    return right[keep].T / singular_values[keep] @ left[:, keep].T


def compute_principal_axes(values: np.ndarray, max_axis_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the nonzero sums of squares along the principal axes, and up to `max_axis_count` axes as rows.

    Both are in descending order. The smaller of the two Gram matrices of `values` is decomposed.
    """
    is_wide = values.shape[1] > len(values)
    squares, vectors = np.linalg.eigh((values @ values.T if is_wide else values.T @ values).astype(float))
    is_nonzero = squares > 100 * np.finfo(values.dtype).eps * squares.max(initial=0)
    squares = squares[is_nonzero][::-1]
    vectors = vectors.T[is_nonzero][::-1][:max_axis_count]
    if is_wide:
        return squares, (vectors / np.sqrt(squares[:max_axis_count, None])).astype(values.dtype) @ values
    return squares, vectors.astype(values.dtype)
