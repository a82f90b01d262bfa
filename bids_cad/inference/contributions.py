"""How much each feature or region adds to a participant's linear predictor, against the training cohort's
mean.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from bids_cad.classifiers.adapter import MultiOutputModel, compute_scores
from bids_cad.disk_array import split_rows
from bids_cad.evaluation.dataset import Dataset
from bids_cad.evaluation.ensemble import list_members
from bids_cad.inference.bundle import ModelBundle

OCCLUSION_BATCH_SIZE = 8


def compute_feature_contributions(
    bundle: ModelBundle, dataset: Dataset, loadings: np.ndarray
) -> dict[str, np.ndarray]:
    """Return the (rows, features) contributions of each table model in `bundle`.

    They are to the sum of the contrasts' linear predictors, weighted by the (rows, contrasts) `loadings`.
    """
    X = bundle.preprocessor.transform(dataset.X, dataset.confounds)
    contributions = {}
    for name, model in bundle.models.items():
        classifier = model.classifier
        estimators = classifier.estimators if isinstance(classifier, MultiOutputModel) else [classifier]
        slopes = (loadings * model.calibrator.slope).T[..., None]
        terms = (
            slope * _decompose_scores(estimator, X)
            for estimator, slope in zip(estimators, slopes, strict=True)
        )
        contributions[name] = sum(terms, np.zeros(X.shape))
    return contributions


def _decompose_scores(classifier: Any, X: np.ndarray) -> np.ndarray:
    """The trees give their SHAP values. Every other table model is a sum of one term for each feature."""
    if hasattr(classifier, "booster_"):
        return classifier.booster_.predict(X, pred_contrib=True, num_threads=1)[:, :-1]
    build_basis = getattr(classifier, "build_basis", np.asarray)
    terms = (build_basis(X) - build_basis(np.zeros_like(X[:1]))) * classifier.coef_
    return terms.reshape(len(X), -1, X.shape[1]).sum(1)


def compute_region_contributions(
    bundle: ModelBundle,
    dataset: Dataset,
    loadings: np.ndarray,
    regions: np.ndarray,
    weights: Mapping[str, float],
) -> dict[str, np.ndarray]:
    """Return the (rows, regions) contributions of each image model in `bundle` that bears on the ensemble.

    `regions` has the index of each voxel's region. A contribution is the fall in the linear predictor when
    that region's voxels are set to the training mean. `weights` are those of the ensemble.
    """
    models = {name: bundle.models[name] for name in list_members(weights) if name in bundle.models}
    contributions = {name: np.zeros((len(dataset), regions.max() + 1)) for name in models}
    for row in range(len(dataset) if models else 0):
        participant = dataset[row : row + 1]
        X = bundle.preprocessor.transform(participant.X, participant.confounds)
        for name, model in models.items():
            contributions[name][row] = _occlude_regions(model.classifier, X, regions) @ (
                loadings[row] * model.calibrator.slope
            )
    return contributions


def _occlude_regions(classifier: Any, X: np.ndarray, regions: np.ndarray) -> np.ndarray:
    """Return the (regions, contrasts) falls in the scores of the one row of `X`."""
    if hasattr(classifier, "coef_"):
        return np.column_stack(
            [np.bincount(regions, terms) for terms in np.atleast_2d(X[0] * classifier.coef_.T)]
        )
    score = compute_scores(classifier, X).reshape(1, -1)
    falls = np.zeros((regions.max() + 1, score.size))
    seen_regions = np.unique(regions[classifier.feature_mask])
    for batch in split_rows(len(seen_regions), OCCLUSION_BATCH_SIZE):
        occluded = X * (regions != seen_regions[batch, None])
        falls[seen_regions[batch]] = score - compute_scores(classifier, occluded).reshape(-1, score.size)
    return falls


def combine_contributions(
    contributions: Mapping[str, np.ndarray], weights: Mapping[str, float]
) -> np.ndarray:
    """Return the share of some models' `contributions` in the linear predictor of the ensemble with
    `weights`.
    """
    weighted = [weights.get(name, 0) * values for name, values in contributions.items()]
    return np.sum(weighted, axis=0) / sum(weights.values())
