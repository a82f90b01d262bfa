"""Which voxels a fold's network relies on, and how well its last features still predict the confounds."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from bids_cad.audit.predictability import PredictabilityScore, probe_features
from bids_cad.evaluation.dataset import Dataset
from bids_cad.evaluation.training import FittedPipeline

if TYPE_CHECKING:
    from bids_cad.imaging.volume import Volume


@dataclass(frozen=True)
class Explanation:
    """`grad_cam` is summed over the fold's test participants."""

    grad_cam: Volume
    confound_scores: list[PredictabilityScore]


def explain_network(
    pipeline: FittedPipeline, dataset: Dataset, is_test: np.ndarray, seed: list[int]
) -> Explanation:
    """Explain the network in `pipeline` on the rows `is_test` of `dataset`. Its t-mask must not be empty."""
    # It loads PyTorch, which the table models do not need.
    from bids_cad.classifiers.cnn import sum_volumes

    network = pipeline.classifier
    last_features = []
    grad_cams = []
    sides = dataset.task.build_contrasts(dataset.y)
    start = 0
    for batch in dataset.iterate_batches():
        X = pipeline.preprocessor.transform(batch.X, batch.confounds)
        rows = slice(start, start + len(batch))
        is_batch_test = is_test[rows]
        last_features.append(network.compute_last_features(X))
        if is_batch_test.any():
            grad_cams.append(network.compute_grad_cam(X[is_batch_test], sides[rows][is_batch_test]))
        start += len(batch)
    scores = probe_features(
        np.vstack(last_features), dataset.confounds, dataset.regressors, is_test, seed, dataset.groups
    )
    return Explanation(sum_volumes(grad_cams), scores)
