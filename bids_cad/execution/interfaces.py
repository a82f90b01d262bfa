"""Base classes of the project's Nipype interfaces."""

from contextlib import nullcontext
from pathlib import Path
from typing import Any

from nipype.interfaces.base import (
    BaseInterfaceInputSpec,
    DynamicTraitedSpec,
    SimpleInterface,
    TraitedSpec,
    traits,
)
from threadpoolctl import threadpool_limits

from bids_cad.execution.failures import record_error


class OutputErrorMixin:
    """Interface mixin that stores an error in the collection of outputs in `runtime.error`."""

    def aggregate_outputs(self, runtime: Any = None, needed_outputs: Any = None) -> Any:
        """Return the outputs, which must exist. For a cached node, `runtime` is None."""
        with record_error(runtime) if runtime else nullcontext():
            return super().aggregate_outputs(runtime, needed_outputs)  # type: ignore[misc]


class ThreadLimitedInputs(BaseInterfaceInputSpec):
    """Nipype sets `num_threads` to the node's `n_procs`."""

    num_threads = traits.Int(1, usedefault=True, nohash=True)
    uses_torch = traits.Bool(True, usedefault=True, nohash=True, desc="if false, PyTorch is not imported")


class ThreadLimitedInterface(OutputErrorMixin, SimpleInterface):
    """Runs `compute` on at most `num_threads` threads, and records its exception in `runtime.error`."""

    def compute(self, node_directory: Path) -> dict[str, Any]:
        """Return the outputs by name. Intermediate files are written to `node_directory`."""
        raise NotImplementedError

    def _run_interface(self, runtime: Any) -> Any:
        with record_error(runtime):
            if self.inputs.uses_torch:
                import torch

                torch.set_num_threads(self.inputs.num_threads)
            with threadpool_limits(self.inputs.num_threads):
                self._results = self.compute(Path(runtime.cwd))
        return runtime


class _CallableInputs(DynamicTraitedSpec, ThreadLimitedInputs):
    function = traits.Callable(mandatory=True, nohash=True)


class _CallableOutputs(TraitedSpec):
    done = traits.Bool()


class CallableInterface(ThreadLimitedInterface):
    """Calls the input `function` without arguments.

    The function is not hashed, so the node's directory must be unique to its bound arguments.

    Args:
        dependency_count: the number of inputs `after0`, `after1`, ... Their values are ignored: connecting
            one only makes this node wait for another.
    """

    input_spec = _CallableInputs
    output_spec = _CallableOutputs

    def __init__(self, dependency_count: int = 0, **inputs: Any) -> None:
        super().__init__(**inputs)
        for index in range(dependency_count):
            self.inputs.add_trait(f"after{index}", traits.Any(nohash=True))

    def compute(self, node_directory: Path) -> dict[str, Any]:
        """Call the function, and discard its return value."""
        self.inputs.function()
        return {"done": True}
