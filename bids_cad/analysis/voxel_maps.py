"""The cohort's maps as one (participants, voxels) stack on disk, which all folds share."""

from functools import cache
from pathlib import Path

import numpy as np
import torch

from bids_cad.anatomy import template
from bids_cad.derivatives.group import MAPS, AnalysisFiles
from bids_cad.derivatives.images import write_image
from bids_cad.derivatives.scan import ScanFiles
from bids_cad.derivatives.writing import translate_write_errors
from bids_cad.disk_array import DiskArray, select_lattice_columns, split_rows
from bids_cad.imaging.volume import Volume
from bids_cad.tmask.images import read_on_grid
from bids_cad.tmask.smoothing import Smoother

# The audit of the voxels reads one in this many along each axis, which is one every 8 mm.
AUDIT_STEP = 4
COPY_BATCH_SIZE = 16
UNLABELLED_REGION = "Cerebral-White-Matter-or-CSF"


@cache
def build_voxel_mask() -> np.ndarray:
    """Return a (maps, X, Y, Z) mask, which is true at the voxels that the stack's columns stand for."""
    return np.stack([template.load_mask().resample(template.get_map_grid()).numpy() > 0.5] * len(MAPS))


@cache
def load_map_atlas() -> tuple[np.ndarray, list[str]]:
    """Return the atlas on the grid of the maps, and the name of each of its values."""
    atlas = template.load_atlas().resample(template.get_map_grid(), "nearest").numpy().astype(int)
    names = template.load_regions()["name"]
    return atlas, [names.get(index, UNLABELLED_REGION) for index in range(names.index.max() + 1)]


def create_map_stack(directory: Path, row_count: int, brain_mask: np.ndarray | None = None) -> DiskArray:
    """Return an unwritten stack in `directory`. `brain_mask` is a saved model's own, if there is one."""
    brain_mask = build_voxel_mask() if brain_mask is None else brain_mask
    return DiskArray(directory / "maps", (row_count, int(brain_mask.sum())))


def stack_maps(scans: list[ScanFiles], stack: DiskArray, brain_mask: np.ndarray | None = None) -> None:
    """Write the smoothed maps of `scans` to the rows of `stack`, which was created for `brain_mask`."""
    brain_mask = build_voxel_mask() if brain_mask is None else brain_mask
    grid = template.get_map_grid()
    smoother = Smoother(brain_mask[0], grid.spacing_mm)
    for row, files in enumerate(scans):
        values = torch.cat([smoother(read_on_grid(files[name], grid)) for name in MAPS])
        with translate_write_errors(stack.path):
            stack[row : row + 1] = values.numpy()[None]


def get_subsampled_stack(stack: DiskArray) -> DiskArray:
    """Return the smaller copy of `stack` that the audit reads, since it reads it many times."""
    columns = select_lattice_columns(build_voxel_mask(), AUDIT_STEP)
    return DiskArray(stack.path.with_name("subsample"), (len(stack), len(columns)))


def write_subsampled_stack(stack: DiskArray) -> None:
    """Fill the array that `get_subsampled_stack(stack)` returns."""
    columns = select_lattice_columns(build_voxel_mask(), AUDIT_STEP)
    subsample = get_subsampled_stack(stack)
    for rows in split_rows(len(stack), COPY_BATCH_SIZE):
        subsample[rows] = stack[rows][:, columns]


def write_t_maps(t_statistics: np.ndarray, threshold: float, files: AnalysisFiles) -> None:
    """Write an image of `t_statistics` for each map, and its mask at `threshold`, to `files`."""
    brain_mask = build_voxel_mask()
    affine = template.get_map_grid().affine
    t_maps = np.zeros(brain_mask.shape, np.float32)
    t_maps[brain_mask] = t_statistics
    for name, t_map, is_brain in zip(MAPS, t_maps, brain_mask, strict=True):
        write_image(Volume(torch.from_numpy(t_map), affine), files[f"tmap_{name}"])
        t_mask = torch.from_numpy(is_brain & (np.abs(t_map) >= threshold))
        write_image(Volume(t_mask, affine), files[f"tmask_{name}"], np.uint8)
