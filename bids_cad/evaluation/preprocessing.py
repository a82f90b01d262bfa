"""What is learned from training data before any model: imputation, harmonization, scales and the t-map."""

from pathlib import Path

import numpy as np
import pandas as pd

from bids_cad.disk_array import DiskArray, split_columns
from bids_cad.evaluation.dataset import Dataset
from bids_cad.harmonization import HARMONIZERS, Shrink
from bids_cad.harmonization.diagnosis import compute_target_terms, estimate_diagnosis_effect
from bids_cad.harmonization.imputation import fit_imputer, impute_and_harmonize
from bids_cad.harmonization.shrink import has_spike_at_minimum
from bids_cad.tasks import BINARY, PredictionTask

VOXEL_LIMIT_SD = 5
# A training voxel is stored in one byte. The rounding adds 1/3000 to its variance.
VOXEL_STEP_SD = 2**-4


class Preprocessor:
    """Imputes, harmonizes by the method `harmonization`, and standardizes.

    Standardized values are clipped at `limit_sd`, so that a voxel with almost no training variance cannot
    dominate a score.

    Attributes:
        control_offset_: the mean where the target's regressors are zero, as a control's are, less that of the
            rows that the harmonizer was fitted on.
        target_effect_: the effect of the regressors that the harmonizer allowed for, or None.
    """

    def __init__(self, harmonization: str, limit_sd: float = np.inf) -> None:
        self.harmonization = harmonization
        self.limit_sd = limit_sd

    def fit_transform(
        self,
        X: np.ndarray,
        y: np.ndarray,
        confounds: pd.DataFrame,
        is_reference: np.ndarray,
        task: PredictionTask = BINARY,
    ) -> np.ndarray:
        """Fit the harmonizer to the rows `is_reference`, and the rest to all. Return the transformed `X`.

        Only `shrink` uses the labels `y`. The published methods are fitted on the controls of `task`.
        """
        self._fit_harmonizer(X[is_reference], y[is_reference], confounds[is_reference], task)
        self.imputer_ = fit_imputer(X, confounds)
        values = impute_and_harmonize(X, confounds, self.imputer_, self.harmonizer_)
        self.mean_ = values.mean(0)
        values -= self.mean_
        sd = np.sqrt(np.einsum("ij,ij->j", values, values) / len(values))
        is_varying = sd > 100 * np.finfo(values.dtype).eps * np.abs(self.mean_)
        self.inverse_scale_ = np.divide(1, sd, out=np.zeros_like(sd), where=is_varying)
        return self._scale_in_place(values)

    def transform(self, X: np.ndarray, confounds: pd.DataFrame) -> np.ndarray:
        """Return the preprocessed `X`. No row depends on another."""
        values = impute_and_harmonize(X, confounds, self.imputer_, self.harmonizer_)
        values -= self.mean_
        return self._scale_in_place(values)

    def calibrate(self, X: np.ndarray, regressors: np.ndarray, confounds: pd.DataFrame) -> None:
        """Estimate the new sites in `confounds` from the controls `X`, whose labels have the `regressors`."""
        values = X - self.control_offset_
        if self.target_effect_ is not None:
            values -= compute_target_terms(regressors, self.target_effect_)
        self.harmonizer_.calibrate(values, confounds)

    def _fit_harmonizer(
        self, X: np.ndarray, y: np.ndarray, confounds: pd.DataFrame, task: PredictionTask
    ) -> None:
        """`X` is overwritten."""
        harmonizer = HARMONIZERS[self.harmonization]()
        is_control = task.find_controls(y)
        regressors = task.encode_effects(y)
        effects = (
            estimate_diagnosis_effect(X, regressors, confounds) if isinstance(harmonizer, Shrink) else None
        )
        self.control_offset_: np.ndarray | int = 0
        self.target_effect_: np.ndarray | None = None
        if effects is None:
            self.harmonizer_ = harmonizer.fit(X[is_control], confounds[is_control])
            return
        effect, shrunk_effect = effects
        # All rows are moved to the controls' level of the target.
        shifts = regressors - regressors[is_control].mean(0)
        # Subtracting from a feature that is mostly at its minimum would hide that from the harmonizer.
        X -= compute_target_terms(shifts, np.where(has_spike_at_minimum(X[is_control]), 0, shrunk_effect))
        self.harmonizer_ = harmonizer.fit(X, confounds)
        removed = compute_target_terms(shifts.mean(0, keepdims=True), shrunk_effect)
        self.control_offset_ = (removed - compute_target_terms(regressors.mean(0, keepdims=True), effect))[0]
        if regressors[is_control].any():
            self.target_effect_ = effect

    def _scale_in_place(self, values: np.ndarray) -> np.ndarray:
        values *= self.inverse_scale_
        return np.clip(values, -self.limit_sd, self.limit_sd, out=values)


class VoxelPreprocessor:
    """A `Preprocessor` for each chunk of the voxels, so that only one chunk is ever in memory."""

    def __init__(self, harmonization: str) -> None:
        self.harmonization = harmonization

    def fit_transform(self, dataset: Dataset, path: Path, device: str) -> DiskArray:
        """Fit to `dataset`, with its t-map on `device`. Return its preprocessed voxels, stored at `path`."""
        # It loads PyTorch, which the table models do not need.
        from bids_cad.tmask.statistic import compute_t_statistic

        preprocessed = DiskArray(path, (len(dataset), dataset.source.shape[1]), np.int8, VOXEL_STEP_SD)
        self.column_chunks_ = [
            (columns.start, columns.stop, Preprocessor(self.harmonization, VOXEL_LIMIT_SD))
            for columns in split_columns(preprocessed.shape[1])
        ]
        is_reference = dataset.is_reference
        self.t_statistics_ = np.empty(preprocessed.shape[1], np.float32)
        for columns, preprocessor in self.list_chunks():
            values = preprocessor.fit_transform(
                dataset.read_values(columns), dataset.y, dataset.confounds, is_reference, dataset.task
            )
            preprocessed[:, columns] = values
            self.t_statistics_[columns] = compute_t_statistic(
                [values], dataset.regressors, dataset.confounds, device
            )
        return preprocessed

    def transform(self, X: np.ndarray, confounds: pd.DataFrame) -> np.ndarray:
        """Return the preprocessed `X`. No row depends on another."""
        return np.hstack(
            [preprocessor.transform(X[:, columns], confounds) for columns, preprocessor in self.list_chunks()]
        )

    def list_chunks(self) -> list[tuple[slice, Preprocessor]]:
        """Return each chunk's columns and preprocessor."""
        return [(slice(start, stop), preprocessor) for start, stop, preprocessor in self.column_chunks_]

    def build_t_mask(self, threshold: float) -> np.ndarray:
        """Return which voxels have |t| of at least `threshold`.

        Tissue loss and CSF gain have opposite signs.
        """
        return np.abs(self.t_statistics_) >= threshold
