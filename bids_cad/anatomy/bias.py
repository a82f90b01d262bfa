"""Correction of the bias field: the smooth multiplicative gain of the scanner's coils."""

import numpy as np
import torch
from torch import Tensor

from bids_cad.anatomy.tissue_seeds import VoxelIndices
from bids_cad.imaging.filters import apply_separable
from bids_cad.imaging.volume import Volume

KNOT_SPACING_MM = 45
# The ridge penalty on the field's coefficients, relative to the mean squared error.
RIDGE_PENALTY = 3e-4
MAX_SAMPLES_PER_TISSUE = 12_000
IRLS_ITERATIONS = 6


def correct_bias(head: Volume, mask: Volume, voxels_by_tissue: list[VoxelIndices]) -> Volume:
    """Return `head` divided by the smooth field that makes the intensity of each tissue most uniform.

    The log intensities are fitted by iteratively reweighted least squares (IRLS) with Cauchy weights, so that
    lesions and misregistered voxels have little influence.

    Args:
        head: the scan.
        mask: its brain mask, whose bounding box the knots span.
        voxels_by_tissue: for each tissue, the indices of voxels that contain only that tissue.
    """
    bases = _build_gaussian_bases(mask)
    designs = []
    targets = []
    for tissue_index, voxels in enumerate(voxels_by_tissue):
        sample_indices = [axis[:: len(axis) // MAX_SAMPLES_PER_TISSUE + 1] for axis in voxels]
        field_terms = torch.einsum(
            "ni,nj,nk->nijk", *(basis[indices] for basis, indices in zip(bases, sample_indices, strict=True))
        ).flatten(1)
        tissue_indicators = field_terms.new_zeros(len(field_terms), len(voxels_by_tissue))
        tissue_indicators[:, tissue_index] = 1
        designs.append(torch.cat([tissue_indicators, field_terms], 1))
        targets.append(head.data[tuple(sample_indices)].log())
    single_design = torch.cat(designs)
    design = single_design.double()
    target = torch.cat(targets).double()
    penalty = RIDGE_PENALTY * torch.eye(design.shape[1], device=head.device)
    penalty[: len(voxels_by_tissue)] = 0

    weights = torch.ones_like(target)
    coefficients = target.new_zeros(design.shape[1])
    coefficients[: len(targets)] = torch.stack([values.mean() for values in targets])
    residuals = target - design @ coefficients
    for _ in range(IRLS_ITERATIONS):
        weights /= weights.sum()
        # Each fit is one Newton step. Its Hessian, the main cost, then needs only single precision.
        hessian = ((single_design.T * weights.float()) @ single_design).double() + penalty
        gradient = design.T @ (weights * residuals) - penalty.diagonal() * coefficients
        coefficients += torch.linalg.solve(hessian, gradient)
        residuals = target - design @ coefficients
        tissue_residuals = residuals.split([len(values) for values in targets])
        weights = torch.cat([_compute_cauchy_weights(residual) for residual in tissue_residuals])

    field_coefficients = (
        coefficients[len(voxels_by_tissue) :].float().view([matrix.shape[1] for matrix in bases])
    )
    return head.with_data(apply_separable(-field_coefficients, bases).exp_().mul_(head.data))


def _compute_cauchy_weights(residual: Tensor) -> Tensor:
    scale = (2 * residual.abs().median()).clamp(min=0.01)
    return 1 / (scale**2 + residual**2)


def _build_gaussian_bases(mask: Volume) -> list[Tensor]:
    """Return for each axis a (voxels, knots) matrix of Gaussians that span `mask` and decay outside it."""
    matrices = []
    for size, span, spacing_mm in zip(
        mask.grid.shape, mask.find_bounding_box(), mask.grid.spacing_mm, strict=True
    ):
        knot_spacing_voxels = KNOT_SPACING_MM / spacing_mm
        knot_count = int(np.ceil((span.stop - span.start) / knot_spacing_voxels)) + 1
        knots = (span.start + span.stop - 1) / 2 + (
            torch.arange(knot_count) - (knot_count - 1) / 2
        ) * knot_spacing_voxels
        distance = ((torch.arange(size)[:, None] - knots) / knot_spacing_voxels).clamp(-4, 4)
        matrices.append(torch.exp(-(distance**2)).to(mask.device))
    return matrices
