"""Grad-CAM in template space, and the atlas regions that carry it."""

from pathlib import Path

import numpy as np
import pandas as pd
import torch

from bids_cad.analysis.voxel_maps import load_map_atlas
from bids_cad.anatomy import template
from bids_cad.derivatives.images import write_image
from bids_cad.imaging.volume import Grid, Volume


def write_grad_cam(grad_cams: list[Volume], input_grid: Grid, path: Path) -> pd.DataFrame:
    """Write the mean of `grad_cams` to `path`, within the brain and with a peak of 1.

    The networks' input was on `input_grid`. Returns each region's `mean`, highest first, and its
    `share` of the map's sum over the atlas.
    """
    grid = template.get_map_grid()
    # A network's logits have a scale of their own, so each map counts by its shape alone.
    maps = [
        _pad_with_zeros(Volume(_normalize_peak(grad_cam.data), input_grid.affine @ grad_cam.affine))
        .resample(grid)
        .data
        for grad_cam in grad_cams
    ]
    heatmap = _normalize_peak(torch.stack(maps).sum(0) * (template.load_mask().resample(grid).data > 0.5))
    write_image(Volume(heatmap, grid.affine), path)
    atlas, _ = load_map_atlas()
    regions = pd.Series(heatmap.numpy()[atlas > 0]).groupby(atlas[atlas > 0])
    table = pd.DataFrame({"mean": regions.mean(), "share": regions.sum() / (regions.sum().sum() or np.inf)})
    table.insert(0, "name", template.load_regions()["name"])
    return table.sort_values("mean", ascending=False, kind="stable")


def _pad_with_zeros(grad_cam: Volume) -> Volume:
    """On a coarse grid an axis may have one voxel, which cannot be interpolated."""
    border = grad_cam.grid.crop(tuple(slice(-1, size + 1) for size in grad_cam.grid.shape))
    return grad_cam.uncrop((slice(1, -1),) * 3, border)


def _normalize_peak(values: torch.Tensor) -> torch.Tensor:
    return values / values.max().clamp(min=torch.finfo().tiny)
