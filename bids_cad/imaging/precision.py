"""Control of whether cuDNN rounds the inputs of a single-precision convolution to TF32."""

from contextlib import AbstractContextManager

import torch


def configure_cudnn(allow_tf32: bool) -> AbstractContextManager[None]:
    """Return a context for convolutions on a GPU, with deterministic algorithms and no autotuning.

    TF32 keeps 10 bits of the mantissa. By default PyTorch uses it in convolutions, not in matrix products.
    """
    return torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=allow_tf32)
