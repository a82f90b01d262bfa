"""Boosted trees and random forests through LightGBM's own API, since the audit fits so many small ones."""

from typing import Any

import lightgbm
import numpy as np

# One thread makes the result the same on any machine.
BOOSTER_PARAMS = {
    "num_threads": 1,
    "force_col_wise": True,
    "verbosity": -1,
    "feature_pre_filter": False,
    "max_bin": 31,
    "min_data_in_bin": 1,
    "feature_fraction": 0.3,
    "metric": "none",
}


def train_booster(
    X: np.ndarray, y: np.ndarray, weights: np.ndarray | None, round_count: int, **params: Any
) -> lightgbm.Booster:
    """Fit `round_count` trees to `X` and `y`, with the row `weights`. `params` override `BOOSTER_PARAMS`."""
    dataset = lightgbm.Dataset(X, y, weight=weights)
    return lightgbm.train(BOOSTER_PARAMS | params, dataset, round_count, keep_training_booster=True)


def predict_booster(booster: lightgbm.Booster, X: np.ndarray, round_count: int | None = None) -> np.ndarray:
    """Return the log odds, or the regression value, of the first `round_count` trees for each row of `X`."""
    # A forest's raw score is the sum of its trees, not their mean.
    is_raw = booster.params.get("boosting") != "rf"
    return np.asarray(booster.predict(X, num_iteration=round_count, raw_score=is_raw, num_threads=1))
