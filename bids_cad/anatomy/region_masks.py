"""Masks of the template, by atlas region and by intensity."""

from dataclasses import dataclass
from functools import cache

import torch
from scipy import ndimage
from torch import Tensor

from bids_cad.anatomy import template
from bids_cad.imaging.filters import apply_separable
from bids_cad.imaging.volume import Device, Grid, build_smoothing_matrices

NOISE_SIGMA_MM = 0.8
TEMPLATE_WHITE_MATTER_INTENSITY = 215


@dataclass(frozen=True)
class Regions:
    """The template on a 2 mm grid that is symmetric about the midline, and boolean masks on that grid."""

    grid: Grid
    intensity: Tensor
    """Scaled so that white matter is about 1."""
    brain: Tensor
    white: Tensor
    """Deep cerebral white matter."""
    cortex: Tensor
    limbic: Tensor
    """Grey matter that is thick enough to have no partial volume with CSF."""
    ventricles: Tensor
    sinus: Tensor
    """The midline around the straight sinus and the vein of Galen."""
    tentorium: Tensor
    """The deep posterior CSF spaces, with the tentorium and the choroid plexus."""
    hemispheres: Tensor
    """The cerebrum without its outer layer and its midline."""


@cache
def build_regions(device: Device) -> Regions:
    """Return the regions in which quality is measured, on `device`. They must not be modified."""
    map_grid = template.get_map_grid()
    box = template.load_mask().coarsen(template.MAP_MM).find_bounding_box(2)
    grid = map_grid.crop(box)
    smoothing_matrices = build_smoothing_matrices(map_grid, template.load_head().grid, NOISE_SIGMA_MM, "cpu")
    head = (
        apply_separable(template.load_head().data, smoothing_matrices)[box] / TEMPLATE_WHITE_MATTER_INTENSITY
    )
    brain = template.load_mask().resample(grid).data > 0.5
    atlas = template.load_atlas().resample(grid, "nearest").data
    depth_mm = torch.from_numpy(ndimage.distance_transform_edt(brain.numpy(), grid.spacing_mm))
    x, y, z = grid.build_points("cpu")
    masks = {
        "brain": brain,
        "white": torch.from_numpy(ndimage.binary_erosion((brain & (atlas == 0) & (head > 0.9)).numpy())),
        "cortex": template.is_kind(atlas, "cortex") & (head > 0.6) & (head < 0.8),
        "limbic": build_region_mask(atlas, "Amygdala|Accumbens|Insula|Anterior-Cingulate") & (head < 0.8),
        "ventricles": template.is_kind(atlas, "ventricle") & (head < 0.4),
        "sinus": brain & (x.abs() < 5) & (y > -85) & (y < -35) & (z > -10) & (z < 20) & (head < 0.75),
        "tentorium": (depth_mm > 6) & (y < -25) & (z > -35) & (z < 25) & (head < 0.62),
        "hemispheres": (depth_mm > 10) & (x.abs() > 6) & ~build_region_mask(atlas, "Cereb|Vermal|Brainstem"),
    }
    return Regions(grid, head.to(device), **{name: mask.to(device) for name, mask in masks.items()})


def build_region_mask(labels: Tensor, pattern: str) -> Tensor:
    """Return the mask of the atlas `labels` whose region names match the regular expression `pattern`."""
    regions = template.load_regions()
    return torch.isin(
        labels.int(), torch.tensor(regions.index[regions["name"].str.contains(pattern)].tolist())
    )
