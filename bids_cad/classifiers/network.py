"""The network of Spasov et al. 2019 without its clinical branch, as in Messina et al. 2021, Figure 2.

Its layers are two concatenated stems, separable blocks with a residual connection, grouped convolution
blocks, dense blocks, and one logit.
"""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from bids_cad.classifiers.convolutions import (
    MaskedConvolution,
    compute_same_padding,
    convolve_spectrally,
    pad_maps,
)

STEM_COUNT = 2
POOL_SIZE = 3
POOL_STRIDE = 2
# On the CPU, the FFT is faster than a direct convolution from this many kernel taps and input voxels.
MIN_SPECTRAL_TAP_COUNT = 100
MIN_SPECTRAL_VOXEL_COUNT = 200


@dataclass(frozen=True)
class Stage:
    """One convolution block. `width` is the number of output channels in each of its two groups."""

    width: int
    kernel_size: tuple[int, int, int]
    stride: int = 1


@dataclass(frozen=True)
class Architecture:
    """The layers of a `Network`.

    Attributes:
        stem: the convolution blocks before the separable blocks.
        separable_count: the number of depthwise separable blocks.
        tail: the convolution blocks after the separable blocks.
        dense_widths: the number of outputs of each dense block.
        has_pooling: whether each block of `stem` and `tail` has max pooling.
        dropout: the dropout probability of every block.
    """

    stem: tuple[Stage, ...]
    separable_count: int
    tail: tuple[Stage, ...]
    dense_widths: tuple[int, ...]
    has_pooling: bool
    dropout: float


PUBLISHED = Architecture(
    stem=(Stage(24, (11, 13, 11), 4), Stage(48, (5, 6, 5))),
    separable_count=3,
    tail=(Stage(24, (3, 4, 3)), Stage(8, (3, 4, 3))),
    dense_widths=(10, 4),
    has_pooling=True,
    dropout=0.1,
)


