"""Repeated nested cross-validation, held-out sites and the audit, as tasks.

The command and `evaluate` both run these.
"""

import dataclasses
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import combinations
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd

from bids_cad.audit.predictability import summarize_predictability
from bids_cad.classifiers.registry import InputType, select_specs
from bids_cad.design_matrix import get_site_names
from bids_cad.disk_array import Array
from bids_cad.evaluation.clinical import convert_to_log_odds
from bids_cad.evaluation.dataset import Dataset
from bids_cad.evaluation.ensemble import list_members
from bids_cad.evaluation.folds import (
    FoldResult,
    PooledPredictions,
    pool_predictions,
    run_fold,
    run_untuned_repeat,
    summarize_fold_choices,
)
from bids_cad.evaluation.names import SELECTED
from bids_cad.evaluation.options import TrainingOptions
from bids_cad.evaluation.predictability import PredictabilityAudit, estimate_cell_count
from bids_cad.evaluation.repeats import RepeatSchedule
from bids_cad.evaluation.result import EvaluationResult
from bids_cad.evaluation.score_audit import Predictions, ScoreAudit
from bids_cad.evaluation.tasks import BASE_GB, Task
from bids_cad.evaluation.training import VoxelOptions, train_models
from bids_cad.splitting import exclude_relatives, make_splitter

# An image fold holds the network's examples up to a limit, and a few copies of one chunk of its voxels.
IMAGE_FOLD_GB = 0.6
IMAGE_GB_PER_PARTICIPANT = 0.0006
Scheme = Literal["outer", "sites"]


@dataclass(frozen=True)
class ImageInputs:
    """The participants' voxels, which other tasks write.

    Attributes:
        voxels: (participants, voxels), ready once the task `voxels_task` has finished.
        subsample: fewer of the same voxels, for the audit, ready once `subsample_task` has finished.
    """

    voxels: Array
    voxels_task: str
    subsample: Array
    subsample_task: str
    options: VoxelOptions


class _FoldKey(NamedTuple):
    scheme: Scheme
    repeat: int
    fold: int
    input_type: InputType

    @property
    def task_name(self) -> str:
        return f"{self.scheme}_{self.input_type}{self.fold}_{self.repeat}"


