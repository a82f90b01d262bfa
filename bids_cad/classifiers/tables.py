"""The two table models of Touvron et al. 2019, as scikit-learn classifiers."""

from typing import Any, Self

import numpy as np
from lightgbm import Booster
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.svm import LinearSVC, LinearSVR
from sklearn.utils import Tags
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, check_consistent_length, check_is_fitted, validate_data

from bids_cad.classifiers import trees

GBDT_ROUNDS = 100


def make_svm(cost: float) -> LinearSVC:
    """Return a linear SVM with the penalty parameter `cost`, solved in the primal."""
    return LinearSVC(C=cost, dual=False, tol=1e-3, max_iter=5000)


class BinaryClassifier(ClassifierMixin, BaseEstimator):
    """Validates the arguments of a classifier of two classes.

    A subclass has `_fit`, `_fit_values` and `_score`.
    """

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Fit to the features `X` and the two classes in `y`, with the rows weighted by `sample_weight`."""
        features, labels = validate_data(self, X, y, dtype=[np.float64, np.float32])
        if labels.dtype.kind not in "biu":
            check_classification_targets(labels)
        self.classes_, codes = np.unique(labels, return_inverse=True)
        if len(self.classes_) != 2:
            raise ValueError(
                f"Only binary classification is supported. y has {len(self.classes_)} class(es)."
            )
        weights = np.ones(len(codes))
        if sample_weight is not None:
            weights = check_array(sample_weight, ensure_2d=False, dtype=float, input_name="sample_weight")
            check_consistent_length(codes, weights)
            if weights.ndim != 1 or not weights.any():
                raise ValueError("sample_weight must have one weight for each row, and not all may be zero.")
        self._fit(features, codes, weights)
        return self

    def fit_values(self, features: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> Self:
        """Fit the same model to standardized `targets` by squared error.

        `decision_function` then predicts.
        """
        self.n_features_in_ = features.shape[1]
        self._fit_values(features, targets, weights)
        return self

    def decision_function(self, X: ArrayLike) -> np.ndarray:
        """Return a score for each row of `X`, which is positive for `classes_[1]`."""
        check_is_fitted(self)
        return self._score(validate_data(self, X, reset=False, dtype=[np.float64, np.float32]))

    def predict(self, X: ArrayLike) -> np.ndarray:
        """Return the more likely class of each row of `X`."""
        is_positive = self.decision_function(X) > 0
        return self.classes_[is_positive.astype(int)]

    def _fit(self, features: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> None:
        raise NotImplementedError

    def _fit_values(self, features: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> None:
        raise NotImplementedError

    def _score(self, features: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = False
        return tags


class Svm(BinaryClassifier):
    """A linear SVM with the penalty parameter `cost`. It keeps only its coefficients."""

    def __init__(self, cost: float = 0.01) -> None:
        self.cost = cost

    def _fit(self, features: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> None:
        svm = make_svm(self.cost).fit(features, labels, weights)
        self.coef_ = svm.coef_[0]
        self.intercept_ = svm.intercept_[0]

    def _fit_values(self, features: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> None:
        svm = LinearSVR(C=self.cost, loss="squared_epsilon_insensitive", dual=False).fit(
            features, targets, weights
        )
        self.coef_ = svm.coef_
        self.intercept_ = svm.intercept_[0]

    def _score(self, features: np.ndarray) -> np.ndarray:
        return features @ self.coef_ + self.intercept_

    @property
    def feature_importances_(self) -> np.ndarray:
        """Each standardized feature's squared coefficient."""
        return self.coef_**2


class Gbdt(BinaryClassifier):
    """Gradient-boosted trees of at most `depth` levels. `random_state` seeds the sampling of features."""

    def __init__(self, depth: int = 3, random_state: int | None = None) -> None:
        self.depth = depth
        self.random_state = random_state

    def _fit(self, features: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> None:
        self._train_booster(features, labels, weights, "binary")

    def _fit_values(self, features: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> None:
        self._train_booster(features, targets, weights, "regression")

    def _train_booster(
        self, features: np.ndarray, y: np.ndarray, weights: np.ndarray, objective: str
    ) -> None:
        self.booster_ = trees.train_booster(
            features,
            y,
            weights,
            GBDT_ROUNDS,
            objective=objective,
            seed=self.random_state,
            max_depth=self.depth,
            num_leaves=2**self.depth,
            min_data_in_leaf=5,
            lambda_l2=1,
        )

    def _score(self, features: np.ndarray) -> np.ndarray:
        return trees.predict_booster(self.booster_, features)

    @property
    def feature_importances_(self) -> np.ndarray:
        """Each feature's total split gain."""
        return self.booster_.feature_importance("gain")

    def __getstate__(self) -> dict[str, Any]:
        # A pickled Booster would carry its training data.
        state = dict(super().__getstate__())
        if "booster_" in state:
            state["booster_"] = self.booster_.model_to_string()
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "booster_" in state:
            self.booster_ = Booster(model_str=state["booster_"])
