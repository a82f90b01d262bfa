"""deepbet's network, a 3D LinkNet (Chaurasia and Culurciello 2017), run from the weights in its wheel.

The weights are TorchScript archives, which PyTorch no longer loads. Such an archive is a zip file with one
pickle for the tree of layers, and one file for the values of each tensor.
"""

import pickle
import zipfile
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

# The largest activations are processed this many slices at a time, which keeps the temporary arrays small.
SLAB_SIZE = 8
# With fewer input channels, PyTorch selects a slow CPU kernel. Channels of zeros make up the difference.
MIN_CHANNEL_COUNT = 8
# The default of `torch.nn.InstanceNorm3d`.
NORMALIZATION_EPSILON = 1e-5


class Layer(SimpleNamespace):
    """A module of the network. Its attributes are tensors and submodules, under deepbet's names."""

    def __getitem__(self, index: int) -> Any:
        return getattr(self, str(index))


class _TorchScriptUnpickler(pickle.Unpickler):
    """Reads a TorchScript archive as a tree of `Layer` objects, without importing its classes."""

    def __init__(self, path: Path, device: torch.device) -> None:
        (self.archive_root,) = zipfile.Path(path).iterdir()
        self.device = device
        super().__init__((self.archive_root / "data.pkl").open("rb"))

    def find_class(self, module: str, name: str) -> Any:
        if name == "_rebuild_tensor_v2":
            return lambda values, offset, shape, strides, *_: values.as_strided(shape, strides, offset)
        return Layer

    def persistent_load(self, pid: tuple[Any, ...]) -> Tensor:
        values = bytearray((self.archive_root / "data" / pid[2]).read_bytes())
        return torch.frombuffer(values, dtype=torch.float32).to(self.device)


def read_weights(path: Path, device: torch.device) -> Layer:
    """Return the root module of the TorchScript archive at `path`, with its tensors on `device`."""
    return _TorchScriptUnpickler(path, device).load()


@torch.no_grad()
def predict_brain_probability(weights: Layer, cube: Tensor) -> Tensor:
    """Return each voxel's probability of being brain. The edge length of `cube` must be a multiple of 32.

    Activations are stored channels-last, for which the CPU has much faster kernels.
    """
    x = _apply_stem(weights.init[0], cube)
    shortcuts = []
    for encoder in (weights.down0, weights.down1, weights.down2, weights.down3):
        shortcuts.append(x)
        x = _apply_residual_block(encoder.block2, _apply_residual_block(encoder.block1, x))
    for decoder in (weights.up0, weights.up1, weights.up2, weights.up3):
        shortcut = shortcuts.pop()
        x = _convolve(decoder.conv1[0], x).relu_()
        x = _upsample(decoder.tp_conv[0], x, shortcut.shape[-1] // x.shape[-1]).relu_()
        x = _convolve(decoder.conv2[0], x).relu_().add_(shortcut)
    x = _convolve(weights.conv[0], _upsample(weights.tp_conv1[0], x, 2).relu_()).relu_()
    return _apply_head(weights.tp_conv2, x)


def _apply_stem(layer: Layer, cube: Tensor) -> Tensor:
    """Apply the first convolution, instance normalization, ReLU and max pooling.

    Pooling commutes with the two steps before it. It is done first, slab by slab, so the convolution's large
    output is never stored.
    """
    kernel_size = layer.weight.shape[-1]
    padded = functional.pad(cube, (kernel_size // 2,) * 6)
    slab_moments = []
    pooled_slabs = []
    for start in range(0, len(cube), SLAB_SIZE):
        slab = padded[start : start + SLAB_SIZE + kernel_size - 2]
        x = _to_channels_last(functional.conv3d(slab[None, None], layer.weight, stride=2))
        slab_moments.append(_compute_moments(x))
        pooled_slabs.append(functional.max_pool3d(x, (1, 3, 3), (1, 2, 2), (0, 1, 1)))
    # The pooling across slices has a width of 3 and a stride of 2 as well.
    even_slices, odd_slices = torch.cat(pooled_slabs, 2).unflatten(2, (-1, 2)).unbind(3)
    x = _to_channels_last(torch.maximum(even_slices, odd_slices))
    x[:, :, 1:].clamp_(min=odd_slices[:, :, :-1])
    return _normalize(x, torch.stack(slab_moments).mean(0)).relu_()


def _apply_head(layer: Layer, x: Tensor) -> Tensor:
    """Apply the last transposed convolution, whose kernels do not overlap, and return the second softmax."""
    probability = x.new_empty([2 * size for size in x.shape[2:]])
    for slab, output in zip(x.split(SLAB_SIZE, 2), probability.split(2 * SLAB_SIZE), strict=True):
        # The softmax of two classes is the sigmoid of the difference between their logits.
        logits = functional.conv_transpose3d(slab, layer.weight.diff(dim=1), layer.bias.diff(), 2)
        torch.sigmoid(logits[0, 0], out=output)
    return probability


def _apply_residual_block(block: Layer, x: Tensor) -> Tensor:
    has_downsampling = hasattr(block, "downsample")
    hidden = _convolve(block.double_conv[0], x, 2 if has_downsampling else 1).relu_()
    shortcut = _convolve(block.downsample[0], x, 2) if has_downsampling else x
    return _convolve(block.double_conv[3], hidden).add_(shortcut).relu_()


def _convolve(layer: Layer, x: Tensor, stride: int = 1) -> Tensor:
    """Apply a convolution and instance normalization, which cancels the convolution's bias."""
    x = _to_channels_last(functional.conv3d(x, layer.weight, None, stride, layer.weight.shape[-1] // 2))
    return _normalize(x, _compute_moments(x))


def _upsample(layer: Layer, x: Tensor, stride: int) -> Tensor:
    """Apply a transposed convolution and instance normalization."""
    weight = layer.weight
    if (missing_count := MIN_CHANNEL_COUNT - len(weight)) > 0:
        x = functional.pad(x, (0, 0) * 3 + (0, missing_count))
        weight = functional.pad(weight, (0, 0) * 4 + (0, missing_count))
    x = _to_channels_last(functional.conv_transpose3d(x, weight, None, stride, 1, stride - 1))
    return _normalize(x, _compute_moments(x))


def _to_channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last_3d)


def _view_as_lines(x: Tensor) -> Tensor:
    """View the channels-last `x` as (X, Y, Z * channels). A few channels alone are too short to vectorize."""
    return x[0].permute(1, 2, 3, 0).view(*x.shape[2:4], -1)


def _compute_moments(x: Tensor) -> Tensor:
    """Return the mean and the mean square of each channel of `x`, in double precision.

    `instance_norm` would convert `x` to channels-first, and `batch_norm` loses precision in its long sums.
    """
    slabs = _view_as_lines(x).split(SLAB_SIZE)
    sums = [torch.stack([slab.sum((0, 1)), slab.square().sum((0, 1))]) for slab in slabs]
    return torch.stack(sums).double().view(len(sums), 2, -1, x.shape[1]).sum((0, 2)) / x[0, 0].numel()


def _normalize(x: Tensor, moments: Tensor) -> Tensor:
    """Bring each channel of `x` to zero mean and unit variance in place, given its `moments`."""
    mean, mean_square = moments.repeat(1, x.shape[-1])
    scale = ((mean_square - mean**2).clamp(min=0) + NORMALIZATION_EPSILON).rsqrt()
    lines = _view_as_lines(x)
    torch.addcmul((-mean * scale).float(), lines, scale.float(), out=lines)
    return x
