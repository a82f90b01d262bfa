"""The t-masking study: one task for each training, and the outputs that their results make."""

import math
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from bids_cad.analysis.base import Analysis
from bids_cad.analysis.saliency import write_grad_cam
from bids_cad.derivatives.group import AnalysisFiles
from bids_cad.derivatives.images import write_image
from bids_cad.derivatives.writing import write_tsv
from bids_cad.evaluation.tasks import BASE_GB, Task
from bids_cad.imaging.volume import Volume
from bids_cad.studies.masking import linear, tables
from bids_cad.studies.masking.images import StudyImages, build_t_mask
from bids_cad.studies.masking.networks import (
    DROPPED,
    MASKED,
    NOISY,
    NORMALIZED,
    RANDOM,
    RANDOM_P,
    RAW,
    train_network,
)
from bids_cad.studies.masking.split import SETS, Split

# The cost model. At 1 mm, a training step on one scan takes STEP_SECONDS, plus MASK_SECONDS times the
# fraction of the grid that is in the mask.
TYPICAL_EPOCH_COUNT = 22
STEP_SECONDS = 0.15
MASK_SECONDS = 0.7
BRAIN_FRACTION = 0.35
OVERHEAD_SECONDS = 0.005
TRAINING_GB = 1.8
LINEAR_TRAINERS = (linear.train_perceptrons, linear.train_classical_models)


