"""A network's training examples, cached on its device if they fit, and otherwise read for each batch."""

import numpy as np
import torch
from torch import Tensor

from bids_cad.disk_array import Array, split_rows

MAX_CACHE_BYTES = {"cpu": 2**28, "cuda": 2**31}
READ_VALUE_COUNT = 2**23


class Examples:
    """The rows `row_indices` and columns `feature_mask` of `X`, on `device`.

    They are in half precision, which loses nothing of the precision that `X` is stored with.
    """

    def __init__(self, X: Array, row_indices: np.ndarray, feature_mask: np.ndarray, device: str) -> None:
        self.X = X
        self.row_indices = row_indices
        self.column_indices = torch.from_numpy(np.flatnonzero(feature_mask))
        self.device = torch.device(device)
        self.cache: Tensor | None = None
        row_count = len(row_indices)
        column_count = len(self.column_indices)
        if torch.half.itemsize * row_count * column_count <= MAX_CACHE_BYTES.get(self.device.type, 0):
            self.cache = torch.empty(row_count, column_count, dtype=torch.half, device=device)
            for rows in split_rows(row_count, READ_VALUE_COUNT // len(feature_mask) + 1):
                self.cache[rows] = self._read_rows(row_indices[rows])

    def __len__(self) -> int:
        return len(self.row_indices)

    def __getitem__(self, indices: Tensor) -> Tensor:
        """Return a batch of examples. `indices` index `row_indices`, not `X`."""
        if self.cache is None:
            return self._read_rows(self.row_indices[indices.cpu().numpy()])
        return self.cache[indices]

    def _read_rows(self, row_indices: np.ndarray) -> Tensor:
        values = torch.from_numpy(self.X[row_indices])
        if len(self.column_indices) != values.shape[1]:
            values = values.index_select(1, self.column_indices)
        return values.half().to(self.device)
