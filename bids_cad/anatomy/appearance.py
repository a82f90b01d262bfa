"""Whether a scan looks like an unenhanced T1-weighted brain without a mass.

The warp is flexible enough to draw the template's pattern from almost any image, even a T2-weighted one. So
most measures use a stiff warp, the smoothed one. All are taken at 2 mm, where noise has little effect.
"""

import numpy as np
import torch
from torch import Tensor

from bids_cad.anatomy.region_masks import NOISE_SIGMA_MM, Regions, build_regions
from bids_cad.anatomy.transform import Transform
from bids_cad.imaging.sampling import apply_affine
from bids_cad.imaging.volume import Volume

STIFF_SIGMA_MM = 8
# Lesions much smaller than this sigma, and the sulci, are averaged out.
MASS_SIGMA_MM = 5
# Relative to white matter. Fat and vessels would otherwise dominate the correlation.
MAX_INTENSITY = 1.1
MIN_CONTRAST = 0.02


def find_white_matter_points(to_template: Transform) -> Tensor:
    """Return the (3, N) world coordinates in a scan to which `to_template` maps the deep white matter."""
    regions = build_regions(to_template.field.device)
    return to_template.map_points(regions.grid)[:, regions.white]


def measure_appearance(head: Volume, to_template: Transform) -> dict[str, float]:
    """Return the measures by their keys in qc.json. `head` is the bias-corrected scan."""
    regions = build_regions(head.device)
    stiff_field = to_template.field.coarsen(STIFF_SIGMA_MM / 2).smooth(STIFF_SIGMA_MM)
    transforms = (Transform(to_template.matrix, stiff_field), to_template)
    points = torch.cat([transform.map_points(regions.grid) for transform in transforms], 1)
    stiff, warped = _crop_around(head, points).smooth(NOISE_SIGMA_MM).sample(points).chunk(2)
    white_intensity = stiff[regions.white].median()
    stiff /= white_intensity
    warped /= white_intensity

    grey_contrast = (1 - warped[regions.cortex].median()).clamp(min=MIN_CONTRAST)
    csf_contrast = (1 - stiff[regions.ventricles].quantile(0.25)).clamp(min=2 * grey_contrast)
    pair = torch.stack([warped.clamp(max=MAX_INTENSITY)[regions.brain], regions.intensity[regions.brain]])
    # Blood that flows in can brighten one sinus without an agent, but not both regions.
    enhancement = stiff[regions.sinus].quantile(0.97).minimum(stiff[regions.tentorium].quantile(0.98))

    def compute_csf_fraction(intensity: Tensor) -> Tensor:
        return (2 * (1 - grey_contrast - intensity) / (csf_contrast - grey_contrast) - 0.5).clamp(0, 1)

    grey_fraction = ((1 - stiff) / grey_contrast).clamp(0, 1) * (1 - compute_csf_fraction(stiff))
    # Atrophy replaces cortex by CSF and enlarges the ventricles, so neither region counts toward a cyst.
    cyst_fraction = compute_csf_fraction(warped) * (regions.intensity > 0.8)
    return {
        "template_correlation": float(torch.corrcoef(pair)[0, 1]),
        "grey_to_white": float(stiff[regions.limbic].quantile(0.7)),
        "enhancement": float(enhancement),
        "mass_asymmetry": _measure_asymmetry(grey_fraction, regions),
        "cyst_asymmetry": _measure_asymmetry(cyst_fraction, regions),
    }


def _crop_around(head: Volume, points: Tensor) -> Volume:
    """Return the part of `head` on which its smoothed values at the world coordinates `points` depend."""
    voxels = apply_affine(np.linalg.inv(head.affine), points).flatten(1)
    margins = 5 * NOISE_SIGMA_MM / head.grid.spacing_mm + 2
    starts = (voxels.amin(1).cpu().numpy() - margins).clip(0, np.subtract(head.grid.shape, 2))
    stops = (voxels.amax(1).cpu().numpy() + margins).clip(2, head.grid.shape)
    return head.crop(tuple(slice(int(start), int(stop)) for start, stop in zip(starts, stops, strict=True)))


def _measure_asymmetry(fraction: Tensor, regions: Regions) -> float:
    """Return the largest excess of the local mean of `fraction` over that in the other hemisphere."""
    maps = Volume(torch.stack([fraction * regions.brain, regions.brain.float()]), regions.grid.affine)
    total, weight = maps.smooth(MASS_SIGMA_MM).data
    local_mean = total / weight.clamp(min=1e-3)
    return float((local_mean - local_mean.flip(0))[regions.hemispheres].max())
