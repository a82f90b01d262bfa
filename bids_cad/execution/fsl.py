"""Run FSL's programs from Nipype nodes."""

import os
import subprocess
from pathlib import Path
from typing import Any

from nipype.interfaces.fsl.base import FSLCommand

from bids_cad.execution.failures import record_error
from bids_cad.execution.interfaces import OutputErrorMixin


def build_search_path() -> str:
    """Return PATH followed by $FSLDIR/bin: a container with the host's FSL bound in is given only FSLDIR."""
    directories = os.get_exec_path()
    if fsl_directory := os.environ.get("FSLDIR"):
        directories.append(str(Path(fsl_directory, "bin")))
    return os.pathsep.join(directories)


class SiblingInputCommand(OutputErrorMixin, FSLCommand):
    """An FSL program whose input files are all in sibling nodes. Its failure is stored in `runtime.error`."""

    _output_type = "NIFTI"
    _terminal_output = "allatonce"

    def _get_environ(self) -> dict[str, str]:
        return {**super()._get_environ(), "PATH": build_search_path()}

    def _parse_inputs(self, skip: Any = None) -> list[str]:
        # Nipype passes the command line to a shell unquoted. Relative paths contain only safe characters.
        return [argument.replace(str(Path.cwd().parent), "..") for argument in super()._parse_inputs(skip)]

    def _run_interface(self, runtime: Any) -> Any:
        with record_error(runtime):
            runtime = super()._run_interface(runtime)
            if runtime.returncode:
                raise subprocess.CalledProcessError(runtime.returncode, self.cmd)
        return runtime
