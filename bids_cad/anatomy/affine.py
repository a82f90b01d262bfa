"""Affine registration. Every matrix maps fixed world coordinates to moving ones."""

import itertools
from collections.abc import Callable

import numpy as np
import torch
from scipy.optimize import minimize
from scipy.spatial.transform import Rotation
from torch import Tensor

from bids_cad.anatomy.similarity import LocalCorrelation
from bids_cad.imaging.sampling import sample_points
from bids_cad.imaging.volume import Volume

# Each parameter is a displacement in mm at this distance from the centroid, so that all have one scale.
RADIUS_MM = 60
INITIAL_ANGLES_DEG = (-30, 0, 30)


def fit_affine(moving: Volume, fixed: Volume) -> np.ndarray:
    """Return the 4x4 matrix that aligns two skull-stripped images, whose headers need not overlap."""
    matrix = _find_initial_matrix(moving.coarsen(8), fixed.coarsen(8))
    for spacing_mm, max_evaluations in ((8, 30), (4, 15)):
        coarse_fixed = fixed.coarsen(spacing_mm)
        correlation = LocalCorrelation(coarse_fixed, 2 * spacing_mm, 2 * spacing_mm)
        matrix = refine_affine(matrix, moving.coarsen(spacing_mm), coarse_fixed, correlation, max_evaluations)
    return matrix


def refine_affine(
    matrix: np.ndarray,
    moving: Volume,
    fixed: Volume,
    similarity: Callable[[Tensor], Tensor],
    max_evaluations: int,
    mask: Tensor | None = None,
) -> np.ndarray:
    """Return the matrix at a local maximum of the mean similarity, found by L-BFGS-B.

    Args:
        matrix: the initial 4x4 matrix.
        moving: the image to resample.
        fixed: the image that defines the sampling grid.
        similarity: maps the resampled values of `moving` to one or more similarities.
        max_evaluations: the optimizer's `maxfun`.
        mask: a boolean mask on the grid of `fixed`. If it is given, only its N voxels are resampled, and
            `similarity` receives the shape (1, 1, N).
    """
    grid = fixed.grid
    device = fixed.device
    to_basis = np.diag([1 / RADIUS_MM] * 3 + [1])
    to_basis[:3, 3] = -_compute_centroid(fixed) / RADIUS_MM
    basis = torch.cat(
        [grid.build_points(device, to_basis), torch.ones(1, *grid.shape, device=device)]
    ).flatten(1)
    to_moving = np.linalg.inv(moving.affine) @ matrix
    initial_points = grid.build_points(device, to_moving)
    if mask is not None:
        initial_points = initial_points[:, mask][:, None, None]
        basis = basis[:, mask.flatten()]
    linear = torch.as_tensor(to_moving[:3, :3], dtype=torch.float32, device=device)
    update = torch.zeros(3, 4, device=device, requires_grad=True)

    def compute_loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        update.data = torch.as_tensor(parameters.reshape(3, 4), dtype=torch.float32, device=device)
        points = initial_points + (linear @ update @ basis).view(initial_points.shape)
        loss = -100 * similarity(sample_points(moving.data, points, np.eye(4))).mean()
        return loss.item(), torch.autograd.grad(loss, update)[0].double().cpu().numpy().ravel()

    result = minimize(
        compute_loss_and_gradient,
        np.zeros(12),
        jac=True,
        method="L-BFGS-B",
        options={"maxfun": max_evaluations},
    )
    return matrix @ (np.eye(4) + np.vstack([result.x.reshape(3, 4), np.zeros(4)]) @ to_basis)


def _compute_centroid(image: Volume) -> np.ndarray:
    """Return the world coordinates of the centroid, weighted by absolute intensity."""
    weights = image.data.abs()
    centroid = (image.grid.build_points(image.device) * weights).sum((1, 2, 3)) / weights.sum()
    return centroid.double().cpu().numpy()


def _compute_gyration_radius_mm(image: Volume) -> float:
    """Return the root mean square distance from the centroid, weighted by absolute intensity."""
    weights = image.data.abs()
    centroid = torch.as_tensor(_compute_centroid(image), device=image.device).view(3, 1, 1, 1)
    squared_offsets = (image.grid.build_points(image.device) - centroid) ** 2
    return float(((squared_offsets * weights).sum() / weights.sum()).sqrt())


def _find_initial_matrix(moving: Volume, fixed: Volume) -> np.ndarray:
    """Match the centroids and the radii, and search a grid of rotations for the least squared error."""
    fixed_centroid = _compute_centroid(fixed)
    moving_centroid = _compute_centroid(moving)
    scale = _compute_gyration_radius_mm(moving) / _compute_gyration_radius_mm(fixed)

    def build_matrix(angles_deg: tuple[int, ...]) -> np.ndarray:
        matrix = np.eye(4)
        matrix[:3, :3] = scale * Rotation.from_euler("xyz", angles_deg, degrees=True).as_matrix()
        matrix[:3, 3] = moving_centroid - matrix[:3, :3] @ fixed_centroid
        return matrix

    def compute_negative_squared_error(matrix: np.ndarray) -> float:
        warped = moving.sample(fixed.grid.build_points(fixed.device, matrix))
        return -float(((warped - fixed.data) ** 2).sum())

    return max(
        map(build_matrix, itertools.product(INITIAL_ANGLES_DEG, repeat=3)), key=compute_negative_squared_error
    )
