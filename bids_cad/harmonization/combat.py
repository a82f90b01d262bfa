"""ComBat (Johnson et al. 2007; Fortin et al. 2018), and its two best-known extensions."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from bids_cad.design_matrix import DesignMatrix
from bids_cad.disk_array import split_rows
from bids_cad.errors import BadDataError, UsageError
from bids_cad.harmonization import algebra
from bids_cad.harmonization.base import Harmonizer, Terms
from bids_cad.harmonization.glm import MIN_SIZE_FOR_SCALE

# The stopping rule of the reference, in R, so that the two stop at the same step.
TOLERANCE = 1e-4
MAX_STEPS = 500
# The sites of a narrow table are estimated together, in blocks of about this many values.
BLOCK_VALUE_COUNT = 2**14
MIN_VARIANCE_SPREAD = 1e-12
# As many as neuroHarmonize's spline has.
GAM_DF = 9
GAM_PENALTIES = np.geomspace(1e-4, 1e5, 28)
COVBAT_VARIANCE = 0.95


class ComBat(Harmonizer):
    """Each site's mean and variance are shrunk toward what that site shows in the other features.

    Args:
        keep_covariates: remove site alone, as the reference does, and leave the other confounds' effects in.
        empirical_bayes: if false, each feature's estimates are used as they are.
        mean_only: leave the sites' variances alone.
        reference_site: move the others to this site, and not to the pooled mean and variance.
    """

    def __init__(
        self,
        *,
        keep_covariates: bool = False,
        empirical_bayes: bool = True,
        mean_only: bool = False,
        reference_site: object = None,
    ) -> None:
        self.keep_covariates = keep_covariates
        self.empirical_bayes = empirical_bayes
        self.mean_only = mean_only
        self.reference_site = reference_site

    def _check_parameters(self) -> None:
        for name in ("keep_covariates", "empirical_bayes", "mean_only"):
            value = getattr(self, name)
            if not np.isscalar(value) or value not in (False, True):
                raise UsageError(f"{name} must be True or False; got {value!r}.")

    def _build_design(self, confounds: pd.DataFrame) -> DesignMatrix:
        return DesignMatrix(confounds, age_df=1, other_df=1)

    def _fit_sites(self, residuals: dict[str, np.ndarray]) -> dict[str, Terms]:
        reference = str(self.reference_site)
        if self.reference_site is not None:
            if reference not in residuals:
                raise BadDataError(f"reference_site must be one of {list(residuals)}; got {reference!r}.")
            centre = algebra.compute_mean(residuals[reference])
            self.mean_ += centre
            for values in residuals.values():
                values -= centre
        moments = {site: _compute_moments(values) for site, values in residuals.items()}
        site_moments = list(moments.values())
        self.sd_ = _compute_pooled_sd(site_moments if self.reference_site is None else [moments[reference]])
        blocks = split_rows(len(moments), BLOCK_VALUE_COUNT // len(self.sd_) + 1)
        site_terms = [terms for block in blocks for terms in self._estimate_terms(site_moments[block])]
        terms = dict(zip(moments, site_terms, strict=True))
        return terms | ({} if self.reference_site is None else {reference: ()})

    def _estimate_site_terms(self, residuals: np.ndarray) -> Terms:
        return self._estimate_terms([_compute_moments(residuals)])[0]

    def _estimate_terms(self, site_moments: list[_Moments]) -> list[Terms]:
        """Return the offset and the scale of each site in `site_moments`. The sites are independent."""
        offsets, squares, counts = map(np.array, zip(*site_moments, strict=True))
        scales = np.ones_like(offsets)
        is_varying = (self.sd_ > self.tolerance_) & (counts > 0)
        if not self.mean_only:
            sds = np.sqrt(squares / np.maximum(counts - 1, 1))
            np.divide(sds, self.sd_, out=scales, where=is_varying & (sds > self.tolerance_))
        if self.empirical_bayes:
            is_shrunk = is_varying & (is_varying.sum(1, keepdims=True) > 1)
            sd = np.where(self.sd_ > self.tolerance_, self.sd_, 1).astype(float)
            means, variances = _estimate_posterior(
                offsets / sd, squares / sd**2, counts * is_shrunk, self.mean_only
            )
            np.multiply(means, sd, out=offsets, where=is_shrunk)
            np.sqrt(variances, out=scales, where=is_shrunk)
        return list(zip(offsets, scales, strict=True))


class _Moments(NamedTuple):
    """Each feature's mean, sum of squared deviations and number of observed cells, in one site."""

    means: np.ndarray
    squares: np.ndarray
    counts: np.ndarray


