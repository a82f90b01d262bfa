"""Empirical Bayes for the sites' means of many correlated features.

A site's observed mean is its true one, plus noise with the features' covariance over the site's size. The
table of sites by features is rotated so that its cells are independent: its columns to the features'
principal axes, and its rows to those along which the sites differ. Each cell then keeps the share of its
variance that is not noise. So a pattern that several sites or features show is removed nearly whole, and
what one small site shows in one feature is left alone.
"""

import numpy as np
from scipy.optimize import minimize

from bids_cad.harmonization import algebra

# The axes that are kept hold at most this many numbers. The rest share one variance.
MAX_AXIS_ELEMENTS = 2_000_000
# So many features are the voxels of one chunk among many, and each chunk keeps only a few axes.
MIN_VOXEL_COUNT = 10_000
VOXEL_AXES = 8


class SiteMeans:
    """Each site's feature means, and the pooled within-site covariance by which they are shrunk."""

    def __init__(self, values_by_site: dict[str, np.ndarray], tolerance: np.ndarray, ddof: int = 0) -> None:
        """Estimate the means and the covariance. The arrays in `values_by_site` are centred in place.

        `ddof` is subtracted from each site's sample size. Features whose standard deviation is at most
        `tolerance` are treated as constant.
        """
        self.names = list(values_by_site)
        sites = list(values_by_site.values())
        self.means = np.array(list(map(algebra.compute_mean, sites)))
        self.ddof = ddof
        self.sizes = np.array(list(map(len, sites))) - ddof
        for values, mean in zip(sites, self.means, strict=True):
            values -= mean
        deviations = np.vstack(sites)
        df = max(int(self.sizes.sum()) - len(sites), 1)
        feature_df = sum(np.maximum(algebra.count_observed(values) - ddof - 1, 0) for values in sites)
        sd = np.sqrt(algebra.compute_sum_of_squares(deviations) / np.maximum(feature_df, 1)).astype(
            deviations.dtype
        )
        self.is_varying = (sd > tolerance) & (feature_df > 0)
        self.sd = sd[self.is_varying]
        deviations = algebra.fill_missing(
            deviations if self.is_varying.all() else deviations[:, self.is_varying]
        )
        deviations /= self.sd
        feature_count = len(self.sd)
        max_axis_count = (
            VOXEL_AXES if feature_count >= MIN_VOXEL_COUNT else MAX_AXIS_ELEMENTS // (feature_count + 1)
        )
        squares, self.axes = algebra.compute_principal_axes(deviations, max_axis_count)
        self.dimensions = np.r_[np.ones(len(self.axes)), feature_count - len(self.axes)]
        self.variances = _estimate_axis_variances(squares, self.dimensions, df)

    def compute_shrunk_means(self) -> np.ndarray:
        """Return the posterior mean of each site, with shape (sites, features)."""
        return self._shrink(self.means, self.sizes)

    def remove_sites(self, sites: list[str]) -> None:
        """Delete the means of `sites`."""
        kept = [index for index, name in enumerate(self.names) if name not in sites]
        self.names, self.means, self.sizes = [self.names[i] for i in kept], self.means[kept], self.sizes[kept]

    def estimate_new_site(self, values: np.ndarray) -> np.ndarray:
        """Return the posterior mean of a new site whose rows are `values`."""
        sizes = np.r_[self.sizes, len(values) - self.ddof]
        return self._shrink(np.vstack([self.means, algebra.compute_mean(values)]), sizes)[-1]

    def _shrink(self, means: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """A feature that does not vary within sites has no noise, and keeps its means."""
        if len(sizes) < 2 or not self.is_varying.any():
            return means
        roots = np.sqrt(sizes)
        result = means.copy()
        centre = sizes @ means[:, self.is_varying] / sizes.sum()
        # Orthonormal contrasts between the sites, each with the noise of one participant.
        contrasts = np.linalg.qr(roots[:, None], "complete")[0][:, 1:].T
        table = (contrasts * roots) @ ((means[:, self.is_varying] - centre) / self.sd)
        projections = table @ self.axes.T
        remainder = table - projections @ self.axes

        spread = (
            projections / self.variances[:-1] @ projections.T + remainder @ remainder.T / self.variances[-1]
        )
        strengths, rotation = np.linalg.eigh(spread / len(self.sd))
        projections = rotation.T @ projections
        remainder = rotation.T @ remainder
        # Those of pure noise have a mean of 1, and this standard deviation. That much is not removed.
        noise_sd = np.sqrt(len(sizes) / len(self.sd))
        signal_variances = np.maximum(_shrink_eigenvalues(strengths, len(self.sd))[0] - 1 - noise_sd, 0)
        squares = np.c_[projections**2, (remainder**2).sum(1)] / self.variances
        kept = _estimate_signal_fractions(squares, signal_variances, self.variances, self.dimensions)
        table = (projections * kept[:, :-1]) @ self.axes + remainder * kept[:, -1:]
        result[:, self.is_varying] = centre + (contrasts / roots).T @ rotation @ table * self.sd
        return result


def _shrink_eigenvalues(eigenvalues: np.ndarray, sample_count: int) -> tuple[np.ndarray, float]:
    """Return `eigenvalues` shrunk toward their mean, and the shrinkage (Chen et al. 2010, equation 23)."""
    dimension = len(eigenvalues)
    total = eigenvalues.sum()
    squares = eigenvalues @ eigenvalues
    spread = (sample_count + 1 - 2 / dimension) * (squares - total**2 / dimension)
    shrinkage = (
        min(((1 - 2 / dimension) * squares + total**2) / spread, 1) if dimension > 1 and spread > 0 else 1
    )
    return (1 - shrinkage) * eigenvalues + shrinkage * total / dimension, shrinkage


def _estimate_axis_variances(squares: np.ndarray, dimensions: np.ndarray, df: int) -> np.ndarray:
    """Return the variance of standardized features along each retained axis, then along any other."""
    feature_count = int(dimensions.sum())
    kept = len(dimensions) - 1
    if not kept:
        return np.ones(1)
    eigenvalues_observed = (
        np.r_[squares, np.zeros(feature_count - len(squares))] * feature_count / squares.sum()
    )
    variances, shrinkage = _shrink_eigenvalues(eigenvalues_observed, df)
    variances[kept:] = remainder = variances[kept:].mean() if feature_count > kept else 1
    # The axes were fitted to the rows, so the rows' variance underestimates that of a site's mean.
    # This is the leave-one-out variance, by Sherman and Morrison's formula.
    leverage = (1 - shrinkage) * (eigenvalues_observed / variances)[:kept].sum() / df
    return (
        np.r_[variances[:kept], remainder]
        * (eigenvalues_observed / variances).mean()
        / max(1 - leverage, 1e-6)
    )


def _estimate_signal_fractions(
    squares: np.ndarray, signal_variances: np.ndarray, variances: np.ndarray, dimensions: np.ndarray
) -> np.ndarray:
    """Return the fraction of each cell's variance that is a true site effect.

    Site effects have one component that is independent across features, and one with the within-site
    covariance. Their weights are fitted by maximum likelihood.
    """
    components = signal_variances[:, None] * np.stack([1 / variances, np.ones_like(variances)])[:, None]

    def compute_deviance_and_gradient(log_weights: np.ndarray) -> tuple[float, np.ndarray]:
        total = 1 + np.tensordot(np.exp(log_weights), components, 1)
        slope = (dimensions - squares / total) / total
        return (dimensions * np.log(total) + squares / total).sum(), np.exp(log_weights) * (
            components * slope
        ).sum((1, 2))

    solution = minimize(
        compute_deviance_and_gradient, [-1.0, -1.0], jac=True, method="L-BFGS-B", bounds=[(-8, 1)] * 2
    )
    return 1 - 1 / (1 + np.tensordot(np.exp(solution.x), components, 1))
