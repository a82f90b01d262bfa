"""The learners of Touvron et al. 2019, section 3.1. Each tunes its hyperparameter by cross-validation."""

import warnings
from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import lasso_path

from bids_cad.classifiers import tables, trees
from bids_cad.design_matrix import compute_balanced_weights
from bids_cad.splitting import make_splitter

FOREST_TREES = 50
# With few rows, the SVM's dual problem is solved three times as fast. The tolerance is LIBLINEAR's default.
MAX_DUAL_ROWS_PER_FEATURE = 3
DUAL_TOLERANCE = 0.1
Learner = Callable[[np.ndarray, np.ndarray, np.ndarray, Sequence[float], int], list[np.ndarray]]
"""Takes x, y, x_test, hyperparameters and a seed, and returns the predictions for each hyperparameter."""


def _fit_predict_svm(
    x: np.ndarray, y: np.ndarray, x_test: np.ndarray, costs: Sequence[float], seed: int
) -> list[np.ndarray]:
    weights = compute_balanced_weights(y)
    solver = {"dual": True, "tol": DUAL_TOLERANCE} if len(x) < MAX_DUAL_ROWS_PER_FEATURE * x.shape[1] else {}
    models = (tables.make_svm(cost).set_params(random_state=seed, **solver) for cost in costs)
    return [model.fit(x, y, weights).predict(x_test) for model in models]


def _fit_predict_gbdt(
    x: np.ndarray, y: np.ndarray, x_test: np.ndarray, rounds: Sequence[float], seed: int
) -> list[np.ndarray]:
    levels, codes = np.unique(y, return_inverse=True)
    options = {"num_class": len(levels), "num_leaves": 4, "min_data_in_leaf": 3, "learning_rate": 0.2}
    model = trees.train_booster(
        x, codes, compute_balanced_weights(y), int(max(rounds)), objective="multiclass", seed=seed, **options
    )
    return [levels[trees.predict_booster(model, x_test, int(count)).argmax(1)] for count in rounds]


def _fit_predict_lasso(
    x: np.ndarray, y: np.ndarray, x_test: np.ndarray, alphas: Sequence[float], seed: int
) -> list[np.ndarray]:
    # On uninformative features, the weakest penalties do not converge, and are not chosen.
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        coefs = lasso_path(x - x.mean(0), y - y.mean(), alphas=np.array(alphas), tol=1e-3)[1]
    return list(((x_test - x.mean(0)) @ coefs + y.mean()).T)


def _fit_predict_forest(
    x: np.ndarray, y: np.ndarray, x_test: np.ndarray, leaves: Sequence[float], seed: int
) -> list[np.ndarray]:
    if len(y) < 4:
        return [np.full(len(x_test), y.mean())] * len(leaves)
    options = {
        "boosting": "rf",
        "bagging_freq": 1,
        "bagging_fraction": 0.63,
        "min_data_in_leaf": 2,
        "seed": seed,
    }
    return [
        trees.predict_booster(
            trees.train_booster(x, y, None, FOREST_TREES, num_leaves=int(leaf_count), **options), x_test
        )
        for leaf_count in leaves
    ]


# Hyperparameters go from simple to flexible, and a tie goes to the simpler.
CLASSIFIERS: dict[str, tuple[Learner, Sequence[float]]] = {
    "linear": (_fit_predict_svm, (0.003, 0.03, 0.3)),
    "nonlinear": (_fit_predict_gbdt, (5, 15, 40)),
}
REGRESSORS: dict[str, tuple[Learner, Sequence[float]]] = {
    "linear": (_fit_predict_lasso, (1, 0.3, 0.2, 0.1, 0.05, 0.02, 0.01)),
    "nonlinear": (_fit_predict_forest, (4, 32)),
}


def fit_and_predict(
    kind: str,
    x: np.ndarray,
    y: np.ndarray,
    x_test: np.ndarray,
    rng: np.random.Generator,
    groups: np.ndarray | None = None,
) -> np.ndarray:
    """Tune and train a learner of `kind` on `x` and `y`, and return its predictions for `x_test`.

    A float `y`, of unit variance, is regressed. Any other has classes, which get equal weight. The
    cross-validation keeps the rows of each of `groups` together.
    """
    is_regression = y.dtype.kind == "f"
    seed = int(rng.integers(2**31))
    learner, hyperparameters = (REGRESSORS if is_regression else CLASSIFIERS)[kind]
    no_confounds = pd.DataFrame(index=range(len(y)))
    splits = make_splitter("learner", rng).split(no_confounds, None if is_regression else y, groups)
    losses = np.zeros(len(hyperparameters))
    weights = np.ones(len(y)) if is_regression else compute_balanced_weights(y)
    for train, test in splits:
        if len(np.unique(y[train])) > 1:
            predictions = np.array(learner(x[train], y[train], x[test], hyperparameters, seed))
            losses += ((predictions - y[test]) ** 2 if is_regression else predictions != y[test]) @ weights[
                test
            ]
    return learner(x, y, x_test, [hyperparameters[int(losses.argmin())]], seed)[0]
