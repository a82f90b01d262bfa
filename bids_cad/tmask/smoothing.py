"""The smoothing before a t-test: SciPy's Gaussian filter, which nilearn uses, as matrix products."""

import numpy as np
import torch
from scipy.ndimage import find_objects, gaussian_filter1d
from torch import Tensor

from bids_cad.imaging.filters import FWHM_PER_SIGMA, apply_separable

FWHM_MM = 6.0


class Smoother:
    """Smooths images on the grid of the 3D boolean `mask`. Only the mask's bounding box is computed."""

    def __init__(
        self, mask: np.ndarray, spacing_mm: np.ndarray, fwhm_mm: float = FWHM_MM, device: str = "cpu"
    ) -> None:
        box = find_objects(mask.view(np.uint8))[0]
        self.device = device
        self.voxel_indices = (
            None if mask[box].all() else torch.as_tensor(np.flatnonzero(mask[box]), device=device)
        )
        sigmas = np.maximum(fwhm_mm / FWHM_PER_SIGMA / spacing_mm, 1e-3)
        self.matrices = [
            torch.as_tensor(
                gaussian_filter1d(np.eye(size, dtype=np.float32), sigma, axis=0)[rows], device=device
            )
            for size, sigma, rows in zip(mask.shape, sigmas, box, strict=True)
        ]

    def __call__(self, image: np.ndarray | Tensor) -> Tensor:
        """Return the smoothed voxels of `image` in the mask, in C order. Non-finite values count as 0."""
        values = torch.as_tensor(image, device=self.device)
        # On the CPU, the test is several times as fast as the copy. On a GPU it would synchronize.
        if not (values.is_cpu and values.sum().isfinite()):
            values = values.nan_to_num(0, 0, 0)
        values = apply_separable(values, self.matrices)
        return values.flatten() if self.voxel_indices is None else values.take(self.voxel_indices)
