"""A map between two spaces: an affine matrix and a displacement field."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from bids_cad.imaging.sampling import apply_affine
from bids_cad.imaging.volume import Grid, Volume

# Working on this many voxels at a time keeps the intermediate arrays in the CPU cache.
CHUNK_VOXEL_COUNT = 2**17
# The inversion drops its converged voxels once the others are less than this fraction.
MAX_ACTIVE_FRACTION = 0.7


def compute_dot_product(a: Tensor, b: Tensor) -> Tensor:
    """Return the dot products of the (3, ...) vector fields `a` and `b`."""
    return (a[0] * b[0]).addcmul_(a[1], b[1]).addcmul_(a[2], b[2])


def _compute_determinant(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    """Return the determinants of the 3x3 matrices whose columns are the (3, ...) fields `a`, `b` and `c`."""
    determinant = torch.zeros_like(a[0])
    for i, j, k in ((0, 1, 2), (1, 2, 0), (2, 0, 1)):
        determinant.addcmul_(a[i], (b[j] * c[k]).addcmul_(b[k], c[j], value=-1))
    return determinant


def _iterate_slabs(points: Tensor, overlap: int) -> Iterator[Tensor]:
    """Yield slabs of the (3, X, Y, Z) `points` along X. Each has `overlap` slices in common with the next."""
    step = max(CHUNK_VOXEL_COUNT // points[0, 0].numel(), 1) if points.is_cpu else points.shape[1]
    for start in range(0, points.shape[1] - overlap, step):
        yield points[:, start : start + step + overlap]


def compute_jacobian(points: Volume) -> Volume:
    """Return the Jacobian determinant of the map from each voxel to its (3, X, Y, Z) world `points`."""
    interior = slice(1, -1)
    slab_determinants = [
        _compute_determinant(
            slab[:, 2:, interior, interior] - slab[:, :-2, interior, interior],
            slab[:, interior, 2:, interior] - slab[:, interior, :-2, interior],
            slab[:, interior, interior, 2:] - slab[:, interior, interior, :-2],
        )
        for slab in _iterate_slabs(points.data, 2)
    ]
    determinant = torch.cat(slab_determinants).div_(8 * float(np.linalg.det(points.affine)))
    return points.with_data(functional.pad(determinant[None], (1,) * 6, mode="replicate")[0])


def compute_min_jacobian(points: Volume) -> Tensor:
    """Return the minimum Jacobian determinant over each cell's eight corners, for trilinear `points`.

    Unlike central differences, this detects a fold between adjacent voxels.
    """
    minima = []
    for slab in _iterate_slabs(points.data, 1):
        edges = [slab.diff(dim=axis) for axis in (1, 2, 3)]
        edges[0] /= float(np.linalg.det(points.affine))
        corner_determinants = (
            _compute_determinant(edges[0][:, :, j, k], edges[1][:, i, :, k], edges[2][:, i, j, :])
            for i, j, k in itertools.product((slice(None, -1), slice(1, None)), repeat=3)
        )
        minima.append(reduce(torch.minimum, corner_determinants))
    return torch.cat(minima)


@dataclass(frozen=True, eq=False)
class Transform:
    """Maps a point of the reference space to the point of the source image at which it is sampled.

    `field` holds displacements in world millimetres, is defined in the fixed image's space, and is zero
    outside its grid. It is therefore applied before `matrix` (`field_first`) if the fixed image is the
    reference, and after `matrix` in the inverse.
    """

    matrix: np.ndarray
    field: Volume
    field_first: bool = True

    def map_points(self, grid: Grid) -> Tensor:
        """Return the (3, X, Y, Z) source world coordinates of each voxel of the reference `grid`."""
        if self.field_first:
            return apply_affine(
                self.matrix, self.field.resample(grid).data.add_(grid.build_points(self.field.device))
            )
        points = grid.build_points(self.field.device, self.matrix)
        return points.add_(self.field.sample(points))

    def warp_volume(self, source: Volume, grid: Grid, mode: str = "linear") -> Volume:
        """Resample `source` onto the reference `grid`. `mode` is "linear" or "nearest"."""
        return Volume(source.sample(self.map_points(grid), mode), grid.affine)

    def compute_inverse(self) -> Transform:
        """Return the inverse transform, whose displacement field is computed iteratively."""
        return Transform(np.linalg.inv(self.matrix), _invert_field(self.field), not self.field_first)


def _invert_field(field: Volume, tolerance_mm: float = 0.02, max_iterations: int = 100) -> Volume:
    """Solve x + field(x) = y for x at each voxel y, by damped fixed-point iteration.

    A voxel's step size is halved when it overshoots, since it would oscillate under strong expansion. A voxel
    leaves the active set once its residual is within `tolerance_mm`.
    """
    targets = field.grid.build_points(field.device).flatten(1)

    def compute_residual(points: Tensor, active_targets: Tensor) -> Tensor:
        return field.sample(points[:, None, None]).flatten(1).add_(points).sub_(active_targets)

    solution = targets - field.data.flatten(1)
    active_indices = torch.arange(targets.shape[1], device=field.device)
    points = solution.clone()
    active_targets = targets
    step_size = torch.full_like(targets[0], 0.8)
    residual = compute_residual(points, active_targets)
    for _ in range(max_iterations):
        is_unconverged = compute_dot_product(residual, residual) > tolerance_mm**2
        unconverged_count = int(is_unconverged.count_nonzero())
        if not unconverged_count:
            break
        # Dropping the converged voxels costs about as much as an iteration, so it waits until they are many.
        if unconverged_count < MAX_ACTIVE_FRACTION * len(active_indices):
            solution.index_copy_(1, active_indices, points)
            kept = is_unconverged.nonzero()[:, 0]
            active_indices, step_size = (
                values.index_select(0, kept) for values in (active_indices, step_size)
            )
            points, active_targets, residual = (
                _select_columns(values, kept) for values in (points, active_targets, residual)
            )
        else:
            step_size *= is_unconverged
        points.addcmul_(residual, step_size, value=-1)
        previous_residual = residual
        residual = compute_residual(points, active_targets)
        # The factor is 0.5 after an overshoot, and 1.2 otherwise.
        step_size *= compute_dot_product(previous_residual, residual).lt_(0).mul_(-0.7).add_(1.2)
        step_size.clamp_(max=1.5)
    solution.index_copy_(1, active_indices, points)
    return field.with_data(solution.sub_(targets).view(field.data.shape))


def _select_columns(values: Tensor, indices: Tensor) -> Tensor:
    """Return `values[:, indices]`. Selecting from each row in turn is several times as fast."""
    result = values.new_empty(len(values), len(indices))
    for row, output in zip(values, result, strict=True):
        torch.index_select(row, 0, indices, out=output)
    return result
