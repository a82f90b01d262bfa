"""Analyses that end in scores and a verdict, and the simplest of them: the audit of given scores."""

from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from bids_cad.analysis.base import Analysis
from bids_cad.analysis.feature_tables import harmonize_features
from bids_cad.analysis.quality import rank_scans_by_quality
from bids_cad.audit.association import summarize_exclusions
from bids_cad.derivatives.group import AnalysisFiles
from bids_cad.derivatives.writing import write_json
from bids_cad.errors import UsageError
from bids_cad.evaluation.dataset import Dataset
from bids_cad.evaluation.names import CLINICAL, COMBINED, SELECTED
from bids_cad.evaluation.result import EvaluationResult
from bids_cad.evaluation.score_audit import Predictions, ScoreAudit
from bids_cad.evaluation.tasks import Task
from bids_cad.normative.model import NormativeModel, compute_cohort_deviations
from bids_cad.univariate.effects import compute_feature_effects, merge_effects

EFFECTS_TASK = "feature_effects"
DEVIATIONS_TASK = "deviations"
# Of z-scores and of contributions to the log odds.
DECIMAL_COUNT = 5


@dataclass(frozen=True, repr=False)
class FeatureStatistics:
    """What describes the features apart from any classifier. A part that was not computed is None."""

    effects: pd.DataFrame | None
    norms: NormativeModel | None
    z_scores: np.ndarray | None

    @classmethod
    def collect(cls, task_results: dict[str, Any]) -> FeatureStatistics:
        """Return the `task_results` of `AuditedAnalysis.build_feature_tasks`."""
        return cls(task_results.get(EFFECTS_TASK), *(task_results.get(DEVIATIONS_TASK) or (None, None)))


def _test_features(features: pd.DataFrame, dataset: Dataset, seed: int) -> pd.DataFrame:
    tables = {
        name: compute_feature_effects(
            features.iloc[rows], labels, dataset.confounds.iloc[rows], dataset.groups[rows], seed
        )
        for name, (rows, labels) in dataset.task.list_comparisons(dataset.y).items()
    }
    return merge_effects(tables)


class AuditedAnalysis(Analysis):
    """An analysis whose result is an `EvaluationResult`."""

    @cached_property
    def audit(self) -> ScoreAudit:
        """The audit of any scores for this cohort."""
        cohort = self.cohort
        options = self.config.training_options
        return ScoreAudit(
            self.dataset,
            options,
            self.has_features,
            cohort.quality,
            cohort.omitted,
            cohort.suspects,
            cohort.clinical,
        )

    def build_feature_tasks(self) -> dict[str, Task]:
        """Return the tasks that test each feature, and that fit the normative model to the controls."""
        if not self.has_features:
            return {}
        dataset = self.dataset
        features = self.cohort.features
        seconds = 0.5 + 1e-5 * features.size
        tasks = {
            EFFECTS_TASK: Task(partial(_test_features, features, dataset, self.config.random_seed), seconds)
        }
        if not dataset.task.has_controls:
            return tasks
        is_reference = dataset.is_reference & dataset.is_control
        fit_norms = partial(
            compute_cohort_deviations,
            features.to_numpy(float),
            dataset.confounds,
            is_reference,
            dataset.groups,
            self.audit.folds,
        )
        return tasks | {DEVIATIONS_TASK: Task(fit_norms, seconds)}

    def write_evaluation(
        self, result: EvaluationResult, statistics: FeatureStatistics, files: AnalysisFiles
    ) -> None:
        """Write `result` and `statistics` to `files`, with the tables that describe the cohort."""
        cohort = self.cohort
        tables = {
            "scores": result.scores,
            "predictions": result.predictions,
            "weights": result.weights,
            "predictability": result.predictability,
            "predictability_images": result.predictability_images,
            "held_out_sites": result.held_out_sites,
            "subgroups": result.subgroups,
            "comparisons": result.comparisons,
            "pairs": result.pairs,
            "confusion": result.confusion,
            "folds": result.folds,
            "feature_effects": statistics.effects,
        }
        if statistics.z_scores is not None:
            z_scores = pd.DataFrame(statistics.z_scores.round(DECIMAL_COUNT), columns=cohort.features.columns)
            tables["deviations"] = self._add_participant_ids(z_scores)
        documents = {"verdict": dict(result.verdict)}
        if self.config.needs_scans or cohort.qc_outcomes["failed"].any():
            tables["exclusions"], documents["verdict"]["exclusions_p"] = summarize_exclusions(
                cohort.qc_outcomes
            )
        if self.config.needs_scans:
            tables["quality"] = rank_scans_by_quality(cohort.table, files.root)
        if self.has_features:
            harmonized, sidecar = harmonize_features(
                cohort.features, self.dataset.regressors, self.confounds, self.config.harmonization
            )
            tables["features_harmonized"] = self._add_participant_ids(harmonized)
            documents["features_harmonized_sidecar"] = sidecar
        self._write_tables({name: table for name, table in tables.items() if table is not None}, files)
        for name, document in documents.items():
            write_json(document, files[name])


class PredictionAudit(AuditedAnalysis):
    """--predictions: audits the scores that came with the cohort."""

    def build_tasks(self, work_directory: Path, device: str) -> dict[str, Task]:
        """Return the tasks that describe the features, and that predict the confounds from them."""
        if not self.cohort.clinical.empty and (
            names := {CLINICAL, COMBINED}.intersection(self.cohort.scores)
        ):
            raise UsageError(f"--predictions has a model {min(names)!r}, which --clinical adds. Rename it.")
        return self.build_feature_tasks() | self.audit.predictability.build_tasks()

    def collect_results(self, task_results: dict[str, Any]) -> tuple[EvaluationResult, FeatureStatistics]:
        """Return the audit of the given scores. `selected` is the first model, and never the best."""
        primary = self.cohort.scores.columns[0]
        scores = {str(name): values.to_numpy() for name, values in self.cohort.scores.items()}
        result = self.audit.build_result(
            Predictions({SELECTED: scores[primary]} | scores, [primary]),
            task_results,
            {"recommended_model": primary},
        )
        return result, FeatureStatistics.collect(task_results)

    def write_outputs(self, result: tuple[EvaluationResult, FeatureStatistics], files: AnalysisFiles) -> None:
        """Write the audit to `files`."""
        self.write_evaluation(*result, files)
