"""Fit and score any scikit-learn estimator in one way, whichever optional methods it has."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import logit
from sklearn.base import clone
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import has_fit_parameter

# A probability of 0 or 1 would have infinite log odds.
MIN_PROBABILITY = 1e-3


@dataclass(frozen=True)
class MultiOutputModel:
    """One of the fitted `estimators` for each contrast."""

    estimators: list[Any]

    def decision_function(self, X: np.ndarray) -> np.ndarray:
        """Return the (rows, contrasts) scores of `X`."""
        return np.column_stack([compute_scores(estimator, X) for estimator in self.estimators])

    @property
    def feature_importances_(self) -> np.ndarray:
        """The sum of the estimators' importances."""
        return np.sum([estimator.feature_importances_ for estimator in self.estimators], 0)


def fit_estimator(
    estimator: Any,
    params: dict[str, Any],
    X: np.ndarray,
    y: np.ndarray,
    weights: np.ndarray,
    random_state: int,
) -> Any:
    """Return a clone of `estimator`, with `params`, fitted to `X` and the contrasts `y`.

    A boolean `y` is classified, and each of several columns gets a clone. It gets `weights` if it takes a
    `sample_weight`, and `random_state` for each seed that it leaves unset.
    """
    if y.ndim > 1:
        return MultiOutputModel(
            [fit_estimator(estimator, params, X, column, weights, random_state) for column in y.T]
        )
    classifier = clone(estimator).set_params(**clone(params, safe=False))
    seeds = {
        name: random_state
        for name, value in classifier.get_params().items()
        if name.rpartition("__")[2] == "random_state" and value is None
    }
    classifier.set_params(**seeds)
    is_continuous = y.dtype.kind == "f"
    if is_continuous and hasattr(classifier, "fit_values"):
        return classifier.fit_values(X, y, weights)
    weight_parameter = find_weight_parameter(classifier)
    fit_params = {weight_parameter: weights} if weight_parameter else {}
    # The same array trains every model, and an estimator may overwrite its input.
    classifier.fit(X.copy("K"), y.astype(float if is_continuous else int), **fit_params)
    return classifier


def find_weight_parameter(estimator: Any) -> str | None:
    """Return the argument of `estimator.fit` that takes the rows' weights, or None if there is none."""
    if isinstance(estimator, Pipeline):
        step_name, final_step = estimator.steps[-1]
        parameter = find_weight_parameter(final_step)
        return f"{step_name}__{parameter}" if parameter else None
    return "sample_weight" if has_fit_parameter(estimator, "sample_weight") else None


def compute_scores(classifier: Any, X: np.ndarray) -> np.ndarray:
    """Return the fitted `classifier`'s scores for `X`, which are higher on a contrast's positive side."""
    if hasattr(classifier, "decision_function"):
        return _squeeze_scores(classifier.decision_function(X))
    if hasattr(classifier, "predict_proba"):
        # Squeezed and not clipped, so that the ranking is kept.
        return logit(
            MIN_PROBABILITY + (1 - 2 * MIN_PROBABILITY) * classifier.predict_proba(X)[:, 1].astype(float)
        )
    return _squeeze_scores(np.asarray(classifier.predict(X), float))


def _squeeze_scores(scores: np.ndarray) -> np.ndarray:
    return np.ravel(scores) if np.shape(scores)[1:] == (1,) else scores
