"""Find the job's GPUs without opening a CUDA context in the scheduler, and assign workers to them."""

import os
from collections.abc import Sequence
from functools import cache

from bids_cad.execution.workers import WorkerPool
from bids_cad.imaging.device import Gpu, GpuFailure, has_gpu_driver, probe_gpus

# A training caches up to 2 GB of examples on the GPU, and a batch at 1 mm needs less than 2 GB more.
GPU_BYTES_PER_WORKER = 5 * 2**30


@cache
def find_gpus() -> tuple[list[Gpu], list[GpuFailure]]:
    """Return the usable GPUs, and why the others are not.

    The probe runs in a process that has exited on return, since a GPU in exclusive mode allows one context.
    """
    if not has_gpu_driver():
        return _collect_probe_results()
    with WorkerPool(1) as pool:
        return pool.submit(_collect_probe_results).result()


def _collect_probe_results() -> tuple[list[Gpu], list[GpuFailure]]:
    results = list(probe_gpus())
    return (
        [result for result in results if isinstance(result, Gpu)],
        [result for result in results if isinstance(result, GpuFailure)],
    )


def get_worker_limit(gpu: Gpu) -> int:
    """Return how many workers the compute mode and the free memory of `gpu` allow, which is at least 1."""
    return 1 if gpu.is_exclusive else max(gpu.free_bytes // GPU_BYTES_PER_WORKER, 1)


def assign_gpus(gpus: Sequence[Gpu], max_worker_count: int) -> list[str]:
    """Return each worker's CUDA_VISIBLE_DEVICES: round-robin over `gpus`, each up to its worker limit."""
    indices = [
        gpu.index
        for round_index in range(max_worker_count)
        for gpu in gpus
        if round_index < get_worker_limit(gpu)
    ]
    # A scheduler may list the job's GPUs by number or by UUID.
    visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES")
    return [
        visible_devices.split(",")[index] if visible_devices else str(index)
        for index in indices[:max_worker_count]
    ]
