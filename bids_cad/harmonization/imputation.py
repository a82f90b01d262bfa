"""Imputation of missing cells by a conditional draw, so that no model can tell which cells were missing.

A constant, or a conditional mean, has less spread than an observed value, and trees detect that. Here each
missing cell is drawn from a Gaussian copula, given the row's observed features and its confounds. The labels
are not used.
"""

import hashlib
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from bids_cad.design_matrix import DesignMatrix, get_site_names
from bids_cad.disk_array import split_rows
from bids_cad.harmonization import algebra
from bids_cad.harmonization.base import Harmonizer
from bids_cad.harmonization.marginals import MIN_BIN_SIZE, Marginals

# A wide table is modelled in blocks of adjacent columns, which keeps the cost linear in the columns.
# The blocks' matrices hold about COVARIANCE_SIZE values in all: up to 512 columns are one block.
COVARIANCE_SIZE = 2**18
MIN_BLOCK_WIDTH = 32
# The number of matrix elements that are factorized in one call.
BATCH_SIZE = 2**21
EM_ITERATIONS = 5
# The weight of the identity in a covariance: SHRINKAGE_RATE * (columns / rows)², within the bounds.
SHRINKAGE_RATE = 0.2
SHRINKAGE_BOUNDS = (0.002, 0.3)


