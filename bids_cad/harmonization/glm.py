"""The adjustments of Touvron et al. 2019, section 3."""

import numpy as np

from bids_cad.harmonization import algebra
from bids_cad.harmonization.base import Harmonizer, Terms

# With fewer rows, a site's estimated scale is near zero too often to divide by.
MIN_SIZE_FOR_SCALE = 4


class Glm(Harmonizer):
    """S2: site and the other confounds are regressed out of each feature, by least squares."""

    def _estimate_site_terms(self, residuals: np.ndarray) -> Terms:
        return algebra.compute_mean(residuals), np.ones(1, residuals.dtype)


class GlmMad(Harmonizer):
    """S3: S2, then every site is given the same median and median absolute deviation (MAD)."""

    def _fit_sites(self, residuals: dict[str, np.ndarray]) -> dict[str, Terms]:
        deviations = [np.abs(values - algebra.compute_median(values)) for values in residuals.values()]
        self.mad_ = algebra.compute_median(np.vstack(deviations))
        return super()._fit_sites(residuals)

    def _estimate_site_terms(self, residuals: np.ndarray) -> Terms:
        median = algebra.compute_median(residuals)
        mad = algebra.compute_median(np.abs(residuals - median))
        has_scale = (algebra.count_observed(residuals) >= MIN_SIZE_FOR_SCALE) & (
            np.minimum(mad, self.mad_) > self.tolerance_
        )
        return median, algebra.divide_where(mad, self.mad_, has_scale, 1)
