"""What every analysis of the group level has: tasks, a result that they make, and outputs that hold it."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from bids_cad.cohort.cohort import Cohort
from bids_cad.config import AnalysisConfig
from bids_cad.derivatives.group import AnalysisFiles
from bids_cad.derivatives.writing import write_tsv
from bids_cad.evaluation.dataset import Dataset
from bids_cad.evaluation.tasks import Task


@dataclass(frozen=True, repr=False)
class Analysis:
    """An analysis of `cohort`. Run `build_tasks`, then call `collect_results`, then `write_outputs`."""

    cohort: Cohort
    config: AnalysisConfig

    @cached_property
    def labels(self) -> np.ndarray:
        """The included participants' labels."""
        return self.cohort.labels

    @cached_property
    def confounds(self) -> pd.DataFrame:
        """The included participants' site and other confounds."""
        return self.cohort.confounds

    @cached_property
    def groups(self) -> np.ndarray:
        """An integer for each included participant, which relatives share."""
        return self.cohort.groups

    @cached_property
    def dataset(self) -> Dataset:
        """The included participants, with their features."""
        features = self.cohort.features.to_numpy(float)
        participant_ids = self.cohort.included["participant_id"]
        return Dataset.from_array(
            features, self.confounds, self.groups, self.labels, participant_ids, self.cohort.task
        )

    @property
    def has_features(self) -> bool:
        """Whether the analysis uses a table of features."""
        return self.config.features != "none"

    @property
    def cost_note(self) -> str:
        """Sentences to follow the estimated cost."""
        return ""

    def build_tasks(self, work_directory: Path, device: str) -> dict[str, Task]:
        """Return the tasks, longest first.

        They may compute on `device`, and keep files in `work_directory`.
        """
        raise NotImplementedError

    def collect_results(self, task_results: dict[str, Any]) -> Any:
        """Return what `write_outputs` takes, from the result of each task. This writes nothing."""
        return task_results

    def write_outputs(self, result: Any, files: AnalysisFiles) -> None:
        """Write `result`, from `collect_results`, to `files`, in place of any earlier analysis."""
        raise NotImplementedError

    def _write_tables(self, tables: dict[str, pd.DataFrame], files: AnalysisFiles) -> None:
        """Remove any earlier analysis, and write `tables` with the cohort and its features."""
        files.remove_outputs()
        write_tsv(self.cohort.table, files["cohort"])
        if self.has_features:
            write_tsv(self._add_participant_ids(self.cohort.features), files["features"])
        for name, table in tables.items():
            write_tsv(table, files[name])

    def _add_participant_ids(self, table: pd.DataFrame) -> pd.DataFrame:
        return self.cohort.included[["participant_id"]].join(table)
