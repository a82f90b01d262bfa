"""Tissue seeds: template voxels that almost certainly contain one pure tissue, mapped into a scan."""

from functools import cache

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from bids_cad.anatomy import template
from bids_cad.anatomy.transform import Transform
from bids_cad.imaging.sampling import apply_affine
from bids_cad.imaging.volume import Box, Grid

VoxelIndices = tuple[Tensor, ...]


@cache
def _build_seed_masks() -> dict[str, np.ndarray]:
    """Return a boolean mask on the 2 mm template grid for each tissue."""
    intensity = template.load_brain().numpy()[::2, ::2, ::2]
    atlas = template.load_atlas().data[::2, ::2, ::2]

    def select_quantile_range(kind: str, low_quantile: float, high_quantile: float) -> np.ndarray:
        region_mask = template.is_kind(atlas, kind).numpy()
        bounds = np.quantile(intensity[region_mask], [low_quantile, high_quantile])
        return region_mask & (intensity >= bounds[0]) & (intensity <= bounds[1])

    # The atlas has no label for cerebral white matter: it is the bright part of the unlabelled voxels.
    white_mask = ((atlas == 0) | template.is_kind(atlas, "white")).numpy()
    white_mask &= intensity > np.quantile(intensity[template.is_kind(atlas, "cortex").numpy()], 0.98)
    return {
        "white": ndimage.binary_erosion(white_mask),
        "cortex": select_quantile_range("cortex", 0.15, 0.6),
        "cerebellar-cortex": select_quantile_range("cerebellar-cortex", 0.15, 0.6),
        "ventricle": select_quantile_range("ventricle", 0, 0.4),
    }


def find_seed_voxels(to_template: Transform, grid: Grid) -> dict[str, VoxelIndices]:
    """Return for each tissue the indices in the scan's `grid` to which `to_template` maps its seeds."""
    points = to_template.map_points(template.get_map_grid())
    voxels = apply_affine(np.linalg.inv(grid.affine), points).round().long()
    is_inside = ((voxels >= 0) & (voxels < voxels.new_tensor(grid.shape).view(3, 1, 1, 1))).all(0)
    return {
        name: tuple(voxels[:, is_inside & torch.as_tensor(seed_mask, device=voxels.device)])
        for name, seed_mask in _build_seed_masks().items()
    }


def crop_indices(voxels: VoxelIndices, box: Box) -> VoxelIndices:
    """Return the indices of `voxels` in the image cropped to `box`. A voxel outside it moves to its face."""
    return tuple(
        indices.clamp(span.start, span.stop - 1) - span.start
        for indices, span in zip(voxels, box, strict=True)
    )
