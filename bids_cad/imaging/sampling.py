"""Interpolation of a 3D image at arbitrary points, which is the largest cost of processing a scan."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

# A chunk of this many points fits in the CPU cache.
CHUNK_POINT_COUNT = 2**16


def apply_affine(matrix: np.ndarray, points: Tensor) -> Tensor:
    """Transform `points`, of shape (3, ...), by the 4x4 affine `matrix`."""
    if points.is_cpu and not points.requires_grad:
        result = points.new_empty(points.shape)
        for row, output in zip(matrix[:3].tolist(), result, strict=True):
            _apply_affine_row(row, points, output)
        return result
    rows = torch.as_tensor(np.ascontiguousarray(matrix[:3]), dtype=points.dtype, device=points.device)
    return torch.addmm(rows[:, 3:], rows[:, :3], points.flatten(1)).view(points.shape)


def build_normalizing_matrix(shape: tuple[int, ...]) -> np.ndarray:
    """Return the affine from the voxel indices of an image of `shape` to the coordinates of `grid_sample`.

    These run from -1 to 1 between the centres of the end voxels, with the last axis first.
    """
    matrix = np.diag([*(2 / np.maximum(np.array(shape) - 1, 1)), 1])
    matrix[:3, 3] = -1
    return matrix[[2, 1, 0, 3]]


def sample_points(
    data: Tensor, points: Tensor, to_voxels: np.ndarray, mode: str = "linear", padding: str = "zeros"
) -> Tensor:
    """Interpolate `data` at `points`, and return a tensor of shape (..., A, B, C).

    Args:
        data: shape (..., X, Y, Z).
        points: shape (3, A, B, C).
        to_voxels: the 4x4 affine from the coordinates of `points` to the voxel indices of `data`.
        mode: "linear" or "nearest".
        padding: the value outside the image, "zeros" or "border".
    """
    channels = data.reshape(-1, *data.shape[-3:])
    if data.is_cpu and not points.requires_grad and min(data.shape[-3:]) > 1:
        values = _sample_in_chunks(channels.contiguous(), points.flatten(1), to_voxels, mode, padding)
    else:
        normalized = apply_affine(build_normalizing_matrix(data.shape[-3:]) @ to_voxels, points)
        values = functional.grid_sample(
            channels[None],
            normalized.permute(1, 2, 3, 0)[None],
            mode={"linear": "bilinear", "nearest": "nearest"}[mode],
            padding_mode=padding,
            align_corners=True,
        )
    return values.view(*data.shape[:-3], *points.shape[1:])


class _Coordinate(NamedTuple):
    """One voxel coordinate of a chunk of points, clamped to the image."""

    values: Tensor
    low: float
    high: float
    weights: Tensor | None
    """For zero padding, these fall to zero one voxel outside the image. None if they are all 1."""


def _sample_in_chunks(data: Tensor, points: Tensor, to_voxels: np.ndarray, mode: str, padding: str) -> Tensor:
    """Return what `grid_sample` would, which on the CPU is vectorized only in 2D."""
    interpolate = {"linear": _interpolate_trilinear, "nearest": _gather_nearest}[mode]
    values = data.new_empty(len(data), points.shape[1])
    rows = to_voxels[:3].tolist()
    for start in range(0, points.shape[1], CHUNK_POINT_COUNT):
        chunk = slice(start, start + CHUNK_POINT_COUNT)
        coordinates = [
            _clamp_coordinate(_apply_affine_row(row, points[:, chunk]), size, mode, padding)
            for row, size in zip(rows, data.shape[1:], strict=True)
        ]
        interpolate(data, coordinates, values[:, chunk])
        for coordinate in coordinates:
            if coordinate.weights is not None:
                values[:, chunk].mul_(coordinate.weights)
    return values


def _apply_affine_row(row: list[float], points: Tensor, output: Tensor | None = None) -> Tensor:
    """Return one coordinate of the transformed (3, ...) `points`, several times as fast as `addmm` does."""
    first_axis, *other_axes = [axis for axis in range(3) if row[axis]] or [0]
    result = torch.add(points.new_full((), row[3]), points[first_axis], alpha=row[first_axis], out=output)
    for axis in other_axes:
        result.add_(points[axis], alpha=row[axis])
    return result


def _clamp_coordinate(values: Tensor, size: int, mode: str, padding: str) -> _Coordinate:
    """Clamp the voxel coordinates `values` to an axis of `size` voxels. This overwrites `values`."""
    if mode == "nearest":
        values.round_()
    low, high = map(float, values.aminmax())
    if math.isnan(low):
        return _clamp_coordinate(values.nan_to_num_(), size, mode, padding)
    if low >= 0 and high <= size - 1:
        return _Coordinate(values, low, high, None)
    low, high = (min(max(bound, 0), size - 1) for bound in (low, high))
    if padding == "border":
        return _Coordinate(values.clamp_(0, size - 1), low, high, None)
    clamped = values.clamp(0, size - 1)
    return _Coordinate(clamped, low, high, (1 - values.sub_(clamped).abs_()).clamp_(min=0))


def _gather_nearest(data: Tensor, coordinates: list[_Coordinate], output: Tensor) -> None:
    """Write the values of `data` at the rounded `coordinates` to `output`."""
    x, y, z = (coordinate.values for coordinate in coordinates)
    indices = z.int().add_(y.add_(x, alpha=data.shape[2]).int(), alpha=data.shape[3])
    for channel, channel_output in zip(data.flatten(1), output, strict=True):
        torch.index_select(channel, 0, indices, out=channel_output)


def _interpolate_trilinear(data: Tensor, coordinates: list[_Coordinate], output: Tensor) -> None:
    """Write the values of `data` at `coordinates` to `output`, to about 0.001 voxels.

    The slices are viewed as one concatenated 2D image, whose second channel is the same image shifted by one
    slice.
    """
    channel_count, slice_count, height, width = data.shape
    x, y, z = coordinates
    # Leaving out the unused slices keeps more significant digits for the fractional row coordinate.
    first_slice, last_slice = (min(int(bound), slice_count - 2) for bound in (x.low, x.high))
    row_count = (last_slice - first_slice + 1) * height
    concatenated = data[:, first_slice:].as_strided(
        (channel_count, 2, row_count, width), (data[0].numel(), height * width, width, 1)
    )
    lower_slices = x.values.sub_(first_slice).floor().clamp_(max=last_slice - first_slice)
    grid = data.new_empty(2, len(lower_slices))
    origin = data.new_full((), -1)
    torch.add(origin, z.values, alpha=2 / (width - 1), out=grid[0])
    torch.add(origin, y.values.add_(lower_slices, alpha=height), alpha=2 / (row_count - 1), out=grid[1])
    slice_values = functional.grid_sample(
        concatenated, grid.T.expand(channel_count, 1, -1, -1), padding_mode="border", align_corners=True
    )
    torch.lerp(slice_values[:, 0, 0], slice_values[:, 1, 0], x.values.sub_(lower_slices), out=output)
