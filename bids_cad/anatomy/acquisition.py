"""Measures of the acquisition that do not depend on the brain's anatomy: noise, sharpness and motion.

An edge within the brain changes with atrophy, and the texture of white matter with lesions. So sharpness and
motion are measured on rays through the scalp, and noise at the highest spatial frequency only.
"""

import math

import numpy as np
import torch
from torch import Tensor

from bids_cad.anatomy.background import suppress_background_noise
from bids_cad.imaging.sampling import apply_affine
from bids_cad.imaging.volume import Volume

# Noise is measured in this fraction of the white matter, where its gradient is smallest.
FLAT_FRACTION = 0.25
# The mean of the smallest 90% of the absolute values of a standard normal variable is 0.6573.
KEPT_FRACTION = 0.9
TRIMMED_MEAN_PER_SD = 0.6573
RAY_COUNT = 3000
MIN_RAY_COUNT = 30
# In template space: the centre and the semi-axes of an ellipsoid near the skull, where the rays start.
RAY_CENTRE_MM = (0, -20, 5)
RAY_AXES_MM = (72, 88, 78)
# The sine of the lowest ray's elevation, which avoids the ears, the face and the neck.
MIN_RAY_ELEVATION = 0.3
RAY_LENGTH_MM = 50
STEP_MM = 0.5
# The brain can reach this far along a ray.
SCALP_START_MM = 8
# The skin is a ray's outermost sample above this fraction of the scalp's typical peak, or of white matter
# if fat is brighter than that. The threshold is at least this many standard deviations of the noise.
SKIN_FRACTION = 0.3
MIN_SKIN_SDS = 4.5
# Relative to white matter. A skull-stripped scan has less.
MIN_SCALP_INTENSITY = 0.1
# Relative to the skin.
EDGE_RANGE_MM = (-3, 4)
AIR_RANGE_MM = (6, 14)
# These weights divide the rays about evenly between the sides, the front and back, and the top.
AXIS_WEIGHTS = (1, 1, 0.7)


def measure_acquisition(head: Volume, white_points: Tensor, matrix: np.ndarray) -> dict[str, float]:
    """Return `noise`, `sharpness` and `motion`. The last two are NaN for a scan without a scalp.

    Args:
        head: the conformed scan, without bias correction.
        white_points: (3, N) world coordinates in its deep white matter.
        matrix: the affine transform from the template to `head`.
    """
    cubes = _gather_cubes(head, white_points)
    white_intensity = cubes.median()
    measures = {
        "noise": _estimate_noise_sd(cubes / white_intensity),
        "sharpness": math.nan,
        "motion": math.nan,
    }
    directions = _build_ray_directions(head.device)
    profiles = _sample_rays(suppress_background_noise(head), directions, matrix) / white_intensity
    scalp_intensity = profiles[:, round(SCALP_START_MM / STEP_MM) :].nan_to_num().amax(1).median()
    if scalp_intensity > MIN_SCALP_INTENSITY:
        indices = torch.arange(profiles.shape[1], device=head.device)
        threshold = max(SKIN_FRACTION * min(float(scalp_intensity), 1), MIN_SKIN_SDS * measures["noise"])
        skin_indices = ((profiles > threshold) * indices).amax(1)
        measures["sharpness"] = _measure_sharpness(_slice_rays(profiles, skin_indices, EDGE_RANGE_MM))
        measures["motion"] = _measure_ghosts(_slice_rays(profiles, skin_indices, AIR_RANGE_MM), directions)
    return measures


def _gather_cubes(head: Volume, points: Tensor) -> Tensor:
    """Return the (2, 2, 2, N) voxels of `head` around those of the (3, N) `points` that lie within it."""
    corners = apply_affine(np.linalg.inv(head.affine), points).floor().long()
    is_inside = ((corners >= 0) & (corners < corners.new_tensor(head.grid.shape)[:, None] - 1)).all(0)
    i, j, k = (torch.stack([indices, indices + 1]) for indices in corners[:, is_inside])
    return head.data[i[:, None, None], j[:, None], k]


