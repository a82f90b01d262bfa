"""The fixed first layers of the default network: average pooling, and a bank of Gaussian filters."""

import math

import numpy as np
import torch
from torch import Tensor

from bids_cad.imaging.filters import apply_separable, build_gaussian_matrix
from bids_cad.imaging.volume import Volume

# A saved model's weights depend on these constants.
POOL_SIZE = 2
FILTER_STRIDE = 2
# In pooled voxels. For 2 mm maps they are 4, 8 and 14 mm, from a nucleus to a lobe.
FILTER_SIGMAS = (1, 2, 3.5)
# A filter is evaluated where the narrowest one overlaps the mask by this fraction of its largest overlap.
MIN_OVERLAP = 0.4


class Pyramid:
    """Pools and filters maps that are given by their voxels in `mask`, of shape (maps, X, Y, Z).

    Attributes:
        voxel_masks: for each map, the flat indices of the pooled voxels that overlap `mask`.
        positions: the flat indices at which the filters are evaluated.
        affine: maps the indices of the filters' grid to those of `mask`.
    """

    def __init__(self, mask: np.ndarray, device: str) -> None:
        box = Volume(torch.from_numpy(mask.any(0)), np.eye(4)).find_bounding_box()
        cropped = mask[:, *box]
        self.pooled_shape = (len(mask), *(math.ceil(size / POOL_SIZE) for size in cropped.shape[1:]))
        map_indices, *coordinates = cropped.nonzero()
        cells = [map_indices, *(values // POOL_SIZE for values in coordinates)]
        self.cell_indices = torch.as_tensor(np.ravel_multi_index(cells, self.pooled_shape), device=device)
        sizes = np.array(self.pooled_shape[1:])
        self.shape = tuple(math.ceil(size / FILTER_STRIDE) for size in sizes)
        self.filters = [
            [build_gaussian_matrix(*pair, sigma).to(device) for pair in zip(self.shape, sizes, strict=True)]
            for sigma in FILTER_SIGMAS
        ]
        counts = self._pool(torch.ones(1, len(self.cell_indices), device=device))[0]
        self.voxel_masks = [values.flatten().nonzero()[:, 0] for values in counts]
        overlap = apply_separable(counts.amax(0), self.filters[0]).flatten()
        self.positions = (overlap >= MIN_OVERLAP * overlap.max()).nonzero()[:, 0]
        spacing = POOL_SIZE * np.maximum(sizes - 1, 1) / np.maximum(np.array(self.shape) - 1, 1)
        self.affine = np.diag([*spacing, 1])
        self.affine[:3, 3] = [axis_slice.start + (POOL_SIZE - 1) / 2 for axis_slice in box]

    def __call__(self, values: Tensor) -> tuple[list[Tensor], Tensor]:
        """Return each map's pooled voxels, and the filter responses as (channels, rows, positions)."""
        maps = self._pool(values)
        voxels = [maps[:, index].flatten(1)[:, cells] for index, cells in enumerate(self.voxel_masks)]
        responses = torch.cat([apply_separable(maps, matrices).flatten(2) for matrices in self.filters], 1)
        return voxels, responses[:, :, self.positions].transpose(0, 1)

    def build_volume(self, voxel_values: list[Tensor], position_values: Tensor) -> Volume:
        """Return the sum of each map's `voxel_values` and of `position_values`, on the filters' grid."""
        pooled = position_values.new_zeros(math.prod(self.pooled_shape[1:]))
        for cells, values in zip(self.voxel_masks, voxel_values, strict=True):
            pooled.index_add_(0, cells, values)
        total = FILTER_STRIDE**3 * apply_separable(pooled.view(self.pooled_shape[1:]), self.filters[0])
        total = total.flatten().index_add(0, self.positions, position_values)
        return Volume(total.view(self.shape).cpu(), self.affine)

    def _pool(self, values: Tensor) -> Tensor:
        maps = values.new_zeros(len(values), math.prod(self.pooled_shape))
        return maps.scatter_add_(1, self.cell_indices.expand_as(values), values).view(-1, *self.pooled_shape)
