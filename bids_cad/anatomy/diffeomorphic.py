"""Diffeomorphic registration: greedy gradient ascent on the local correlation, by composing smooth steps.

The images are compared at resolutions down to 1 mm, but the displacement field is defined on a control grid
of 1.5 mm or more. This reduces the main cost of a step, resampling the field, and the stored field is exactly
the fitted one.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from bids_cad.anatomy.affine import fit_affine
from bids_cad.anatomy.similarity import LocalCorrelation, normalize_intensity
from bids_cad.anatomy.transform import Transform, compute_dot_product, compute_min_jacobian
from bids_cad.imaging.filters import SeparableFilter, apply_separable, compute_central_difference
from bids_cad.imaging.sampling import apply_affine, sample_points
from bids_cad.imaging.volume import Volume, build_interpolation_matrices, build_smoothing_matrices


@dataclass(frozen=True)
class PyramidLevel:
    """The parameters of one resolution level of the registration."""

    image_spacing_mm: float
    control_spacing_mm: float
    iterations: int
    window_sigma_mm: float
    step_sigma_mm: float
    """Smoothing of each step (fluid regularization)."""
    field_sigma_mm: float
    """Smoothing of the whole field after each step (elastic regularization)."""
    step_mm: float


# The columns are the fields of PyramidLevel, in order.
LEVELS = (
    PyramidLevel(4, 6, 50, 4, 5, 6, 0.7),
    PyramidLevel(2, 3, 30, 3, 2.5, 2.2, 0.45),
    PyramidLevel(1.5, 2, 12, 1.5, 1.6, 1.05, 0.35),
    PyramidLevel(1, 1.5, 8, 1.2, 1.0, 0.85, 0.35),
)
# The template is an average, so a scan is smoothed to match its sharpness.
MOVING_SIGMA_MM = 0.6
MOMENTUM = 0.75
# A force above this multiple of the root mean square force gives approximately a full step.
SATURATION_RMS_MULTIPLE = 2
MARGIN_MM = 4
MIN_JACOBIAN = 0.02


def fit_transform(moving: Volume, fixed: Volume) -> Transform:
    """Register `moving` to `fixed`, with an affine and then a diffeomorphic stage.

    Both are skull-stripped images with a zero background.
    """
    moving = normalize_intensity(moving.crop(moving.find_bounding_box(MARGIN_MM)))
    moving = moving.smooth(MOVING_SIGMA_MM)
    fixed = normalize_intensity(fixed.crop(fixed.find_bounding_box(MARGIN_MM)))
    matrix = fit_affine(moving, fixed)
    field = Volume(torch.zeros(3, 3, 3, 3, device=fixed.device), fixed.grid.with_spacing(np.inf).affine)
    for level in LEVELS:
        field = _refine_field(
            field,
            matrix,
            moving.coarsen(level.image_spacing_mm),
            fixed.coarsen(level.image_spacing_mm),
            level,
        )
    return Transform(matrix, remove_folds(_taper_field(field)))


def _refine_field(
    field: Volume, matrix: np.ndarray, moving: Volume, fixed: Volume, level: PyramidLevel
) -> Volume:
    """Return the displacement `field` after the iterations of `level`, on that level's control grid."""
    device = fixed.device
    image_grid = fixed.grid
    control_grid = fixed.grid.with_spacing(level.control_spacing_mm)
    correlation = LocalCorrelation(fixed, level.window_sigma_mm, 2 * level.image_spacing_mm)
    upsample = SeparableFilter(build_interpolation_matrices(image_grid, control_grid, device))
    smooth_step = SeparableFilter(
        build_smoothing_matrices(control_grid, image_grid, level.step_sigma_mm, device)
    )
    smooth_field = SeparableFilter(
        build_smoothing_matrices(control_grid, control_grid, level.field_sigma_mm, device)
    )
    # This matrix converts differences along the voxel axes to a gradient in world coordinates.
    to_world = np.eye(4)
    to_world[:3, :3] = np.linalg.inv(image_grid.affine[:3, :3]).T
    # Border padding of this image equals zero padding of `moving`, and costs less.
    padded = moving.pad(1)
    to_moving = np.linalg.inv(padded.affine) @ matrix
    to_control = np.linalg.inv(control_grid.affine)

    control_points = control_grid.build_points(device)
    displacement = apply_separable(field.data, build_interpolation_matrices(control_grid, field.grid, device))
    velocity = torch.zeros_like(displacement)
    for _ in range(level.iterations):
        voxels = apply_affine(to_moving, control_points + displacement)
        warped = sample_points(padded.data, upsample(voxels), np.eye(4), padding="border")
        gradient = correlation.compute_gradient(warped)
        forces = [smooth_step(compute_central_difference(warped, axis).mul_(gradient)) for axis in range(3)]
        force = apply_affine(to_world, torch.stack(forces))
        velocity.mul_(MOMENTUM).addcmul_(force, _compute_saturating_scale(force))
        points = torch.add(control_points, velocity, alpha=level.step_mm)
        displacement = sample_points(displacement, points, to_control, padding="border")
        displacement = smooth_field(displacement.add_(velocity, alpha=level.step_mm))
    return Volume(displacement, control_grid.affine)


def _compute_saturating_scale(force: Tensor) -> Tensor:
    """Return the factor that brings each vector to a norm below 1.

    A few strong edges then do not determine the step size.
    """
    squared_norm = compute_dot_product(force, force)
    floor = SATURATION_RMS_MULTIPLE**2 * squared_norm.mean() + torch.finfo(force.dtype).tiny
    return squared_norm.add_(floor).rsqrt_()


def _taper_field(field: Volume, padding_voxels: int = 6) -> Volume:
    """Pad `field` with a linear ramp to zero, since readers assume that it is zero outside its grid."""
    padded = field.pad(padding_voxels, "replicate")
    for axis, size in enumerate(padded.grid.shape):
        index = torch.arange(size, device=field.device)
        ramp = (torch.minimum(index, size - 1 - index) / padding_voxels).clamp(max=1)
        padded.data.mul_(ramp.view(-1, *[1] * (2 - axis)))
    return padded


def remove_folds(field: Volume, max_iterations: int = 50) -> Volume:
    """Return a copy of the displacement `field`, smoothed around the cells that fold or nearly fold.

    Smoothing repeats until no Jacobian determinant is below `MIN_JACOBIAN`, at most `max_iterations` times.
    """
    field = field.with_data(field.data.clone())
    box = tuple(slice(0, size) for size in field.grid.shape)
    for _ in range(max_iterations):
        cropped_field = field.crop(box)
        points = cropped_field.with_data(
            cropped_field.grid.build_points(cropped_field.device) + cropped_field.data
        )
        is_near_folding = compute_min_jacobian(points) < MIN_JACOBIAN
        if not is_near_folding.any():
            break
        cell_mm = float(cropped_field.grid.spacing_mm.max())
        neighbourhood = cropped_field.with_data(functional.pad(is_near_folding, (0, 1) * 3)).smooth(cell_mm)
        field.data[:, box[0], box[1], box[2]] = cropped_field.data.lerp(
            cropped_field.smooth(cell_mm / 2).data, (neighbourhood.data * 30).clamp(max=1)
        )
        inner_box = neighbourhood.find_bounding_box(cell_mm)
        box = tuple(
            slice(outer_span.start + span.start, outer_span.start + span.stop)
            for outer_span, span in zip(box, inner_box, strict=True)
        )
    return field
