"""Separable filters, applied as one matrix product per axis.

These are several times faster than a 3D convolution, and can resample in the same product.
"""

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

FWHM_PER_SIGMA = math.sqrt(8 * math.log(2))
# On the CPU, the matrices are applied in sparse form if the input or the output has this many voxels.
MIN_SPARSE_VOXEL_COUNT = 150_000
# A slab of about this many voxels stays in the CPU cache while it is filtered along Y and Z.
SLAB_VOXEL_COUNT = 2**18


class _SparseMatrix:
    """A banded matrix, whose product is a weighted sum of a few rows for each output row.

    `embedding_bag` computes these sums about three times as fast as BLAS, which first copies its operands.
    """

    def __init__(self, matrix: Tensor) -> None:
        dense = matrix.numpy()
        self._output_size, self._input_size = dense.shape
        self._rows, self._columns = dense.nonzero()
        self._weights = dense[self._rows, self._columns]
        self._bags: dict[tuple[int, int], tuple[Tensor, Tensor, Tensor]] = {}

    def multiply(self, values: Tensor) -> Tensor:
        """Multiply axis 1 of the contiguous `values`, of shape (batch, input size, height, width)."""
        batch_size, _, height, width = values.shape
        if (batch_size, height) not in self._bags:
            self._bags[batch_size, height] = self._build_bags(batch_size, height)
        indices, offsets, weights = self._bags[batch_size, height]
        sums = functional.embedding_bag(
            indices, values.view(-1, width), offsets, mode="sum", per_sample_weights=weights
        )
        return sums.view(batch_size, self._output_size, height, width)

    def _build_bags(self, batch_size: int, height: int) -> tuple[Tensor, Tensor, Tensor]:
        """Return the indices, offsets and weights of `embedding_bag`, with one bag for each output row."""
        row_sizes = np.bincount(self._rows, minlength=self._output_size)
        row_starts = row_sizes.cumsum() - row_sizes
        bag_sizes = row_sizes.repeat(height)
        offsets = bag_sizes.cumsum() - bag_sizes
        entries = np.arange(bag_sizes.sum()) + (row_starts.repeat(height) - offsets).repeat(bag_sizes)
        indices = (self._columns * height)[entries] + (np.arange(len(offsets)) % height).repeat(bag_sizes)
        batch_indices = np.arange(batch_size)[:, None]
        return (
            torch.from_numpy((indices + batch_indices * self._input_size * height).ravel()),
            torch.from_numpy((offsets + batch_indices * len(indices)).ravel()),
            torch.from_numpy(np.tile(self._weights[entries], batch_size)),
        )