def _compute_moments(values: np.ndarray) -> _Moments:
    means = algebra.compute_mean(values)
    return _Moments(means, algebra.compute_sum_of_squares(values - means), algebra.count_observed(values))


def _compute_pooled_sd(sites: list[_Moments]) -> np.ndarray:
    counts = np.maximum(sum(site.counts for site in sites), 1)
    return np.sqrt(sum(site.squares for site in sites) / counts).astype(sites[0].means.dtype)


def _estimate_prior(values: np.ndarray, is_used: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and the variance of the cells `is_used` in each row of `values`, as columns."""
    count = is_used.sum(1, keepdims=True)
    mean = (values * is_used).sum(1, keepdims=True) / np.maximum(count, 1)
    return mean, ((values - mean) ** 2 * is_used).sum(1, keepdims=True) / np.maximum(count - 1, 1)


def _estimate_posterior(
    means: np.ndarray, squares: np.ndarray, counts: np.ndarray, mean_only: bool
) -> np.ndarray:
    """Return the posterior means and variances of standardized features (Johnson et al. 2007, 3.1).

    The arguments have shape (sites, features). A cell whose count is 0 is left out.
    """
    is_used = counts > 0
    prior_mean, prior_variance = _estimate_prior(means, is_used)
    variances = squares / np.maximum(counts - 1, 1)
    mean_variance, spread = _estimate_prior(variances, counts > 1)
    has_scale = (spread >= MIN_VARIANCE_SPREAD) & (not mean_only)
    # The inverse gamma prior of the variances, by its moments.
    shape = 2 + mean_variance**2 / np.maximum(spread, MIN_VARIANCE_SPREAD)
    rate = mean_variance * (shape - 1)
    weights = counts * prior_variance + np.finfo(float).tiny
    denominators = counts / 2 + shape - 1
    # Without a scale, the reference weighs the data as one participant, whatever the site's size.
    shrunk_means = (prior_variance * means + prior_mean) / (prior_variance + 1)
    estimates = np.where(has_scale, [means, variances], [shrunk_means, np.ones_like(means)])
    is_active = has_scale
    for _ in range(MAX_STEPS):
        if not is_active.any():
            break
        mean = (weights * means + estimates[1] * prior_mean) / (weights + estimates[1])
        variance = (rate + (squares + counts * (means - mean) ** 2) / 2) / denominators
        updated = np.array([mean, variance])
        # As in the reference, the change is relative to the signed value, so a negative mean never counts.
        has_changed = (np.abs(updated - estimates) > TOLERANCE * estimates) & (estimates > 0) & is_used
        np.copyto(estimates, updated, where=is_active)
        is_active = is_active & has_changed.any((0, 2))[:, None]
    return estimates


class ComBatGam(ComBat):
    """ComBat with a smoothing spline in age (Pomponio et al. 2020).

    Each feature's smoothness is chosen by generalized cross-validation. One change of basis makes the penalty
    diagonal, so that all features and all penalties are a few matrix products.
    """

    def _build_design(self, confounds: pd.DataFrame) -> DesignMatrix:
        return DesignMatrix(confounds, age_df=GAM_DF, other_df=1)

    def _build_covariates(self, confounds: pd.DataFrame) -> np.ndarray:
        return self.design_.build_spline_matrix(confounds)

    def _estimate_slopes(self, centred: np.ndarray, sites: np.ndarray, covariates: np.ndarray) -> np.ndarray:
        roughness_transform = self.design_.compute_roughness_transform()
        linear_terms, nonlinear_terms = np.hsplit(
            algebra.center_within_sites(covariates, sites), [covariates.shape[1] - len(roughness_transform)]
        )
        linear_solver = algebra.compute_pseudo_inverse(linear_terms)
        left, singular_values, right = np.linalg.svd(
            (nonlinear_terms - linear_terms @ (linear_solver @ nonlinear_terms)) @ roughness_transform,
            full_matrices=False,
        )
        values = algebra.center_within_sites(centred, sites)
        linear_coef = linear_solver @ values
        projections = left.T @ values
        unexplained = algebra.compute_sum_of_squares(values) - (
            linear_coef * (linear_terms.T @ linear_terms @ linear_coef)
        ).sum(0)

        shrinkage = singular_values**2 / (singular_values**2 + GAM_PENALTIES[:, None])
        df = len(values) - sites.any(0).sum() - np.linalg.matrix_rank(linear_terms, 1e-8) - shrinkage.sum(1)
        gcv_errors = (unexplained - (shrinkage * (2 - shrinkage)) @ projections**2) / np.maximum(df, 1)[
            :, None
        ] ** 2
        # An interpolating spline has no residual degrees of freedom.
        gcv_errors[:-1][df[:-1] < 2] = np.inf
        penalty = GAM_PENALTIES[gcv_errors.argmin(0)]
        nonlinear_coef = (
            roughness_transform
            @ right.T
            @ (projections * singular_values[:, None] / (singular_values[:, None] ** 2 + penalty))
        )
        return np.vstack([linear_coef - linear_solver @ nonlinear_terms @ nonlinear_coef, nonlinear_coef])


class CovBat(ComBat):
    """ComBat, then the same mean and variance in every site for the leading principal components.

    After Chen et al. 2022. The components hold 95% of the variance of the standardized residuals.
    """

    def _fit_sites(self, residuals: dict[str, np.ndarray]) -> dict[str, Terms]:
        terms = super()._fit_sites(residuals)
        self.inverse_scale_ = algebra.divide_where(
            np.ones_like(self.sd_), self.sd_, self.sd_ > self.tolerance_, 0
        )
        sites = {site: self._standardize(values, terms[site]) for site, values in residuals.items()}
        squares, axes = algebra.compute_principal_axes(np.vstack(list(sites.values())), len(self.sd_))
        self.components_ = axes[: np.searchsorted(np.cumsum(squares), COVBAT_VARIANCE * squares.sum()) + 1]
        scores = {site: values @ self.components_.T for site, values in sites.items()}
        pool = scores.values() if self.reference_site is None else [scores[str(self.reference_site)]]
        self.score_sd_ = _compute_pooled_sd(list(map(_compute_moments, pool)))
        return {
            site: terms[site] and terms[site] + self._estimate_score_terms(scores[site]) for site in terms
        }

    def _estimate_site_terms(self, residuals: np.ndarray) -> Terms:
        terms = super()._estimate_site_terms(residuals)
        return terms + self._estimate_score_terms(self._standardize(residuals, terms) @ self.components_.T)

    def _estimate_score_terms(self, scores: np.ndarray) -> Terms:
        mean = scores.mean(0)
        if len(scores) < MIN_SIZE_FOR_SCALE:
            return mean, np.ones_like(mean)
        sd = scores.std(0, ddof=1)
        return mean, algebra.divide_where(sd, self.score_sd_, np.minimum(sd, self.score_sd_) > 1e-3, 1)

    def _standardize(self, residuals: np.ndarray, terms: Terms) -> np.ndarray:
        """Apply ComBat to `residuals` in place, and return them divided by the pooled SD."""
        return (
            algebra.fill_missing(super()._remove_site_effect(residuals, terms) if terms else residuals)
            * self.inverse_scale_
        )

    def _remove_site_effect(self, residuals: np.ndarray, terms: Terms) -> np.ndarray:
        scores = self._standardize(residuals, terms) @ self.components_.T
        residuals += ((scores - terms[2]) / terms[3] - scores) @ self.components_ * self.sd_
        return residuals
