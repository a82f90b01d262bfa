"""Weighted ridge regressions of many features on covariates and site, with empirical Bayes priors.

Arrays have one column for each feature. A weight is the inverse variance of its cell, or 0 if it is missing.
"""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

# A feature's prior variance is shrunk toward that of all features, which counts as this many effects.
POOLED_DF = 2
# Site effects have a Student t prior, so that one very different scanner is hardly shrunk.
SITE_DF = 4
INTERCEPT_VARIANCE = 1e4
MIN_VARIANCE = 1e-6
MAX_LEVERAGE = 0.9


@dataclass(frozen=True)
class Regression:
    """The posterior of a regression, and the prior variances that it suggests for the next iteration.

    Attributes:
        coefficients: (covariates, features), with the intercept first. `prior_variances` has its shape.
        site_effects: (sites, features). `site_variances` and `site_prior_variances` have its shape.
        site_variances: the variance of each site effect, given the coefficients.
        between_site_variance: for each feature, the variance of the sites' effects.
        fitted: (rows, features).
        held_out: the same, from the fit without that row.
    """

    coefficients: np.ndarray
    site_effects: np.ndarray
    site_variances: np.ndarray
    between_site_variance: np.ndarray
    fitted: np.ndarray
    held_out: np.ndarray
    prior_variances: np.ndarray
    site_prior_variances: np.ndarray


class SiteRidge:
    """Regresses on `design`, whose first column is the intercept, and on the sites `site_codes`.

    `initial_variance` is the prior variance of each effect before any is estimated.
    """

    def __init__(self, design: np.ndarray, site_codes: np.ndarray, initial_variance: float) -> None:
        row_count, width = design.shape
        self._design = design
        self._site_codes = site_codes
        self._initial_variance = initial_variance
        self._products = (design[:, :, None] * design[:, None, :]).reshape(row_count, -1)
        columns = site_codes[:, None] * width + np.arange(width)
        self._site_design = sparse.csr_array(
            (design.ravel(), (np.repeat(np.arange(row_count), width), columns.ravel()))
        )
        self._indicators = self._site_design[:, ::width]

    def fit(self, targets: np.ndarray, weights: np.ndarray, previous: Regression | None = None) -> Regression:
        """Fit `targets` with `weights`, and with the priors that the `previous` iteration estimated."""
        width = self._design.shape[1]
        feature_count = targets.shape[1]
        priors = (
            previous.prior_variances if previous else np.full((width, feature_count), self._initial_variance)
        )
        priors = np.vstack([np.full(feature_count, INTERCEPT_VARIANCE), priors[1:]])
        site_priors = previous.site_prior_variances if previous else self._initial_variance

        # The site effects are eliminated by their Schur complement, so the cost is linear in the sites.
        site_sums = (self._site_design.T @ weights).reshape(-1, width, feature_count)
        site_variances = 1 / (site_sums[:, 0] + 1 / site_priors)
        site_means = site_sums * site_variances[:, None]
        gram = (weights.T @ self._products).reshape(-1, width, width)
        gram -= site_sums.T @ site_means.transpose(2, 0, 1)
        gram[:, range(width), range(width)] += 1 / priors.T
        covariance = np.linalg.inv(gram)
        weighted = weights * targets
        site_totals = self._indicators.T @ weighted
        moments = self._design.T @ weighted - np.einsum("spf,sf->pf", site_means, site_totals)
        coefficients = np.einsum("fpq,qf->pf", covariance, moments)
        site_effects = site_totals * site_variances - np.einsum("spf,pf->sf", site_means, coefficients)
        fitted = self._design @ coefficients + site_effects[self._site_codes]

        projected_means = (covariance @ site_means.T).T
        marginal_variances = site_variances + (site_means * projected_means).sum(1)
        leverages = self._products @ covariance.reshape(feature_count, -1).T
        leverages -= 2 * (self._site_design @ projected_means.reshape(-1, feature_count))
        leverages += marginal_variances[self._site_codes]
        leverages = np.minimum(leverages * weights, MAX_LEVERAGE)

        coefficient_dfs = 1 - np.diagonal(covariance, axis1=1, axis2=2).T / priors
        site_dfs = 1 - marginal_variances / site_priors
        between = _estimate_variances((site_effects**2).sum(0)[None], site_dfs.sum(0)[None])[0]
        return Regression(
            coefficients,
            site_effects,
            site_variances,
            between,
            fitted,
            fitted - leverages / (1 - leverages) * (targets - fitted),
            _estimate_variances(coefficients**2, coefficient_dfs),
            adapt_site_variance(between, site_effects**2 + marginal_variances),
        )


def adapt_site_variance(between_site_variance: np.ndarray, squared_effects: np.ndarray) -> np.ndarray:
    """Return the prior variance of site effects whose expected squares are `squared_effects`."""
    return (SITE_DF * between_site_variance + squared_effects) / (SITE_DF + 1)


def _estimate_variances(squares: np.ndarray, dfs: np.ndarray) -> np.ndarray:
    """MacKay's update of the prior variances: the effects' `squares` over their degrees of freedom `dfs`."""
    dfs = np.maximum(dfs, MIN_VARIANCE)
    pooled = squares.sum(1, keepdims=True) / dfs.sum(1, keepdims=True)
    return np.maximum((squares + POOLED_DF * pooled) / (dfs + POOLED_DF), MIN_VARIANCE)
