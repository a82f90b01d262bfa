"""The terms by which the confounds may determine the target, and the tests that choose among them."""

import itertools
from collections.abc import Iterator

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.special import chdtrc

from bids_cad.audit.matrices import (
    Matrix,
    build_interactions,
    compute_gram_matrix,
    compute_leverages,
    scale_rows,
    stack_columns,
    to_dense,
)
from bids_cad.design_matrix import DesignMatrix, get_site_names, is_age

# Only enough to keep a fit finite. A strong penalty leaves confounding.
PENALTY = 0.1
# Weakens the penalty for the sites' own terms, which often rest on a few participants.
SITE_SCALE = 3
FINE_DF = 10
MIN_SITE_SD = 0.05
# The level of the score test. An added term costs effective sample, and an omitted one leaves confounding.
SIGNIFICANCE = 0.05
# A small effective sample needs a stricter level.
SMALL_SAMPLE = 50
SMALL_SIGNIFICANCE = 0.01
# The candidate count for site, age, sex and head size. With more, the level is Bonferroni-corrected.
REFERENCE_TERM_COUNT = 14
# The sum of a cluster's leverages is exact only if its confounds are the same, and may exceed 1 otherwise.
MAX_CLUSTER_LEVERAGE = 0.8
# With fewer sites, dense products are faster.
MIN_SPARSE_SITE_COUNT = 50
Terms = dict[object, np.ndarray]
MainEffects = tuple[Matrix, Terms, Terms]


class ConfoundTerms:
    """Site, smooth curves, products of two confounds, and each site's age slope, scaled on `confounds`.

    Attributes:
        selected_indices: the optional groups of terms that `select_candidates` added.
    """

    def __init__(self, confounds: pd.DataFrame) -> None:
        self._design = DesignMatrix(confounds)
        self._fine_design = DesignMatrix(confounds, FINE_DF, FINE_DF)
        sites = self._build_site_indicators(confounds)
        self._moments = {
            name: _compute_site_moments(term, sites)
            for name, term in self._design.build_linear_terms(confounds).items()
        }
        self.selected_indices: list[int] = []

    def build_matrix(self, confounds: pd.DataFrame) -> Matrix:
        """Return the base terms of `confounds`, and then the selected ones. With many sites it is sparse."""
        main_effects = self._build_main_effects(confounds)
        candidates = self._build_candidate_terms(confounds, main_effects) if self.selected_indices else []
        base_terms = self._build_base_terms(confounds, main_effects)
        return stack_columns([base_terms, *(candidates[index] for index in self.selected_indices)])

    def select_candidates(
        self,
        confounds: pd.DataFrame,
        columns: Matrix,
        errors: np.ndarray,
        variances: np.ndarray,
        clusters: np.ndarray,
        effective_n: float,
    ) -> list[Matrix]:
        """Select each optional group of terms whose score test is significant, and return their columns.

        `errors` are the residuals of a generalized linear model on the base terms `columns`, and have the
        `variances` under that model. Rows with the same value of `clusters` are not independent.
        """
        candidates = self._build_candidate_terms(confounds, self._build_main_effects(confounds))
        level = SIGNIFICANCE if effective_n >= SMALL_SAMPLE else SMALL_SIGNIFICANCE
        level *= min(REFERENCE_TERM_COUNT / max(len(candidates), 1), 1)
        p_values = _compute_p_values(candidates, columns, errors, variances, clusters)
        self.selected_indices = [index for index, value in enumerate(p_values) if value < level]
        return [candidates[index] for index in self.selected_indices]

    def _build_site_indicators(self, confounds: pd.DataFrame) -> Matrix:
        levels = self._design.site_levels
        if len(levels) < MIN_SPARSE_SITE_COUNT:
            return self._design.build_site_indicators(confounds)
        codes = pd.Index(levels).get_indexer(get_site_names(confounds))
        rows = np.flatnonzero(codes >= 0)
        return sparse.csr_array((np.ones(len(rows)), (rows, codes[rows])), (len(codes), len(levels)))

    def _build_main_effects(self, confounds: pd.DataFrame) -> MainEffects:
        """Return the site indicators, and the linear terms standardized over the cohort and within sites."""
        sites = self._build_site_indicators(confounds)
        terms = self._design.build_linear_terms(confounds)
        site_scaled_terms = {
            name: (terms[name] - sites @ mean) * (sites @ inverse_sd)
            for name, (mean, inverse_sd) in self._moments.items()
        }
        return sites, terms, site_scaled_terms

    def _build_base_terms(self, confounds: pd.DataFrame, main_effects: MainEffects) -> Matrix:
        sites, terms, site_scaled_terms = main_effects
        pairs: list[tuple[Matrix, np.ndarray]] = list(itertools.combinations(terms.values(), 2))
        pairs += [(sites, term) for name, term in site_scaled_terms.items() if is_age(name)]
        return stack_columns(
            [
                SITE_SCALE * sites,
                self._design.build_spline_matrix(confounds),
                *itertools.starmap(build_interactions, pairs),
            ]
        )

    def _build_candidate_terms(self, confounds: pd.DataFrame, main_effects: MainEffects) -> list[Matrix]:
        """Return the optional groups of terms: finer splines, and two-way and three-way interactions."""
        sites, terms, site_scaled_terms = main_effects
        curves = self._design.build_nonlinear_terms(confounds)
        groups: list[Matrix] = list(self._fine_design.build_nonlinear_terms(confounds).values())
        groups += [
            build_interactions(sites, term) for name, term in site_scaled_terms.items() if not is_age(name)
        ]
        for name, curve in curves.items():
            groups += [build_interactions(curve, term) for other, term in terms.items() if other != name]
            groups.append(build_interactions(sites, curve))
        groups += [
            build_interactions(sites, *pair) for pair in itertools.combinations(site_scaled_terms.values(), 2)
        ]
        groups += [build_interactions(*triple) for triple in itertools.combinations(terms.values(), 3)]
        return [group for group in groups if group.shape[1]]


