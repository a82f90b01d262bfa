"""Cortical thickness, from profiles of the tissue fractions along the normals of the white surface.

A profile ends in CSF or, in a sulcus whose banks touch, at the darkest point between them. Distances are
measured in the scan's native space, and the template only assigns each profile to a region.
"""

from functools import cache

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn import functional

from bids_cad.anatomy import template
from bids_cad.anatomy.spatial import get_brain_box, load_cropped_zones, map_to_template
from bids_cad.anatomy.tissues import Segmentation
from bids_cad.anatomy.transform import Transform
from bids_cad.imaging.filters import apply_separable, compute_central_difference
from bids_cad.imaging.sampling import apply_affine
from bids_cad.imaging.volume import Device, Volume

# The tissue level is 0 in CSF, 1 in grey matter and 2 in white matter.
WHITE_SURFACE_LEVEL = 1.5
PIAL_SURFACE_LEVEL = 0.5
NORMAL_SIGMA_MM = 1
STEP_MM = 0.5
PROFILE_LENGTH_MM = 9
# Partial volumes of grey matter extend this far beyond the pial surface. What lies further out is dura.
PIAL_BLUR_MM = 1
# Points of a profile whose levels differ by less than about this are equally likely to be the sulcus.
SULCUS_LEVEL_TOLERANCE = 0.05
# A profile whose level rises by this much has entered the opposite bank of a sulcus.
OPPOSITE_BANK_RISE = 0.2
# The template is read at these distances along a profile: in the white matter, and in the cortex.
LABEL_DEPTHS_MM = (-1, 1.5)
MIN_TEMPLATE_WHITE_INTENSITY = 195
DENSITY_SIGMA_MM = 1.5
MIN_DENSITY = 0.1
MAX_PROFILES_PER_REGION = 4000
MIN_PROFILES_PER_REGION = 10


def measure_thickness(segmentation: Segmentation, to_native: Transform) -> pd.Series:
    """Return the thickness in mm of each cortical region, by name. It is NaN if a region has no surface."""
    level = compute_tissue_level(segmentation.brain_fractions)
    origins, normals = find_white_surface(level)
    labels = _label_profiles(origins, normals, to_native)
    strides = labels.bincount() // MAX_PROFILES_PER_REGION + 1
    is_sampled = torch.arange(len(labels), device=level.device) % strides[labels] == 0
    selected = (is_sampled & template.is_kind(labels, "cortex")).nonzero()[:, 0]
    thickness_mm = measure_profiles(level, origins[:, selected], normals[:, selected])
    profiles = pd.Series(thickness_mm.cpu().numpy(), labels[selected].cpu().numpy(), dtype=float).dropna()
    by_label = profiles.groupby(level=0).agg(average_profiles)
    regions = template.load_regions().query("kind == 'cortex'")
    return pd.Series(by_label.reindex(regions.index).to_numpy(), regions["name"], name="thickness_mm")


def average_profiles(thickness_mm: np.ndarray | pd.Series) -> float:
    """Return the interquartile mean of `thickness_mm`, or NaN if there are too few profiles."""
    if len(thickness_mm) < MIN_PROFILES_PER_REGION:
        return np.nan
    # This is scipy.stats.trim_mean, whose import takes half a second.
    quarter_count = len(thickness_mm) // 4
    return float(np.sort(thickness_mm)[quarter_count:-quarter_count].mean())


@cache
def _load_white_matter_density(device: Device) -> Volume:
    """Return the template's mask of cerebral white matter, smoothed by `DENSITY_SIGMA_MM`."""
    brain = template.load_brain(device)
    is_white = (brain.data > MIN_TEMPLATE_WHITE_INTENSITY) & (template.load_atlas(device).data == 0)
    return brain.with_data(is_white).crop(get_brain_box()).smooth(DENSITY_SIGMA_MM)


def _label_profiles(origins: Tensor, normals: Tensor, to_native: Transform) -> Tensor:
    """Return the atlas label of each profile, or 0 if it does not lead out of the template's white matter.

    Dura and vessels can be as bright as white matter, above all beside the entorhinal cortex.
    """
    inner_points, outer_points = (
        map_to_template(origins + depth_mm * normals, to_native) for depth_mm in LABEL_DEPTHS_MM
    )
    density = _load_white_matter_density(origins.device)
    leaves_white_matter = density.sample(inner_points) > density.sample(outer_points).clamp_(min=MIN_DENSITY)
    zones = load_cropped_zones(origins.device)
    labels = zones.with_data(zones.data[0]).sample(outer_points, "nearest")
    return (labels * leaves_white_matter).flatten().long()


