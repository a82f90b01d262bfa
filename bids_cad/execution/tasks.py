"""Run the tasks of an analysis as Nipype nodes.

Tasks and results are exchanged through pickle files of this module. Nipype would compress each of them three
times, and its cache is neither written atomically nor safe for concurrent jobs.
"""

import pickle
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from nipype import Node, Workflow

from bids_cad.config import Settings, Shard
from bids_cad.derivatives.locks import hold_lock
from bids_cad.derivatives.writing import write_bytes
from bids_cad.evaluation.tasks import Task
from bids_cad.execution.interfaces import CallableInterface
from bids_cad.execution.runner import run_workflow, show_progress
from bids_cad.execution.scratch import create_scratch_directory


@dataclass(frozen=True)
class NipypeExecutor:
    """An `Executor` that runs each task in a worker process or a cluster job, and caches its result.

    Attributes:
        cache_directory: where results are stored by task name. It must be unique to the tasks' inputs,
            because a task whose result exists there is not run again.
        settings: gives the resources, the plugin, the work and output directories, and the shard.
    """

    cache_directory: Path
    settings: Settings

    def run(self, tasks: dict[str, Task]) -> dict[str, Any]:
        """Return the result of each of `tasks` by name.

        If `settings.part` is set, only the tasks of that shard are run and returned.
        """
        if self.settings.part:
            tasks = select_shard_tasks(tasks, self.settings.part)
        paths = {name: self._get_result_path(name) for name in tasks}
        if pending_tasks := {name: task for name, task in tasks.items() if not paths[name].exists()}:
            self._run_pending_tasks(pending_tasks)
        return {name: pickle.loads(path.read_bytes()) for name, path in paths.items()}

    def _get_result_path(self, name: str) -> Path:
        return self.cache_directory / "results" / f"{name}.pickle"

    def _run_pending_tasks(self, tasks: dict[str, Task]) -> None:
        settings = self.settings
        with (
            create_scratch_directory(settings.work_dir) as scratch_directory,
            show_progress(sum(task.seconds for task in tasks.values()), "Analysing") as progress_bar,
        ):

            def update_progress(node: Node) -> None:
                # Rounding errors in the sum must not take the bar past its total.
                progress_bar.update(min(tasks[node.name].seconds, progress_bar.total - progress_bar.n))

            workflow = self._build_workflow(tasks, scratch_directory)
            run_workflow(workflow, settings.resources, settings.output_dir, update_progress)

    def _build_workflow(self, tasks: dict[str, Task], scratch_directory: Path) -> Workflow:
        tasks_path = scratch_directory / "tasks.pickle"
        write_bytes(pickle.dumps(tasks), tasks_path)
        nodes: dict[str, Node] = {}
        connections = []
        for rank, (name, task) in enumerate(tasks.items()):
            function = partial(_run_task, tasks_path, name, self._get_result_path(name))
            interface = CallableInterface(
                dependency_count=int(task.needs in tasks),
                function=function,
                uses_torch=self.settings.analysis_config.uses_torch,
            )
            nodes[name] = Node(interface, name, mem_gb=task.mem_gb, n_procs=self.settings.resources.threads)
            nodes[name].rank = rank
            if task.needs in tasks:
                connections.append((nodes[task.needs], nodes[name], [("done", "after0")]))
        workflow = Workflow("group", str(scratch_directory))
        workflow.add_nodes(nodes.values())
        workflow.connect(connections)
        return workflow


def select_shard_tasks(tasks: dict[str, Task], shard: Shard) -> dict[str, Task]:
    """Return the tasks of `shard`, in their original order.

    Leaf tasks are sorted by decreasing estimated duration and assigned round-robin. Each shard also gets
    their transitive dependencies.
    """
    dependencies = {task.needs for task in tasks.values()}
    leaves = sorted(
        (name for name in tasks if name not in dependencies), key=lambda name: -tasks[name].seconds
    )
    selected: set[str] = set()
    name: str | None
    for name in shard.select_items(leaves):
        while name:
            selected.add(name)
            name = tasks[name].needs
    return {name: task for name, task in tasks.items() if name in selected}


def _run_task(tasks_path: Path, name: str, result_path: Path) -> None:
    """Several shards may depend on one task: the first runs it, and the others wait for its lock."""
    with hold_lock(result_path.with_suffix(".lock")):
        if not result_path.exists():
            task = pickle.loads(tasks_path.read_bytes())[name]
            write_bytes(pickle.dumps(task.function()), result_path)
