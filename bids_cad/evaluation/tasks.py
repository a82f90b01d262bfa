"""Units of work that can run in any process, and the interface of whatever runs them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

BASE_GB = 0.8


@dataclass(frozen=True)
class Task:
    """A call without arguments.

    Attributes:
        function: must be picklable, so that a worker process can run it.
        seconds: the estimated duration on one core, for scheduling, the progress bar and a dry run.
        needs: the name of a task that must finish first.
        mem_gb: the estimated peak memory.
    """

    function: Callable[[], Any]
    seconds: float
    needs: str | None = None
    mem_gb: float = BASE_GB


class Executor(Protocol):
    """Runs tasks."""

    def run(self, tasks: dict[str, Task]) -> dict[str, Any]:
        """Return the result of each of `tasks` by name. Each task comes after the one that it needs."""


class SerialExecutor:
    """Runs tasks one after another, in this process."""

    def run(self, tasks: dict[str, Task]) -> dict[str, Any]:
        """Return the result of each of `tasks` by name."""
        return {name: task.function() for name, task in tasks.items()}
