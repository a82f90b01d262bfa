"""Monotone maps that make each feature's distribution normal. Arrays have one column for each feature."""

from dataclasses import dataclass

import numpy as np
from scipy.special import boxcox, inv_boxcox, log_ndtr, ndtr, ndtri, ndtri_exp

from bids_cad.harmonization import algebra

POWERS = (1.0, 0.5, 0.0)
# The gain in log likelihood for which a feature is transformed.
MIN_LIKELIHOOD_GAIN = 1.5
# A value of zero or less, in a feature that was positive in all controls, counts as this share of its mean.
MIN_RELATIVE_VALUE = 1e-3
# A minimum that this share of the controls have, and at least this many, is a point mass.
MIN_FLOOR_SHARE = 0.05
MIN_FLOOR_COUNT = 3
# Normal priors of the sinh-arcsinh parameters: the centre, log width, skew and log tail exponent.
SHAPE_PRIOR_SDS = np.array([0.2, 0.2, 0.15, 0.2])
SHAPE_ITERATIONS = 7
MAX_SHAPE_STEP = 0.3
# The mean of sqrt(1 + z^2) for a standard normal z.
MEAN_HYPOTENUSE = 1.3545


@dataclass(frozen=True)
class Floor:
    """A point mass of `shares` at `values`, such as a lesion volume of zero. Most features have none."""

    values: np.ndarray
    shares: np.ndarray

    @classmethod
    def fit(cls, X: np.ndarray) -> Floor:
        """Find the columns of `X` whose minimum is a point mass."""
        minima = np.fmin.reduce(X, axis=0)
        counts = (minima == X).sum(0)
        shares = counts / (algebra.count_observed(X) + 1)
        has_floor = (counts >= MIN_FLOOR_COUNT) & (shares >= MIN_FLOOR_SHARE)
        return cls(np.where(has_floor, minima, -np.inf), np.where(has_floor, shares, 0))

    def mask(self, X: np.ndarray) -> np.ndarray:
        """Return `X` with NaN in the cells at the floor."""
        return np.where(self.values < X, X, np.nan)

    def include(self, X: np.ndarray, z: np.ndarray) -> np.ndarray:
        """Return the z-scores of `X` among all controls, from `z` among those above the floor."""
        columns = self.shares > 0
        shares = self.shares[columns]
        above = -ndtri_exp(np.log1p(-shares) + log_ndtr(-z[:, columns]))
        z = z.copy()
        z[:, columns] = np.where(X[:, columns] <= self.values[columns], ndtri(shares / 2), above)
        return z

    def exclude(self, z: np.ndarray) -> np.ndarray:
        """Invert `include`. The result is NaN for a z-score that falls in the point mass."""
        return ndtri((ndtr(z) - self.shares) / (1 - self.shares))


@dataclass(frozen=True)
class PowerTransform:
    """The Box-Cox transform with `powers` of the features over `units`, less `means` and over `sds`."""

    powers: np.ndarray
    units: np.ndarray
    means: np.ndarray
    sds: np.ndarray

    @classmethod
    def fit(cls, X: np.ndarray, basis: np.ndarray) -> PowerTransform:
        """Choose each positive column's power by the profile likelihood of its regression on `basis`.

        `basis` is orthonormal. The residuals get unit variance.
        """
        is_positive = ~(X <= 0).any(0)
        units = np.exp(algebra.compute_mean(np.log(np.where(is_positive, X, 1))))
        counts = np.maximum(algebra.count_observed(X), 1)
        candidates = []
        for power in POWERS:
            values = _apply_power(X / units, np.where(is_positive, power, 1))
            means = algebra.compute_mean(values)
            centered = algebra.fill_missing(values - means)
            total = algebra.compute_sum_of_squares(centered)
            residual = np.maximum(total - algebra.compute_sum_of_squares(basis.T @ centered), 1e-3 * total)
            candidates.append([means, np.sqrt(residual / counts) + np.finfo(float).tiny])
        all_means, all_sds = np.swapaxes(candidates, 0, 1)
        log_likelihoods = -counts * np.log(all_sds)
        log_likelihoods[0] += MIN_LIKELIHOOD_GAIN
        best = log_likelihoods.argmax(0), np.arange(X.shape[1])
        return cls(np.take(POWERS, best[0]), units, all_means[best], all_sds[best])

    def apply(self, X: np.ndarray) -> np.ndarray:
        """Return the transformed `X`."""
        return (_apply_power(X / self.units, self.powers) - self.means) / self.sds

    def invert(self, values: np.ndarray) -> np.ndarray:
        """Return the features whose transform is `values`."""
        values = values * self.sds + self.means
        relative = np.nan_to_num(inv_boxcox(values, self.powers))
        return self.units * np.where(self.powers == 1, values + 1, relative)


