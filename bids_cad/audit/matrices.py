"""Operations on a design matrix that is dense, or sparse if it has the terms of many sites."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse

from bids_cad.disk_array import split_rows

type Matrix = np.ndarray | sparse.csr_array
LEVERAGE_BLOCK_ROW_COUNT = 1024


def to_dense(matrix: Matrix) -> np.ndarray:
    """Return `matrix` as a NumPy array."""
    return matrix if isinstance(matrix, np.ndarray) else matrix.toarray()


def stack_columns(blocks: Sequence[Matrix]) -> Matrix:
    """Return the columns of `blocks` as one matrix, which is sparse if any of them is."""
    if any(map(sparse.issparse, blocks)):
        return sparse.hstack(list(map(sparse.csr_array, blocks)), "csr")
    return np.hstack(blocks)


def scale_rows(matrix: Matrix, factors: np.ndarray) -> Matrix:
    """Return `matrix` with each row multiplied by its entry in `factors`."""
    return sparse.diags_array(factors) @ matrix if sparse.issparse(matrix) else factors[:, None] * matrix


def compute_gram_matrix(matrix: Matrix) -> np.ndarray:
    """Return `matrix.T @ matrix` as a NumPy array."""
    return to_dense(matrix.T @ matrix)


def compute_leverages(matrix: Matrix, inverse_gram: np.ndarray) -> np.ndarray:
    """Return the diagonal of `matrix @ inverse_gram @ matrix.T`."""
    blocks = (matrix[rows] for rows in split_rows(matrix.shape[0], LEVERAGE_BLOCK_ROW_COUNT))
    return np.concatenate([(block * (block @ inverse_gram)).sum(1) for block in blocks])


def build_interactions(first: Matrix, *others: np.ndarray) -> Matrix:
    """Return every product of one column from `first` and one from each of `others`."""
    for other in others:
        width = other.shape[1]
        if isinstance(first, np.ndarray):
            first = (first[:, :, None] * other[:, None]).reshape(len(first), -1)
        else:
            values = first.data[:, None] * other.repeat(np.diff(first.indptr), axis=0)
            indices = width * first.indices[:, None] + np.arange(width)
            shape = (len(other), first.shape[1] * width)
            first = sparse.csr_array((values.ravel(), indices.ravel(), width * first.indptr), shape)
    return first