class SeparableFilter:
    """Multiplies each of the last three axes of an image by its (output size, input size) matrix.

    An instance keeps the sparse form of `matrices`, so repeated calls cost less than `apply_separable`.
    """

    def __init__(self, matrices: Sequence[Tensor]) -> None:
        self.matrices = matrices

    def __call__(self, data: Tensor) -> Tensor:
        """Return the filtered `data`, whose shape is (..., X, Y, Z)."""
        output_shape = torch.Size(len(matrix) for matrix in self.matrices)
        voxel_count = max(output_shape.numel(), data.shape[-3:].numel())
        is_sparse = data.is_cpu and not data.requires_grad and voxel_count >= MIN_SPARSE_VOXEL_COUNT
        filter_x_axis = self._filter_x_axis_sparse if is_sparse else self._filter_x_axis_dense
        filter_planes = self._filter_planes_sparse if is_sparse else self._filter_planes_dense
        images = data.reshape(-1, *data.shape[-3:]).contiguous()
        # The product along X is the most efficient, so it runs on the finer of the two grids.
        if output_shape[0] <= data.shape[-3]:
            result = filter_planes(filter_x_axis(images))
        else:
            result = filter_x_axis(filter_planes(images))
        return result.view(*data.shape[:-3], *output_shape)

    def _filter_x_axis_dense(self, images: Tensor) -> Tensor:
        return (self.matrices[0] @ images.flatten(-2)).unflatten(-1, images.shape[-2:])

    def _filter_planes_dense(self, images: Tensor) -> Tensor:
        return self.matrices[1] @ images @ self.matrices[2].T

    @cached_property
    def _sparse_matrices(self) -> list[_SparseMatrix]:
        return [_SparseMatrix(matrix) for matrix in self.matrices]

    def _filter_x_axis_sparse(self, images: Tensor) -> Tensor:
        return self._sparse_matrices[0].multiply(images)

    def _filter_planes_sparse(self, images: Tensor) -> Tensor:
        _, y_matrix, z_matrix = self._sparse_matrices
        planes = images.flatten(end_dim=1)
        result = images.new_empty(len(planes), len(self.matrices[1]), len(self.matrices[2]))
        slab_size = max(SLAB_VOXEL_COUNT // max(planes[0].numel(), result[0].numel()), 1)

        def filter_y_axis(slab: Tensor) -> Tensor:
            return y_matrix.multiply(slab[:, :, None])[:, :, 0]

        def filter_z_axis(slab: Tensor, output: Tensor) -> Tensor:
            # NumPy transposes faster than PyTorch does.
            columns = torch.from_numpy(slab.flatten(end_dim=1).numpy().T.copy())
            product = z_matrix.multiply(columns[None, :, None])[0, :, 0]
            np.copyto(output.flatten(end_dim=1).numpy(), product.numpy().T)
            return output

        for slab, output in zip(planes.split(slab_size), result.split(slab_size), strict=True):
            # The product along Z needs two transpositions, so it runs on the coarser of the two grids.
            if result.shape[1] <= planes.shape[1]:
                filter_z_axis(filter_y_axis(slab), output)
            else:
                output.copy_(
                    filter_y_axis(filter_z_axis(slab, slab.new_empty(*slab.shape[:2], output.shape[2])))
                )
        return result.unflatten(0, images.shape[:2])


def apply_separable(data: Tensor, matrices: Sequence[Tensor]) -> Tensor:
    """Multiply each of the last three axes of `data` by its (output size, input size) matrix."""
    return SeparableFilter(matrices)(data)


def build_linear_matrix(output_size: int, input_size: int) -> Tensor:
    """Return the matrix that interpolates linearly from `input_size` samples to `output_size`."""
    return build_sampling_matrix(
        torch.linspace(0, input_size - 1, output_size, dtype=torch.float64), input_size
    )


def build_sampling_matrix(positions: Tensor, input_size: int) -> Tensor:
    """Return the matrix that interpolates `input_size` samples linearly at `positions`, zero outside."""
    return (1 - (positions[:, None] - torch.arange(input_size)).abs()).clamp(min=0).float()


def build_gaussian_matrix(output_size: int, input_size: int, sigma: float) -> Tensor:
    """Return the matrix that smooths `input_size` samples, and evaluates the result at `output_size`.

    The end samples coincide, and `sigma` is in input samples. Each row sums to one.
    """
    positions = torch.linspace(0, input_size - 1, output_size, dtype=torch.float64)
    offsets = positions[:, None] - torch.arange(input_size)
    weights = torch.softmax(-0.5 * (offsets / max(sigma, 1e-3)) ** 2, dim=1)
    # Smaller weights would produce denormal numbers, which are very slow.
    weights[weights < 1e-5] = 0
    return (weights / weights.sum(1, keepdim=True)).float()


def compute_central_difference(data: Tensor, axis: int) -> Tensor:
    """Return twice the derivative per voxel of `data` along `axis`. It is zero at each end."""
    size = data.shape[axis]
    result = torch.empty_like(data)
    interior = result.narrow(axis, 1, size - 2)
    torch.sub(data.narrow(axis, 2, size - 2), data.narrow(axis, 0, size - 2), out=interior)
    result.select(axis, 0).zero_()
    result.select(axis, -1).zero_()
    return result