@dataclass(frozen=True, repr=False)
class MaskingStudy(Analysis):
    """The protocol of Messina et al. 2021. Its unregistered images are read from `bids_dir`."""

    bids_dir: Path

    @property
    def has_features(self) -> bool:
        return False

    @cached_property
    def splits(self) -> list[Split]:
        """One split for each of --study-permutations."""
        return [
            Split.draw(self.labels, self.config.random_seed, permutation, self.groups)
            for permutation in range(self.config.study_permutations)
        ]

    @property
    def networks(self) -> list[tuple[str, float]]:
        """The (configuration, setting) of each network of one permutation.

        At a threshold of 0, the masked and the noisy configuration equal the normalized one, and are omitted.
        """
        thresholds = self.config.study_thresholds
        return [
            (RAW, math.nan),
            (NORMALIZED, math.nan),
            *(
                (RANDOM, probability)
                for probability in np.linspace(*RANDOM_P, len(thresholds)).round(4).tolist()
            ),
            *(
                (name, threshold)
                for threshold in thresholds
                for name in (MASKED, NOISY, DROPPED)
                if threshold or name == DROPPED
            ),
        ]

    @property
    def cost_note(self) -> str:
        return (
            f" That is for {len(self.splits) * len(self.networks)} trainings of the network without a GPU."
            " An interrupted run can be resumed."
            " --study-thresholds, --study-permutations and --study-voxel-size make it smaller."
        )

    def build_tasks(self, work_directory: Path, device: str) -> dict[str, Task]:
        """Return the tasks that store the images in `work_directory`, and that train each model."""
        images = self._get_images(work_directory)
        thresholds = self.config.study_thresholds
        participant_count = images.participant_count
        voxels_per_mm3 = images.voxel_mm**-3
        tasks = {
            "raw": Task(
                partial(images.write_raw, self.cohort.files, self.bids_dir),
                participant_count * (0.2 + 0.5 * voxels_per_mm3),
            ),
            "images": Task(
                partial(images.write, self.cohort.files), participant_count * (0.4 + 0.8 * voxels_per_mm3)
            ),
        }
        for split in self.splits:
            write_t_map = partial(images.write_t_map, split.permutation, split.train, self.labels, device)
            tasks[f"t{split.permutation}"] = Task(
                write_t_map, 1 + 0.02 * participant_count * voxels_per_mm3, "images"
            )
        for index, (name, setting) in enumerate(self.networks):
            for split in self.splits:
                tasks[f"network{index}_{split.permutation}"] = Task(
                    partial(train_network, images, split, name, setting, device),
                    _estimate_seconds_per_scan(name, setting, voxels_per_mm3) * len(split.train),
                    "raw" if name == RAW else f"t{split.permutation}",
                    BASE_GB + 0.3 + TRAINING_GB * voxels_per_mm3,
                )
        for split in self.splits:
            for train_models in LINEAR_TRAINERS:
                tasks[f"{train_models.__name__}{split.permutation}"] = Task(
                    partial(train_models, images, split, thresholds),
                    1 + 0.05 * participant_count,
                    f"t{split.permutation}",
                )
        return tasks

    def write_outputs(self, task_results: dict[str, Any], files: AnalysisFiles) -> None:
        """Write the tables and maps to `files`. `task_results` has the result of each task, by name."""
        trainings = self._build_trainings_table(task_results)
        participant_ids = self.cohort.included["participant_id"]
        t_maps = [task_results[f"t{split.permutation}"] for split in self.splits]
        splits = [
            {"permutation": split.permutation, "participant_id": participant_ids[row], "set": name}
            for split in self.splits
            for name in SETS
            for row in getattr(split, name)
        ]
        rates = [
            {
                "permutation": permutation,
                "threshold": threshold,
                "selection_rate": build_t_mask(t_map, threshold).mean(),
                "direction": "darker in cases",
            }
            for permutation, t_map in enumerate(t_maps)
            for threshold in self.config.study_thresholds
        ]
        outputs = {
            "splits": pd.DataFrame(splits),
            "selection_rates": pd.DataFrame(rates),
            "trainings": trainings,
            "performance": tables.build_performance_table(trainings),
            "enhancement": tables.build_enhancement_table(trainings),
        }
        self._write_tables(outputs, files)
        self._write_maps(task_results, files)

    def _write_maps(self, task_results: dict[str, Any], files: AnalysisFiles) -> None:
        """Write the first permutation's t-map, and Grad-CAM with its regional means for each threshold."""
        images = self._get_images(Path())
        t_map = np.zeros(images.brain.shape, np.float32)
        t_map[images.brain] = task_results["t0"]
        write_image(Volume(torch.from_numpy(t_map), images.grid.affine), files["tmap_T1w"])
        grad_cams: dict[float, list[Volume]] = {}
        for row, grad_cam in self._list_network_results(task_results):
            if grad_cam is not None:
                grad_cams.setdefault(0 if row["configuration"] == NORMALIZED else row["setting"], []).append(
                    grad_cam
                )
        regions = {
            threshold: write_grad_cam(volumes, images.grid, files.get_grad_cam_path(threshold))
            for threshold, volumes in grad_cams.items()
        }
        write_tsv(pd.concat(regions, names=["threshold"]).reset_index(level=0), files["gradcam_regions"])

    def _get_images(self, directory: Path) -> StudyImages:
        return StudyImages(directory, len(self.labels), self.config.study_voxel_size)

    def _list_network_results(self, task_results: dict[str, Any]) -> list[Any]:
        return [result for name, result in task_results.items() if name.startswith("network")]

    def _build_trainings_table(self, task_results: dict[str, Any]) -> pd.DataFrame:
        rows = [row for row, _ in self._list_network_results(task_results)]
        if 0 in self.config.study_thresholds:
            unmasked_rows = [row for row in rows if row["configuration"] == NORMALIZED]
            rows += [
                row | {"configuration": name, "setting": 0}
                for row in unmasked_rows
                for name in (MASKED, NOISY)
            ]
        for train_models in LINEAR_TRAINERS:
            rows += [
                row
                for split in self.splits
                for row in task_results[f"{train_models.__name__}{split.permutation}"]
            ]
        order = [*tables.CONFIGURATIONS, *tables.CLASSICAL]
        rows.sort(key=lambda row: (order.index(row["configuration"]), row["permutation"], row["setting"]))
        return pd.DataFrame(rows)


def _estimate_seconds_per_scan(configuration: str, setting: float, voxels_per_mm3: float) -> float:
    """Estimate the training time per scan, assuming that the mask shrinks as the threshold rises."""
    mask_fraction = 1 if configuration == RAW else BRAIN_FRACTION
    if configuration in (MASKED, NOISY, DROPPED):
        mask_fraction *= math.exp(-((setting / 2.2) ** 2))
    return TYPICAL_EPOCH_COUNT * (
        OVERHEAD_SECONDS + voxels_per_mm3 * (STEP_SECONDS + MASK_SECONDS * mask_fraction)
    )
