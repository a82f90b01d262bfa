"""Which GPUs a run takes, and how its workers are spread over them. No test here shows that a GPU works."""

import logging
import os
from collections import Counter
from multiprocessing import get_context
from types import SimpleNamespace

import pytest
import torch
from nipype import Function, Node, Workflow

from bids_cad.config import Resources
from bids_cad.errors import UsageError
from bids_cad.execution import local
from bids_cad.execution.gpus import assign_gpus
from bids_cad.execution.workers import WorkerPool
from bids_cad.imaging import device
from bids_cad.imaging.device import Gpu, GpuFailure, resolve_device

OLD_DRIVER = "The NVIDIA driver on your system is too old (found version 12040)"
NO_KERNEL = "CUDA error: no kernel image is available for execution on the device"


def make_gpu(index, free_gb=80, is_exclusive=False):
    return Gpu(index, "H100", free_gb * 2**30, is_exclusive)


@pytest.mark.parametrize(
    ("gpus", "expected"),
    [
        ([make_gpu(0, free_gb=3)], "0"),
        ([make_gpu(0, free_gb=23)], "0000"),
        ([make_gpu(0)], "00000000"),
        ([make_gpu(0), make_gpu(1), make_gpu(2)], "01201201"),
        ([make_gpu(0, free_gb=11), make_gpu(2)], "02022222"),
        ([make_gpu(0, is_exclusive=True), make_gpu(1, is_exclusive=True)], "01"),
    ],
)
def test_workers_are_assigned_round_robin_within_each_gpus_limit(monkeypatch, gpus, expected):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert assign_gpus(gpus, 8) == list(expected)


def test_workers_get_only_the_gpus_that_the_job_was_given(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-5f1a,GPU-77c0,GPU-09be")
    assert assign_gpus([make_gpu(0), make_gpu(2)], 3) == ["GPU-5f1a", "GPU-09be", "GPU-5f1a"]


def get_visible_devices(barrier):
    """Wait until every task has started, so that each runs in a different worker."""
    barrier.wait(timeout=120)
    return os.environ["CUDA_VISIBLE_DEVICES"]


@pytest.mark.slow
def test_each_worker_process_sees_its_own_gpu():
    gpu_ids = ["2", "5", "2"]
    with get_context("spawn").Manager() as manager, WorkerPool(len(gpu_ids), gpu_ids) as pool:
        barrier = manager.Barrier(len(gpu_ids))
        futures = [pool.submit(get_visible_devices, barrier) for _ in gpu_ids]
        assert Counter(future.result() for future in futures) == Counter(gpu_ids)


def describe_worker():
    # Nipype runs this function's source without the module's imports.
    import os

    return os.getpid(), os.environ.get("CUDA_VISIBLE_DEVICES")


@pytest.mark.slow
def test_a_workflow_runs_in_one_process_on_an_exclusive_gpu(monkeypatch, tmp_path):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6")
    monkeypatch.setattr(local, "find_gpus", lambda: ([make_gpu(1, is_exclusive=True)], []))
    workflow = Workflow("exclusive", str(tmp_path))
    workflow.add_nodes([Node(Function(function=describe_worker), f"node{i}") for i in range(4)])
    workers = set()

    def record_worker(node, status):
        if status == "end":
            workers.add(node.result.outputs.out)

    local.run_locally(workflow, Resources(nprocs=4, device="cuda"), {"status_callback": record_worker})
    [(pid, visible_devices)] = workers
    assert pid != os.getpid()
    assert visible_devices == "6"


def test_the_log_names_each_usable_and_each_rejected_gpu(monkeypatch, tmp_path, run):
    (tmp_path / "bids").mkdir()
    results = [make_gpu(1, is_exclusive=True), make_gpu(2, free_gb=23)], [GpuFailure(NO_KERNEL)]
    monkeypatch.setattr("bids_cad.execution.gpus.find_gpus", lambda: results)
    output = run("participant")[1]
    assert NO_KERNEL in output
    assert "GPU 1 (H100, 80 GB free, exclusive mode), with a worker limit of 1." in output
    assert "GPU 2 (H100, 23 GB free, shared mode), with a worker limit of 4." in output


@pytest.fixture
def fake_driver(monkeypatch):
    """Two GPUs, of which the first has no kernels."""
    create_ones = torch.ones

    def create_ones_on_gpu(*shape, device):
        if device == "cuda:0":
            raise RuntimeError(f"{NO_KERNEL}\nFor debugging consider passing CUDA_LAUNCH_BLOCKING=1")
        return create_ones(shape)

    properties = [
        SimpleNamespace(name="Tesla V100", major=7, minor=0),
        SimpleNamespace(name="A100", major=8, minor=0),
    ]
    monkeypatch.setattr(device, "has_gpu_driver", lambda: True)
    monkeypatch.setattr(device, "_is_exclusive", lambda index: False)
    monkeypatch.setattr(torch, "ones", create_ones_on_gpu)
    monkeypatch.setattr(torch.cuda, "init", lambda: None)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(properties))
    monkeypatch.setattr(torch.cuda, "get_device_properties", properties.__getitem__)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda index: (2**35, 2**35))
    resolve_device.cache_clear()
    yield properties
    resolve_device.cache_clear()


def test_auto_skips_a_gpu_without_kernels(fake_driver):
    assert resolve_device("auto") == "cuda:1"


def test_auto_logs_why_the_only_gpu_is_not_used(fake_driver, caplog):
    fake_driver.pop()
    with caplog.at_level(logging.WARNING):
        assert resolve_device("auto") == "cpu"
    assert "GPU 0 (Tesla V100, compute capability 7.0)" in caplog.text
    assert NO_KERNEL in caplog.text
    assert "CUDA_LAUNCH_BLOCKING" not in caplog.text


def test_cuda_is_refused_with_the_drivers_reason(fake_driver, monkeypatch):
    def fail_to_initialize():
        raise RuntimeError(OLD_DRIVER)

    monkeypatch.setattr(torch.cuda, "init", fail_to_initialize)
    with pytest.raises(UsageError, match=r"too old \(found version 12040\).*CUDA 12"):
        resolve_device("cuda")