def _apply_power(values: np.ndarray, powers: np.ndarray) -> np.ndarray:
    result = values - 1
    columns = powers != 1
    result[:, columns] = boxcox(np.maximum(values[:, columns], MIN_RELATIVE_VALUE), powers[columns])
    return result


@dataclass(frozen=True)
class SinhArcsinh:
    """The distribution of Jones and Pewsey 2009. The rows of `parameters` are those of `SHAPE_PRIOR_SDS`."""

    parameters: np.ndarray

    @classmethod
    def fit(cls, residuals: np.ndarray) -> SinhArcsinh:
        """Fit to standardized `residuals` by penalized maximum likelihood, with Fisher scoring."""
        is_observed = ~np.isnan(residuals.T)
        values = algebra.fill_missing(residuals.T)
        parameters = np.zeros((len(values), len(SHAPE_PRIOR_SDS)))
        precisions = SHAPE_PRIOR_SDS**-2
        for _ in range(SHAPE_ITERATIONS):
            centre, log_width, skew, log_tail = parameters.T[:, :, None]
            tail = np.exp(log_tail)
            # The width is divided by the tail exponent, which makes the two nearly orthogonal.
            gain = np.exp(-log_width) / tail
            u = (values - centre) * gain
            hypotenuse = np.sqrt(1 + u * u)
            stretched = tail * np.arcsinh(u)
            z = np.sinh(stretched - skew)
            cosh = np.sqrt(1 + z * z)
            by_argument = z / cosh - z * cosh
            by_u = (by_argument * tail - u / hypotenuse) / hypotenuse
            by_width = -1 - by_u * u
            scores = np.stack(
                [-by_u * gain, by_width, -by_argument, 1 + by_argument * stretched + by_width], axis=1
            )
            scores *= is_observed[:, None]
            # One gross outlier would dominate the scores' outer product, and stall the iteration.
            information = scores @ scores.clip(-5, 5).mT + np.diag(precisions)
            gradient = scores.sum(2) - precisions * parameters
            steps = np.linalg.solve(information, gradient[:, :, None])[:, :, 0]
            parameters += steps / np.maximum(np.abs(steps).max(1, keepdims=True) / MAX_SHAPE_STEP, 1)
        return cls(parameters.T)

    def apply(self, residuals: np.ndarray) -> np.ndarray:
        """Return the z-scores of `residuals`."""
        centre, log_width, skew, log_tail = self.parameters
        return np.sinh(
            np.exp(log_tail) * np.arcsinh((residuals - centre) / np.exp(log_width + log_tail)) - skew
        )

    def invert(self, z: np.ndarray) -> np.ndarray:
        """Return the residuals whose z-scores are `z`."""
        centre, log_width, skew, log_tail = self.parameters
        return centre + np.exp(log_width + log_tail) * np.sinh((np.arcsinh(z) + skew) / np.exp(log_tail))


def add_skew(z: np.ndarray, skew: np.ndarray) -> np.ndarray:
    """Return the standard normal `z` with the sinh-arcsinh `skew`, and still with mean 0 and variance 1."""
    mean, sd = _compute_skewed_moments(skew)
    return (np.sinh(np.arcsinh(z) + skew) - mean) / sd


def remove_skew(values: np.ndarray, skew: np.ndarray) -> np.ndarray:
    """Invert `add_skew`."""
    mean, sd = _compute_skewed_moments(skew)
    return np.sinh(np.arcsinh(values * sd + mean) - skew)


def compute_skew_score(z: np.ndarray) -> np.ndarray:
    """Return the derivative of the log likelihood of `z` by the skew of `add_skew`, at no skew."""
    hypotenuse = np.sqrt(1 + z * z)
    return z * (hypotenuse - MEAN_HYPOTENUSE - 1 / hypotenuse)


def _compute_skewed_moments(skew: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    sinh = np.sinh(skew)
    return MEAN_HYPOTENUSE * sinh, np.sqrt(1 + (3 - MEAN_HYPOTENUSE**2) * sinh**2)
