"""Four ridge regressions on the labels, each for another shape of effect. They expect standardized features.

Each has a closed form and no hyperparameter to tune, and stores coefficients but no training row.
"""

import numpy as np
from scipy.linalg import solve

from bids_cad.classifiers.tables import BinaryClassifier

# One outlying measurement must not dominate a least-squares fit, or a score.
LIMIT_SD = 3
# Penalties are multiples of the mean eigenvalue of the rows' linear kernel, so they suit any table size.
PENALTY = 4
FOCAL_PENALTY = 0.4
# The centres of the additive model's two sigmoid basis functions, in standard deviations.
BASIS_CENTRES_SD = (-0.8, 0.8)
TINY = 1e-12


class Ridge(BinaryClassifier):
    """Ridge regression on all features alike. It suits an effect that is spread over many of them."""

    def _fit(self, features: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> None:
        self._fit_values(features, 2.0 * labels - 1, weights)

    def _fit_values(self, features: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> None:
        basis = self.build_basis(features)
        shares = weights / weights.sum()
        means = shares @ basis
        roots = np.sqrt(shares)
        design = (basis - means) * roots[:, None]
        coefficients = self._solve(design, (targets - shares @ targets) * roots, weights.sum())
        # Unscaled scores are largest in the folds whose test rows disagree with their training rows, and
        # pooling them would make the AUC pessimistic. So the training scores get unit variance.
        scale = 1 / max(np.linalg.norm(design @ coefficients), TINY)
        self.coef_ = scale * coefficients
        self.intercept_ = -means @ self.coef_

    def _score(self, features: np.ndarray) -> np.ndarray:
        return self.build_basis(features) @ self.coef_ + self.intercept_

    def build_basis(self, features: np.ndarray) -> np.ndarray:
        """Return the columns that `coef_` multiplies: the clipped `features`."""
        return features.clip(-LIMIT_SD, LIMIT_SD, dtype=float)

    def _solve(self, design: np.ndarray, targets: np.ndarray, row_count: float) -> np.ndarray:
        """Return the coefficients. The rows of `design` and `targets` are centred, and scaled by weight."""
        return _solve_ridge(design, targets, row_count)

    @property
    def feature_importances_(self) -> np.ndarray:
        """Each feature's squared coefficient."""
        return self.coef_**2


class AdaptiveRidge(Ridge):
    """Ridge regression in which a feature's prior variance is its squared correlation with the label."""

    def _solve(self, design: np.ndarray, targets: np.ndarray, row_count: float) -> np.ndarray:
        scales = np.abs(targets @ design) / np.maximum(np.linalg.norm(design, axis=0), TINY)
        scales /= max(scales.max(), TINY)
        return scales * _solve_ridge(design * scales, targets, row_count)


class AdditiveRidge(Ridge):
    """Kernel ridge regression with an additive kernel: a smooth curve for each feature, of any direction."""

    def build_basis(self, features: np.ndarray) -> np.ndarray:
        """Return each basis function of all `features`, one after the other."""
        clipped = super().build_basis(features)
        return np.hstack([np.tanh(clipped - centre) for centre in BASIS_CENTRES_SD])

    @property
    def feature_importances_(self) -> np.ndarray:
        """The sum of each feature's squared coefficients."""
        return (self.coef_**2).reshape(len(BASIS_CENTRES_SD), -1).sum(0)


class FocalRidge(Ridge):
    """A linear discriminant for a few features that differ from what the other features predict for them.

    Each feature's shift is estimated given all the others, and is weighted by its absolute z statistic.
    """

    def _solve(self, design: np.ndarray, targets: np.ndarray, row_count: float) -> np.ndarray:
        penalty = _scale_penalty(FOCAL_PENALTY, design, row_count)
        is_wide = design.shape[1] > len(design)
        variances, vectors = np.linalg.eigh(design @ design.T if is_wide else design.T @ design)
        variances = variances.clip(0)
        # The covariance is `loadings @ loadings.T`, so the Woodbury identity gives its regularized inverse.
        loadings = design.T @ vectors if is_wide else vectors * np.sqrt(variances)
        inverses = 1 / (variances + penalty)

        def multiply_by_precision(vector: np.ndarray) -> np.ndarray:
            return (vector - loadings @ (inverses * (vector @ loadings))) / penalty

        coefficients = multiply_by_precision(targets @ design)
        precision_diagonal = (1 - loadings**2 @ inverses) / penalty
        z = np.abs(coefficients) / np.sqrt(np.maximum(loadings**2 @ inverses**2, TINY))
        return multiply_by_precision(coefficients / precision_diagonal * z)


def _scale_penalty(penalty: float, design: np.ndarray, row_count: float) -> float:
    return max(penalty * np.einsum("ij,ij->", design, design) / row_count, TINY)


def _solve_ridge(design: np.ndarray, targets: np.ndarray, row_count: float) -> np.ndarray:
    """Solve in the dual if `design` has more columns than rows, and otherwise in the primal."""
    is_wide = design.shape[1] > len(design)
    gram = design @ design.T if is_wide else design.T @ design
    gram[np.diag_indices_from(gram)] += _scale_penalty(PENALTY, design, row_count)
    solution = solve(gram, targets if is_wide else targets @ design, assume_a="pos", check_finite=False)
    return solution @ design if is_wide else solution
