"""The default method: every estimate that few controls would make noisy is shrunk by empirical Bayes.

An unshrunk site estimate adds its error to every row of that site, and so creates a site effect.
"""

import numpy as np
import pandas as pd
from scipy.optimize import minimize

from bids_cad.design_matrix import DesignMatrix
from bids_cad.harmonization import algebra
from bids_cad.harmonization.base import Harmonizer, Terms
from bids_cad.harmonization.site_means import SiteMeans

# The priors are shared by all features, so they are estimated from a sample of this many.
PRIOR_FEATURES = 2000
LOG_VARIANCE_BOUNDS = (-12, 12)
# A feature such as the fifth ventricle is zero in most rows. Adjusting it would turn each zero into a
# record of site and age, so a feature with more than this fraction at its minimum is not adjusted.
MAX_FRACTION_AT_MINIMUM = 0.4
# Dividing by a scale near zero would create outliers.
SCALE_BOUNDS = (0.25, 4)


class Shrink(Harmonizer):
    """A random-effects model of each feature, with a smooth curve for each continuous confound.

    Each confound's slope and the nonlinear terms have a prior variance, relative to a feature's residual
    variance. These are fitted to all features at once by restricted maximum likelihood, so a real
    effect is almost fully removed, and a spurious one is not adjusted. A site's location is its mean
    residual, and its scale its mean absolute deviation; `SiteMeans` shrinks both.
    """

    def _build_covariates(self, confounds: pd.DataFrame) -> np.ndarray:
        return self.design_.build_spline_matrix(confounds)

    def _fit_covariates(self, centred: np.ndarray, sites: np.ndarray, covariates: np.ndarray) -> np.ndarray:
        self.is_adjusted_ = ~has_spike_at_minimum(centred)
        centred[:, ~self.is_adjusted_] = 0
        informative = np.flatnonzero(self.is_adjusted_)
        sample = centred[:, informative[:: len(informative) // PRIOR_FEATURES + 1]]
        self.prior_variances_ = estimate_prior_variances(
            algebra.fill_missing(sample).astype(float), _build_centred_design(sites, covariates), self.design_
        )
        return super()._fit_covariates(centred, sites, covariates)

    def _estimate_slopes(self, centred: np.ndarray, sites: np.ndarray, covariates: np.ndarray) -> np.ndarray:
        columns = _build_centred_design(sites, covariates)
        effects = np.linalg.solve(columns.T @ columns + np.diag(1 / self.prior_variances_), columns.T)
        return effects[sites.shape[1] :].astype(centred.dtype) @ centred

    def _fit_sites(self, residuals: dict[str, np.ndarray]) -> dict[str, Terms]:
        self.locations_ = SiteMeans(residuals, self.tolerance_)
        # A site of one participant has no estimate of scale.
        deviations = {
            site: _compute_absolute_deviations(values)
            for site, values in residuals.items()
            if len(values) > 1
        }
        self.spreads_ = None
        scales = {}
        self.spread_ = np.zeros_like(self.tolerance_)
        if deviations:
            self.spread_ = algebra.compute_mean(np.vstack(list(deviations.values())))
            # Centred, so that a site which lacks a feature gets the pooled value.
            for values in deviations.values():
                values -= self.spread_
            self.spreads_ = SiteMeans(deviations, self.tolerance_, ddof=1)
            scales = dict(
                zip(deviations, self._compute_scales(self.spreads_.compute_shrunk_means()), strict=True)
            )
        offsets = zip(residuals, self.locations_.compute_shrunk_means(), strict=True)
        return {site: (offset, scales.get(site, np.ones(1, offset.dtype))) for site, offset in offsets}

    def remove_sites(self, sites: list[str]) -> None:
        """Delete the parameters and the stored means of `sites`."""
        super().remove_sites(sites)
        for means in filter(None, (self.locations_, self.spreads_)):
            means.remove_sites(sites)

    def _estimate_site_terms(self, residuals: np.ndarray) -> Terms:
        offset = self.locations_.estimate_new_site(residuals) * self.is_adjusted_
        if self.spreads_ is None or len(residuals) < 2:
            return offset, np.ones(1, offset.dtype)
        deviations = _compute_absolute_deviations(residuals - algebra.compute_mean(residuals)) - self.spread_
        return offset, self._compute_scales(self.spreads_.estimate_new_site(deviations))

    def _compute_scales(self, excess: np.ndarray) -> np.ndarray:
        assert self.spreads_
        return np.clip(
            1 + algebra.divide_where(excess, self.spread_, self.spreads_.is_varying, 0), *SCALE_BOUNDS
        )


def has_spike_at_minimum(values: np.ndarray) -> np.ndarray:
    """Return which columns of `values` equal their minimum too often to be adjusted."""
    minimum_counts = (values == np.fmin.reduce(values)).sum(0)
    return minimum_counts > np.maximum(MAX_FRACTION_AT_MINIMUM * algebra.count_observed(values), 2)


def _compute_absolute_deviations(deviations: np.ndarray) -> np.ndarray:
    """Return |`deviations`|, in place, corrected for the bias of centring on the sample mean."""
    counts = algebra.count_observed(deviations)
    deviations *= np.where(counts > 1, np.sqrt(counts / np.maximum(counts - 1, 1)), np.nan).astype(
        deviations.dtype
    )
    return np.abs(deviations, out=deviations)


def _build_centred_design(sites: np.ndarray, covariates: np.ndarray) -> np.ndarray:
    columns = np.hstack([sites, covariates])
    return columns - columns.mean(0)


def estimate_prior_variances(centred: np.ndarray, columns: np.ndarray, design: DesignMatrix) -> np.ndarray:
    """Return the prior variance of each of `columns`, relative to that of the residuals of `centred`.

    `columns` are the centred site indicators and spline matrix of `design`. Feature scales are profiled out.
    """
    widths = [len(design.site_levels), *design.term_widths]
    groups = np.repeat(np.arange(len(widths) + 1), [*widths, columns.shape[1] - sum(widths)])
    norms = np.linalg.norm(centred, axis=0)
    if not norms.any():
        return np.ones(len(groups))
    df = len(centred) - 1
    gram = columns.T @ columns
    projections = columns.T @ (centred[:, norms > 0] / norms[norms > 0])

    def compute_deviance_and_gradient(log_variances: np.ndarray) -> tuple[float, np.ndarray]:
        variances = np.exp(log_variances[groups])
        covariance = np.linalg.inv(gram + np.diag(1 / variances))
        effects = covariance @ projections
        unexplained = np.maximum(1 - (projections * effects).sum(0), 1e-12)
        deviance = (
            df * np.log(unexplained).mean() - np.linalg.slogdet(covariance)[1] + log_variances[groups].sum()
        )
        expected_squares = np.diag(covariance) + df * (effects**2 / unexplained).mean(1)
        return deviance, np.bincount(groups, 1 - expected_squares / variances)

    start = np.full(groups.max() + 1, -2.0)
    bounds = [LOG_VARIANCE_BOUNDS] * len(start)
    options = {"ftol": 1e-13, "gtol": 1e-7}
    solution = minimize(
        compute_deviance_and_gradient, start, jac=True, method="L-BFGS-B", bounds=bounds, options=options
    )
    return np.exp(solution.x[groups])
