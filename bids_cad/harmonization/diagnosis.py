"""Turn cases into further reference rows for a harmonizer, by subtracting the effect of the diagnosis.

A harmonizer that is fitted on controls alone shares their noise with the classifier. Each site's scores then
shift with its training share of cases, which is lower when a case is held out, and so the cross-validated AUC
is pessimistic. Subtracting the plain estimate of the effect would do the same, so it is shrunk: without a
real effect, the fit hardly depends on the labels.
"""

import numpy as np
import pandas as pd

from bids_cad.design_matrix import DesignMatrix
from bids_cad.harmonization import algebra

# An effect is shrunk to zero below this squared t statistic (the non-negative garrote).
MIN_SQUARED_T = 4
# A diffuse effect shows in no single feature, so each counts as having at least this multiple of their mean.
DIFFUSE_FACTOR = 2
# The diagnosis must have this sum of squares given the confounds: that of 20 balanced participants.
MIN_CONTRAST = 5
TINY = 1e-300


def estimate_diagnosis_effect(
    X: np.ndarray, y: np.ndarray, confounds: pd.DataFrame
) -> tuple[np.ndarray, np.ndarray] | None:
    """Return the effect of `y` on each column of `X`, given `confounds`: plain, and shrunk.

    `y` has the indicator of each class but the controls, or numbers. With several columns, the effects have a
    row for each. It is None if the confounds leave too little of `y`. A missing cell counts as its column's
    mean.
    """
    design = DesignMatrix(confounds)
    sites = design.build_site_indicators(confounds)
    covariates = algebra.center_within_sites(design.build_spline_matrix(confounds), sites)
    solver = algebra.compute_pseudo_inverse(covariates)

    def compute_residuals(values: np.ndarray) -> np.ndarray:
        centred = algebra.center_within_sites(values, sites)
        centred -= covariates.astype(values.dtype) @ (solver.astype(values.dtype) @ centred)
        return centred

    regressors = y.reshape(len(y), -1)
    contrasts = compute_residuals(regressors.astype(X.dtype))
    # A balanced indicator has a variance of 1/4, and numbers count as having the same.
    scales = 1 if y.dtype.kind == "b" else 4 * regressors.var(0)
    is_estimable = algebra.compute_sum_of_squares(contrasts) >= np.maximum(MIN_CONTRAST * scales, TINY)
    if not is_estimable.any():
        return None
    contrasts *= is_estimable
    covariance = np.linalg.pinv(contrasts.T @ contrasts, hermitian=True)
    residuals = compute_residuals(algebra.fill_missing(X - algebra.compute_mean(X)))
    # A constant column must stay exactly constant, whatever the rounding of its mean.
    projections = np.where(np.fmax.reduce(X) > np.fmin.reduce(X), contrasts.T @ residuals, 0)
    effect = covariance @ projections
    explained = (effect * projections).sum(0)
    df = max(len(y) - sites.shape[1] - covariates.shape[1] - int(is_estimable.sum()), 1)
    unexplained = np.maximum(
        algebra.compute_sum_of_squares(residuals) - explained, np.finfo(X.dtype).eps * explained
    )
    variances = np.outer(covariance.diagonal(), unexplained) / df
    squared_t = algebra.divide_where(effect**2, variances, variances > 0, 0)
    diffuse_evidence = np.maximum(DIFFUSE_FACTOR * squared_t.mean(1, keepdims=True), MIN_SQUARED_T)
    shrunk_effect = effect * (1 - MIN_SQUARED_T / np.maximum(squared_t, diffuse_evidence))
    shape = (*y.shape[1:], X.shape[1])
    return effect.reshape(shape), shrunk_effect.reshape(shape)


def compute_target_terms(y: np.ndarray, effect: np.ndarray) -> np.ndarray:
    """Return the (rows, features) terms of the regressors `y`, which have `effect`."""
    return y.reshape(len(y), -1).astype(effect.dtype) @ np.atleast_2d(effect)


def remove_target_effect(
    X: np.ndarray, y: np.ndarray, confounds: pd.DataFrame, is_train: np.ndarray
) -> np.ndarray:
    """Return `X` without the plain effect of the regressors `y`, as estimated from the rows `is_train`.

    `X` is unchanged if `y` varies too little in those rows.
    """
    train_y = y[is_train]
    effects = estimate_diagnosis_effect(X[is_train], train_y, confounds[is_train]) if train_y.any() else None
    return X if effects is None else X - compute_target_terms(y - train_y.mean(0), effects[0])
