"""The normative model of a table of features, and the z-scores of a cohort."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import ndtri

from bids_cad.design_matrix import (
    AGE_DF,
    SITE,
    DesignMatrix,
    get_site_names,
    group_rows_by_site,
    is_continuous,
)
from bids_cad.normative.block import NormativeBlock

# Features are modelled in blocks of at most this many columns, which bounds the memory.
BLOCK_WIDTH = 512
MIN_CONTROL_COUNT = 10
# Correlated features share their chance wiggles, so the pooled priors alone would not smooth them away.
CONTROLS_PER_AGE_DF = 100
# With fewer controls than this, the priors and the shapes overfit enough to widen new participants' z-scores.
# An inner cross-validation on a sample of the features measures by how much.
LARGE_CONTROL_COUNT = 400
INNER_FOLD_COUNT = 5
INNER_FEATURE_COUNT = 48
# A failed segmentation can be arbitrarily far out, where the fitted tails mean nothing.
MAX_Z = 20
# The mean of fewer controls would reveal too much of one participant's features.
MIN_CONTROLS_TO_SAVE = 3
NormativeSiteTerms = dict[str, list[np.ndarray]]
"""For each of some sites, its terms in each block of a model."""


@dataclass(frozen=True)
class NormativeModel:
    """The distribution of each feature among controls, given the site and the other confounds.

    Attributes:
        overdispersion: the factor by which the `blocks` overstate the z-scores of new controls.
    """

    design: DesignMatrix
    blocks: list[NormativeBlock]
    overdispersion: float

    @classmethod
    def fit(cls, X: np.ndarray, confounds: pd.DataFrame) -> NormativeModel:
        """Fit to the features `X` and the `confounds` of unrelated controls. NaN is a missing cell."""
        model = cls._fit_blocks(X, confounds)
        if len(X) >= LARGE_CONTROL_COUNT:
            return model
        sample = X[:, :: -(-X.shape[1] // INNER_FEATURE_COUNT)]
        folds = np.argsort(np.argsort(get_site_names(confounds), kind="stable")) % INNER_FOLD_COUNT
        z = np.empty(sample.shape)
        for is_test in np.equal.outer(range(INNER_FOLD_COUNT), folds):
            inner = cls._fit_blocks(sample[~is_test], confounds[~is_test])
            z[is_test] = inner.compute_z_scores(sample[is_test], confounds[is_test])
        magnitudes = np.abs(z[~np.isnan(z)])
        ratio = np.quantile(magnitudes, 0.95) / ndtri(0.975) if len(magnitudes) else 1
        # The inner models had fewer controls, and the excess falls in proportion to their number.
        excess = max(ratio - 1, 0) * (INNER_FOLD_COUNT - 1) / INNER_FOLD_COUNT
        return dataclasses.replace(model, overdispersion=1 + float(excess))

    @classmethod
    def _fit_blocks(cls, X: np.ndarray, confounds: pd.DataFrame) -> NormativeModel:
        covariates = confounds.drop(columns=SITE, errors="ignore")
        # Knots halfway between the quantiles and an even grid also cover ages that few controls have.
        for name, values in covariates.items():
            if is_continuous(values):
                covariates[name] = (
                    np.sort(values) + np.linspace(values.min(), values.max(), len(values))
                ) / 2
        model = cls(DesignMatrix(covariates, min(2 + len(X) // CONTROLS_PER_AGE_DF, AGE_DF)), [], 1)
        design, sites = model._encode(confounds)
        small_sites = [
            site for site, rows in group_rows_by_site(confounds).items() if len(rows) < MIN_CONTROLS_TO_SAVE
        ]
        for values in np.array_split(X.astype(float), -(-X.shape[1] // BLOCK_WIDTH), axis=1):
            model.blocks.append(block := NormativeBlock.fit(values, design, sites))
            for site in small_sites:
                del block.site_terms[site]
        return model

    @property
    def sites(self) -> list[str]:
        """The sites for which the model has terms."""
        return list(self.blocks[0].site_terms)

    def compute_z_scores(self, X: np.ndarray, confounds: pd.DataFrame) -> np.ndarray:
        """Return the z-score of each cell of `X`, or NaN. No row depends on another."""
        design, sites = self._encode(confounds)
        z = [
            block.compute_z_scores(X[:, columns], design, sites) for columns, block in self._iterate_blocks()
        ]
        return (np.hstack(z) / self.overdispersion).clip(-MAX_Z, MAX_Z)

    def compute_centiles(
        self, z: Sequence[float], confounds: pd.DataFrame, columns: Sequence[int]
    ) -> np.ndarray:
        """Return (`z`, rows of `confounds`, `columns`): the values that those features have at `z`."""
        design, sites = self._encode(confounds)
        arguments = (
            self.overdispersion * np.repeat(z, len(design))[:, None],
            np.tile(design, (len(z), 1)),
            np.tile(sites, len(z)),
        )
        values = np.empty((len(z) * len(design), len(columns)))
        indices = np.asarray(columns, int)
        for span, block in self._iterate_blocks():
            if (is_inside := (span.start <= indices) & (indices < span.stop)).any():
                values[:, is_inside] = block.compute_values(*arguments)[:, indices[is_inside] - span.start]
        return values.reshape(len(z), len(design), len(columns))

    def estimate_site_terms(self, X: np.ndarray, confounds: pd.DataFrame) -> NormativeSiteTerms:
        """Return the terms of each site in `confounds`, from its controls' features `X`."""
        design, _ = self._encode(confounds)
        return {
            site: [
                block.estimate_site_terms(X[rows, columns], design[rows])
                for columns, block in self._iterate_blocks()
            ]
            for site, rows in group_rows_by_site(confounds).items()
        }

    def add_sites(self, terms: Mapping[str, Sequence[np.ndarray]]) -> NormativeModel:
        """Return a copy that has the sites in `terms`, a result of `estimate_site_terms`, too."""
        blocks = [
            dataclasses.replace(
                block, site_terms=block.site_terms | {site: terms[site][index] for site in terms}
            )
            for index, block in enumerate(self.blocks)
        ]
        return dataclasses.replace(self, blocks=blocks)

    def _encode(self, confounds: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
        design = np.column_stack([np.ones(len(confounds)), self.design.build_spline_matrix(confounds)])
        return design, get_site_names(confounds)

    def _iterate_blocks(self) -> Iterator[tuple[slice, NormativeBlock]]:
        start = 0
        for block in self.blocks:
            yield slice(start, start := start + len(block.is_modelled)), block


def compute_cohort_deviations(
    X: np.ndarray, confounds: pd.DataFrame, is_reference: np.ndarray, groups: np.ndarray, folds: np.ndarray
) -> tuple[NormativeModel, np.ndarray] | None:
    """Return the model of the controls `is_reference`, and the z-scores of all rows of `X`.

    Those controls, and their relatives in `groups`, are scored by a model without their fold in `folds`.
    The result is None if such a model would have too few controls.
    """
    is_fitted = np.isin(groups, groups[is_reference])
    test_masks = [is_fitted & (folds == fold) for fold in np.unique(folds[is_fitted])]
    if min((is_reference & ~is_test).sum() for is_test in test_masks) < MIN_CONTROL_COUNT:
        return None
    z = np.empty(X.shape)
    for is_test in [*test_masks, ~is_fitted]:
        is_train = is_reference & ~is_test
        model = NormativeModel.fit(X[is_train], confounds[is_train])
        z[is_test] = model.compute_z_scores(X[is_test], confounds[is_test])
    return model, z
