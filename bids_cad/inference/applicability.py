"""Participants to whom a saved model does not apply. They get a reason in place of a score."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

NO_SCORE = "No score:"
# The largest share of a table model's feature importance that may be missing.
MAX_MISSING_WEIGHT = 0.2
# How far a continuous confound may lie outside its training range, as a fraction of that range's width.
MAX_EXTRAPOLATION = 0.25
LISTED_FEATURE_COUNT = 4


def explain_withheld_scores(
    features: pd.DataFrame,
    confounds: pd.DataFrame,
    weights: np.ndarray | None,
    ranges: Mapping[str, Sequence[float]],
) -> pd.Series:
    """Return each row's reason from `explain_extrapolation`, else from `explain_missing_features`, else "".

    If `weights` is None, missing `features` are not checked.
    """
    reasons = explain_extrapolation(confounds, ranges)
    if weights is None:
        return reasons
    return reasons.where(reasons != "", explain_missing_features(features, weights))


def explain_missing_features(features: pd.DataFrame, weights: np.ndarray) -> pd.Series:
    """Return a reason for each row of `features` whose missing cells matter to a model, and else "".

    `weights` is (models, features): each feature's share of each model's importance.
    """
    is_missing = features.isna().to_numpy()
    missing_weights = is_missing @ weights.T
    reasons = pd.Series("", features.index, object)
    for row in np.flatnonzero(missing_weights.max(1) > MAX_MISSING_WEIGHT):
        model_weights = weights[missing_weights[row].argmax()]
        order = np.argsort(-model_weights, kind="stable")
        names = list(features.columns[order[is_missing[row, order]]])
        listed = ", ".join(names[:LISTED_FEATURE_COUNT])
        if len(names) > LISTED_FEATURE_COUNT:
            listed += f" and {len(names) - LISTED_FEATURE_COUNT} more"
        reasons.iloc[row] = (
            f"{NO_SCORE} the missing features ({listed}) carry {missing_weights[row].max():.0%} of a "
            f"model's weight; the limit is {MAX_MISSING_WEIGHT:.0%}."
        )
    return reasons


def explain_extrapolation(confounds: pd.DataFrame, ranges: Mapping[str, Sequence[float]]) -> pd.Series:
    """Return a reason for each row of `confounds` that is far outside the training `ranges`, and else ""."""
    reasons = pd.Series("", confounds.index, object)
    for name, (low, high) in reversed(list(ranges.items())):
        margin = MAX_EXTRAPOLATION * (high - low)
        # A confound that was constant in training has no effect in the model, and no scale to measure by.
        if margin:
            reasons[~confounds[name].between(low - margin, high + margin)] = (
                f"{NO_SCORE} {name} is far outside the training range, {low:g} to {high:g}; "
                f"the limits are {low - margin:g} and {high + margin:g}."
            )
    return reasons
