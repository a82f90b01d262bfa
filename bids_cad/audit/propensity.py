"""The propensity to be a case given the confounds, and the weights that balance the two classes."""

from typing import Self

import numpy as np
import pandas as pd
from scipy.linalg import solve
from scipy.special import expit, log_expit

from bids_cad.audit.matrices import Matrix, compute_gram_matrix, scale_rows, stack_columns
from bids_cad.audit.terms import PENALTY, ConfoundTerms
from bids_cad.design_matrix import get_site_names
from bids_cad.splitting import encode_groups, has_relatives

# The intercept's, which keeps the Hessian positive definite.
MIN_PENALTY = 1e-8
# The fit ends when a step would lower the mean loss by less than this.
NEWTON_TOLERANCE = 1e-9


class PropensityModel:
    """Logistic regression on the `ConfoundTerms`.

    Attributes:
        propensities_: the fitted probability of each training row.
    """

    def fit(self, confounds: pd.DataFrame, labels: np.ndarray, groups: np.ndarray | None = None) -> Self:
        """Fit `labels` on `confounds`. The tests for further terms count each of `groups` as a cluster."""
        self.terms_ = ConfoundTerms(confounds)
        columns = self.terms_.build_matrix(confounds)
        self.coef_ = fit_logistic(columns, labels)
        p = self.propensities_ = _predict_logistic(columns, self.coef_)
        size = compute_effective_size(np.abs(labels - p), labels, groups)
        clusters = _encode_clusters(labels, groups)
        if added := self.terms_.select_candidates(
            confounds, columns, labels - p, p * (1 - p), clusters, size
        ):
            columns = stack_columns([columns, *added])
            self.coef_ = fit_logistic(columns, labels)
            self.propensities_ = _predict_logistic(columns, self.coef_)
        return self

    def predict(self, confounds: pd.DataFrame) -> np.ndarray:
        """Return the probability of being a case for each row of `confounds`."""
        return _predict_logistic(self.terms_.build_matrix(confounds), self.coef_)


def fit_logistic(columns: Matrix, labels: np.ndarray) -> np.ndarray:
    """Return the intercept and the penalized coefficients of `labels` on `columns`."""
    design = stack_columns([np.ones((len(labels), 1)), columns])
    return solve_logistic(design, labels, np.r_[MIN_PENALTY, np.full(columns.shape[1], PENALTY)])


def solve_logistic(
    design: Matrix,
    labels: np.ndarray,
    penalties: np.ndarray,
    weights: np.ndarray | float = 1,
    offsets: np.ndarray | float = 0,
) -> np.ndarray:
    """Return the coefficients of `labels` on `design`, with an L2 penalty for each, by Newton's method.

    `weights` and `offsets`, which add to the log odds, are those of the rows. Every training set of every
    repeat needs a fit, and scikit-learn's overhead is several times its cost.
    """
    signs = np.where(labels, 1, -1)

    def compute_loss(coef: np.ndarray) -> float:
        return penalties @ coef**2 / 2 - (weights * log_expit(signs * (offsets + design @ coef))).sum()

    coef = np.zeros(design.shape[1])
    while True:
        p = expit(offsets + design @ coef)
        gradient = design.T @ (weights * (p - labels)) + penalties * coef
        hessian = compute_gram_matrix(scale_rows(design, np.sqrt(weights * p * (1 - p))))
        step = solve(hessian + np.diag(penalties), gradient, assume_a="pos")
        if gradient @ step < NEWTON_TOLERANCE * len(labels):
            return coef - step
        loss = compute_loss(coef)
        while compute_loss(coef - step) > loss:
            step /= 2
        coef -= step


def _predict_logistic(columns: Matrix, coef: np.ndarray) -> np.ndarray:
    return expit(coef[0] + columns @ coef[1:])


def _encode_clusters(labels: np.ndarray, groups: np.ndarray | None) -> np.ndarray:
    """Return an integer for each row that is shared by the members of one of `groups` with equal `labels`."""
    return encode_groups(2 * encode_groups(groups, len(labels)) + labels, len(labels))


def is_in_mixed_site(labels: np.ndarray, confounds: pd.DataFrame) -> np.ndarray:
    """Return which rows are from a site that has both cases and controls."""
    sites = get_site_names(confounds)
    return np.isin(sites, np.intersect1d(sites[labels], sites[~labels]))


def compute_overlap_weights(
    labels: np.ndarray, confounds: pd.DataFrame, groups: np.ndarray | None = None
) -> np.ndarray:
    """Return each row's probability of the other class (Li et al. 2018); zero at a site with one class."""
    weights = np.zeros(len(labels))
    is_mixed = is_in_mixed_site(labels, confounds)
    if is_mixed.any():
        model = PropensityModel().fit(
            confounds[is_mixed], labels[is_mixed], encode_groups(groups, len(labels))[is_mixed]
        )
        weights[is_mixed] = np.abs(labels[is_mixed] - model.propensities_)
    return weights


def compute_effective_size(
    weights: np.ndarray, labels: np.ndarray | None = None, groups: np.ndarray | None = None
) -> float:
    """Return the size of a balanced, unconfounded study with as much information as `weights` have.

    With `labels` and `groups`, it is divided by Kish's design effect for perfectly correlated relatives of
    one class: a pair of cases counts as one participant, and a case with a related control as two.
    """
    size = float(2 * weights.sum())
    if labels is None or not size or not has_relatives(groups):
        return size
    cluster_weights = np.bincount(_encode_clusters(labels, groups), weights)
    return size * float(weights @ weights / (cluster_weights @ cluster_weights))
