"""The pool of local worker processes, none of which outlives the main process."""

import logging
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager, suppress
from multiprocessing import forkserver, resource_tracker
from multiprocessing.queues import SimpleQueue
from typing import Self

import psutil

from bids_cad.errors import BidsCadError

WORKER_ENVIRONMENT = {
    # By default, glibc returns each freed image to the kernel, and page faults take a third of the time.
    "MALLOC_MMAP_THRESHOLD_": str(2**28),
    "MALLOC_TRIM_THRESHOLD_": str(2**30),
    # Where Linux gives transparent huge pages only on request, this requests them, so faults are fewer.
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
    # Each node raises its thread count to its `n_procs`.
    "OMP_NUM_THREADS": "1",
}
# The fork server imports these modules once for all workers. None of them may initialize CUDA.
SCAN_MODULES = [
    "bids_cad.execution.preload",
    "bids_cad.workflows.interfaces",
    "bids_cad.derivatives.images",
    "bids_cad.reports.participant",
]
TABLE_MODULES = [
    "bids_cad.execution.preload",
    "bids_cad.execution.tasks",
    "bids_cad.analysis.cross_validation",
]
IMAGE_MODULES = [*SCAN_MODULES, *TABLE_MODULES, "bids_cad.analysis.image_cross_validation"]


def start_server(modules: list[str] = SCAN_MODULES) -> None:
    """Start the fork server, unless it is already running.

    The server imports `modules` concurrently with this process, so an early call hides that time.
    """
    os.environ.update(WORKER_ENVIRONMENT | os.environ)
    # On macOS, system libraries that are loaded before a fork can crash after it.
    multiprocessing.set_forkserver_preload(modules if sys.platform == "linux" else [])
    resource_tracker.ensure_running()
    # Ctrl-C signals the whole process group, but only this process handles it. The server inherits the mask.
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        forkserver.ensure_running()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


class WorkerPool(ProcessPoolExecutor):
    """A pool of `worker_count` processes. With `gpu_ids`, each takes the next as its only visible GPU."""

    def __init__(self, worker_count: int, gpu_ids: Sequence[str] = ()) -> None:
        start_server()
        # CUDA does not survive a fork.
        context = multiprocessing.get_context("forkserver")
        gpu_queue: SimpleQueue[str] = context.SimpleQueue()
        for gpu_id in gpu_ids:
            gpu_queue.put(gpu_id)
        super().__init__(worker_count, context, _initialize_worker, (is_verbose(), gpu_queue))

    @contextmanager
    def kill_on_exit(self) -> Iterator[Self]:
        """Yield the pool. Exiting kills the workers and their child processes, and cancels pending calls."""
        try:
            yield self
        except BrokenProcessPool as error:
            raise BidsCadError(
                "A worker was killed, most likely for lack of memory. Finished outputs are kept: "
                "run the command again with more memory, or with a lower --nprocs or --mem-mb."
            ) from error
        finally:
            for pid in list(self._processes or ()):
                _kill_process_tree(pid)
            self.shutdown(cancel_futures=True)


def is_verbose() -> bool:
    """Return whether debug messages are logged."""
    return logging.getLogger("bids_cad").isEnabledFor(logging.DEBUG)


def configure_nipype_logging(verbose: bool) -> None:
    """Show Nipype's progress messages if `verbose`, and otherwise only its critical errors."""
    import nipype

    for name in ("workflow", "interface", "utils"):
        nipype.logging.getLogger(f"nipype.{name}").setLevel(logging.INFO if verbose else logging.CRITICAL)


def _initialize_worker(verbose: bool, gpu_queue: SimpleQueue[str]) -> None:
    if not gpu_queue.empty():
        os.environ["CUDA_VISIBLE_DEVICES"] = gpu_queue.get()
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    configure_nipype_logging(verbose)
    # With a read-only home, each worker's import of matplotlib would warn that its cache is temporary.
    logging.getLogger("matplotlib").setLevel(logging.ERROR)


def _exit_with_parent() -> None:
    """Kill this worker when the main process exits. After SIGKILL, it would otherwise block indefinitely."""
    if parent := multiprocessing.parent_process():
        parent.join()
        _kill_process_tree(os.getpid())


def _kill_process_tree(pid: int) -> None:
    """Kill the worker `pid` and its descendants, which are FSL's programs."""
    with suppress(psutil.NoSuchProcess):
        worker = psutil.Process(pid)
        for process in [*worker.children(recursive=True), worker]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
