"""What the confounds leave of a continuous target, and of a model's predictions."""

import numpy as np
import pandas as pd

from bids_cad.audit.matrices import Matrix, compute_gram_matrix, compute_leverages
from bids_cad.audit.terms import PENALTY, ConfoundTerms

# With a smaller share of its variance left, the confounds determine the target.
MIN_RESIDUAL_SHARE = 1e-3


class Residualization:
    """The linear model of `y` on the `ConfoundTerms` of `confounds`. Each of `groups` is one cluster.

    Attributes:
        residuals: those of `y`.
        leverages: each row's share of a degree of freedom that the model uses.
    """

    def __init__(self, y: np.ndarray, confounds: pd.DataFrame, groups: np.ndarray) -> None:
        self._y = y
        self._clusters = np.unique(groups, return_inverse=True)[1]
        terms = ConfoundTerms(confounds)
        self._fit_columns(columns := terms.build_matrix(confounds))
        if not self.effective_n:
            return
        errors = self.residuals / self.residuals.std()
        variances = np.ones(len(y))
        if terms.select_candidates(confounds, columns, errors, variances, self._clusters, self.effective_n):
            self._fit_columns(terms.build_matrix(confounds))

    @property
    def degrees_of_freedom(self) -> float:
        """The residual degrees of freedom, for independent rows."""
        return float(len(self._y) - self.leverages.sum())

    @property
    def effective_n(self) -> float:
        """`degrees_of_freedom` over Kish's design effect for perfectly correlated relatives, or else 0."""
        if not np.ptp(self._y) or self.residuals.var() <= MIN_RESIDUAL_SHARE * self._y.var():
            return 0
        sizes = np.bincount(self._clusters)
        return self.degrees_of_freedom * len(self._y) / float(sizes @ sizes)

    def compute_residuals(self, values: np.ndarray) -> np.ndarray:
        """Return the residuals of `values`, which has a number for each row."""
        centred = values - values.mean() if np.ptp(values) else np.zeros(len(values))
        return centred - self._columns @ (self._inverse @ (self._columns.T @ centred))

    def _fit_columns(self, columns: Matrix) -> None:
        self._columns = columns
        self._inverse = np.linalg.inv(compute_gram_matrix(columns) + PENALTY * np.eye(columns.shape[1]))
        self.leverages = compute_leverages(columns, self._inverse)
        self.residuals = self.compute_residuals(self._y)
