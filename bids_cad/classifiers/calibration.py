"""Map a model's scores to log odds, so that the scores of different folds can be pooled."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from bids_cad.design_matrix import compute_balanced_weights

# In log odds per standard deviation of the score. The lower bound keeps a poor validation result from erasing
# or reversing the ranking, and keeps chance differences between the folds' slopes from lowering the pooled
# AUC. The upper bound keeps a perfect result from giving probabilities of 0 and 1.
SLOPE_BOUNDS = (0.4, 4.0)


@dataclass(frozen=True)
class Calibration:
    """A line through 0 at `midpoint`. With several contrasts, both attributes have a value for each."""

    midpoint: Any
    slope: Any

    @classmethod
    def fit(cls, scores: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> Calibration:
        """Fit normal distributions of equal variance and prior to the held-out `scores` of each class."""
        case_mean, control_mean = (
            np.average(scores[rows], weights=weights[rows]) for rows in (labels, ~labels)
        )
        squared_residuals = (scores - np.where(labels, case_mean, control_mean)) ** 2
        difference = case_mean - control_mean
        variance = np.average(squared_residuals, weights=compute_balanced_weights(labels, weights))
        sd = np.sqrt(variance + difference**2 / 4)
        if sd < 1e-9:
            return cls(0.0, 0.0)
        slope = np.clip(difference * sd / max(variance, 1e-18), *SLOPE_BOUNDS) / sd
        return cls(float(control_mean + difference / 2), float(slope))

    def transform(self, scores: np.ndarray) -> np.ndarray:
        """Return the part of the linear predictors that is due to `scores`."""
        return self.slope * (scores.astype(float) - self.midpoint)

    def compute_offsets(self, confounds: pd.DataFrame) -> np.ndarray | float:
        """Return the part that is due to `confounds`. Log odds for equal priors have none."""
        return 0.0

    def remove_sites(self, sites: Collection[str]) -> None:
        """Delete any terms of `sites`."""
