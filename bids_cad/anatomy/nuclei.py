"""The subcortical nuclei: their prior probability, warped to a scan and weighed against its tissues."""

from dataclasses import dataclass
from functools import cache

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from bids_cad.anatomy import template
from bids_cad.anatomy.transform import Transform
from bids_cad.imaging.volume import Box, Device, Grid, Volume


@dataclass(frozen=True)
class Nucleus:
    """How the boundary of a nucleus is found."""

    thresholds: tuple[float, float, float]
    """The prior above which a voxel of pure CSF, grey matter or white matter belongs to it."""
    is_stiff: bool = False
    """Whether its boundary is so faint that the fine detail of the warp follows noise, and is smoothed."""


# The thresholds were chosen on the participants in TUNING_PARTICIPANTS of benchmarks/volumes.py.
NUCLEI = {
    "Hippocampus": Nucleus((0.73, 0.43, 0.7)),
    "Amygdala": Nucleus((0.85, 0.62, 0.85), is_stiff=True),
    "Thalamus": Nucleus((0.6, 0.3, 0.3)),
    "Caudate": Nucleus((0.65, 0.35, 0.65)),
    "Putamen": Nucleus((0.77, 0.47, 0.47)),
    "Pallidum": Nucleus((0.7, 0.4, 0.4), is_stiff=True),
    "Accumbens-Area": Nucleus((0.7, 0.4, 0.4)),
}
STIFF_FIELD_SIGMA_MM = 3.5
# The warp roughens the prior's contours, so the prior is smoothed in the scan's space.
PRIOR_SIGMA_MM = 1.2
# The membership rises from 0 to 1 over this range of the prior, so that it varies smoothly with the scan.
TRANSITION_WIDTH = 0.2
# A voxel counts in full up to half CSF, and then less, down to nothing for pure CSF.
MAX_FULL_CSF_FRACTION = 0.5
# In a blurred scan the warp puts the boundaries further inside: at 1.5 mm, by 3% of the hippocampus. So the
# prior is raised by this much for each mm2 by which the mean squared voxel size exceeds 1, up to 2 mm voxels.
PRIOR_OFFSET_PER_MM2 = 0.013
MAX_EXCESS_MM2 = 3
INTEGRATION_SPACING_MM = 1
SEARCH_SPACING_MM = 4


@cache
def build_lookup(device: Device = "cpu") -> Tensor:
    """Return a column for each atlas label: its three thresholds, and 1 if it is stiff.

    The thresholds of a region that is not in `NUCLEI` are above any prior.
    """
    names = ["", *template.load_regions()["name"].str.partition("-")[2]]
    nuclei = [NUCLEI.get(name, Nucleus((2.0, 2.0, 2.0))) for name in names]
    return torch.tensor([[*nucleus.thresholds, nucleus.is_stiff] for nucleus in nuclei], device=device).T


def is_nucleus(labels: Tensor) -> Tensor:
    """Return a boolean mask of the atlas `labels` whose region is one of `NUCLEI`."""
    return (build_lookup(labels.device)[1] < 1)[labels.int()]


@cache
def _load_zones_and_prior(device: Device) -> tuple[Volume, Volume]:
    """Return the nuclei's zones, and their prior as a fraction. Both are zero outside their grids."""
    zones = template.load_zones("nuclei", device)
    prior = template.load_nuclei_prior(device)
    prior = prior.crop(prior.find_bounding_box())
    return zones.crop(zones.find_bounding_box()), prior.with_data(prior.data / 100)


def _find_native_box(grid: Grid, to_native: Transform) -> Box:
    """Return the box of the native `grid` that contains the nuclei."""
    coarse_grid = grid.with_spacing(SEARCH_SPACING_MM)
    template_zones, _ = _load_zones_and_prior(to_native.field.device)
    zones = to_native.warp_volume(template_zones, coarse_grid, "nearest")
    scales = coarse_grid.spacing_mm / grid.spacing_mm
    return tuple(
        slice(round(span.start * scale), round((span.stop - 1) * scale) + 1)
        for span, scale in zip(zones.find_bounding_box(SEARCH_SPACING_MM / 2), scales, strict=True)
    )


def _compute_memberships(fractions: Volume, scan_grid: Grid, to_native: Transform) -> tuple[Tensor, Tensor]:
    """Return for each voxel of `fractions` its nucleus's label, and the share of it that belongs to that.

    `scan_grid` is the grid on which the scan was acquired.
    """
    device = fractions.device
    lookup = build_lookup(device)
    template_zones, template_prior = _load_zones_and_prior(device)
    stiff_transform = Transform(to_native.matrix, to_native.field.smooth(STIFF_FIELD_SIGMA_MM), False)
    excess_mm2 = float(np.clip(np.mean(scan_grid.spacing_mm**2) - 1, 0, MAX_EXCESS_MM2))
    labels = []
    memberships = []
    for is_stiff, transform in ((False, to_native), (True, stiff_transform)):
        points = transform.map_points(fractions.grid)
        zones = template_zones.sample(points, "nearest").long()
        prior = fractions.with_data(template_prior.sample(points))
        *thresholds, is_stiff_zone = lookup[:, zones]
        margin = prior.smooth(PRIOR_SIGMA_MM).data - (torch.stack(thresholds) * fractions.data).sum(0)
        margin += PRIOR_OFFSET_PER_MM2 * excess_mm2
        labels.append(zones)
        memberships.append((margin / TRANSITION_WIDTH + 0.5).clamp_(0, 1) * (is_stiff_zone == is_stiff))
    is_stiff_best = memberships[1] > memberships[0]
    tissue_weight = ((fractions.data[1] + fractions.data[2]) / (1 - MAX_FULL_CSF_FRACTION)).clamp_(max=1)
    return labels[1].where(is_stiff_best, labels[0]), torch.maximum(*memberships) * tissue_weight


def label_nuclei(fractions: Volume, to_native: Transform) -> Volume:
    """Return the atlas labels of `NUCLEI` on the native grid of the tissue `fractions`."""
    box = _find_native_box(fractions.grid, to_native)
    cropped = fractions.crop(box)
    labels, membership = _compute_memberships(cropped, fractions.grid, to_native)
    return cropped.with_data((labels * (membership > 0.5)).float()).uncrop(box, fractions.grid)


def measure_nuclei(fractions: Volume, to_native: Transform) -> pd.Series:
    """Return the volume in mm3 of each of `NUCLEI` in each hemisphere, by name."""
    cropped = fractions.crop(_find_native_box(fractions.grid, to_native))
    if cropped.grid.spacing_mm.max() > 1.1 * INTEGRATION_SPACING_MM:
        cropped = cropped.resample(cropped.grid.with_spacing(INTEGRATION_SPACING_MM))
    labels, membership = _compute_memberships(cropped, fractions.grid, to_native)
    names = template.load_regions()["name"]
    voxel_counts = labels.flatten().cpu().bincount(membership.flatten().cpu().double(), len(names) + 1)
    volumes = pd.Series(voxel_counts[1:].numpy() * cropped.grid.voxel_mm3, names)
    return volumes[volumes.index.str.endswith(tuple(NUCLEI))]