@dataclass(frozen=True)
class Lattice:
    """The grid of a layer's output, in voxel indices of the network's input.

    Attributes:
        origin: the centre of the receptive field of the first output position.
        stride: the distance between adjacent output positions.
    """

    shape: tuple[int, ...]
    origin: tuple[float, ...] = (0, 0, 0)
    stride: int = 1

    def apply_kernel(
        self, kernel_size: tuple[int, ...], stride: int, padding: list[tuple[int, int]]
    ) -> Lattice:
        """Return the output lattice of a convolution or pooling layer whose input is on this lattice."""
        shape = []
        origin = []
        for axis, (before, after) in enumerate(padding):
            shape.append((self.shape[axis] + before + after - kernel_size[axis]) // stride + 1)
            origin.append(self.origin[axis] + self.stride * ((kernel_size[axis] - 1) / 2 - before))
        return Lattice(tuple(shape), tuple(origin), self.stride * stride)


class _Block(nn.Module):
    """Convolution, batch norm, ELU, max pooling and dropout. ELU is monotonic, so it runs after pooling."""

    def __init__(
        self, in_channels: int, stage: Stage, input_lattice: Lattice, architecture: Architecture
    ) -> None:
        super().__init__()
        out_channels = STEM_COUNT * stage.width
        self.convolution = nn.Conv3d(
            in_channels, out_channels, stage.kernel_size, stage.stride, groups=STEM_COUNT
        )
        self.norm = nn.BatchNorm3d(out_channels)
        self.dropout = nn.Dropout(architecture.dropout)
        self.stage = stage
        self.padding = compute_same_padding(input_lattice.shape, stage.kernel_size, stage.stride)
        self.prefers_spectral = (
            stage.stride == 1
            and math.prod(stage.kernel_size) >= MIN_SPECTRAL_TAP_COUNT
            and math.prod(input_lattice.shape) >= MIN_SPECTRAL_VOXEL_COUNT
        )
        self.lattice = input_lattice.apply_kernel(stage.kernel_size, stage.stride, self.padding)
        self.pool_size: tuple[int, ...] | None = None
        if architecture.has_pooling:
            # On a coarser grid than the paper's, an axis can be shorter than POOL_SIZE.
            self.pool_size = tuple(min(size, POOL_SIZE) for size in self.lattice.shape)
            self.lattice = self.lattice.apply_kernel(self.pool_size, POOL_STRIDE, [(0, 0)] * 3)

    def forward(self, maps: Tensor) -> Tensor:
        """Return the activations for `maps`, of shape (batch, channels, *lattice.shape)."""
        return self.dropout(functional.elu(self._compute_preactivations(maps)))

    def _compute_preactivations(self, maps: Tensor) -> Tensor:
        if self.prefers_spectral and maps.is_cpu:
            weight, bias = self.convolution.parameters()
            maps = convolve_spectrally(maps, weight, STEM_COUNT) + bias[:, None, None, None]
        else:
            maps = self.convolution(pad_maps(maps, self.padding))
        maps = self.norm(maps.contiguous(memory_format=torch.channels_last_3d))
        return functional.max_pool3d(maps, self.pool_size, POOL_STRIDE) if self.pool_size else maps


class _MaskedBlock(_Block):
    """The first block. Its input is only the voxels in `mask`, and it skips the empty patches.

    Batch norm is increasing or decreasing in each channel. With the kernels of the decreasing channels
    negated, it too can run after pooling, on an eighth of the values.
    """

    def __init__(self, mask: Tensor, stage: Stage, architecture: Architecture) -> None:
        super().__init__(STEM_COUNT, stage, Lattice(tuple(mask.shape[1:])), architecture)
        self.voxel_counts = mask.flatten(1).sum(1).tolist()
        self.masked_convolutions: Any = nn.ModuleList(
            MaskedConvolution(map_mask, stage.kernel_size, stage.stride) for map_mask in mask
        )

    def _compute_preactivations(self, values: Tensor) -> Tensor:
        norm: Any = self.norm
        weight, bias = self.convolution.parameters()
        sign = torch.where(norm.weight < 0, -1.0, 1.0)
        weights = (weight[:, 0] * sign[:, None, None, None]).chunk(len(self.masked_convolutions))
        pooled_maps = []
        moments = []
        for convolution, map_values, map_weight in zip(
            self.masked_convolutions, values.split(self.voxel_counts, 1), weights, strict=True
        ):
            output = convolution(map_values, map_weight).float()
            value_count = len(output) * len(convolution.output_rows)
            pooled = self._pool_output(output, convolution)
            pooled_maps.append(pooled.unflatten(1, self.lattice.shape).permute(0, 4, 1, 2, 3))
            moments.append(torch.stack([output.sum((0, 1)), output.square().sum((0, 1))]) / value_count)
        if self.training:
            mean, mean_square = torch.cat(moments, 1)
            variance = (mean_square - mean**2).clamp(min=0)
            with torch.no_grad():
                norm.running_mean.lerp_(sign * mean + bias, norm.momentum)
                norm.running_var.lerp_(variance * value_count / (value_count - 1), norm.momentum)
        else:
            mean = sign * (norm.running_mean - bias)
            variance = norm.running_var
        scale = sign * norm.weight * (variance + norm.eps).rsqrt()
        shift = norm.bias - scale * mean
        return torch.addcmul(
            shift[:, None, None, None], torch.cat(pooled_maps, 1), scale[:, None, None, None]
        )

    def _pool_output(self, output: Tensor, convolution: MaskedConvolution) -> Tensor:
        """Max-pool the sparse `output` of `convolution` to shape (batch, positions, channels).

        The dense map only supplies the indices of the maxima, so the backward pass needs no dense map.
        """
        if not self.pool_size:
            return output.index_select(1, convolution.output_rows)
        dense_maps = output.detach().index_select(1, convolution.output_rows)
        dense_maps = dense_maps.unflatten(1, convolution.output_shape).permute(0, 4, 1, 2, 3)
        max_indices = functional.max_pool3d(dense_maps, self.pool_size, POOL_STRIDE, return_indices=True)[1]
        return output.gather(1, convolution.output_rows.take(max_indices.flatten(2).mT))


def _build_separable_block(width: int, dropout: float) -> nn.Sequential:
    depthwise = nn.Conv3d(width, width, 3, padding=1, groups=width, bias=False)
    pointwise = nn.Conv3d(width, width, 1)
    return nn.Sequential(depthwise, pointwise, nn.BatchNorm3d(width), nn.ELU(), nn.Dropout(dropout))


def _build_dense_block(in_features: int, out_features: int, dropout: float) -> nn.Sequential:
    linear = nn.Linear(in_features, out_features)
    return nn.Sequential(linear, nn.BatchNorm1d(out_features), nn.ELU(), nn.Dropout(dropout))


class Network(nn.Module):
    """A 3D CNN whose input is the voxels in `mask`.

    `mask` has shape (maps, X, Y, Z). Two maps have one stem each; a single map is the input of both stems.

    Attributes:
        lattice: the grid of the output of `stems`.
    """

    def __init__(self, architecture: Architecture, mask: Tensor) -> None:
        super().__init__()
        blocks: list[_Block] = [_MaskedBlock(mask, architecture.stem[0], architecture)]
        for stage in (*architecture.stem[1:], *architecture.tail):
            previous = blocks[-1]
            blocks.append(_Block(STEM_COUNT * previous.stage.width, stage, previous.lattice, architecture))
        stem_blocks = blocks[: len(architecture.stem)]
        tail_blocks = blocks[len(architecture.stem) :]
        stem_width = STEM_COUNT * stem_blocks[-1].stage.width
        flattened_width = STEM_COUNT * blocks[-1].stage.width * math.prod(blocks[-1].lattice.shape)
        widths = [flattened_width, *architecture.dense_widths]
        dropout = architecture.dropout

        self.stems = nn.Sequential(*stem_blocks)
        self.lattice = stem_blocks[-1].lattice
        self.separable = nn.Sequential(
            *(_build_separable_block(stem_width, dropout) for _ in range(architecture.separable_count))
        )
        self.tail = nn.Sequential(
            *tail_blocks,
            nn.Flatten(),
            *(_build_dense_block(in_width, out_width, dropout) for in_width, out_width in pairwise(widths)),
        )
        self.logit = nn.Linear(widths[-1], 1)

    def compute_last_features(self, stem_output: Tensor) -> Tensor:
        """Return the inputs of the final linear layer, given the output of `stems`."""
        return self.tail(stem_output + self.separable(stem_output))

    def forward(self, values: Tensor) -> Tensor:
        """Return a logit for each row of `values`, whose columns are the voxels in the mask, in C order."""
        return self.logit(self.compute_last_features(self.stems(values)))[:, 0]
