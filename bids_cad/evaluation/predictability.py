"""The audit's second check as tasks: how well do the features predict each confound, after harmonization?"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import pandas as pd

from bids_cad.audit.predictability import (
    REPEATS,
    PredictabilityScore,
    predict_confounds,
    predict_diagnosis,
    summarize_predictability,
)
from bids_cad.design_matrix import is_continuous
from bids_cad.evaluation.dataset import Dataset
from bids_cad.evaluation.tasks import Task
from bids_cad.harmonization import HARMONIZERS

# For cost estimates only. A dry run has no features yet for the scans that are still to be measured.
ASSUMED_FEATURE_COUNT = 115
VOXEL_COMPONENT_COUNT = 100
# The permutation baseline shows what an adjustment creates. Without one it is chance, and needs few repeats.
UNADJUSTED_BASELINE_REPEATS = 3


@dataclass(frozen=True)
class PredictabilityAudit:
    """Predicts the confounds of the controls in `dataset`, after each of `harmonizations`.

    Attributes:
        has_voxels: whether the features are voxels, which are reduced to their principal components.
        predicts_diagnosis: whether to predict the diagnosis too, as Touvron et al. 2019 do in section 3.2.
        needs: the task that must finish before `dataset` can be read.
    """

    dataset: Dataset
    harmonizations: tuple[str, ...]
    random_state: int
    has_voxels: bool = False
    predicts_diagnosis: bool = False
    needs: str | None = None

    def build_tasks(self) -> dict[str, Task]:
        """Return a task for each harmonization and repeat."""
        dataset = self.dataset
        cell_count = VOXEL_COMPONENT_COUNT * len(dataset) if self.has_voxels else estimate_cell_count(dataset)
        target_count = sum(
            4 if is_continuous(values) else values.nunique() for _, values in dataset.confounds.items()
        )
        seconds = 0.2 + target_count * (0.015 + 0.9e-6 * cell_count * dataset.is_control.mean())
        return {
            self._get_task_name(harmonization, repeat): Task(
                partial(self._run_repeat, harmonization, repeat), seconds, self.needs
            )
            for harmonization in self.harmonizations
            for repeat in range(REPEATS)
        }

    def collect_results(self, task_results: dict[str, Any]) -> pd.DataFrame:
        """Return the content of predictability.tsv, from what the tasks returned."""
        tables = {
            harmonization: summarize_predictability(
                score
                for repeat in range(REPEATS)
                for score in task_results[self._get_task_name(harmonization, repeat)]
            )
            for harmonization in self.harmonizations
        }
        table = pd.concat(tables or {"none": summarize_predictability([])}, names=["harmonization"])
        return table.reset_index(level=0).reset_index(drop=True)

    def _get_task_name(self, harmonization: str, repeat: int) -> str:
        input_name = "voxels" if self.has_voxels else "features"
        return f"predictability_{input_name}_{harmonization.replace('-', '_')}_{repeat}"

    def _run_repeat(self, harmonization: str, repeat: int) -> list[PredictabilityScore]:
        dataset = self.dataset
        controls = dataset[dataset.is_control]
        seed = [self.random_state, repeat]
        fit_harmonizer = HARMONIZERS[harmonization]().fit
        has_baseline = harmonization != "none" or repeat < UNADJUSTED_BASELINE_REPEATS
        scores = predict_confounds(
            controls.X,
            controls.confounds,
            fit_harmonizer,
            seed,
            self.has_voxels,
            controls.groups,
            has_baseline,
            controls.regressors,
        )
        if self.predicts_diagnosis:
            scores += predict_diagnosis(
                dataset.X, dataset.confounds, dataset.y, fit_harmonizer, seed, dataset.groups
            )
        return scores


def estimate_cell_count(dataset: Dataset) -> int:
    """Return the size of the feature table of `dataset`, for a cost estimate."""
    return len(dataset) * (dataset.source.shape[1] or ASSUMED_FEATURE_COUNT)
