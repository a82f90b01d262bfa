"""Two faster equivalents of a dense 3D convolution. Their outputs are channels-last in memory."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

# The number of patch values gathered at a time: it fits a core's cache, or saturates a GPU.
CPU_CHUNK_SIZE = 2**18
GPU_CHUNK_SIZE = 2**26
Shape = Sequence[int]


def compute_same_padding(shape: Shape, kernel_size: Shape, stride: int) -> list[tuple[int, int]]:
    """Return each axis's (before, after) padding, as Keras's "same": an odd total has its extra after."""
    totals = [
        max((math.ceil(size / stride) - 1) * stride + tap_count - size, 0)
        for size, tap_count in zip(shape, kernel_size, strict=True)
    ]
    return [(total // 2, total - total // 2) for total in totals]


def pad_maps(maps: Tensor, padding: list[tuple[int, int]]) -> Tensor:
    """Pad the last axes of `maps` with zeros. `padding` has a (before, after) pair for each, in order."""
    return functional.pad(maps, [width for axis_padding in reversed(padding) for width in axis_padding])


def _iterate_patches(segments: Tensor, segment_indices: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Yield each chunk of rows of `segment_indices`, with its patches. The chunks reuse one buffer."""
    patch_count, segments_per_patch = segment_indices.shape
    patch_size = segments_per_patch * segments.shape[1]
    patches_per_chunk = max((CPU_CHUNK_SIZE if segments.is_cpu else GPU_CHUNK_SIZE) // patch_size, 1)
    buffer = segments.new_empty(min(patches_per_chunk, patch_count) * segments_per_patch, segments.shape[1])
    for start in range(0, patch_count, patches_per_chunk):
        rows = slice(start, start + patches_per_chunk)
        indices = segment_indices[rows].flatten()
        patches = torch.index_select(segments, 0, indices, out=buffer[: len(indices)])
        yield rows, patches.view(-1, patch_size)


class _GatheredProduct(torch.autograd.Function):
    """Computes `segments[segment_indices].flatten(1) @ weights` without materializing all the patches."""

    @staticmethod
    def forward(ctx: Any, segments: Tensor, segment_indices: Tensor, weights: Tensor) -> Tensor:
        """Return the product, of shape (patches, channels)."""
        ctx.save_for_backward(segments, segment_indices)
        result = segments.new_empty(len(segment_indices), weights.shape[1])
        for rows, patches in _iterate_patches(segments, segment_indices):
            torch.mm(patches, weights, out=result[rows])
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None, Tensor]:
        """Return the gradient of `weights` only. The input image needs none."""
        segments, segment_indices = ctx.saved_tensors
        patch_size = segment_indices.shape[1] * segments.shape[1]
        weight_gradient = gradient.new_zeros(gradient.shape[1], patch_size, dtype=torch.float32)
        for rows, patches in _iterate_patches(segments, segment_indices):
            weight_gradient += gradient[rows].T @ patches
        return None, None, weight_gradient.T


