"""The default analysis: cross-validate the models on the cohort, and save them."""

import dataclasses
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from bids_cad.analysis.prediction_audit import DECIMAL_COUNT, AuditedAnalysis, FeatureStatistics
from bids_cad.classifiers.registry import InputType
from bids_cad.derivatives.group import AnalysisFiles
from bids_cad.derivatives.writing import write_tsv
from bids_cad.design_matrix import get_site_names
from bids_cad.evaluation.cross_validation import CrossValidation
from bids_cad.evaluation.names import SELECTED
from bids_cad.evaluation.result import EvaluationResult
from bids_cad.evaluation.tasks import Task
from bids_cad.inference.bundle import ModelBundle, write_model
from bids_cad.inference.contributions import combine_contributions, compute_feature_contributions
from bids_cad.inference.metadata import ModelMetadata
from bids_cad.persistence.normative import write_norms

if TYPE_CHECKING:
    from bids_cad.analysis.voxel_statistics import VoxelStatistics


@dataclass(frozen=True, repr=False)
class CohortResult:
    """`voxel_statistics` are the whole cohort's, if there are image models."""

    evaluation: EvaluationResult
    feature_statistics: FeatureStatistics
    voxel_statistics: VoxelStatistics | None = None


@dataclass(frozen=True, repr=False)
class CrossValidationAnalysis(AuditedAnalysis):
    """Runs the same `CrossValidation` as `bids_cad.evaluate`, on the cohort's features."""

    class_names: dict[str, str] = field(default_factory=dict)
    """The saved model keeps them for its reports."""

    def build_tasks(self, work_directory: Path, device: str) -> dict[str, Task]:
        """Return the tasks of the cross-validation, and of the features' statistics."""
        return self.build_cross_validation(work_directory, device).build_tasks() | self.build_feature_tasks()

    def build_cross_validation(self, work_directory: Path = Path(), device: str = "cpu") -> CrossValidation:
        """Return the cross-validation. `work_directory` and `device` matter only to image models."""
        return CrossValidation(self.audit, fit_final_models=ModelBundle.fit)

    def collect_results(self, task_results: dict[str, Any]) -> CohortResult:
        """Return the evaluation, and the statistics of the features."""
        return CohortResult(
            self.build_cross_validation().collect_results(task_results),
            FeatureStatistics.collect(task_results),
        )

    def write_outputs(self, result: CohortResult, files: AnalysisFiles) -> None:
        """Write the evaluation and the saved model to `files`."""
        evaluation = result.evaluation
        norms = result.feature_statistics.norms
        self.write_evaluation(evaluation, result.feature_statistics, files)
        metadata = ModelMetadata.from_cohort(
            self.cohort, self.dataset, self.config, evaluation, self.cohort.class_names | self.class_names
        )
        write_model(files["model"].parent, metadata.to_dict(), evaluation.final_models, norms)
        if norms:
            write_norms(files["norms"].parent, norms)
        if bundle := evaluation.final_models.get(InputType.TABLES):
            self._write_contributions(bundle, metadata.ensemble_weights, evaluation.selected_outputs, files)

    def _write_contributions(
        self, bundle: ModelBundle, weights: dict[str, float], outputs: np.ndarray, files: AnalysisFiles
    ) -> None:
        """Write what each feature adds to each score of the final table models, and its mean magnitude.

        `outputs` are the out-of-fold ones of `selected`.
        """
        names = self.cohort.features.columns
        dataset = dataclasses.replace(
            self.dataset, confounds=self.confounds.assign(site=get_site_names(self.confounds))
        )
        by_model = compute_feature_contributions(bundle, dataset, dataset.task.compute_loadings(outputs))
        combined = combine_contributions(by_model, weights)
        table = pd.DataFrame(combined.round(DECIMAL_COUNT), columns=names)
        write_tsv(self._add_participant_ids(table), files["contributions"])
        means = {name: np.abs(values).mean(0) for name, values in ({SELECTED: combined} | by_model).items()}
        importance = pd.DataFrame({"name": names, **means}).sort_values(
            SELECTED, ascending=False, kind="stable"
        )
        write_tsv(importance, files["feature_importance"])
