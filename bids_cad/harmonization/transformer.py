"""A scikit-learn transformer that imputes and harmonizes, for use in a `Pipeline`."""

from collections.abc import Hashable, Mapping, Sequence
from numbers import Integral
from typing import Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, OneToOneFeatureMixin, TransformerMixin, clone
from sklearn.utils import ClassifierTags, Tags
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

from bids_cad.design_matrix import check_confounds, validate_binary_labels, validate_features
from bids_cad.errors import BadDataError, UsageError
from bids_cad.harmonization.base import Harmonizer
from bids_cad.harmonization.imputation import fit_imputer, impute_and_harmonize


class HarmonizingTransformer(TransformerMixin, BaseEstimator):
    """Takes features and confounds in one table `X`, and returns the harmonized features alone.

    If the training rows have missing cells, each missing cell is imputed by a conditional draw, so that a
    later estimator cannot learn which cells were missing. Otherwise a missing cell becomes the mean.

    Args:
        harmonizer: a harmonizer such as `Shrink()`. A clone of it is fitted.
        confound_columns: the columns of `X` that are confounds, as a list of names or of integer indices, or
            as a dict from each confound's name to its column, such as `{"site": 0, "age": 1}`. Only the
            confound named `site` gets site terms, so an array with a site needs the dict. That confound and
            every one that is not numeric are categories, and the rest are continuous.

    Attributes:
        harmonizer_: the fitted clone of `harmonizer`.
        imputer_: the fitted imputer, or None if no training cell was missing.
        confound_indices_: the column index in `X` of each confound, by name.
        feature_indices_: the column indices in `X` of the features.
    """

    def __init__(
        self, harmonizer: Harmonizer, confound_columns: Sequence[str | int] | Mapping[str, str | int]
    ) -> None:
        self.harmonizer = harmonizer
        self.confound_columns = confound_columns

    def fit(self, X: ArrayLike, y: ArrayLike | None = None) -> Self:
        """Fit the harmonizer to the controls, and the imputer to all rows of `X`.

        `y` is 0 for a control and 1 for a case. If it is None, all rows are controls.
        """
        if not isinstance(self.harmonizer, Harmonizer):
            raise UsageError(f"harmonizer must be an instance such as Shrink(); got {self.harmonizer!r}.")
        table = self._validate_table(X, reset=True)
        self.confound_indices_ = self._resolve_confound_columns(table.columns)
        self.feature_indices_ = np.delete(np.arange(table.shape[1]), list(self.confound_indices_.values()))
        if not len(self.feature_indices_):
            raise UsageError(
                f"confound_columns leaves no feature among the n_features={table.shape[1]} columns of X."
            )
        features, confounds = self._split_table(table)
        is_control = _find_controls(y, len(table))
        self.harmonizer_ = clone(self.harmonizer).fit(features[is_control], confounds[is_control])
        self.imputer_ = fit_imputer(features, confounds)
        return self

    def transform(self, X: ArrayLike) -> np.ndarray:
        """Return the imputed and harmonized features of `X`. No row depends on another."""
        check_is_fitted(self, "harmonizer_")
        features, confounds = self._split_table(self._validate_table(X, reset=False))
        self.harmonizer_.check_confounds(confounds, len(features))
        return impute_and_harmonize(features, confounds, self.imputer_, self.harmonizer_)

    def get_feature_names_out(self, input_features: ArrayLike | None = None) -> np.ndarray:
        """Return the column names of `X`, or `input_features`, without those of the confounds."""
        return OneToOneFeatureMixin.get_feature_names_out(self, input_features)[self.feature_indices_]

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        # This is the only tag that says that y is binary.
        tags.classifier_tags = ClassifierTags(multi_class=False)
        return tags

    def _validate_table(self, X: ArrayLike, reset: bool) -> pd.DataFrame:
        if isinstance(X, pd.DataFrame):
            return validate_data(self, X, reset=reset, skip_check_array=True)
        try:
            # NumPy would convert the numbers of a nested list to text if it also held a site's name.
            values = np.array(X, object) if isinstance(X, list | tuple) else X
            values = check_array(values, dtype=None, ensure_all_finite=False, input_name="X")
        except (TypeError, ValueError) as error:
            raise BadDataError(f"X must be a data frame or a dense 2D array: {error}") from error
        validate_data(self, X, reset=reset, skip_check_array=True)
        if values.dtype.kind in "US":
            raise BadDataError(f"X has the text dtype {values.dtype}. Use a data frame, or dtype=object.")
        return pd.DataFrame(values).infer_objects()

    def _resolve_confound_columns(self, column_names: pd.Index) -> dict[Hashable, int]:
        """Return the column index of each confound by its name, given the `column_names` of `X`."""
        columns = self.confound_columns
        indices: dict[Hashable, int]
        if isinstance(columns, Mapping):
            indices = {name: _find_column(column, column_names) for name, column in columns.items()}
        elif pd.api.types.is_list_like(columns, allow_sets=False):
            column_indices = [_find_column(column, column_names) for column in columns]
            indices = {column_names[index]: index for index in column_indices}
        else:
            raise UsageError(f"confound_columns must be a list or a dict of columns; got {columns!r}.")
        if len(set(indices.values())) < len(columns):
            raise UsageError(f"confound_columns has a column more than once: {columns!r}.")
        return indices

    def _split_table(self, table: pd.DataFrame) -> tuple[np.ndarray, pd.DataFrame]:
        """Return the features and the confounds of `table`."""
        confounds = table.iloc[:, list(self.confound_indices_.values())]
        confounds = confounds.set_axis(list(self.confound_indices_), axis=1)
        check_confounds(confounds, len(table))
        return validate_features(table.iloc[:, self.feature_indices_]), confounds


def _find_column(column: object, column_names: pd.Index) -> int:
    """Return the index of `column`, a name in `column_names` or an integer index."""
    column_count = len(column_names)
    if isinstance(column, Integral) and not isinstance(column, bool):
        if not -column_count <= int(column) < column_count:
            raise UsageError(f"confound_columns has the index {column}, but X has {column_count} columns.")
        return int(column) % column_count
    if not isinstance(column, str):
        raise UsageError(f"confound_columns must hold names or integer indices; got {column!r}.")
    indices = np.flatnonzero(column_names == column)
    if len(indices) != 1:
        raise UsageError(
            f"confound_columns has the name {column!r}, but X has {len(indices)} columns of that name. "
            "For an array, give indices, such as {'site': 0, 'age': 1}."
        )
    return int(indices[0])


def _find_controls(y: ArrayLike | None, row_count: int) -> np.ndarray:
    """Return which of `row_count` rows are controls according to `y`."""
    if y is None:
        return np.ones(row_count, bool)
    is_case = validate_binary_labels(y, "y", requires_cases=False)
    if len(is_case) != row_count:
        raise BadDataError(f"X has {row_count} rows, but y has {len(is_case)}.")
    return ~is_case