@dataclass(frozen=True)
class GaussianBlock:
    """The joint normal distribution of some features' normal scores, followed by the covariates."""

    mean: np.ndarray
    precision: np.ndarray

    @classmethod
    def fit(cls, scores: np.ndarray, rng: np.random.Generator) -> Self:
        """Fit to `scores`, which has NaN in the missing cells, by stochastic EM with draws from `rng`."""
        row_count, column_count = scores.shape
        shrinkage = np.clip(SHRINKAGE_RATE * (column_count / row_count) ** 2, *SHRINKAGE_BOUNDS)
        completed = np.where(np.isnan(scores), rng.standard_normal(scores.shape), scores)
        for iteration in range(EM_ITERATIONS if algebra.has_missing_values(scores) else 0, -1, -1):
            mean = completed.mean(0)
            centred = completed - mean
            covariance = (1 - shrinkage) * centred.T @ centred / row_count + shrinkage * np.eye(column_count)
            block = cls(mean, np.linalg.inv(covariance))
            if iteration:
                completed = block.draw_missing(scores, rng.standard_normal(scores.shape))
        return block

    def draw_missing(self, scores: np.ndarray, noise: np.ndarray) -> np.ndarray:
        """Return `scores` with each NaN drawn given its row. `noise` is standard normal, of equal shape."""
        is_missing = np.isnan(scores)
        missing_counts = is_missing.sum(1)
        result = np.where(is_missing, 0, scores - self.mean)
        gradients = result @ self.precision
        for count in np.unique(missing_counts[missing_counts > 0]):
            indices = np.flatnonzero(missing_counts == count)
            for batch in split_rows(len(indices), BATCH_SIZE // count**2 + 1):
                rows = indices[batch, None]
                columns = np.nonzero(is_missing[indices[batch]])[1].reshape(-1, count)
                precision = self.precision[columns[:, :, None], columns[:, None, :]]
                perturbation = np.linalg.cholesky(precision) @ noise[rows, columns, None]
                draws = np.linalg.solve(precision, perturbation - gradients[rows, columns, None])
                result[rows, columns] = draws[..., 0]
        return result + self.mean


@dataclass(frozen=True)
class Imputer:
    """Draws missing cells. A row's draw is seeded by its content, so it is the same alone or in a batch.

    Attributes:
        design: codes the confounds.
        site_shares: each site's share of the training rows; 0 for a site that is too small to have a term.
        marginals: the features' marginal distributions.
        score_means, score_scales: standardize the normal scores, whose variance is below 1 with ties.
        blocks: the distribution of each block of adjacent columns.
    """

    design: DesignMatrix
    site_shares: np.ndarray
    marginals: Marginals
    score_means: np.ndarray
    score_scales: np.ndarray
    blocks: list[GaussianBlock]

    @classmethod
    def fit(cls, values: np.ndarray, confounds: pd.DataFrame) -> Self:
        """Fit to the training rows: `values` (rows, features), with NaN where missing, and `confounds`."""
        design = DesignMatrix(confounds)
        site_sizes = design.build_site_indicators(confounds).sum(0)
        site_shares = np.where(site_sizes >= MIN_BIN_SIZE, site_sizes / len(values), 0)
        covariates = _build_covariates(design, site_shares, confounds)
        marginals = Marginals.fit(values)
        scores = np.where(np.isnan(values), np.nan, marginals.to_scores(marginals.compute_ranks(values)))
        means = algebra.compute_mean(scores)
        scores -= means
        deviations = np.sqrt(
            algebra.compute_sum_of_squares(scores) / np.maximum(algebra.count_observed(scores), 1)
        )
        scales = algebra.divide_where(np.ones_like(deviations), deviations, deviations > 1e-6, 0)
        scores *= scales
        rng = np.random.default_rng(0)
        width = max(COVARIANCE_SIZE // values.shape[1], MIN_BLOCK_WIDTH)
        blocks = [
            GaussianBlock.fit(np.hstack([scores[:, columns], covariates]), rng)
            for columns in split_rows(values.shape[1], width)
        ]
        return cls(design, site_shares, marginals, means, scales, blocks)

    def transform(self, values: np.ndarray, confounds: pd.DataFrame) -> np.ndarray:
        """Return a copy of `values` with each NaN replaced by a draw, given its row and `confounds`."""
        result = values.copy()
        rows = np.flatnonzero(np.isnan(values).any(1))
        is_missing = np.isnan(values[rows])
        covariates = _build_covariates(self.design, self.site_shares, confounds.iloc[rows])
        ranks = self.marginals.compute_ranks(values[rows])
        scores = (self.marginals.to_scores(ranks) - self.score_means) * self.score_scales
        scores[is_missing] = np.nan
        noise = _draw_noise(ranks, covariates, is_missing)
        start = 0
        for block in self.blocks:
            width = len(block.mean) - covariates.shape[1]
            columns = slice(start, start + width)
            completed = block.draw_missing(np.hstack([scores[:, columns], covariates]), noise[:, columns])
            scores[:, columns] = completed[:, :width]
            start += width
        row_indices, column_indices = np.nonzero(is_missing)
        draws = self.marginals.to_values(scores[is_missing], column_indices)
        result[rows[row_indices], column_indices] = draws
        return result


def _build_covariates(design: DesignMatrix, site_shares: np.ndarray, confounds: pd.DataFrame) -> np.ndarray:
    """Return the standardized site indicators and smooth terms. A site without a term is the average."""
    has_term = (site_shares > 0) & (site_shares < 1)
    shares = site_shares[has_term]
    indicators = design.build_site_indicators(confounds)[:, has_term]
    sites = (indicators - shares) / np.sqrt(shares * (1 - shares)) * indicators.any(1, keepdims=True)
    return np.hstack([sites, design.build_spline_matrix(confounds)])


def _draw_noise(ranks: np.ndarray, covariates: np.ndarray, is_missing: np.ndarray) -> np.ndarray:
    """Return standard normal noise in the cells `is_missing`, seeded by each row's content.

    `ranks` and rounded `covariates` make the seed independent of units and of the digits in a file.
    """
    noise = np.zeros(ranks.shape)
    for index, rounded in enumerate(np.rint(100 * covariates).astype("<i8")):
        digest = hashlib.sha256(ranks[index].tobytes() + rounded.tobytes()).digest()
        rng = np.random.default_rng(int.from_bytes(digest))
        noise[index, is_missing[index]] = rng.standard_normal(is_missing[index].sum())
    return noise


def fit_imputer(values: np.ndarray, confounds: pd.DataFrame) -> Imputer | None:
    """Return an imputer for the training rows `values` and `confounds`, or None if no cell is missing.

    A model that is trained on complete rows cannot learn to recognize an imputed cell.
    """
    return Imputer.fit(values, confounds) if algebra.has_missing_values(values) else None


def impute_and_harmonize(
    values: np.ndarray, confounds: pd.DataFrame, imputer: Imputer | None, harmonizer: Harmonizer
) -> np.ndarray:
    """Return `values` completed by `imputer` and transformed by `harmonizer`, given `confounds`.

    Without an imputer, a missing cell becomes the harmonizer's mean.
    """
    if imputer is None or not algebra.has_missing_values(values):
        return harmonizer.transform(values, confounds)
    result = harmonizer.transform(imputer.transform(values, confounds), confounds)
    # The imputer has no term for a site that was calibrated after training: it draws with that site removed.
    is_calibrated = ~np.isin(get_site_names(confounds), imputer.design.site_levels) & ~harmonizer.unseen(
        confounds
    )
    if len(rows := np.flatnonzero(is_calibrated & np.isnan(values).any(1))):
        row_confounds = confounds.iloc[rows]
        effects = harmonizer.compute_covariate_effects(row_confounds)
        without_site = harmonizer.transform(values[rows], row_confounds) + effects
        without_site[np.isnan(values[rows])] = np.nan
        result[rows] = imputer.transform(without_site, row_confounds) - effects
    return result
