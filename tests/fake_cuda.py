"""A fake GPU, which computes on the CPU and fails, as CUDA would, for a tensor on the wrong device.

It tests the device placement of data and models. It does not test CUDA's kernels, memory use or speed.
"""

from contextlib import contextmanager
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

CUDA = torch.device("cuda:0")
# The arguments of these operations, after the first, may be on another device.
CROSS_DEVICE_OPERATIONS = {"copy_", "index", "index_put", "index_put_"}


def is_on_gpu(tensor):
    return getattr(tensor.untyped_storage(), "on_gpu", False)


def mark_device(tensor, on_gpu):
    tensor.untyped_storage().on_gpu = on_gpu
    return tensor


def is_cuda_device(value):
    return isinstance(value, str | torch.device) and str(value).startswith("cuda")


class DeviceCheckMode(TorchDispatchMode):
    """Counts the operations on the fake GPU, checks their inputs' devices, and marks their outputs."""

    gpu_operation_count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        inputs = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        result = function(*args, **(kwargs or {}))
        name = function.overloadpacket.__name__
        if any(map(is_on_gpu, inputs)) and name != "copy_":
            self.gpu_operation_count += 1
            cpu_inputs = [
                tensor
                for tensor in inputs[: 1 if name in CROSS_DEVICE_OPERATIONS else None]
                if tensor.ndim and not is_on_gpu(tensor)
            ]
            assert not cpu_inputs, f"{name} has tensors on both devices"
            for leaf in tree_leaves(result):
                if isinstance(leaf, Tensor):
                    mark_device(leaf, True)
        return result


class DevicePlacementMode(TorchFunctionMode):
    """Emulates the device attributes of tensors, and transfers to and from the fake GPU."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        name = getattr(function, "__name__", "")
        attribute = getattr(getattr(function, "__self__", None), "__name__", "")
        if name == "__get__" and attribute in ("device", "is_cpu", "is_cuda") and is_on_gpu(args[0]):
            return {"device": CUDA, "is_cpu": False, "is_cuda": True}[attribute]
        assert not (name in ("numpy", "__array__") and is_on_gpu(args[0])), (
            "NumPy cannot read a tensor on the GPU"
        )
        if name == "new_tensor":
            return mark_device(function(*args, **kwargs).clone(), is_on_gpu(args[0]))
        if name == "quantile" and isinstance(args[1], float) and is_on_gpu(args[0]):
            # Its implementation creates tensors on the input's real device, which is the CPU.
            return mark_device(function(mark_device(args[0].clone(), False), *args[1:], **kwargs), True)
        if name == "cpu":
            return mark_device(args[0].clone(), False)
        if name != "_parse_to" and any(map(is_cuda_device, (*args, *kwargs.values()))) and name != "device":
            args = ["cpu" if is_cuda_device(value) else value for value in args]
            result = function(
                *args, **{key: "cpu" if is_cuda_device(value) else value for key, value in kwargs.items()}
            )
            return result if is_on_gpu(result) else mark_device(result.clone(), True)
        return function(*args, **kwargs)


@contextmanager
def fake_cuda():
    """Emulate a GPU in the block. Fail unless more than 20 operations ran on it."""
    with (
        mock.patch.multiple(torch.cuda, get_rng_state=mock.Mock(), set_rng_state=mock.Mock()),
        mock.patch("torch.cuda.is_bf16_supported", return_value=False),
        DeviceCheckMode() as device_check,
        DevicePlacementMode(),
    ):
        yield
    assert device_check.gpu_operation_count > 20
