"""The normative model of a block of features, which share their empirical Bayes priors.

After a power transform, a feature's location, log scale and skew are each a regression on the covariates and
the site. Each stage is fitted to the leave-one-out residuals of the one before, so the z-scores of new
participants allow for the errors of the fit.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.linalg import orth

from bids_cad.harmonization import algebra
from bids_cad.normative import shapes
from bids_cad.normative.regression import Regression, SiteRidge, adapt_site_variance

# A feature needs this many controls with a value above its floor.
MIN_OBSERVED_COUNT = 8
ITERATIONS = 4
# Prior variances before any is estimated: of locations in residual SDs, log scales and skews.
LOCATION_VARIANCE = 1.0
SCALE_VARIANCE = 0.02
SKEW_VARIANCE = 0.003
# The variance of a new site's location and common log scale, which counts as one more training site.
NEW_SITE_VARIANCES = (0.25, 0.04)
# The mean of |z|, and its squared coefficient of variation, for a standard normal z.
MEAN_ABSOLUTE_Z = np.sqrt(2 / np.pi)
ABSOLUTE_Z_VARIANCE = np.pi / 2 - 1
# Residuals are winsorized here, so that a failed segmentation does not move the norms.
MAX_RESIDUAL_SD = 4
MAX_SKEW_SCORE_Z = 3
# Limits on what the regressions may predict, which matter where they extrapolate.
MAX_LOG_SCALE = 3
MAX_SKEW = 0.5


class SiteTerms(NamedTuple):
    """A site's effect on each feature's parameters, and the variance of the error of its `location`."""

    location: np.ndarray
    log_scale: np.ndarray
    skew: np.ndarray
    variance: np.ndarray


@dataclass(frozen=True)
class NormativeBlock:
    """Each method takes the rows' `design`, whose first column is the intercept, and their `sites`.

    Attributes:
        coefficients: (3, covariates, features), for the location, the log scale and the skew.
        site_terms: the stacked `SiteTerms` of each known site.
        between_site_variances: (3, features): of the location, the log scale that all features share, and
            the rest of the log scale.
        is_modelled: false for a feature with too few distinct values, whose z-scores are NaN.
    """

    floor: shapes.Floor
    power: shapes.PowerTransform
    shape: shapes.SinhArcsinh
    coefficients: np.ndarray
    site_terms: dict[str, np.ndarray]
    between_site_variances: np.ndarray
    is_modelled: np.ndarray

    @classmethod
    def fit(cls, X: np.ndarray, design: np.ndarray, sites: np.ndarray) -> NormativeBlock:
        """Fit to the controls' features `X`, in which NaN is a missing cell."""
        names, codes = np.unique(sites, return_inverse=True)
        floor = shapes.Floor.fit(X)
        X = floor.mask(X)
        is_modelled = algebra.count_observed(X) >= MIN_OBSERVED_COUNT
        is_modelled &= np.fmax.reduce(X, axis=0) > np.fmin.reduce(X, axis=0)
        X[:, ~is_modelled] = np.nan
        basis = orth(np.hstack([design, np.eye(len(names))[codes]]), 1e-9)
        power = shapes.PowerTransform.fit(X, basis if 2 * basis.shape[1] < len(X) else basis[:, :0])
        location, common_scale, scale, residuals = _fit_location_and_scale(power.apply(X), design, codes)
        shape = shapes.SinhArcsinh.fit(residuals)
        skew = _fit_skew(shape.apply(residuals), design, codes)

        log_scales = common_scale.site_effects + scale.site_effects
        terms = np.stack([location.site_effects, log_scales, skew.site_effects, location.site_variances], 1)
        variances = [
            ((len(names) - 1) * fit.between_site_variance + prior) / len(names) * (1 + 1 / len(names))
            for fit, prior in zip((location, common_scale), NEW_SITE_VARIANCES, strict=True)
        ]
        return cls(
            floor,
            power,
            shape,
            np.stack(
                [location.coefficients, common_scale.coefficients + scale.coefficients, skew.coefficients]
            ),
            dict(zip(names.tolist(), terms, strict=True)),
            np.stack(np.broadcast_arrays(*variances, scale.between_site_variance)),
            is_modelled,
        )

    def compute_z_scores(self, X: np.ndarray, design: np.ndarray, sites: np.ndarray) -> np.ndarray:
        """Return the z-scores of `X`. An unknown site has no effect, and widens the distribution."""
        location, scale, skew = self._predict_parameters(design, sites)
        z = shapes.remove_skew(self.shape.apply((self._transform(X) - location) / scale), skew)
        return np.where(self.is_modelled, self.floor.include(X, z), np.nan)

    def compute_values(self, z: np.ndarray, design: np.ndarray, sites: np.ndarray) -> np.ndarray:
        """Return each row's features at its z-score in the column vector `z`."""
        location, scale, skew = self._predict_parameters(design, sites)
        z = self.floor.exclude(z)
        values = self.power.invert(location + scale * self.shape.invert(shapes.add_skew(z, skew)))
        values = np.where(np.isnan(z), self.floor.values, np.maximum(values, self.floor.values))
        return np.where(self.is_modelled, values, np.nan)

    def estimate_site_terms(self, X: np.ndarray, design: np.ndarray) -> np.ndarray:
        """Return the stacked `SiteTerms` of a new site, whose controls have the features `X`."""
        location_prior, common_prior, scale_prior = self.between_site_variances
        location, log_scale, _ = design @ self.coefficients
        residuals = self._transform(X) - location
        is_observed = ~np.isnan(residuals)
        residuals = algebra.fill_missing(residuals)
        site_log_scale = np.zeros(X.shape[1])
        for _ in range(ITERATIONS):
            scale = _compute_scale(log_scale + site_log_scale)
            weights = is_observed / scale**2
            totals = (weights * residuals).sum(0)
            information = np.maximum(weights.sum(0), 1e-9)
            squares = (totals / information) ** 2
            # A scanner that is unlike the training sites in most features is shrunk less in all of them.
            excess = np.average(squares - 1 / information, weights=information)
            precision = information + 1 / adapt_site_variance(np.maximum(location_prior, excess), squares)
            held_out = residuals - (totals - weights * residuals) / (precision - weights)
            z = held_out / np.sqrt(scale**2 + 1 / (precision - weights))
            targets = site_log_scale + _compute_scale_residuals(z)
            row_means, row_weights = _pool_features(targets, is_observed)
            common = (row_weights * row_means).sum() / (row_weights.sum() + 1 / common_prior)
            counts = is_observed.sum(0) + ABSOLUTE_Z_VARIANCE / scale_prior
            site_log_scale = common + (is_observed * (targets - common)).sum(0) / counts
        return np.stack(SiteTerms(totals / precision, site_log_scale, np.zeros_like(totals), 1 / precision))

    def _transform(self, X: np.ndarray) -> np.ndarray:
        return self.power.apply(np.where(self.is_modelled, self.floor.mask(X), np.nan))

    def _predict_parameters(self, design: np.ndarray, sites: np.ndarray) -> tuple[np.ndarray, ...]:
        """Return the location, the predictive scale and the skew of each cell."""
        unknown = np.zeros((len(SiteTerms._fields), len(self.is_modelled)))
        unknown[-1] = self.between_site_variances[0]
        stacked = np.array([self.site_terms.get(site, unknown) for site in sites]).reshape(-1, *unknown.shape)
        terms = SiteTerms(*stacked.swapaxes(0, 1))
        location, log_scale, skew = design @ self.coefficients
        return (
            location + terms.location,
            np.sqrt(_compute_scale(log_scale + terms.log_scale) ** 2 + terms.variance),
            (skew + terms.skew).clip(-MAX_SKEW, MAX_SKEW),
        )


