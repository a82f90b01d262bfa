"""Suppress the background noise of MP2RAGE images, which are ratios and take any value in air and bone."""

import torch
from torch import Tensor

from bids_cad.imaging.filters import apply_separable
from bids_cad.imaging.volume import Volume, build_smoothing_matrices

# An absolute difference between adjacent voxels, relative to the intensity range. Its mean is 1/3 in
# uniform noise.
NOISE_DIFFERENCE_THRESHOLD = 0.15
# In other T1-weighted images, only a few percent of the differences exceed twice that threshold.
MIN_NOISY_FRACTION = 0.12


def suppress_background_noise(head: Volume) -> Volume:
    """Return `head` with the noise in air and bone set to zero, or `head` itself if it has no such noise."""
    sampled_rows = head.data[::8, ::8]
    threshold = NOISE_DIFFERENCE_THRESHOLD * sampled_rows.quantile(0.995)
    if (sampled_rows.diff().abs() > 2 * threshold).float().mean() < MIN_NOISY_FRACTION:
        return head
    smoothing_matrices = build_smoothing_matrices(head.grid, head.grid, head.grid.spacing_mm, head.device)

    def compute_roughness(axis: int) -> Tensor:
        return apply_separable((head.data - head.data.roll(1, axis)).abs_(), smoothing_matrices)

    # A tissue boundary is smooth along at least one axis, whereas noise is rough along all three.
    min_roughness = torch.stack([compute_roughness(axis) for axis in range(3)]).amin(0)
    return head.with_data(head.data * (min_roughness < threshold))
