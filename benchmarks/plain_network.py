"""The published network in plain PyTorch, layer by layer: the reference for speed and for outputs."""

import math

import torch
from torch import nn
from torch.nn import functional


class ConvBlock(nn.Module):
    """Convolution with Keras's "same" padding, batch norm, ELU, max pooling and dropout."""

    def __init__(self, in_channels, out_channels, kernel_size, stride=1, groups=1):
        super().__init__()
        self.conv = nn.Conv3d(in_channels, out_channels, kernel_size, stride, groups=groups)
        self.norm = nn.BatchNorm3d(out_channels)
        self.activate_and_pool = nn.Sequential(nn.ELU(), nn.MaxPool3d(3, 2), nn.Dropout(0.1))

    def forward(self, x):
        """Return the activations for `x`, of shape (batch, channels, X, Y, Z)."""
        padding = []
        stride = self.conv.stride[0]
        for size, tap_count in zip(x.shape[2:], self.conv.kernel_size, strict=True):
            total = (math.ceil(size / stride) - 1) * stride + tap_count - size
            padding = [total // 2, total - total // 2, *padding]
        return self.activate_and_pool(self.norm(self.conv(functional.pad(x, padding))))


def build_separable_block():
    """Return a depthwise separable convolution block with 96 channels."""
    depthwise = nn.Conv3d(96, 96, 3, padding=1, groups=96, bias=False)
    return nn.Sequential(depthwise, nn.Conv3d(96, 96, 1), nn.BatchNorm3d(96), nn.ELU(), nn.Dropout(0.1))


def build_dense_block(in_features, out_features):
    """Return a fully connected block."""
    return nn.Sequential(
        nn.Linear(in_features, out_features), nn.BatchNorm1d(out_features), nn.ELU(), nn.Dropout(0.1)
    )


class PlainNetwork(nn.Module):
    """The network. `flattened_width` is the output size of its last ConvBlock: 32 on a 182x218x182 grid."""

    def __init__(self, flattened_width=32):
        super().__init__()
        self.left_stem, self.right_stem = (
            nn.Sequential(ConvBlock(1, 24, (11, 13, 11), 4), ConvBlock(24, 48, (5, 6, 5))) for _ in range(2)
        )
        self.separable = nn.Sequential(
            build_separable_block(), build_separable_block(), build_separable_block()
        )
        self.tail = nn.Sequential(
            ConvBlock(96, 48, (3, 4, 3), groups=2),
            ConvBlock(48, 16, (3, 4, 3), groups=2),
            nn.Flatten(),
            build_dense_block(flattened_width, 10),
            build_dense_block(10, 4),
            nn.Linear(4, 1),
        )

    def forward(self, x):
        """Return the logits for `x`, of shape (batch, 1, X, Y, Z)."""
        stem_output = torch.cat([self.left_stem(x), self.right_stem(x)], 1)
        return self.tail(stem_output + self.separable(stem_output))[:, 0]