@dataclass(frozen=True, repr=False)
class CrossValidation:
    """Evaluates the models in `audit.options` on `audit.dataset`, and on `images` if any model takes them.

    Attributes:
        fit_final_models: refits the models on all participants. It takes the arguments of `train_models`.
    """

    audit: ScoreAudit
    images: ImageInputs | None = None
    fit_final_models: Callable[[Dataset, TrainingOptions, VoxelOptions | None], Any] = train_models

    def build_tasks(self) -> dict[str, Task]:
        """Return the tasks, roughly longest first, so that no core idles at the end."""
        options = self.audit.options
        tasks = {}
        for input_type in reversed(_list_input_types(options)):
            dataset, voxel_options = self._get_inputs(input_type)
            function = partial(self.fit_final_models, dataset, options, voxel_options)
            tasks[f"final_{input_type}"] = self._make_training_task(function, options, input_type, 4e-6)
        tasks |= self.build_fold_tasks("outer")
        tasks |= self.build_fold_tasks("sites")
        tasks |= self._build_stacking_tasks()
        if self._voxel_predictability:
            tasks |= self._voxel_predictability.build_tasks()
        return tasks | self.audit.predictability.build_tasks()

    def build_fold_tasks(self, scheme: Scheme) -> dict[str, Task]:
        """Return the tasks of every repeat of the outer folds, or those of the held-out sites."""
        tasks = {}
        for key in self._iterate_fold_keys(scheme):
            dataset, voxel_options = self._get_inputs(key.input_type)
            options = self._get_options(scheme, key.repeat)
            folds = exclude_relatives(self._get_folds(scheme, key.repeat), key.fold, dataset.groups)
            explains = scheme == "outer" and not key.repeat
            function = partial(run_fold, dataset, folds, key.fold, options, voxel_options, explains)
            tasks[key.task_name] = self._make_training_task(function, options, key.input_type, 3e-6)
        for name, repeat in self._list_untuned_repeats(scheme).items():
            options = dataclasses.replace(
                self._get_options(scheme, repeat), models=self.schedule.untuned_models
            )
            refit = partial(run_untuned_repeat, self.audit.dataset, self._get_folds(scheme, repeat), options)
            tasks[name] = self._make_training_task(refit, options, InputType.TABLES, 2e-6)
        return tasks

    def collect_predictions(self, scheme: Scheme, task_results: dict[str, Any]) -> PooledPredictions:
        """Pool the `task_results` of `build_fold_tasks(scheme)`, which must have at least one task."""
        return pool_predictions(
            self._get_options(scheme).models,
            self._collect_fold_results(self._iterate_fold_keys(scheme), task_results),
            len(self.audit.dataset),
            [task_results[name] for name in self._list_untuned_repeats(scheme)],
            self.audit.dataset.task,
        )

    def collect_results(self, task_results: dict[str, Any]) -> EvaluationResult:
        """Return the scores, the audit and the verdict, from what each of `build_tasks` returned."""
        first_keys = (key for key in self._iterate_fold_keys("outer") if not key.repeat)
        fold_results = self._collect_fold_results(first_keys, task_results)
        pooled = self.collect_predictions("outer", task_results)
        held_out = {}
        if any(self._iterate_fold_keys("sites")):
            held_out = self.collect_predictions("sites", task_results).outputs
        # The weights come from the inner folds: the best test score would be a choice made on test data.
        weights = pooled.weights.mean()
        predictions = Predictions(
            pooled.outputs,
            list_members(weights.to_dict()),
            is_cross_validated=True,
            held_out=held_out,
            image_predictability=self._collect_image_predictability(task_results, fold_results),
            training_scores=self._collect_training_scores(task_results),
        )
        input_types = _list_input_types(self.audit.options)
        findings = {
            "recommended_model": weights.idxmax(),
            "ensemble_weights": weights.to_dict(),
            "repeats": {
                input_type.value: self.schedule.count_repeats(input_type) for input_type in input_types
            },
            "unseen_sites": self._count_unseen_sites(),
        }
        return dataclasses.replace(
            self.audit.build_result(predictions, task_results, findings),
            folds=summarize_fold_choices(fold_results, pooled.weights, self.audit.dataset.task),
            fold_results=fold_results,
            final_models={
                input_type.value: task_results[f"final_{input_type}"] for input_type in input_types
            },
        )

    def _list_fold_pairs(self) -> list[tuple[int, int]]:
        return (
            [] if self.audit.clinical.empty else list(combinations(np.unique(self.audit.folds).tolist(), 2))
        )

    def _build_stacking_tasks(self) -> dict[str, Task]:
        """Return the tasks that train without two outer folds, and score both.

        The combined model of one fold is trained on such scores. The ordinary out-of-fold scores of its
        training rows would not do: they come from models that saw the labels of its test rows.
        """
        tasks = {}
        options = self.audit.options
        for input_type in reversed(_list_input_types(options)):
            dataset, voxel_options = self._get_inputs(input_type)
            for first, second in self._list_fold_pairs():
                folds = np.isin(self.audit.folds, (first, second)).astype(int)
                function = partial(run_fold, dataset, folds, 1, options, voxel_options)
                task = self._make_training_task(function, options, input_type, 2e-6)
                tasks[f"stacking_{input_type}{first}_{second}"] = task
        return tasks

    def _collect_training_scores(self, task_results: dict[str, Any]) -> dict[int, np.ndarray]:
        """Return, for each outer fold, the other folds' log odds from `_build_stacking_tasks`."""
        options = self.audit.options
        folds = self.audit.folds
        scores: dict[int, np.ndarray] = {}
        for first, second in self._list_fold_pairs():
            names = (f"stacking_{input_type}{first}_{second}" for input_type in _list_input_types(options))
            results = [result for name in names for result in task_results[name]]
            pooled = pool_predictions(options.models, results, len(folds))
            log_odds = convert_to_log_odds(pooled.outputs[SELECTED])
            for fold, other in ((first, second), (second, first)):
                scores.setdefault(fold, np.full(len(folds), np.nan))[folds == other] = log_odds[
                    folds == other
                ]
        return scores

    def _collect_fold_results(
        self, keys: Iterator[_FoldKey], task_results: dict[str, Any]
    ) -> list[FoldResult]:
        """Return the results of `keys` by fold, with the models in the order of the options."""
        ranks = {spec.name: rank for rank, spec in enumerate(self.audit.options.models)}
        results = (result for key in keys for result in task_results[key.task_name])
        return sorted(results, key=lambda result: (result.fold, ranks[result.model]))

    @cached_property
    def schedule(self) -> RepeatSchedule:
        """The repeats of the outer folds."""
        return RepeatSchedule(self.audit.dataset, self.audit.options, self.audit.scorer.effective_n)

    def _list_untuned_repeats(self, scheme: Scheme) -> dict[str, int]:
        """Return the number of each repeat that has no inner cross-validation, by the name of its task."""
        repeats = self.schedule.list_untuned_repeats() if scheme == "outer" else ()
        return {f"{scheme}_untuned_{repeat}": repeat for repeat in repeats}

    @cached_property
    def _site_folds(self) -> np.ndarray:
        dataset = self.audit.dataset
        return make_splitter("sites").assign_folds(dataset.confounds, dataset.strata, dataset.groups)

    @property
    def _voxel_predictability(self) -> PredictabilityAudit | None:
        if not self.images:
            return None
        dataset = dataclasses.replace(self.audit.dataset, source=self.images.subsample)
        return dataclasses.replace(
            self.audit.predictability, dataset=dataset, has_voxels=True, needs=self.images.subsample_task
        )

    def _get_folds(self, scheme: Scheme, repeat: int) -> np.ndarray:
        return self.schedule.folds[repeat] if scheme == "outer" else self._site_folds

    def _get_options(self, scheme: Scheme, repeat: int = 0) -> TrainingOptions:
        options = dataclasses.replace(self.audit.options, random_state=self.schedule.get_seed(repeat))
        if scheme == "outer" or options.holds_out_networks:
            return options
        return dataclasses.replace(
            options, models=tuple(spec for spec in options.models if not spec.is_network)
        )

    def _get_inputs(self, input_type: InputType) -> tuple[Dataset, VoxelOptions | None]:
        if input_type is InputType.TABLES:
            return self.audit.dataset, None
        assert self.images
        return dataclasses.replace(self.audit.dataset, source=self.images.voxels), self.images.options

    def _iterate_fold_keys(self, scheme: Scheme) -> Iterator[_FoldKey]:
        for input_type in reversed(_list_input_types(self._get_options(scheme))):
            for repeat in self.schedule.list_tuned_repeats(input_type) if scheme == "outer" else [0]:
                folds = self._get_folds(scheme, repeat)
                for fold in np.unique(folds[folds >= 0]).tolist():
                    yield _FoldKey(scheme, repeat, fold, input_type)

    def _make_training_task(
        self,
        function: Callable[[], Any],
        options: TrainingOptions,
        input_type: InputType,
        seconds_per_cell: float,
    ) -> Task:
        dataset = self.audit.dataset
        if input_type is InputType.TABLES:
            return Task(function, 0.3 + seconds_per_cell * estimate_cell_count(dataset))
        assert self.images
        seconds_per_participant = 0.25 if any(spec.is_network for spec in options.models) else 0.08
        mem_gb = BASE_GB + IMAGE_FOLD_GB + IMAGE_GB_PER_PARTICIPANT * len(dataset)
        return Task(function, seconds_per_participant * len(dataset), self.images.voxels_task, mem_gb)

    def _collect_image_predictability(
        self, task_results: dict[str, Any], fold_results: list[FoldResult]
    ) -> pd.DataFrame | None:
        if not self._voxel_predictability:
            return None
        options = self.audit.options
        tables = {"voxels": self._voxel_predictability.collect_results(task_results)}
        for spec in options.models:
            explanations = [
                result.explanation
                for result in fold_results
                if result.model == spec.name and result.explanation
            ]
            if explanations:
                scores = (score for explanation in explanations for score in explanation.confound_scores)
                tables[spec.name] = summarize_predictability(scores).assign(
                    harmonization=options.harmonization
                )
        return pd.concat(tables, names=["input"]).reset_index(level=0).reset_index(drop=True)

    def _count_unseen_sites(self) -> dict[str, int]:
        """Count each site's participants who were tested by a fold with no control from that site."""
        dataset = self.audit.dataset
        sites = get_site_names(dataset.confounds)
        counts = Counter[str]()
        for fold in np.unique(self.audit.folds):
            is_test = self.audit.folds == fold
            counts.update(sites[is_test & ~np.isin(sites, sites[~is_test & dataset.is_control])].tolist())
        return dict(sorted(counts.items()))


def _list_input_types(options: TrainingOptions) -> list[InputType]:
    return [input_type for input_type in InputType if select_specs(options.models, input_type)]
