"""Tests of whether a column is related to the diagnosis, or to the features, given the confounds.

Each is a partial F test in a linear model of the confounds. With several responses it is Pillai's trace.
Every p value comes from a closed form, so that a test costs one matrix product.
"""

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import linalg, special, stats

from bids_cad.design_matrix import DesignMatrix, is_continuous

# A confound moves many features, so an evenly spaced sample of them shows it.
MAX_FEATURES = 1000
# A broad effect shows in the first principal component, and a narrow one in later ones or in one feature.
COMPONENT_COUNTS = (1, 4, 12, 36)
ROWS_PER_COMPONENT = 3
POLYNOMIAL_DEGREE = 3
MIN_RESIDUAL_DF = 8
MIN_PAIR_COUNT = 5
MAX_TIED_SHARE = 0.5
# In units of a feature's variance.
RIDGE_PENALTY = 3
TOLERANCE = 1e-6


class Evidence(NamedTuple):
    """`p_value` is NaN if there is nothing to test. `strength` orders results whose p values underflow."""

    p_value: float
    strength: float


UNTESTABLE = Evidence(math.nan, 0.0)


class Residualizer:
    """Removes the sites, smooth curves of the other `confounds`, and any `covariate` from columns."""

    def __init__(self, confounds: pd.DataFrame, covariate: np.ndarray | None = None) -> None:
        design = DesignMatrix(confounds)
        self.linear_terms = design.build_linear_matrix(confounds)
        columns = [design.build_site_indicators(confounds), design.build_spline_matrix(confounds)]
        self._basis = _orthonormalize(
            np.column_stack(columns if covariate is None else [*columns, _scale_regressors(covariate)])
        )
        self.df = len(confounds) - self._basis.shape[1]

    def compute_residuals(self, columns: np.ndarray) -> np.ndarray:
        """Return the residuals of `columns`."""
        return columns - self._basis @ (self._basis.T @ columns)

    def build_basis(self, columns: np.ndarray) -> np.ndarray:
        """Return an orthonormal basis of the residuals of `columns`, which may be empty."""
        return _orthonormalize(self.compute_residuals(columns))


class DiagnosisTest:
    """Tests whether a column is related to `labels`, given `confounds`."""

    def __init__(self, labels: np.ndarray, confounds: pd.DataFrame) -> None:
        self._residualizer = Residualizer(confounds)
        self._response = self._residualizer.build_basis(_scale_regressors(labels))

    def run(self, values: pd.Series) -> Evidence:
        """Test `values` alone, and in products with the confounds, as when age matters at some sites only."""
        residualizer = self._residualizer
        bases = _encode_column(values)
        products = bases[0][:, :, None] * residualizer.linear_terms[:, None]
        if 0 < products[0].size < residualizer.df / ROWS_PER_COMPONENT:
            bases.append(np.hstack([bases[0], products.reshape(len(values), -1)]))
        return _combine_evidence(
            [
                _test_trace(residualizer.build_basis(basis).T @ self._response, residualizer.df)
                for basis in bases
            ]
        )