def compute_tissue_level(fractions: Volume) -> Volume:
    """Return the tissue level of the CSF, grey and white matter `fractions`, cropped to the brain.

    It is sharpened, so that linear interpolation blurs it no more than it would with voxels of 1 mm.
    """
    level = fractions.with_data(torch.add(fractions.data[1], fractions.data[2], alpha=2))
    level = level.crop(level.find_bounding_box(2 * NORMAL_SIGMA_MM))
    matrices = []
    for size, spacing_mm in zip(level.grid.shape, level.grid.spacing_mm, strict=True):
        # Linear interpolation adds a variance of 1/6 squared voxel, and this filter subtracts 2 * weight.
        weight = max(1 - spacing_mm**-2, 0) / 12
        differences = torch.eye(size, device=level.device).diff(dim=0)
        matrices.append(torch.eye(size, device=level.device) + weight * differences.T @ differences)
    return level.with_data(apply_separable(level.data, matrices))


def find_white_surface(level: Volume) -> tuple[Tensor, Tensor]:
    """Return the (3, N) world coordinates of points on the white surface, and the outward unit normals.

    There is one point wherever the surface passes between two adjacent voxels.
    """
    smoothed = level.smooth(NORMAL_SIGMA_MM).data
    gradient = torch.stack([compute_central_difference(smoothed, axis) for axis in range(3)])
    is_white = level.data > WHITE_SURFACE_LEVEL
    points = []
    gradients = []
    for axis, size in enumerate(is_white.shape):
        first = (is_white.narrow(axis, 0, size - 1) != is_white.narrow(axis, 1, size - 1)).nonzero().T
        second = first.clone()
        second[axis] += 1
        first_level = level.data[*first]
        weight = (WHITE_SURFACE_LEVEL - first_level) / (level.data[*second] - first_level)
        points.append(first.float().lerp(second.float(), weight))
        gradients.append(gradient[:, *first].lerp(gradient[:, *second], weight))
    to_outward = np.eye(4)
    to_outward[:3, :3] = -np.linalg.inv(level.affine[:3, :3]).T
    normals = apply_affine(to_outward, torch.cat(gradients, 1))
    normals *= normals.square().sum(0).clamp_(min=1e-12).rsqrt_()
    return apply_affine(level.affine, torch.cat(points, 1)), normals


def measure_profiles(level: Volume, origins: Tensor, normals: Tensor) -> Tensor:
    """Return the thickness in mm along each normal: the integral of tissue up to the profile's darkest point.

    It is NaN for a profile that reaches neither CSF nor an opposite bank, since it runs along the cortex.
    """
    distances_mm = torch.arange(STEP_MM / 2, PROFILE_LENGTH_MM, STEP_MM, device=level.device)[:, None]
    profiles = level.sample((origins[:, None] + normals[:, None] * distances_mm)[:, None])[0]
    running_minimum = profiles.cummin(0).values
    is_beyond_sulcus = (profiles > running_minimum + OPPOSITE_BANK_RISE).cumsum(0) > 0
    steps_beyond_pial = (running_minimum < PIAL_SURFACE_LEVEL).cumsum(0)
    is_excluded = is_beyond_sulcus | (steps_beyond_pial > PIAL_BLUR_MM / STEP_MM + 1)
    # A soft minimum puts the end halfway between two banks if the grey matter between them is uniform.
    end_probability = functional.softmax(profiles.masked_fill(is_excluded, 3) / -SULCUS_LEVEL_TOLERANCE, 0)
    is_before_end = 1 - end_probability.cumsum(0) + end_probability / 2
    thickness_mm = (profiles.clamp(0, 1) * is_before_end).sum(0) * STEP_MM
    is_complete = is_excluded[-1] & (running_minimum[-1] < WHITE_SURFACE_LEVEL)
    return thickness_mm.masked_fill_(~is_complete, np.nan)
