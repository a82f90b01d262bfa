"""The six configurations that train the published network (Messina et al. 2021, "Experimental Models")."""

import math

import numpy as np

from bids_cad.classifiers.cnn import sum_volumes
from bids_cad.classifiers.published import BATCH_SIZE, PublishedCnn
from bids_cad.disk_array import split_rows
from bids_cad.imaging.device import resolve_device
from bids_cad.imaging.volume import Volume
from bids_cad.studies.masking.images import StudyImages, build_t_mask
from bids_cad.studies.masking.split import Row, Split

RAW = "raw_MRI"
NORMALIZED = "norm_MRI"
MASKED = "fs_CNN_MRI"
NOISY = "fs_noise_CNN_MRI"
DROPPED = "fs_bernoulli_CNN_MRI"
RANDOM = "fs_random_CNN_MRI"
NOISE_SD = 0.2
DROP_PROBABILITY = 0.05
RANDOM_P = (0.01, 0.99)


def build_mask(configuration: str, setting: float, t_map: np.ndarray, seed: int) -> np.ndarray:
    """Return the mask of the voxels of `t_map` that `configuration` keeps.

    `setting` is the t threshold, or for a random mask the probability of dropping a voxel. Noise is
    added to the t-map: only then does a threshold of 0 keep the whole brain, as in the paper's Figure 4.
    """
    rng = np.random.default_rng(seed)
    if configuration == RANDOM:
        return rng.random(len(t_map)) >= setting
    if configuration == NOISY:
        t_map = t_map + rng.normal(0, NOISE_SD, len(t_map))
    feature_mask = build_t_mask(t_map, setting)
    return (
        feature_mask & (rng.random(len(t_map)) >= DROP_PROBABILITY)
        if configuration == DROPPED
        else feature_mask
    )


def train_network(
    images: StudyImages, split: Split, configuration: str, setting: float, device: str
) -> tuple[Row, Volume | None]:
    """Train one network on `split`, with the `configuration` and `setting` of `build_mask`.

    Returns:
        Its row of trainings.tsv, and the summed Grad-CAM of the test set. Grad-CAM is None for an empty mask,
        and for the configurations where the paper does not compute it.
    """
    if configuration == RAW:
        x = images.raw
        brain_mask = np.ones_like(images.brain)
        feature_mask = np.ones(images.brain.size, bool)
    else:
        x = images.normalized
        brain_mask = images.brain
        t_map = images.get_t_map(split.permutation)[:][0]
        feature_mask = build_mask(
            configuration, 0 if configuration == NORMALIZED else setting, t_map, split.seed
        )
    cnn = PublishedCnn(brain_mask[None], feature_mask, split.seed, resolve_device(device))
    cnn.fit(x, split.labels, split.train, split.validation)

    def split_into_batches(indices: np.ndarray) -> list[np.ndarray]:
        return [indices[batch_slice] for batch_slice in split_rows(len(indices), BATCH_SIZE)]

    def compute_scores(indices: np.ndarray) -> np.ndarray:
        return np.hstack([cnn.decision_function(x[batch]) for batch in split_into_batches(indices)])

    row = split.score_model(configuration, setting, int(feature_mask.sum()), compute_scores) | {
        "epochs": len(cnn.losses_),
        "train_loss": cnn.train_losses_[-1] if cnn.train_losses_ else math.nan,
        "validation_loss": min(cnn.losses_, default=math.nan),
    }
    if configuration not in (NORMALIZED, MASKED) or not feature_mask.any():
        return row, None
    return row, sum_volumes(
        [cnn.compute_grad_cam(x[batch], split.labels[batch]) for batch in split_into_batches(split.test)]
    )