def _compute_site_moments(term: np.ndarray, sites: Matrix) -> tuple[np.ndarray, np.ndarray]:
    """Return each site's mean of `term`, and the inverse of its standard deviation."""
    counts = sites.sum(0)[:, None]
    mean = sites.T @ term / counts
    return mean, 1 / np.maximum(np.sqrt(sites.T @ (term - sites @ mean) ** 2 / counts), MIN_SITE_SD)


def _compute_p_values(
    groups: list[Matrix], columns: Matrix, errors: np.ndarray, variances: np.ndarray, clusters: np.ndarray
) -> Iterator[float]:
    """For each group, a score test that its effects vary (Lin 1997), with Satterthwaite's distribution.

    The `errors` within each of `clusters` count as perfectly correlated. A group's residuals on `columns` are
    dense even if both are sparse, so their products are expanded into products of the two.
    """
    weighted = scale_rows(columns, variances)
    inverse = np.linalg.inv(to_dense(columns.T @ weighted) + np.eye(columns.shape[1]) * PENALTY)
    # A fit to few participants underestimates the variance, most of all at rows with high leverage.
    leverages = variances * compute_leverages(columns, inverse)
    cluster_leverages = np.minimum(np.bincount(clusters, leverages)[clusters], MAX_CLUSTER_LEVERAGE)
    deviations = np.sqrt(variances / (1 - np.maximum(leverages, cluster_leverages)))
    summation = sparse.csr_array((deviations, (clusters, np.arange(len(errors)))))
    column_sums = summation @ columns
    column_covariance = compute_gram_matrix(column_sums)
    column_score = columns.T @ errors
    for group in groups:
        coef = inverse @ to_dense(weighted.T @ group)
        group_sums = summation @ group
        correction = coef.T @ (to_dense(column_sums.T @ group_sums) - column_covariance @ coef / 2)
        covariance = compute_gram_matrix(group_sums)
        covariance -= correction
        covariance -= correction.T
        score = group.T @ errors - coef.T @ column_score
        mean = np.trace(covariance)
        squares = np.vdot(covariance, covariance)
        yield float(chdtrc(mean**2 / squares, score @ score * mean / squares)) if mean > 1e-6 else 1.0
