"""A Nipype workflow that is cheaper to start."""

from typing import Any

from nipype import Workflow


class SingleUseWorkflow(Workflow):
    """A workflow whose `run` flattens it in place, so that it can be run only once.

    Nipype makes two deep copies of a graph before it runs it, and one of them is enough.
    """

    def _create_flat_graph(self) -> Any:
        self._generate_flatgraph()
        return self._graph
