"""The shared model: a feature is its mean, plus covariate effects, plus a residual that depends on site."""

from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted, validate_data

from bids_cad.design_matrix import (
    SITE,
    DesignMatrix,
    check_confounds,
    get_site_names,
    group_rows_by_site,
    is_continuous,
    validate_features,
)
from bids_cad.errors import BadDataError
from bids_cad.harmonization import algebra

Terms = tuple[np.ndarray, ...]
"""The parameters of one site: each feature's offset and scale, and anything that a method adds."""


class Harmonizer(BaseEstimator):
    """Fit on controls, then transform any rows. Features keep their unit and their mean.

    Each row is transformed alone. Missing cells are left out of the fit, and are returned as the mean.

    Attributes:
        mean_: (features,)
        coef_: (covariates, features), the effect of each column of `_build_covariates`.
        sites_: the terms of each site, by name.
    """

    keep_covariates = False

    def fit(self, X: ArrayLike, confounds: pd.DataFrame | None = None) -> Self:
        """Estimate the effects of `confounds` on `X`, (controls, features). Rows are matched by position."""
        confounds = self._require_data_frame(confounds)
        self._check_parameters()
        values = self._validate_features(X, reset=True)
        check_confounds(confounds, len(values))
        self.confound_names_ = list(confounds)
        self.design_ = self._build_design(confounds)
        self.is_unobserved_ = algebra.count_observed(values) == 0
        # Shifted by one of its values first, so that a constant feature is centred to exactly zero.
        origin = np.nan_to_num(np.fmax.reduce(values))
        residuals = values - origin
        shift = algebra.compute_mean(residuals)
        residuals -= shift
        self.mean_ = origin + shift
        # A spread below this is the rounding error of a feature that the confounds explain in full.
        self.tolerance_ = np.sqrt(
            np.finfo(values.dtype).eps * algebra.compute_sum_of_squares(residuals) / len(values)
        )

        covariates = self._build_covariates(confounds)
        self.coef_ = self._fit_covariates(
            residuals, self.design_.build_site_indicators(confounds), covariates
        )
        residuals -= covariates.astype(values.dtype) @ self.coef_
        residuals_by_site = {site: residuals[rows] for site, rows in group_rows_by_site(confounds).items()}
        del residuals
        self.sites_ = self._fit_sites(residuals_by_site)
        if len(residuals_by_site) == 1:
            self.sites_ = dict.fromkeys(residuals_by_site, ())
        return self

    def calibrate(self, X: ArrayLike, confounds: pd.DataFrame) -> Self:
        """Estimate the terms of the unseen sites in `confounds` from their controls `X`, and nothing else."""
        residuals, _ = self._compute_residuals(X, confounds)
        for site, rows in group_rows_by_site(self._select_sites(confounds)).items():
            if site not in self.sites_:
                self.sites_[site] = self._estimate_site_terms(residuals[rows])
        return self

    def remove_sites(self, sites: list[str]) -> None:
        """Delete the parameters of `sites`, which are then unseen."""
        self.sites_ = {site: terms for site, terms in self.sites_.items() if site not in sites}

    def unseen(self, confounds: pd.DataFrame) -> np.ndarray:
        """Return which rows are from a site that was neither fitted nor calibrated, and has no site term."""
        self.check_confounds(confounds)
        return ~np.isin(get_site_names(self._select_sites(confounds)), list(self.sites_))

    def transform(self, X: ArrayLike, confounds: pd.DataFrame | None = None) -> Any:
        """Return `X` without the effects of `confounds`, as a data frame if `X` is one."""
        confounds = self._require_data_frame(confounds)
        result, covariates = self._compute_residuals(X, confounds)
        for site, rows in group_rows_by_site(self._select_sites(confounds)).items():
            if terms := self.sites_.get(site):
                result[rows] = self._remove_site_effect(result[rows], terms)
        result = algebra.fill_missing(result)
        if self.keep_covariates:
            result += covariates @ self.coef_
        result += self.mean_
        result[:, self.is_unobserved_] = 0
        return pd.DataFrame(result, X.index, X.columns) if isinstance(X, pd.DataFrame) else result

    def compute_covariate_effects(self, confounds: pd.DataFrame) -> np.ndarray:
        """Return the fitted effect of `confounds`, site excepted, on each row and feature."""
        return self._build_covariates(confounds) @ self.coef_

    def fit_transform(self, X: ArrayLike, confounds: pd.DataFrame | None = None) -> Any:
        """Fit to `X` and `confounds`, and return the transformed `X`."""
        return self.fit(X, confounds).transform(X, confounds)

    def check_confounds(self, confounds: pd.DataFrame, row_count: int | None = None) -> None:
        """Raise a ValueError unless `confounds` has the columns of the fit, and `row_count` rows if set."""
        check_is_fitted(self, "sites_")
        check_confounds(confounds, row_count, names=[])
        if missing_names := [name for name in self.confound_names_ if name not in confounds]:
            raise BadDataError(f"confounds lacks the columns {missing_names}, which the fit used.")
        check_confounds(confounds, row_count, self.confound_names_)
        for name in self.design_.continuous_names:
            values = confounds[name]
            if not is_continuous(values) and pd.to_numeric(values, errors="coerce").hasnans:
                raise BadDataError(
                    f"In confounds, {name!r} must be numeric, as it was in the fit; got dtype {values.dtype}."
                )

    def _select_sites(self, confounds: pd.DataFrame) -> pd.DataFrame:
        """Return `confounds`, without any site column if the fit had none."""
        return confounds if SITE in self.confound_names_ else confounds.drop(columns=SITE, errors="ignore")

    def _require_data_frame(self, confounds: object) -> pd.DataFrame:
        """Return `confounds` if it is a data frame. A `Pipeline` passes `y`, or nothing, for it."""
        if not isinstance(confounds, pd.DataFrame):
            raise BadDataError(
                f"confounds must be a pandas DataFrame; got {type(confounds).__name__}. In a scikit-learn "
                f"Pipeline, use HarmonizingTransformer({type(self).__name__}(), confound_columns)."
            )
        return confounds

    def _check_parameters(self) -> None:
        """Raise a ValueError if a constructor argument is invalid."""

    def _validate_features(self, X: ArrayLike, reset: bool) -> np.ndarray:
        # scikit-learn's first check of an array discovers plugins, which costs more than a small fit.
        is_plain = isinstance(X, np.ndarray) and _is_valid_array(X) and not hasattr(self, "feature_names_in_")
        if is_plain and (reset or np.shape(X)[1] == getattr(self, "n_features_in_", None)):
            self.n_features_in_ = np.shape(X)[1]
            return np.asarray(X)
        values = validate_features(X)
        try:
            validate_data(self, X, reset=reset, skip_check_array=True)
        except (TypeError, ValueError) as error:
            raise BadDataError(f"X has invalid columns: {error}") from error
        return values

    def _compute_residuals(self, X: ArrayLike, confounds: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
        """Return `X` minus the mean and the covariate effects, and the covariate matrix."""
        check_is_fitted(self, "sites_")
        values = self._validate_features(X, reset=False)
        self.check_confounds(confounds, len(values))
        covariates = self._build_covariates(confounds).astype(values.dtype)
        residuals = values - self.mean_.astype(values.dtype)
        residuals -= covariates @ self.coef_
        return residuals, covariates

    def _build_design(self, confounds: pd.DataFrame) -> DesignMatrix:
        return DesignMatrix(confounds)

    def _build_covariates(self, confounds: pd.DataFrame) -> np.ndarray:
        return self.design_.build_linear_matrix(confounds)

    def _fit_covariates(self, centred: np.ndarray, sites: np.ndarray, covariates: np.ndarray) -> np.ndarray:
        """Return `coef_`. A column of `centred` that an override sets to zero is not adjusted."""
        coef = np.zeros((covariates.shape[1], centred.shape[1]), centred.dtype)
        for rows, features in algebra.iterate_complete_blocks(centred):
            coef[:, features] = self._estimate_slopes(
                centred[rows][:, features], sites[rows], covariates[rows]
            )
        return coef

    def _estimate_slopes(self, centred: np.ndarray, sites: np.ndarray, covariates: np.ndarray) -> np.ndarray:
        """Return the coefficients of complete features, by default by least squares within sites."""
        return (
            algebra.compute_pseudo_inverse(algebra.center_within_sites(covariates, sites)).astype(
                centred.dtype
            )
            @ centred
        )

    def _fit_sites(self, residuals: dict[str, np.ndarray]) -> dict[str, Terms]:
        """Return each site's terms. An override fits pooled parameters, and may overwrite `residuals`."""
        return {site: self._estimate_site_terms(values) for site, values in residuals.items()}

    def _estimate_site_terms(self, residuals: np.ndarray) -> Terms:
        raise NotImplementedError

    def _remove_site_effect(self, residuals: np.ndarray, terms: Terms) -> np.ndarray:
        """Remove one site's `terms` from `residuals`, in place."""
        residuals -= terms[0]
        residuals /= terms[1]
        return residuals


def _is_valid_array(X: np.ndarray) -> bool:
    """Return whether `X` is a complete, non-empty matrix of floats, which needs no conversion."""
    is_matrix = type(X) is np.ndarray and X.ndim == 2 and X.size > 0
    return is_matrix and X.dtype in (np.float32, np.float64) and bool(np.isfinite([X.min(), X.max()]).all())


class Unadjusted(Harmonizer):
    """S1 of Touvron et al. 2019, section 3: no adjustment."""

    def _estimate_slopes(self, centred: np.ndarray, sites: np.ndarray, covariates: np.ndarray) -> np.ndarray:
        return np.zeros((covariates.shape[1], centred.shape[1]))

    def _estimate_site_terms(self, residuals: np.ndarray) -> Terms:
        return ()
