"""Validate the `y` of `evaluate`, and return it with its task."""

from collections.abc import Callable

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from bids_cad.design_matrix import validate_binary_labels
from bids_cad.errors import BadDataError
from bids_cad.tasks.base import PredictionTask
from bids_cad.tasks.classes import BINARY, MAX_CLASS_COUNT, MulticlassTask
from bids_cad.tasks.regression import RegressionTask

Labels = tuple[np.ndarray, PredictionTask]


def _validate_binary(y: ArrayLike) -> Labels:
    try:
        return validate_binary_labels(y, "y"), BINARY
    except BadDataError as error:
        values = np.asarray(y, object)
        if values.ndim != 1 or len(set(map(repr, values[pd.notna(values)]))) <= 2:
            raise
        raise BadDataError(f"{error} For more values, set task to 'multiclass' or 'regression'.") from None


def _validate_classes(y: ArrayLike) -> Labels:
    _check_vector(y)
    try:
        classes = pd.Categorical(y).remove_unused_categories()
    except TypeError as error:
        raise BadDataError(f"y must hold one label for each row: {error}") from error
    levels = classes.categories
    if not 2 < len(levels) <= MAX_CLASS_COUNT:
        raise BadDataError(
            f"With task='multiclass', y must have 3 to {MAX_CLASS_COUNT} classes; got {len(levels)}."
        )
    is_float = levels.dtype.kind == "f"
    names = [f"{level:.15g}" if is_float else str(level) for level in levels]
    if len(set(names)) < len(names):
        raise BadDataError(f"y mixes numbers and text for one class; got {levels.tolist()}.")
    is_ordered = bool(classes.ordered or (is_float and (levels % 1 != 0).any()))
    return classes.codes.astype(int), MulticlassTask(names, is_ordered)


def _validate_numbers(y: ArrayLike) -> Labels:
    _check_vector(y)
    try:
        values = np.asarray(y, float)
    except (TypeError, ValueError) as error:
        raise BadDataError(f"With task='regression', y must hold numbers: {error}") from error
    if not np.isfinite(values).all() or len(np.unique(values)) <= 2:
        raise BadDataError(
            f"With task='regression', y must have over 2 values, all finite; "
            f"got {np.unique(values)[-5:].tolist()}."
        )
    return values, RegressionTask()


def _check_vector(y: ArrayLike) -> None:
    values = np.asarray(y, object)
    if values.ndim != 1:
        raise BadDataError(f"y must be one-dimensional; got shape {values.shape}.")
    if missing_count := pd.isna(values).sum():
        raise BadDataError(f"y has {missing_count} missing values. Drop those rows.")


LABEL_VALIDATORS: dict[str, Callable[[ArrayLike], Labels]] = {
    "binary": _validate_binary,
    "multiclass": _validate_classes,
    "regression": _validate_numbers,
}
