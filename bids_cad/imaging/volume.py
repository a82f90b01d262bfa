"""Voxel grids, and tensors on them. World coordinates are RAS millimetres, as in NIfTI."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from bids_cad.imaging.filters import (
    apply_separable,
    build_gaussian_matrix,
    build_linear_matrix,
    build_sampling_matrix,
)
from bids_cad.imaging.sampling import build_normalizing_matrix, sample_points

Box = tuple[slice, ...]
Device = torch.device | str
# Two grids count as parallel if treating them so moves no voxel by more than this many voxels.
PARALLEL_TOLERANCE_VOXELS = 1e-4


@dataclass(frozen=True, eq=False)
class Grid:
    """A 3D voxel grid. `affine` maps voxel indices to world coordinates."""

    shape: tuple[int, ...]
    affine: np.ndarray

    @property
    def spacing_mm(self) -> np.ndarray:
        """The voxel size along each axis."""
        return np.linalg.norm(self.affine[:3, :3], axis=0)

    @property
    def voxel_mm3(self) -> float:
        """The volume of one voxel."""
        return float(abs(np.linalg.det(self.affine)))

    @property
    def to_normalized(self) -> np.ndarray:
        """The affine from world coordinates to those of `grid_sample`, in which the grid spans -1 to 1."""
        return build_normalizing_matrix(self.shape) @ np.linalg.inv(self.affine)

    def build_points(self, device: Device, matrix: np.ndarray | None = None) -> Tensor:
        """Return the voxels' world coordinates, of shape (3, X, Y, Z), transformed by `matrix` if given."""
        affine = self.affine if matrix is None else matrix @ self.affine
        coefficients = torch.as_tensor(affine[:3, :, None, None, None], dtype=torch.float32, device=device)
        i_step, j_step, k_step, origin = coefficients.unbind(1)
        i, j, k = (torch.arange(size, device=device) for size in self.shape)
        return i_step * i[:, None, None] + j_step * j[:, None] + (k_step * k + origin)

    def crop(self, box: Box) -> Grid:
        """Return the grid of the voxels in `box`, which may extend beyond this grid."""
        affine = self.affine.copy()
        affine[:, 3] = self.affine @ [*(axis_slice.start for axis_slice in box), 1]
        return Grid(tuple(axis_slice.stop - axis_slice.start for axis_slice in box), affine)

    def with_spacing(self, spacing_mm: float) -> Grid:
        """Return a grid with the same corner voxels, and a voxel size of approximately `spacing_mm`."""
        interval_counts = np.array(self.shape) - 1
        new_counts = np.maximum(np.rint(interval_counts * self.spacing_mm / spacing_mm), 2).astype(int)
        return Grid(
            tuple((new_counts + 1).tolist()), self.affine @ np.diag([*(interval_counts / new_counts), 1])
        )


def build_interpolation_matrices(target: Grid, source: Grid, device: Device) -> list[Tensor]:
    """Return `apply_separable` matrices that interpolate from `source` to `target`, which share corners."""
    return [build_linear_matrix(*sizes).to(device) for sizes in zip(target.shape, source.shape, strict=True)]


def build_smoothing_matrices(
    target: Grid, source: Grid, sigma_mm: float | np.ndarray, device: Device
) -> list[Tensor]:
    """Return `apply_separable` matrices that smooth on `source`, and evaluate the result on `target`.

    The two grids must have the same corner voxels.
    """
    sigmas = sigma_mm / source.spacing_mm
    return [
        build_gaussian_matrix(target_size, source_size, sigma).to(device)
        for target_size, source_size, sigma in zip(target.shape, source.shape, sigmas, strict=True)
    ]