class FeatureTest:
    """Tests whether a column predicts `features`, given `confounds` and the diagnosis in `labels`."""

    def __init__(self, features: np.ndarray, labels: np.ndarray, confounds: pd.DataFrame) -> None:
        self._features = features[:, :: math.ceil(features.shape[1] / MAX_FEATURES)]
        self._residualizer = Residualizer(confounds, labels)

    @cached_property
    def _residuals(self) -> np.ndarray:
        """The residuals of the features' normal scores, which give outliers no leverage. Norms are 1 or 0."""
        ranks = stats.rankdata(self._features, axis=0, nan_policy="omit")
        scores = np.nan_to_num(special.ndtri(ranks / (1 + (~np.isnan(ranks)).sum(0))))
        # A feature that is absent in most participants is too far from normal for the F distribution.
        scores[:, stats.mode(scores, axis=0).count > MAX_TIED_SHARE * len(scores)] = 0
        residuals = self._residualizer.compute_residuals(scores)
        lengths = np.linalg.norm(residuals, axis=0)
        return np.divide(residuals, lengths, out=np.zeros_like(residuals), where=lengths > TOLERANCE)

    @cached_property
    def _svd(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return linalg.svd(self._residuals, full_matrices=False)

    @cached_property
    def _components(self) -> np.ndarray:
        vectors, singular_values, _ = self._svd
        count = min(COMPONENT_COUNTS[-1], self._residualizer.df // ROWS_PER_COMPONENT)
        return vectors[:, singular_values > TOLERANCE][:, :count]

    def run(self, values: pd.Series, direction: np.ndarray | None = None) -> Evidence:
        """Test `values` against the leading principal components, and against each feature.

        `direction` is what `fit_direction` gave on other participants. It adds a one-sided test along it.
        """
        results = []
        df = self._residualizer.df
        bases = [self._residualizer.build_basis(columns) for columns in _encode_column(values)]
        if not bases[0].size or df - bases[-1].shape[1] < MIN_RESIDUAL_DF or not self._components.size:
            return UNTESTABLE
        for basis in bases:
            loadings = basis.T @ self._components
            counts = {min(count, loadings.shape[1]) for count in COMPONENT_COUNTS}
            results += [_test_trace(loadings[:, :count], df) for count in sorted(counts)]
            correlations = basis.T @ self._residuals
            best = _test_trace(correlations[:, [np.argmax((correlations**2).sum(0))]], df)
            results.append(Evidence(best.p_value * correlations.shape[1], best.strength))
        if direction is None or not (projection := self._residuals @ direction).any():
            return _combine_evidence(results)
        correlation = self._compute_linear_term(values) @ projection / np.linalg.norm(projection)
        directional = _test_trace(np.array([[max(correlation, 0)]]), df)
        return _combine_evidence(
            [_combine_evidence(results), Evidence(directional.p_value / 2, directional.strength)]
        )

    def fit_direction(self, values: pd.Series) -> np.ndarray:
        """Return the weights of the features in a ridge regression of the numbers `values` on them."""
        vectors, singular_values, axes = self._svd
        shrinkage = singular_values / (singular_values**2 + RIDGE_PENALTY)
        return (self._compute_linear_term(values) @ vectors * shrinkage) @ axes

    def _compute_linear_term(self, values: pd.Series) -> np.ndarray:
        term = self._residualizer.compute_residuals(_encode_column(values)[0])[:, 0]
        return term / max(float(np.linalg.norm(term)), TOLERANCE)

    def compare_relatives(self, values: pd.Series) -> float:
        """Return the p value for "rows that share one of `values` are no more alike than other rows".

        Rows are sorted by value, and neighbours with the same value are compared with those with the next
        value. So a measurement with ties, such as a rounded age, is not mistaken for a family ID.
        """
        ordered = values.reset_index(drop=True).dropna().sort_values(kind="stable")
        components = self._components[ordered.index]
        similarities = (components[1:] * components[:-1]).sum(1)
        is_same = ordered.to_numpy()[1:] == ordered.to_numpy()[:-1]
        if min(is_same.sum(), (~is_same).sum()) < MIN_PAIR_COUNT or not components.size:
            return math.nan
        return float(
            stats.mannwhitneyu(similarities[is_same], similarities[~is_same], alternative="greater").pvalue
        )


def _encode_column(values: pd.Series) -> list[np.ndarray]:
    """Return the indicators of categorical `values`, or a linear and a polynomial basis in their ranks.

    The columns are centred, and zero where a value is missing, so that missingness itself is not tested.
    """
    is_observed = values.notna().to_numpy()
    observed = values[is_observed]
    if is_continuous(values):
        curve = np.polynomial.legendre.legvander(
            2 * observed.rank(pct=True).to_numpy() - 1, POLYNOMIAL_DEGREE
        )
        encodings = [curve[:, 1:2], curve[:, 1:]]
    else:
        encodings = [pd.get_dummies(observed).to_numpy(float)]
    bases = [np.zeros((len(values), encoding.shape[1])) for encoding in encodings]
    for basis, encoding in zip(bases, encodings, strict=True):
        basis[is_observed] = encoding - encoding.mean(0) if len(encoding) else 0
    return bases


def _scale_regressors(labels: np.ndarray) -> np.ndarray:
    """Return `labels`, which may have several columns, as columns with a range of 0 to 1."""
    columns = labels.reshape(len(labels), -1).astype(float)
    return (columns - columns.min(0)) / np.ptp(columns, axis=0).clip(np.finfo(float).tiny)


def _orthonormalize(columns: np.ndarray) -> np.ndarray:
    """Return the left singular vectors of `columns`, which must be of about unit scale, largest first."""
    vectors, singular_values, _ = linalg.svd(columns, full_matrices=False)
    return vectors[:, singular_values > TOLERANCE]


def _test_trace(correlations: np.ndarray, df: int) -> Evidence:
    """Test `correlations` between two orthonormal bases, by the beta approximation to Pillai's trace."""
    rank = min(correlations.shape)
    numerator_df = correlations.size
    denominator_df = rank * (df - sum(correlations.shape) + rank)
    if not rank or denominator_df < 1:
        return UNTESTABLE
    trace = (correlations**2).sum()
    p_value = special.betaincc(numerator_df / 2, denominator_df / 2, min(trace / rank, 1))
    # Chernoff's bound on -log p, for the statistic's limiting chi-square distribution.
    excess = max(trace * df / numerator_df, 1)
    return Evidence(float(p_value), numerator_df * (excess - 1 - math.log(excess)) / 2)


def _combine_evidence(results: list[Evidence]) -> Evidence:
    """Return the best of `results`, with Bonferroni's correction."""
    tested = [result for result in results if not math.isnan(result.p_value)]
    if not tested:
        return UNTESTABLE
    p_value = min(result.p_value for result in tested) * len(tested)
    return Evidence(min(p_value, 1), max(result.strength for result in tested))
