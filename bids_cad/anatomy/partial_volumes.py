"""The partial volume model: from a voxel's intensity to its fractions of CSF, grey and white matter."""

import numpy as np
import torch
from scipy.optimize import brentq
from torch import Tensor

from bids_cad.anatomy.tissue_seeds import VoxelIndices
from bids_cad.errors import BadScanError
from bids_cad.imaging.filters import apply_separable
from bids_cad.imaging.volume import Volume, build_interpolation_matrices

# The quantile is low because most voxels of a small ventricle are partial volumes.
CSF_QUANTILE = 0.25
# The position of grey matter between CSF (0) and white matter (1) in a typical MPRAGE.
TYPICAL_GREY_POSITION = 0.55
# Another position is due to a nonlinear intensity scale, which a power law undoes, or to another sequence,
# whose partial volumes a power law distorts. One image does not tell which, so the correction is partial.
GAMMA_CORRECTION_STRENGTH = 0.75
GAMMA_RANGE = (0.4, 2.5)
LOCAL_GRID_MM = 8
LOCAL_SIGMA_MM = 12
# The weight of the global intensity, in seeds per cell. It prevails far from every seed.
GLOBAL_SEED_COUNT = 0.05
# A voxel within this share of the contrast from a pure tissue's intensity is pure, since a tissue's own
# intensity varies. The margin is symmetric, so it does not move a boundary.
PURE_MARGIN = 0.1


def estimate_fractions(image: Volume, seeds: dict[str, VoxelIndices]) -> Tensor:
    """Return the CSF, grey and white matter fractions of the bias-corrected, denoised `image`.

    Raises:
        BadScanError: if the intensities at `seeds` are not those of a T1-weighted image.
    """
    intensity = image.data / image.data[seeds["white"]].median()
    grey_intensity = float(intensity[seeds["cortex"]].median())
    csf_intensity = float(intensity[seeds["ventricle"]].quantile(CSF_QUANTILE))
    if not csf_intensity < grey_intensity < 1:
        raise BadScanError(
            "It is not T1-weighted: white matter, cortex and ventricles do not darken in turn."
        )
    exponent = _fit_gamma(csf_intensity, grey_intensity) ** GAMMA_CORRECTION_STRENGTH
    intensity.clamp_(min=1e-6).log_().mul_(exponent).exp_()
    csf_intensity **= exponent
    grey_intensity **= exponent
    max_deviation = min(grey_intensity - csf_intensity, 1 - grey_intensity) / 2
    grey_seeds = tuple(map(torch.cat, zip(seeds["cortex"], seeds["cerebellar-cortex"], strict=True)))
    local_grey = _estimate_local_intensity(
        image.with_data(intensity), grey_seeds, grey_intensity, max_deviation
    )
    return compute_partial_volumes(intensity, csf_intensity, local_grey)


def compute_partial_volumes(intensity: Tensor, csf_intensity: float, grey_intensity: Tensor) -> Tensor:
    """Return the three tissue fractions, by interpolation between the pure intensities. White matter is 1."""
    fractions = intensity.new_empty(3, *intensity.shape)
    # The operations are in place, since these are the largest arrays of a scan.
    csf, grey_matter, white_matter = fractions
    torch.sub(intensity, grey_intensity, out=white_matter)
    torch.div(white_matter, csf_intensity - grey_intensity, out=csf)
    white_matter /= 1 - grey_intensity
    for fraction in (csf, white_matter):
        fraction.sub_(PURE_MARGIN).div_(1 - 2 * PURE_MARGIN).clamp_(0, 1)
    grey_matter.fill_(1).sub_(csf).sub_(white_matter)
    return fractions


def _fit_gamma(csf_intensity: float, grey_intensity: float) -> float:
    """Return the exponent within `GAMMA_RANGE` that moves grey matter nearest to `TYPICAL_GREY_POSITION`."""

    def compute_excess(exponent: float) -> float:
        csf = csf_intensity**exponent
        return (grey_intensity**exponent - csf) / (1 - csf) - TYPICAL_GREY_POSITION

    # The excess decreases with the exponent.
    low, high = GAMMA_RANGE
    if compute_excess(low) <= 0:
        return low
    return high if compute_excess(high) >= 0 else brentq(compute_excess, low, high)


def _estimate_local_intensity(
    image: Volume, voxels: VoxelIndices, global_intensity: float, max_deviation: float
) -> Tensor:
    """Return `global_intensity`, plus the local mean of `image` at `voxels`, minus their overall mean.

    Myelin makes some cortex brighter than the rest, relative to white matter, which no bias field corrects.
    Each value is first clipped to within `max_deviation` of `global_intensity`.
    """
    coarse_grid = image.grid.with_spacing(LOCAL_GRID_MM)
    scales = (np.array(coarse_grid.shape) - 1) / (np.array(image.grid.shape) - 1)
    cells = tuple((indices * scale).round().long() for indices, scale in zip(voxels, scales, strict=True))
    deviations = (image.data[voxels] - global_intensity).clamp(-max_deviation, max_deviation)
    deviations -= deviations.mean()
    sums = image.data.new_zeros(2, *coarse_grid.shape)
    sums[0].index_put_(cells, deviations, accumulate=True)
    sums[1].index_put_(cells, torch.ones_like(deviations), accumulate=True)
    total, count = Volume(sums, coarse_grid.affine).smooth(LOCAL_SIGMA_MM).data
    return apply_separable(
        global_intensity + total / (count + GLOBAL_SEED_COUNT),
        build_interpolation_matrices(image.grid, coarse_grid, image.device),
    )