@dataclass(frozen=True, eq=False)
class Volume:
    """An image as a tensor.

    Attributes:
        data: shape (X, Y, Z) or (channels, X, Y, Z).
        affine: maps voxel indices to world coordinates.
    """

    data: Tensor
    affine: np.ndarray

    @property
    def grid(self) -> Grid:
        """The grid of the last three axes of `data`."""
        return Grid(tuple(self.data.shape[-3:]), self.affine)

    @property
    def device(self) -> torch.device:
        """The device that holds `data`."""
        return self.data.device

    def numpy(self) -> np.ndarray:
        """Return `data` as a NumPy array. On the CPU, the two share memory."""
        return self.data.cpu().numpy()

    def with_data(self, data: Tensor | np.ndarray) -> Volume:
        """Return a volume of `data`, with the affine and device of this one."""
        return Volume(torch.as_tensor(data, device=self.device), self.affine)

    def sample(self, points: Tensor, mode: str = "linear", padding: str = "zeros") -> Tensor:
        """Interpolate at the world coordinates `points`, of shape (3, A, B, C). See `sample_points`."""
        return sample_points(self.data.float(), points, np.linalg.inv(self.affine), mode, padding)

    def resample(self, grid: Grid, mode: str = "linear") -> Volume:
        """Interpolate onto `grid`, with zeros outside the image. `mode` is "linear" or "nearest"."""
        to_voxels = np.linalg.inv(self.affine) @ grid.affine
        scales = to_voxels.diagonal()[:3]
        if (np.abs(to_voxels[:3, :3] - np.diag(scales)) @ grid.shape).max() > PARALLEL_TOLERANCE_VOXELS:
            points = grid.build_points(self.device, np.linalg.inv(self.affine))
            return Volume(sample_points(self.data.float(), points, np.eye(4), mode), grid.affine)
        # Between parallel grids, interpolation is separable.
        matrices = []
        for axis, size in enumerate(self.grid.shape):
            positions = torch.from_numpy(np.arange(grid.shape[axis]) * scales[axis] + to_voxels[axis, 3])
            matrix = build_sampling_matrix(positions.round() if mode == "nearest" else positions, size)
            matrices.append(matrix.to(self.device))
        return Volume(apply_separable(self.data.float(), matrices), grid.affine)

    def smooth(self, sigma_mm: float) -> Volume:
        """Return the volume smoothed by a Gaussian with the standard deviation `sigma_mm`."""
        grid = self.grid
        return self.with_data(
            apply_separable(self.data.float(), build_smoothing_matrices(grid, grid, sigma_mm, self.device))
        )

    def coarsen(self, spacing_mm: float) -> Volume:
        """Downsample the axes that are finer than `spacing_mm`, with an anti-aliasing filter."""
        source = self.grid
        shape = np.minimum(source.with_spacing(spacing_mm).shape, source.shape)
        zoom_factors = (np.array(source.shape) - 1) / (shape - 1)
        target = Grid(tuple(shape.tolist()), source.affine @ np.diag([*zoom_factors, 1]))
        sigmas = 0.4 * np.sqrt(zoom_factors**2 - 1)
        # Smooth, then interpolate: a Gaussian narrower than a voxel would jitter between samples.
        matrices = [
            (build_linear_matrix(target_size, size) @ build_gaussian_matrix(size, size, sigma)).to(
                self.device
            )
            for target_size, size, sigma in zip(target.shape, source.shape, sigmas, strict=True)
        ]
        return Volume(apply_separable(self.data.float(), matrices), target.affine)

    def find_bounding_box(self, margin_mm: float = 0) -> Box:
        """Return the bounding box of the nonzero voxels, expanded by `margin_mm` and clipped to the grid."""
        # `amax` of bytes is twenty times as fast as `any`.
        is_nonzero = self.data.bool().view(torch.uint8)
        projection = is_nonzero.amax(0)
        profiles = (is_nonzero.amax((1, 2)), projection.amax(1), projection.amax(0))
        box = []
        for axis, margin in enumerate(np.ceil(margin_mm / self.grid.spacing_mm).astype(int).tolist()):
            indices = profiles[axis].nonzero()
            start = max(int(indices[0]) - margin, 0)
            stop = min(int(indices[-1]) + 1 + margin, is_nonzero.shape[axis])
            box.append(slice(start, stop))
        return tuple(box)

    def crop(self, box: Box) -> Volume:
        """Return the voxels in `box`, which must lie within the grid."""
        return Volume(self.data[..., box[0], box[1], box[2]].contiguous(), self.grid.crop(box).affine)

    def pad(self, voxel_count: int, mode: str = "constant") -> Volume:
        """Return the volume with `voxel_count` more voxels on each side. See `functional.pad` for `mode`."""
        box = tuple(slice(-voxel_count, size + voxel_count) for size in self.grid.shape)
        return Volume(functional.pad(self.data, (voxel_count,) * 6, mode), self.grid.crop(box).affine)

    def uncrop(self, box: Box, grid: Grid) -> Volume:
        """Invert `crop`: return a volume on `grid` that holds this one in `box`, and zeros elsewhere."""
        data = self.data.new_zeros(*self.data.shape[:-3], *grid.shape)
        data[..., box[0], box[1], box[2]] = self.data
        return Volume(data, grid.affine)