def _fit_location_and_scale(
    values: np.ndarray, design: np.ndarray, site_codes: np.ndarray
) -> tuple[Regression, Regression, Regression, np.ndarray]:
    """Return the regressions of the location, the log scale that all features share, and the rest of it.

    The last result is the leave-one-out residuals of `values`, standardized by their leave-one-out scales.
    """
    is_observed = ~np.isnan(values)
    values = algebra.fill_missing(values)
    location_ridge = SiteRidge(design, site_codes, LOCATION_VARIANCE)
    scale_ridge = SiteRidge(design, site_codes, SCALE_VARIANCE)
    location = common = specific = None
    targets = values
    log_scale = np.zeros_like(values)
    held_out_scale = np.ones_like(values)
    for _ in range(ITERATIONS):
        scale = _compute_scale(log_scale)
        # A row's own residual must not lower its weight, or the site's error would seem smaller than it is.
        weights = is_observed / held_out_scale**2
        location = location_ridge.fit(targets, weights, location)
        site_variances = 1 / (1 / location.site_variances[site_codes] - weights)
        residuals = values - location.held_out
        limit = MAX_RESIDUAL_SD * np.sqrt(scale**2 + site_variances)
        targets = location.held_out + residuals.clip(-limit, limit)

        scale_targets = log_scale + _compute_scale_residuals(MAX_RESIDUAL_SD * residuals / limit)
        feature_means = (is_observed * scale_targets).sum(0) / np.maximum(is_observed.sum(0), 1)
        common = scale_ridge.fit(*_pool_features(scale_targets - feature_means, is_observed), common)
        specific = scale_ridge.fit(scale_targets - common.fitted, is_observed / ABSOLUTE_Z_VARIANCE, specific)
        log_scale = common.fitted + specific.fitted
        held_out_scale = _compute_scale(common.held_out + specific.held_out)
    assert location and common and specific
    standardized = residuals / np.sqrt(held_out_scale**2 + site_variances)
    return location, common, specific, np.where(is_observed, standardized, np.nan)


def _fit_skew(z: np.ndarray, design: np.ndarray, site_codes: np.ndarray) -> Regression:
    """Return the regression of the skew that is left in `z`, by one step of Fisher scoring."""
    scores = shapes.compute_skew_score(z.clip(-MAX_SKEW_SCORE_Z, MAX_SKEW_SCORE_Z))
    information = np.maximum(algebra.compute_mean(scores**2), 0.1)
    targets = algebra.fill_missing(scores - algebra.compute_mean(scores)) / information
    ridge = SiteRidge(design, site_codes, SKEW_VARIANCE)
    weights = ~np.isnan(z) * information
    return ridge.fit(targets, weights, ridge.fit(targets, weights))


def _compute_scale(log_scale: np.ndarray) -> np.ndarray:
    return np.exp(log_scale.clip(-MAX_LOG_SCALE, MAX_LOG_SCALE))


def _compute_scale_residuals(z: np.ndarray) -> np.ndarray:
    """Return the working residuals of a log-linear model of the mean absolute deviation."""
    return np.minimum(np.abs(z), MAX_RESIDUAL_SD) / MEAN_ABSOLUTE_Z - 1


def _pool_features(targets: np.ndarray, is_observed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's mean of `targets`, and its weight, as column vectors.

    Features are correlated, so the weight comes from the spread of the means, and not from their count.
    """
    counts = is_observed.sum(1, keepdims=True)
    means = (is_observed * targets).sum(1, keepdims=True) / np.maximum(counts, 1)
    squares = ((means - means.mean()) ** 2).sum() + ABSOLUTE_Z_VARIANCE / max(np.sqrt(counts.max()), 1)
    return means, (counts > 0) * len(means) / squares
