"""`selected`: the weighted mean of the models' linear predictors, such as their calibrated log odds."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from scipy.special import softmax
from sklearn.model_selection import ParameterGrid

from bids_cad.classifiers.registry import ModelSpec
from bids_cad.tasks import BINARY, PredictionTask

# A model with a smaller weight has too little effect on `selected` for its input to count in the checks.
MIN_MEMBER_WEIGHT = 0.02


def compute_ensemble_weights(
    specs: Sequence[ModelSpec],
    inner_scores: pd.DataFrame,
    effective_n: pd.Series,
    task: PredictionTask = BINARY,
) -> pd.DataFrame:
    """Return weights that sum to 1 in each row of `inner_scores`, which has a column for each of `specs`.

    A model's prior weight falls by a factor of e for each standard error by which it trails the best. So the
    models are averaged unless the inner cross-validation, on `effective_n` participants, can tell them apart.
    """
    standard_errors = task.estimate_inner_errors(inner_scores.max(axis=1), effective_n.clip(lower=1))
    log_weights = inner_scores.div(standard_errors, axis=0) + np.log(
        _compute_priors(specs)[inner_scores.columns]
    )
    return pd.DataFrame(softmax(log_weights.to_numpy(), 1), inner_scores.index, inner_scores.columns)


def _compute_priors(specs: Sequence[ModelSpec]) -> pd.Series:
    """The table models together weigh as much as the image models, however many there are of each.

    The best of several candidates has an optimistic inner score, so a model's prior is divided among them.
    """
    priors = pd.Series({spec.name: 1 / len(ParameterGrid(spec.param_grid)) for spec in specs})
    return priors / priors.groupby([spec.input_type for spec in specs]).transform("sum")


def list_members(weights: Mapping[str, float]) -> list[str]:
    """Return the models that bear on the ensemble with these `weights`."""
    threshold = min(MIN_MEMBER_WEIGHT, max(weights.values()))
    return [name for name, weight in weights.items() if weight >= threshold]