def _estimate_noise_sd(cubes: Tensor) -> float:
    """Return the SD of white noise, from the diagonal Haar coefficients of the flattest `cubes`.

    The gradient and the diagonal coefficient are orthogonal, so the selection does not bias the noise.
    """
    squared_gradients = (
        torch.stack([cubes.diff(dim=axis).sum((0, 1, 2)) for axis in range(3)]).square().sum(0)
    )
    flat_cubes = cubes[..., squared_gradients <= squared_gradients.quantile(FLAT_FRACTION)]
    magnitudes = flat_cubes.diff(dim=0).diff(dim=1).diff(dim=2).abs().flatten().sort().values / math.sqrt(8)
    return float(magnitudes[: int(KEPT_FRACTION * len(magnitudes))].mean()) / TRIMMED_MEAN_PER_SD


def _build_ray_directions(device: torch.device) -> Tensor:
    """Return (3, RAY_COUNT) unit vectors that cover the top of a sphere evenly, on a Fibonacci spiral."""
    elevations = torch.linspace(MIN_RAY_ELEVATION, 1, RAY_COUNT, device=device)
    azimuths = torch.arange(RAY_COUNT, device=device) * math.pi * (3 - math.sqrt(5))
    radii = (1 - elevations**2).clamp(min=0).sqrt()
    return torch.stack([radii * azimuths.cos(), radii * azimuths.sin(), elevations])


def _sample_rays(head: Volume, directions: Tensor, matrix: np.ndarray) -> Tensor:
    """Return the (rays, samples) intensities along the ellipsoid's normals; NaN outside `head`."""
    axes = directions.new_tensor(RAY_AXES_MM)[:, None]
    starts = apply_affine(matrix, directions * axes + directions.new_tensor(RAY_CENTRE_MM)[:, None])
    normals = directions.new_tensor(np.linalg.inv(matrix[:3, :3]).T) @ (directions / axes)
    normals /= normals.square().sum(0).sqrt()
    distances_mm = torch.arange(0, RAY_LENGTH_MM, STEP_MM, device=head.device)
    points = (starts[:, :, None] + normals[:, :, None] * distances_mm)[:, None]
    is_outside = apply_affine(head.grid.to_normalized, points).abs().amax(0) > 1
    return head.sample(points).masked_fill(is_outside, math.nan)[0]


def _slice_rays(profiles: Tensor, skin_indices: Tensor, range_mm: tuple[int, int]) -> Tensor:
    """Return the samples of `profiles` within `range_mm` of `skin_indices`; NaN where a ray has none."""
    first, last = (round(mm / STEP_MM) for mm in range_mm)
    columns = skin_indices[:, None] + torch.arange(first, last + 1, device=profiles.device)
    valid_columns = columns.clamp(0, profiles.shape[1] - 1)
    is_missing = (columns != valid_columns) | (skin_indices == 0)[:, None]
    return profiles.gather(1, valid_columns).masked_fill(is_missing, math.nan)


def _measure_sharpness(edges: Tensor) -> float:
    """Return the median fraction of its height by which the skin's edge falls in its steepest millimetre."""
    edges = edges[edges.isfinite().all(1)]
    if len(edges) < MIN_RAY_COUNT:
        return math.nan
    step_count = round(1 / STEP_MM)
    steepest_falls = (edges[:, :-step_count] - edges[:, step_count:]).amax(1)
    return float((steepest_falls / (edges.amax(1) - edges.amin(1))).median())


def _measure_ghosts(air: Tensor, directions: Tensor) -> float:
    """Return the amplitude by which the `air` along one axis of the head exceeds that along another.

    Ghosts and ringing spread along the phase-encoding axes, whereas the power of noise cancels.
    """
    # Defacing and background masks set the air to zero.
    is_usable = air.isfinite().all(1) & (air[:, -round(2 / STEP_MM) :].amax(1) > 0)
    axes = (directions.abs() * directions.new_tensor(AXIS_WEIGHTS)[:, None]).argmax(0)
    powers_by_axis = [air[is_usable & (axes == axis)].square().mean(1) for axis in range(3)]
    medians = [float(powers.median()) for powers in powers_by_axis if len(powers) >= MIN_RAY_COUNT]
    return math.sqrt(max(medians) - min(medians)) if medians else 0.0
