"""The study's images as arrays on disk. Each scan is read and smoothed once for all trainings."""

from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd

from bids_cad.anatomy import template
from bids_cad.anatomy.conform import conform_scan
from bids_cad.anatomy.itk import read_transform
from bids_cad.derivatives.scan import ScanFiles
from bids_cad.derivatives.writing import translate_write_errors
from bids_cad.disk_array import DiskArray
from bids_cad.evaluation.dataset import Dataset
from bids_cad.imaging.device import resolve_device
from bids_cad.imaging.nifti import to_volume
from bids_cad.imaging.volume import Grid, Volume
from bids_cad.tmask.smoothing import Smoother
from bids_cad.tmask.statistic import compute_t_statistic

# The region of the bundled template that the paper's template, of 182 x 218 x 182 voxels, covers.
PAPER_BOX = np.s_[5:187, 6:224, 6:188]
# The quantization step of the z-scored derivative.
Z_STEP = 2**-8
# The torch engine matches each structure to the template, which moves its atrophy from the image into the
# warp. Smoothed by this sigma, the displacement is closest to that of the paper's FNIRT.
WARP_SIGMA_MM = 6


@cache
def _load_brain_mask(voxel_mm: float) -> tuple[np.ndarray, Grid]:
    mask = template.load_mask().crop(PAPER_BOX).coarsen(voxel_mm)
    return mask.numpy() > 0.5, mask.grid


def build_t_mask(t_map: np.ndarray, threshold: float) -> np.ndarray:
    """Return where cases are darker than controls by a t of at least `threshold`, as atrophy makes them.

    `t_map` is cases minus controls. A threshold of 0 keeps the whole brain, as in the paper.
    """
    return t_map <= -threshold if threshold else np.ones(t_map.shape, bool)


@dataclass(frozen=True)
class StudyImages:
    """The arrays in `directory`, with one row per participant, at a voxel size of `voxel_mm`."""

    directory: Path
    participant_count: int
    voxel_mm: float

    @property
    def brain(self) -> np.ndarray:
        """The boolean brain mask on `grid`."""
        return _load_brain_mask(self.voxel_mm)[0]

    @property
    def grid(self) -> Grid:
        """The paper's field of view, at `voxel_mm`."""
        return _load_brain_mask(self.voxel_mm)[1]

    @property
    def raw(self) -> DiskArray:
        """The unregistered whole heads, with a column for every voxel of `grid`."""
        return DiskArray(self.directory / "raw", (self.participant_count, self.brain.size), np.int16, Z_STEP)

    @property
    def normalized(self) -> DiskArray:
        """The registered, z-scored images, with a column for every voxel of `brain`."""
        return DiskArray(self.directory / "normalized", self.smoothed.shape, np.int16, Z_STEP)

    @property
    def smoothed(self) -> DiskArray:
        """The smoothed `normalized` images, from which the t-maps are computed."""
        return DiskArray(self.directory / "smoothed", (self.participant_count, int(self.brain.sum())))

    def get_t_map(self, permutation: int) -> DiskArray:
        """Return the one-row array that `write_t_map` fills for the index `permutation`."""
        return DiskArray(self.directory / f"t{permutation}", (1, self.smoothed.shape[1]))

    def write(self, scans: list[ScanFiles], warp_sigma_mm: float = WARP_SIGMA_MM) -> None:
        """Fill `normalized` and `smoothed` from the derivatives of `scans`.

        The torch engine's displacement is smoothed by `warp_sigma_mm`, and FNIRT's is used as it is.
        """
        smoother = Smoother(self.brain, self.grid.spacing_mm)
        for row, files in enumerate(scans):
            transform = read_transform(files["to_template"])
            if warp_sigma_mm and files.fingerprint["registration"] == "torch":
                transform = replace(transform, field=transform.field.smooth(warp_sigma_mm))
            image = transform.warp_volume(to_volume(files["t1w"]).coarsen(self.voxel_mm), self.grid).numpy()
            values = image[self.brain]
            z_scores = (image - values.mean()) / values.std() * self.brain
            with translate_write_errors(self.directory):
                self.normalized[row : row + 1] = z_scores[self.brain][None]
                self.smoothed[row : row + 1] = smoother(z_scores).numpy()[None]

    def write_raw(self, scans: list[ScanFiles], bids_dir: Path) -> None:
        """Fill `raw` from the source images of `scans` in `bids_dir`."""
        for row, files in enumerate(scans):
            head = self._resample_unregistered(
                conform_scan(bids_dir / files.source), to_volume(files["mask"])
            )
            with translate_write_errors(self.directory):
                self.raw[row : row + 1] = head.reshape(1, -1)

    def write_t_map(
        self, permutation: int, train_indices: np.ndarray, labels: np.ndarray, device: str
    ) -> np.ndarray:
        """Compute, store and return the unadjusted two-sample t-map of the rows `train_indices`.

        `labels` is true for the cases among all participants, and `device` is a value of --device.
        """
        dataset = Dataset.from_array(self.smoothed, pd.DataFrame(index=range(self.participant_count)))[
            train_indices
        ]
        batches = (batch.read_values() for batch in dataset.iterate_batches())
        t_map = compute_t_statistic(batches, labels[train_indices], dataset.confounds, resolve_device(device))
        with translate_write_errors(self.directory):
            self.get_t_map(permutation)[:] = t_map[None]
        return t_map

    def _resample_unregistered(self, head: Volume, mask: Volume) -> np.ndarray:
        """Return `head` z-scored, on the study grid centred on `mask`: a scanner's origin is arbitrary."""
        affine = self.grid.affine.copy()
        affine[:3, 3] += _compute_centre_mm(mask.grid.crop(mask.find_bounding_box())) - _compute_centre_mm(
            self.grid
        )
        values = head.coarsen(self.voxel_mm).resample(Grid(self.grid.shape, affine)).numpy()
        return (values - values.mean()) / values.std()


def _compute_centre_mm(grid: Grid) -> np.ndarray:
    return grid.affine[:3] @ [*((np.array(grid.shape) - 1) / 2), 1]
