"""Select the device that torch computes on. A GPU counts only if a kernel runs on it."""

import ctypes
import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from bids_cad.errors import UsageError

log = logging.getLogger(__name__)
CUDA_DRIVER = "libcuda.so.1"
ROCM_DEVICE = Path("/dev/kfd")
NO_DRIVER = "No GPU was found. A container needs --gpus all, or --nv, to see one."
CUDA_12_ADVICE = "A P100, a V100 or a driver older than 580 needs a build for CUDA 12: see docs/gpu.md."
# From cuda.h. PyTorch does not report the compute mode.
CU_DEVICE_ATTRIBUTE_COMPUTE_MODE = 20
CU_COMPUTEMODE_EXCLUSIVE_PROCESS = 3


@dataclass(frozen=True)
class Gpu:
    """A usable GPU. `index` counts the devices that CUDA_VISIBLE_DEVICES leaves visible."""

    index: int
    name: str
    free_bytes: int
    is_exclusive: bool
    """Only one process at a time can open a context on it."""


@dataclass(frozen=True)
class GpuFailure:
    """Why one GPU, or every GPU, cannot be used."""

    message: str


@cache
def resolve_device(name: str) -> str:
    """Return the first usable GPU for "cuda" or "auto", and any other `name` unchanged.

    Without a usable GPU, "auto" gives "cpu" and "cuda" raises UsageError. This opens a CUDA context, so
    call it only in a process that computes.
    """
    if name not in ("auto", "cuda"):
        return name
    failures = []
    for result in probe_gpus():
        if isinstance(result, Gpu):
            return f"cuda:{result.index}"
        failures.append(result)
    return fall_back_to_cpu(name, failures)


def fall_back_to_cpu(name: str, failures: Iterable[GpuFailure]) -> str:
    """Log `failures` and return "cpu" if the device `name` is "auto". Otherwise raise UsageError."""
    reasons = " ".join(failure.message for failure in failures)
    if name != "auto":
        raise UsageError(f"The device {name} cannot be used. {reasons} Use --device cpu or auto.")
    log.log(logging.WARNING if has_gpu_driver() else logging.INFO, "Computing on the CPU. %s", reasons)
    return "cpu"


def has_gpu_driver() -> bool:
    """Return whether NVIDIA's or AMD's driver is installed, without importing torch, which is slow."""
    try:
        ctypes.CDLL(CUDA_DRIVER)
    except OSError:
        return ROCM_DEVICE.exists()
    return True


def probe_gpus() -> Iterator[Gpu | GpuFailure]:
    """Open a context on each visible GPU in turn, and run a convolution on it."""
    if not has_gpu_driver():
        yield GpuFailure(NO_DRIVER)
        return
    import torch

    try:
        torch.cuda.init()
    # A build without CUDA raises AssertionError.
    except (RuntimeError, AssertionError) as error:
        yield _describe_failure("CUDA", error)
        return
    for index in range(torch.cuda.device_count()):
        properties = torch.cuda.get_device_properties(index)
        try:
            ones = torch.ones(1, 1, 2, 2, 2, device=f"cuda:{index}")
            torch.nn.functional.conv3d(ones, ones).item()
        except RuntimeError as error:
            capability = f"compute capability {properties.major}.{properties.minor}"
            yield _describe_failure(f"GPU {index} ({properties.name}, {capability})", error)
        else:
            is_exclusive = torch.version.cuda is not None and _is_exclusive(index)
            yield Gpu(index, properties.name, torch.cuda.mem_get_info(index)[0], is_exclusive)


def _describe_failure(subject: str, error: Exception) -> GpuFailure:
    import torch

    # The lines after the first are generic advice on debugging kernels.
    reason = str(error).partition("\n")[0].strip().rstrip(".")
    return GpuFailure(f"{subject} fails with PyTorch {torch.__version__}: {reason}. {CUDA_12_ADVICE}")


def _is_exclusive(index: int) -> bool:
    driver = ctypes.CDLL(CUDA_DRIVER)
    handle = ctypes.c_int()
    mode = ctypes.c_int()
    status = driver.cuDeviceGet(ctypes.byref(handle), index) or driver.cuDeviceGetAttribute(
        ctypes.byref(mode), CU_DEVICE_ATTRIBUTE_COMPUTE_MODE, handle
    )
    if status:
        raise RuntimeError(f"Reading the compute mode of GPU {index} failed with CUDA driver error {status}.")
    return mode.value == CU_COMPUTEMODE_EXCLUSIVE_PROCESS
