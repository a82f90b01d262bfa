"""Read and validate `--use-plugin`, which selects the Nipype plugin that runs the nodes."""

import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from bids_cad.config import check_choice
from bids_cad.errors import MissingInputError, UsageError
from bids_cad.execution.schedulers import SCHEDULERS

LOCAL_PLUGINS = ("MultiProc", "Linear")


@dataclass(frozen=True)
class Plugin:
    """The name of a Nipype plugin, and its `plugin_args`."""

    name: str
    arguments: dict[str, Any]

    @classmethod
    def read(cls, path: Path | None) -> Plugin:
        """Read `plugin` and `plugin_args` from the YAML file `path`, as fMRIPrep does. None is MultiProc."""
        if path is None:
            return cls("MultiProc", {})
        try:
            content = yaml.safe_load(path.read_bytes())
            plugin = cls(str(content["plugin"]), dict(content.get("plugin_args") or {}))
        except OSError as error:
            raise MissingInputError(f"--use-plugin: cannot read {path}: {error.strerror}.") from error
        except (yaml.YAMLError, KeyError, TypeError, ValueError) as error:
            raise UsageError(
                f"--use-plugin: {path} must be YAML such as 'plugin: SLURM' ({error!r})."
            ) from error
        check_choice(f"The plugin in {path}", plugin.name, (*LOCAL_PLUGINS, *SCHEDULERS))
        if plugin.is_cluster and not shutil.which(program := SCHEDULERS[plugin.name].submit_program):
            raise UsageError(
                f"The plugin {plugin.name} needs {program}, which is not on the PATH. "
                "From a container, use job arrays and --part."
            )
        return plugin

    @property
    def is_cluster(self) -> bool:
        """Whether the nodes are submitted to a scheduler."""
        return self.name not in LOCAL_PLUGINS

    def check_work_dir(self, work_directory: Path) -> None:
        """Raise `UsageError` if the path `work_directory` has a character that a cluster job cannot take.

        Nipype interpolates the path into a Python script, and schedulers expand characters in log paths.
        """
        if self.is_cluster:
            pattern = SCHEDULERS[self.name].unsafe_path_pattern
            if match := re.search(pattern, str(work_directory)):
                raise UsageError(
                    f"The plugin {self.name} cannot use the work directory {work_directory}, whose path "
                    f"contains {match[0]!r}. Choose another with --work-dir."
                )
