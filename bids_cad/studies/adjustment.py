"""--study adjustment: the protocol of Touvron et al. 2019, for every method."""

from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from bids_cad.analysis.base import Analysis
from bids_cad.audit.predictability import MIN_CONTROLS
from bids_cad.cohort.demographics import summarize_demographics
from bids_cad.derivatives.group import AnalysisFiles
from bids_cad.errors import BadDataError
from bids_cad.evaluation.predictability import PredictabilityAudit
from bids_cad.evaluation.tasks import Task
from bids_cad.harmonization import HARMONIZERS
from bids_cad.splitting import count_groups_per_class
from bids_cad.studies import misspecification


class AdjustmentStudy(Analysis):
    """Predicts the confounds and the diagnosis after every harmonization method."""

    @property
    def _predictability(self) -> PredictabilityAudit:
        return PredictabilityAudit(
            self.dataset, tuple(HARMONIZERS), self.config.random_seed, predicts_diagnosis=True
        )

    def build_tasks(self, work_directory: Path, device: str) -> dict[str, Task]:
        """Return the simulation of Figure 1, and the repeats of the predictability audit."""
        control_count, _ = count_groups_per_class(self.labels, self.groups)
        if control_count < MIN_CONTROLS:
            raise BadDataError(
                f"--study adjustment splits the controls into three sets, and needs {MIN_CONTROLS}. "
                f"There are {control_count}, counting each family once."
            )
        simulation = Task(partial(misspecification.simulate_misspecification, self.config.random_seed), 15)
        return {"simulation": simulation} | self._predictability.build_tasks()

    def collect_results(self, task_results: dict[str, Any]) -> dict[str, pd.DataFrame]:
        """Return the study's tables, by output name."""
        simulation = task_results["simulation"]
        bin_edges = misspecification.BIN_EDGES
        densities = simulation.drop(columns=["mean", "sd"]).assign(
            x=[(bin_edges[1:] + bin_edges[:-1]) / 2] * len(simulation)
        )
        return {
            "demographics": summarize_demographics(self.cohort.included, list(self.confounds)),
            "predictability": self._predictability.collect_results(task_results),
            "simulation": simulation.drop(columns="density"),
            "simulation_densities": densities.explode(["x", "density"]).astype(
                {"x": float, "density": float}
            ),
        }

    def write_outputs(self, result: dict[str, pd.DataFrame], files: AnalysisFiles) -> None:
        """Write the tables in `result` to `files`."""
        self._write_tables(result, files)
