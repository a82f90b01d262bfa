"""The default analysis with image models. It is separate since PyTorch takes seconds to import."""

import dataclasses
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from bids_cad.analysis import voxel_maps
from bids_cad.analysis.cross_validation import CohortResult, CrossValidationAnalysis
from bids_cad.analysis.saliency import write_grad_cam
from bids_cad.analysis.voxel_statistics import compute_voxel_statistics, write_voxel_statistics
from bids_cad.anatomy import template
from bids_cad.classifiers.registry import InputType, select_specs
from bids_cad.derivatives.group import AnalysisFiles
from bids_cad.derivatives.writing import write_tsv
from bids_cad.evaluation.cross_validation import CrossValidation, ImageInputs
from bids_cad.evaluation.tasks import Task
from bids_cad.evaluation.training import VoxelOptions

STACK_TASK = "stack_maps"
SUBSAMPLE_TASK = "subsample_maps"
VOXEL_TEST_TASK = "voxel_test"


@dataclass(frozen=True, repr=False)
class ImageCrossValidationAnalysis(CrossValidationAnalysis):
    """Also cross-validates on the cohort's maps, and tests each voxel."""

    def build_tasks(self, work_directory: Path, device: str) -> dict[str, Task]:
        """Return the cross-validation's tasks, after those that write the maps to `work_directory`."""
        row_count = len(self.labels)
        stack = voxel_maps.create_map_stack(work_directory, row_count)
        voxels = dataclasses.replace(self.dataset, source=stack)
        test_voxels = partial(compute_voxel_statistics, voxels, self.config.random_seed)
        map_tasks = {
            STACK_TASK: Task(partial(voxel_maps.stack_maps, self.cohort.files, stack), 0.05 * row_count),
            SUBSAMPLE_TASK: Task(
                partial(voxel_maps.write_subsampled_stack, stack), 0.002 * row_count, STACK_TASK
            ),
            VOXEL_TEST_TASK: Task(test_voxels, 1 + 0.05 * row_count, STACK_TASK),
        }
        return map_tasks | super().build_tasks(work_directory, device)

    def build_cross_validation(self, work_directory: Path = Path(), device: str = "cpu") -> CrossValidation:
        """Return the cross-validation, whose image tasks use `work_directory` and `device`."""
        stack = voxel_maps.create_map_stack(work_directory, len(self.labels))
        voxel_options = VoxelOptions(voxel_maps.build_voxel_mask(), device, work_directory)
        images = ImageInputs(
            stack, STACK_TASK, voxel_maps.get_subsampled_stack(stack), SUBSAMPLE_TASK, voxel_options
        )
        return dataclasses.replace(super().build_cross_validation(), images=images)

    def collect_results(self, task_results: dict[str, Any]) -> CohortResult:
        """Return the evaluation, and the statistics of the features and voxels."""
        return dataclasses.replace(
            super().collect_results(task_results), voxel_statistics=task_results[VOXEL_TEST_TASK]
        )

    def write_outputs(self, result: CohortResult, files: AnalysisFiles) -> None:
        """Write the evaluation, the saved model, the t-maps and Grad-CAM to `files`."""
        assert result.voxel_statistics
        super().write_outputs(result, files)
        write_voxel_statistics(result.voxel_statistics, files)
        folds = result.evaluation.fold_results
        image_models = {spec.name for spec in select_specs(self.audit.options.models, InputType.IMAGES)}
        # The CNN's threshold is 0 by default, and must not lower that of the model that is masked.
        threshold = max(
            np.median([fold.hyperparameter for fold in folds if fold.model == name]) for name in image_models
        )
        voxel_maps.write_t_maps(result.voxel_statistics.t, float(threshold), files)
        if grad_cams := [fold.explanation.grad_cam for fold in folds if fold.explanation]:
            write_tsv(
                write_grad_cam(grad_cams, template.get_map_grid(), files["gradcam"]), files["gradcam_regions"]
            )
