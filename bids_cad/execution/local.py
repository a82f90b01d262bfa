"""Run a workflow in worker processes on this machine."""

import gc
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any

from nipype import Node, Workflow
from nipype.pipeline.plugins import MultiProcPlugin

from bids_cad.config import Resources
from bids_cad.execution.failures import FailureCaptureMixin, run_node
from bids_cad.execution.gpus import assign_gpus, find_gpus
from bids_cad.execution.workers import WorkerPool

POLL_INTERVAL_SECONDS = 0.02
WAIT_TIMEOUT_SECONDS = 1


class _RankedMultiProcPlugin(FailureCaptureMixin, MultiProcPlugin):
    """Starts the ready nodes in the order of their `rank` attribute, and detects a killed worker."""

    def __init__(self, plugin_args: dict[str, Any], resources: Resources) -> None:
        super().__init__(plugin_args)
        gpu_ids = assign_gpus(find_gpus()[0], self.processors) if resources.device == "cuda" else []
        worker_count = len(gpu_ids) or self.processors
        # Nipype counts threads, not processes.
        self.processors: int = min(self.processors, worker_count * resources.threads)
        self.pool = WorkerPool(worker_count, gpu_ids)

    def _sort_jobs(self, jobids: Any, scheduler: str | None = None) -> list[int]:
        return sorted(jobids, key=lambda job_id: getattr(self.procs[job_id], "rank", 0))

    def _submit_job(self, node: Node, updatehash: bool = False) -> int:
        self._taskid += 1
        future = self.pool.submit(run_node, node, updatehash, self._taskid)
        future.add_done_callback(self._async_callback)
        self._task_obj[self._taskid] = future
        return self._taskid

    def _async_callback(self, future: Future) -> None:
        if not future.cancelled() and future.exception() is None:
            super()._async_callback(future)

    def _send_procs_to_workers(self, updatehash: bool = False, graph: Any = None) -> None:
        for future in self._task_obj.values():
            if future.done():
                # This raises BrokenProcessPool if a worker was killed. Nipype would wait for it indefinitely.
                future.result()
        super()._send_procs_to_workers(updatehash, graph)
        # Without this wait, Nipype polls, and each traversal of the graph takes CPU time from the workers.
        wait(self._task_obj.values(), WAIT_TIMEOUT_SECONDS, FIRST_COMPLETED)


def run_locally(workflow: Workflow, resources: Resources, plugin_args: dict[str, Any]) -> None:
    """Run `workflow` within the limits of `resources`, and kill the workers afterwards.

    `plugin_args` are those of Nipype's MultiProc, and override the limits. Their `status_callback` must
    report failed nodes.
    """
    limits = {"n_procs": resources.nprocs, "memory_gb": resources.mem_mb / 1024, "raise_insufficient": False}
    workflow.config["execution"]["poll_sleep_duration"] = POLL_INTERVAL_SECONDS
    plugin = _RankedMultiProcPlugin(limits | plugin_args, resources)
    # Nipype runs the garbage collector before each submission. This excludes the imported modules from it.
    gc.freeze()
    try:
        with plugin.pool.kill_on_exit():
            workflow.run(plugin)
    finally:
        gc.unfreeze()
