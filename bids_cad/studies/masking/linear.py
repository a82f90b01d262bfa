"""The study's linear models: the perceptron, and those of Tohka et al. 2016 that Table 2 compares with."""

import math
import warnings
from collections.abc import Iterator

import numpy as np
import pandas as pd
from scipy import stats
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression, enet_path
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from bids_cad.disk_array import select_lattice_columns
from bids_cad.evaluation.dataset import Dataset
from bids_cad.studies.masking.images import StudyImages, build_t_mask
from bids_cad.studies.masking.split import Row, Split

PERCEPTRON = "fs_linear_MRI"
SVM = "svm"
SVM_T = "svm-t-filter"
SVM_FDR = "svm-fdr-filter"
L1_RATIOS = {"lasso": 1.0, "elastic-net": 0.5}
# Fractions of the smallest penalty that sets all coefficients to zero.
PENALTIES = (0.8, 0.6, 0.4, 0.2, 0.1, 0.05)
FDR = 0.05
# The images are smooth, so sampling at this spacing loses little information, and keeps the lasso fast.
SAMPLE_MM = 4


def train_perceptrons(images: StudyImages, split: Split, thresholds: tuple[float, ...]) -> list[Row]:
    """Fit one logistic unit to the mean masked intensity for each of the t `thresholds`.

    Returns:
        The rows of trainings.tsv.
    """
    t_map = images.get_t_map(split.permutation)[:][0]
    masks = [build_t_mask(t_map, threshold) for threshold in thresholds]
    rows = []
    dataset = Dataset.from_array(images.normalized, pd.DataFrame(index=range(images.participant_count)))
    batches = (batch.read_values() for batch in dataset.iterate_batches())
    sums = np.hstack([[values @ mask.astype(np.float32) for mask in masks] for values in batches])
    for threshold, mask, intensity_sum in zip(thresholds, masks, sums.astype(float), strict=True):
        x = StandardScaler().fit(intensity_sum[split.train, None]).transform(intensity_sum[:, None])
        scores = LogisticRegression().fit(x[split.train], split.labels[split.train]).decision_function(x)
        rows.append(split.score_model(PERCEPTRON, threshold, int(mask.sum()), scores.take))
    return rows


def train_classical_models(images: StudyImages, split: Split, thresholds: tuple[float, ...]) -> list[Row]:
    """Fit the SVMs, lasso and elastic net, and return their rows of trainings.tsv.

    The t-filtered SVM is fitted once for each of `thresholds`.
    """
    columns = select_lattice_columns(images.brain, math.ceil(SAMPLE_MM / images.voxel_mm))
    x = np.vstack([images.smoothed[row : row + 1][:, columns] for row in range(images.participant_count)])
    x = StandardScaler().fit(x[split.train]).transform(x)
    abs_t = np.abs(images.get_t_map(split.permutation)[:][0, columns])
    is_significant = stats.false_discovery_control(2 * stats.t.sf(abs_t, len(split.train) - 2)) <= FDR
    filters = [(SVM, math.nan, abs_t >= 0), (SVM_FDR, math.nan, is_significant)]
    filters += [(SVM_T, threshold, abs_t >= threshold) for threshold in thresholds]
    rows = [
        split.score_model(
            name, setting, int(feature_mask.sum()), _compute_svm_scores(x[:, feature_mask], split).take
        )
        for name, setting, feature_mask in filters
    ]
    return rows + list(_train_sparse_models(x, split))


def _compute_svm_scores(x: np.ndarray, split: Split) -> np.ndarray:
    """Fit a linear SVM to the training rows of `x`, and return the decision values of all rows."""
    if not x.size:
        return np.zeros(len(x))
    kernel = x @ x[split.train].T
    return (
        SVC(kernel="precomputed")
        .fit(kernel[split.train], split.labels[split.train])
        .decision_function(kernel)
    )


def _train_sparse_models(x: np.ndarray, split: Split) -> Iterator[Row]:
    """Yield a row for each model and penalty. Balanced classes and a centred `x` need no intercept."""
    x_train = x[split.train]
    y = np.where(split.labels[split.train], 1, -1).astype(x.dtype)
    for name, l1_ratio in L1_RATIOS.items():
        alphas = np.abs(y @ x_train).max() / len(y) / l1_ratio * np.array(PENALTIES)
        # Neighbouring voxels are almost collinear, so the coefficients converge much later than the scores.
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            coefs = enet_path(x_train, y, l1_ratio=l1_ratio, alphas=alphas, tol=1e-3)[1]
        for penalty, coef in zip(PENALTIES, coefs.T, strict=True):
            yield split.score_model(name, penalty, int(np.count_nonzero(coef)), (x @ coef).take)
