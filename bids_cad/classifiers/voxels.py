"""The linear model of the voxels in a t-mask."""

from collections.abc import Iterator
from typing import Self

import numpy as np

from bids_cad.disk_array import Array, split_columns


class VoxelLinear:
    """Ridge regression on the labels, solved in the dual, since there are far fewer rows than voxels.

    It uses the columns in `feature_mask`. With an empty mask, every row gets the same score.
    """

    def __init__(self, feature_mask: np.ndarray) -> None:
        self.feature_mask = feature_mask

    def fit(
        self, X: Array, y: np.ndarray, sample_weight: np.ndarray, groups: np.ndarray | None = None
    ) -> Self:
        """Fit to the voxels `X`, which may be on disk, and the contrasts `y`. It ignores `groups`."""
        # The kernel is scaled so that its mean eigenvalue equals the penalty, 1. The ones are the intercept.
        feature_count = max(int(self.feature_mask.sum()), 1)
        products = (values @ values.T / feature_count for _, values in self._iterate_chunks(X))
        kernel = sum(products, np.ones((len(X), len(X))))
        targets = (sample_weight * (y if y.dtype.kind == "f" else 2.0 * y - 1).T).T
        dual = np.linalg.solve(sample_weight[:, None] * kernel + np.eye(len(X)), targets)
        self.coef_ = np.zeros((X.shape[1], *y.shape[1:]), np.float32)
        self.intercept_ = dual.sum(0)
        for columns, values in self._iterate_chunks(X):
            self.coef_[columns][self.feature_mask[columns]] = (
                dual.T.astype(values.dtype) @ values / feature_count
            ).T
        return self

    def decision_function(self, X: np.ndarray) -> np.ndarray:
        """Return the score of each row of `X` for each contrast."""
        return X @ self.coef_ + self.intercept_

    def _iterate_chunks(self, X: Array) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield each chunk of columns that has a voxel in the mask, with those voxels' values."""
        for columns in split_columns(X.shape[1]):
            if (mask := self.feature_mask[columns]).any():
                yield columns, X[:, columns] if mask.all() else X[:, columns].compress(mask, axis=1)


def make_voxel_linear(
    brain_mask: np.ndarray, feature_mask: np.ndarray, seed: int, device: str
) -> VoxelLinear:
    """Return a `VoxelLinear`. It takes the arguments of every image model, and needs only `feature_mask`."""
    return VoxelLinear(feature_mask)
