"""Run a Nipype workflow with the configured plugin, and report its progress and failures."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from nipype import Node, Workflow
from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from bids_cad.config import Resources
from bids_cad.derivatives.dataset import write_crash
from bids_cad.errors import BidsCadError
from bids_cad.evaluation.tasks import BASE_GB
from bids_cad.execution.cluster import run_on_cluster
from bids_cad.execution.failures import MissingResultError, NodeFailure
from bids_cad.execution.local import run_locally
from bids_cad.execution.plugins import Plugin
from bids_cad.execution.workers import WORKER_ENVIRONMENT, WorkerPool, configure_nipype_logging, is_verbose

# The minimum interval between progress lines when standard error is not a terminal.
LOG_INTERVAL_SECONDS = 15


def _raise_error(node: Node, error: BidsCadError) -> None:
    raise error


def run_workflow(
    workflow: Workflow,
    resources: Resources,
    output_directory: Path,
    on_finished: Callable[[Node], object],
    on_failed: Callable[[Node, BidsCadError], None] = _raise_error,
) -> None:
    """Run `workflow` with the plugin of `resources`. Locally, nodes start in the order of their `rank`.

    Args:
        output_directory: crash files are written to its `logs`.
        on_finished: called with each node that succeeds.
        on_failed: called with each node that fails, and its error. The default raises the error. If it
            returns, only the nodes that depend on the failed one are skipped.
    """

    def dispatch_status(node: Node, status: str) -> None:
        if status == "end":
            on_finished(node)
        elif status == "exception":
            on_failed(node, _report_failure(node, output_directory))

    plugin = Plugin.read(resources.use_plugin)
    plugin_args = plugin.arguments | {"status_callback": dispatch_status}
    workflow.config["execution"]["create_report"] = False
    configure_nipype_logging(is_verbose())
    os.environ.update(WORKER_ENVIRONMENT | os.environ)
    if plugin.is_cluster:
        run_on_cluster(workflow, plugin.name, plugin_args)
        return
    if plugin.name == "Linear":
        # Serial execution still uses a worker process, so that its termination can be reported.
        plugin_args["n_procs"] = 1
    run_locally(workflow, resources, plugin_args)


def run_in_batches[T](
    function: Callable[[list[T]], object], items: list[T], min_batch_size: int, resources: Resources
) -> None:
    """Divide `items` among as many local workers as `resources` allow, and call `function` on each batch.

    A single batch runs in this process, as it does unless the plugin is MultiProc.
    """
    memory_limit = int(resources.mem_mb / 1024 / BASE_GB)
    worker_count = min(len(items) // min_batch_size, resources.nprocs, memory_limit)
    if worker_count < 2 or Plugin.read(resources.use_plugin).name != "MultiProc":
        function(items)
        return
    with WorkerPool(worker_count).kill_on_exit() as pool:
        list(pool.map(function, (items[index::worker_count] for index in range(worker_count))))


def _report_failure(node: Node, output_directory: Path) -> BidsCadError:
    """Return the error to show for the failed `node`, and write a crash file if it is unexpected."""
    failure: NodeFailure = node.failure
    if isinstance(failure.error, BidsCadError):
        return failure.error
    # The names of the nested workflows distinguish the same step of different scans.
    name = "_".join(reversed(node.fullname.split(".")[1:]))
    crash_path = write_crash(output_directory, name, failure.traceback)
    if isinstance(failure.error, MissingResultError):
        return BidsCadError(f"The job of {name} left no result. Did it run out of time or memory?")
    return BidsCadError(f"{failure.error} (details in {crash_path})")


@contextmanager
def show_progress(total: float, description: str, unit: str = "") -> Iterator[tqdm]:
    """Yield a progress bar that log messages do not overwrite. The count is shown only if it has a `unit`."""
    count_format = "{n_fmt}/{total_fmt} {unit}, " if unit else ""
    bar_format = "{desc}: {percentage:3.0f}%|{bar:20}| " + count_format + "{remaining} left"
    with tqdm(
        total=total, desc=description, unit=unit, smoothing=0, miniters=1, bar_format=bar_format
    ) as progress_bar:
        if not progress_bar.fp.isatty():
            progress_bar.mininterval = LOG_INTERVAL_SECONDS
        with logging_redirect_tqdm([logging.getLogger("bids_cad")]):
            yield progress_bar