class MaskedConvolution(nn.Module):
    """A strided convolution of one map, computed only where the kernel overlaps the 3D `mask`.

    The map is laid out as (X / stride, Z / stride, Y, stride, stride). A patch then consists of a few long
    contiguous segments, so gathering it is cheap compared with the matrix product.

    Attributes:
        output_shape: the spatial shape of the dense output.
        cell_count: the number of blocks of `stride`**3 voxels in the padded map.
        input_indices: for each voxel of `mask`, its flat index in the layout above.
        segment_indices: for each patch, the cell at which each of its segments starts.
        output_rows: for each position of the dense output, in C order, its row in the result of `forward`.
            The positions whose patch is empty share the last row, which is zero.
    """

    input_indices: Tensor
    segment_indices: Tensor
    output_rows: Tensor

    def __init__(self, mask: Tensor, kernel_size: Shape, stride: int) -> None:
        super().__init__()
        padding = compute_same_padding(mask.shape, kernel_size, stride)
        self.stride = stride
        self.output_shape = [math.ceil(size / stride) for size in mask.shape]
        kernel_cells = [math.ceil(size / stride) for size in kernel_size]
        nx, ny, nz = (size + extent - 1 for size, extent in zip(self.output_shape, kernel_cells, strict=True))
        self.cell_count = nx * ny * nz

        x, y, z = (indices + before for indices, (before, _) in zip(mask.nonzero().T, padding, strict=True))
        offsets = (((x // stride * nz + z // stride) * ny * stride + y) * stride + x % stride) * stride
        self.register_buffer("input_indices", offsets + z % stride, persistent=False)

        output_mask = pad_maps(mask.byte(), padding)
        for axis, size in enumerate(kernel_size):
            output_mask = output_mask.unfold(axis, size, stride).amax(-1)
        # The patches are listed in memory order, so that consecutive ones share cache lines.
        i, k, j = output_mask.transpose(1, 2).nonzero().T
        patch_starts = (i * nz + k) * ny + j
        segment_offsets = torch.arange(kernel_cells[0])[:, None] * nz + torch.arange(kernel_cells[2])
        segment_indices = patch_starts[:, None] + segment_offsets.flatten() * ny
        self.register_buffer("segment_indices", segment_indices, persistent=False)
        output_rows = torch.full(self.output_shape, len(i)).index_put_((i, j, k), torch.arange(len(i)))
        self.register_buffer("output_rows", output_rows.flatten(), persistent=False)

    def forward(self, values: Tensor, weight: Tensor) -> Tensor:
        """Convolve `values`, of shape (batch, mask voxels), with `weight`, of shape (channels, X, Y, Z).

        The result has shape (batch, rows, channels): see `output_rows`.
        """
        batch_size = len(values)
        stride = self.stride
        channel_count, kx, ky, kz = weight.shape
        maps = values.new_zeros(batch_size, self.cell_count * stride**3)
        maps.scatter_(1, self.input_indices.expand(batch_size, -1), values)
        segments = maps.view(-1).unfold(0, ky * stride**2, stride**3)
        map_offsets = self.cell_count * torch.arange(batch_size, device=values.device)[:, None, None]
        indices = self.segment_indices + map_offsets
        weight = functional.pad(weight, (0, -kz % stride, 0, 0, 0, -kx % stride))
        weight = weight.view(channel_count, -1, stride, ky, math.ceil(kz / stride), stride)
        weight = weight.permute(1, 4, 3, 2, 5, 0).reshape(-1, channel_count).to(values.dtype)
        output = _GatheredProduct.apply(segments, indices.flatten(0, 1), weight)
        return functional.pad(output.view(*indices.shape[:2], channel_count), (0, 0, 0, 1))


def convolve_spectrally(maps: Tensor, weight: Tensor, group_count: int) -> Tensor:
    """Return `conv3d(maps, weight, padding="same", groups=group_count)`, by FFT along Y and Z.

    For a 5x6x5 kernel this takes a tenth of the multiplications. X is convolved directly, because
    transforming it too would make the kernel's spectrum larger than `maps`.
    """
    batch_size, _, nx, ny, nz = maps.shape
    kx, ky, kz = weight.shape[2:]
    x_padding, (y_before, _), (z_before, _) = compute_same_padding(maps.shape[2:], weight.shape[2:], 1)
    # The convolution is circular, so the zeros after one period also pad the start of the next.
    y_period = ny + ky // 2
    z_period = nz + kz // 2
    z_frequency_count = z_period // 2 + 1

    def build_dft_matrix(period: int, frequency_count: int, start: int, tap_count: int) -> Tensor:
        cycles = torch.arange(frequency_count)[:, None] * torch.arange(start, start + tap_count) / period
        return torch.exp(-2j * torch.pi * cycles.double()).to(maps.device, torch.cfloat)

    spectra = torch.fft.rfftn(maps.permute(3, 4, 0, 2, 1), (y_period, z_period), (0, 1))
    spectra = functional.pad(spectra, (0, 0, *x_padding)).unflatten(-1, (group_count, -1))
    # The shape becomes (frequencies * groups, batch * X, taps * channels).
    spectra = spectra.unfold(3, kx, 1).permute(0, 1, 4, 2, 3, 6, 5).flatten(0, 2).flatten(1, 2).flatten(2)
    kernel = weight.unflatten(0, (group_count, -1)).permute(4, 5, 0, 3, 2, 1).flatten(2).to(torch.cfloat)
    kernel = build_dft_matrix(z_period, z_frequency_count, -z_before, kz).conj() @ kernel
    kernel = build_dft_matrix(y_period, y_period, -y_before, ky).conj() @ kernel.flatten(1)
    product = spectra @ kernel.view(len(spectra), spectra.shape[2], -1)
    product = product.view(y_period, z_frequency_count, group_count, batch_size, nx, -1)
    result = torch.fft.irfftn(product, (y_period, z_period), (0, 1))[:ny, :nz]
    return result.permute(3, 4, 0, 1, 2, 5).flatten(4).permute(0, 4, 1, 2, 3)
