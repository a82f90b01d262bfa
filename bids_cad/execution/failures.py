"""Carry the error of a failed node from its worker process or cluster job to the main process.

Nipype transfers only the text of a traceback. The exception is therefore converted where it is raised, and
travels with the node's result.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from traceback import format_exception, format_exception_only
from typing import Any

from nipype import Node
from nipype.pipeline.engine.nodes import NodeExecutionError

from bids_cad.errors import BidsCadError, to_user_error


class UnexpectedError(Exception):
    """The type and message of an exception that is not a `BidsCadError`, and may not be picklable."""


class MissingResultError(Exception):
    """A cluster job ended without writing a result file."""


@dataclass(frozen=True)
class NodeFailure:
    """Why a node failed. `traceback` is for the crash file only."""

    error: BidsCadError | UnexpectedError | MissingResultError
    traceback: str


def to_picklable_error(error: BaseException) -> BidsCadError | UnexpectedError:
    """Return the `BidsCadError` that `error` amounts to, or else its one-line summary."""
    return to_user_error(error) or UnexpectedError(format_exception_only(error)[0].partition("\n")[0])


@contextmanager
def record_error(runtime: Any) -> Iterator[None]:
    """Store an exception of the block in `runtime.error`, which Nipype saves with the node's result."""
    try:
        yield
    except Exception as error:
        runtime.error = to_picklable_error(error)
        raise


def run_node(node: Node, updatehash: bool, task_id: int) -> dict[str, Any]:
    """Run `node` in a worker process, and return its result in the format of Nipype's `run_node`.

    The result of a failure also has the key `error`. It includes errors in Nipype's own writes, after which
    there is no result file to read.
    """
    try:
        return {"taskid": task_id, "result": node.run(updatehash=updatehash), "traceback": None}
    except BaseException as error:
        # Nipype raises NodeExecutionError in place of an interface's exception, after saving the result.
        interface_error = _read_recorded_error(node) if isinstance(error, NodeExecutionError) else None
        return {
            "taskid": task_id,
            "result": None,
            "traceback": format_exception(error),
            "error": interface_error or to_picklable_error(error),
        }


def _read_recorded_error(node: Node) -> BidsCadError | UnexpectedError | None:
    try:
        return getattr(node.result.runtime, "error", None)
    except FileNotFoundError:
        return None


class FailureCaptureMixin:
    """Nipype plugin mixin that stores a `NodeFailure` in `node.failure`, and writes no crash file.

    The plugin's `status_callback` must report the failure. The plugin's `_get_result` must give the key
    `error` to the result of each failed node.
    """

    procs: list[Node]
    _run_errors: list[Any]

    def _clean_queue(self, jobid: int, graph: Any, result: Any = None) -> Any:
        # If this process raised the exception itself, Nipype calls this method while it handles it.
        if (error := sys.exception()) and "error" not in (result or {}):
            failure = NodeFailure(to_picklable_error(error), "".join(format_exception(error)))
        else:
            failure = NodeFailure(result["error"], "".join(result["traceback"]))
        self.procs[jobid].failure = failure
        return super()._clean_queue(jobid, graph, result)  # type: ignore[misc]

    def _report_crash(self, node: Node, result: Any = None) -> None:
        pass

    def _postrun_check(self) -> None:
        # Nipype would raise the first of these errors, which the status callback has already reported.
        self._run_errors.clear()
        super()._postrun_check()  # type: ignore[misc]
