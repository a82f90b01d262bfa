"""Local normalized cross-correlation, which is invariant to smooth changes of brightness and contrast."""

import torch
from torch import Tensor

from bids_cad.imaging.filters import SeparableFilter
from bids_cad.imaging.volume import Volume, build_smoothing_matrices

# Added to local variances, so that flat regions do not contribute. Tissue has an intensity near 1.
VARIANCE_FLOOR = 1e-4


def normalize_intensity(image: Volume) -> Volume:
    """Return `image` scaled so that the mean absolute value of its non-zero voxels is 1."""
    return image.with_data(image.data / (image.data.abs().sum() / image.data.count_nonzero()))


class LocalCorrelation:
    """The correlation with `fixed` in Gaussian windows of standard deviation `sigma_mm`.

    The windows overlap widely, so their centres are `window_spacing_mm` apart. This costs a fraction of
    filtering at every voxel, and the gradient remains exact.
    """

    def __init__(self, fixed: Volume, sigma_mm: float, window_spacing_mm: float) -> None:
        self.fixed = fixed.data
        self.window_grid = fixed.grid.with_spacing(window_spacing_mm)
        matrices = build_smoothing_matrices(self.window_grid, fixed.grid, sigma_mm, fixed.device)
        self._compute_local_mean = SeparableFilter(matrices)
        self._apply_adjoint = SeparableFilter([matrix.T.contiguous() for matrix in matrices])
        self._fixed_mean = self._compute_local_mean(self.fixed)
        self._fixed_variance = self._compute_local_mean(self.fixed**2) - self._fixed_mean**2 + VARIANCE_FLOOR

    def _compute_moments(self, warped: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the local mean and variance of `warped`, and its local covariance with `fixed`."""
        mean = self._compute_local_mean(warped)
        variance = self._compute_local_mean(warped * warped) - mean**2 + VARIANCE_FLOOR
        return mean, variance, self._compute_local_mean(warped * self.fixed) - mean * self._fixed_mean

    def __call__(self, warped: Tensor) -> Tensor:
        """Return the correlation in each window. `warped` is the moving image on the grid of `fixed`."""
        _, variance, covariance = self._compute_moments(warped)
        return covariance * torch.rsqrt(variance * self._fixed_variance)

    def compute_gradient(self, warped: Tensor) -> Tensor:
        """Return the gradient with respect to `warped` of half the sum of squared positive correlations."""
        mean, variance, covariance = self._compute_moments(warped)
        covariance.clamp_(min=0)
        fixed_coefficient = covariance / (variance * self._fixed_variance)
        warped_coefficient = covariance.mul_(fixed_coefficient).div_(variance).neg_()
        offset = mean.mul_(warped_coefficient).addcmul_(fixed_coefficient, self._fixed_mean).neg_()
        result = self._apply_adjoint(offset)
        result.addcmul_(self._apply_adjoint(fixed_coefficient), self.fixed)
        return result.addcmul_(self._apply_adjoint(warped_coefficient), warped)
