"""Estimation and reduction of a scan's noise, ahead of the tissue classification."""

import numpy as np
import torch

from bids_cad.anatomy.tissue_seeds import VoxelIndices
from bids_cad.imaging.filters import apply_separable
from bids_cad.imaging.volume import Volume, build_smoothing_matrices

SD_PER_MAD = 1.4826
# Interpolation correlates the noise of adjacent voxels, so voxels are compared at this distance.
NOISE_LAG_MM = 2
DIFFUSION_ITERATIONS = 3
DIFFUSION_RATE = 0.2
# Finer scans are blurred to about the sharpness of this voxel size, so that they have its partial volumes.
REFERENCE_SPACING_MM = 1.5
SIGMA_PER_SPACING = 0.45
# Diffusion blurs faint edges too, by a variance in squared voxels of about this multiple of the noise.
DIFFUSION_VARIANCE_PER_NOISE = 2


def estimate_noise_std(image: Volume, voxels: VoxelIndices) -> float:
    """Return the standard deviation of the noise of `image` at `voxels`, which lie in a uniform tissue.

    It is the median absolute second difference along the three axes, which a smooth gradient does not change.
    """
    residuals = image.data[voxels].clone()
    for axis, (size, spacing_mm) in enumerate(zip(image.grid.shape, image.grid.spacing_mm, strict=True)):
        lag = max(round(NOISE_LAG_MM / spacing_mm), 1)
        for offset in (-lag, lag):
            neighbours = list(voxels)
            neighbours[axis] = (voxels[axis] + offset).clamp(0, size - 1)
            residuals -= image.data[tuple(neighbours)] / 6
    # A voxel minus the mean of six others has 7/6 of the noise variance.
    return SD_PER_MAD * (6 / 7) ** 0.5 * float(residuals.abs().median())


def reduce_noise(image: Volume, noise_std: float) -> Volume:
    """Return `image`, whose white matter is 1, denoised and no sharper than `REFERENCE_SPACING_MM` voxels.

    Anisotropic diffusion (Perona and Malik 1990) averages neighbours that differ by about `noise_std` or
    less, and so preserves edges. It conserves the sum of the intensities.
    """
    values = image.data.clone()
    variance = values.new_tensor(max(noise_std, 1e-6) ** 2)
    for _ in range(DIFFUSION_ITERATIONS):
        for axis, size in enumerate(values.shape):
            flux = values.diff(dim=axis)
            flux /= torch.addcmul(variance, flux, flux).div_(variance)
            values.narrow(axis, 0, size - 1).add_(flux, alpha=DIFFUSION_RATE)
            values.narrow(axis, 1, size - 1).sub_(flux, alpha=DIFFUSION_RATE)
    grid = image.grid
    missing_variance_mm2 = SIGMA_PER_SPACING**2 * (REFERENCE_SPACING_MM**2 - grid.spacing_mm**2)
    missing_variance_mm2 -= DIFFUSION_VARIANCE_PER_NOISE * noise_std * grid.spacing_mm**2
    sigma_mm = np.sqrt(np.maximum(missing_variance_mm2, 0))
    return image.with_data(
        apply_separable(values, build_smoothing_matrices(grid, grid, sigma_mm, image.device))
    )
