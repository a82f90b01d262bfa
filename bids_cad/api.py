"""`evaluate`: the default analysis as a function of arrays."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.cluster.hierarchy import DisjointSet
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV, ParameterGrid
from sklearn.utils import get_tags
from sklearn.utils.validation import check_array

from bids_cad.classifiers.registry import MODEL_SPECS, InputType, ModelSpec, get_model_spec, select_specs
from bids_cad.cohort.families import assign_families
from bids_cad.config import HARMONIZATIONS, TASKS, WEIGHTINGS, check_choice
from bids_cad.design_matrix import check_confounds
from bids_cad.errors import BadDataError, UsageError
from bids_cad.evaluation.cross_validation import CrossValidation
from bids_cad.evaluation.dataset import Dataset
from bids_cad.evaluation.names import CONFOUNDS_ONLY, QUALITY_ONLY, SELECTED
from bids_cad.evaluation.options import MAX_REPEATS, MAX_SEED, TrainingOptions
from bids_cad.evaluation.result import EvaluationResult
from bids_cad.evaluation.score_audit import ScoreAudit
from bids_cad.evaluation.tasks import SerialExecutor
from bids_cad.size_limits import check_confound_levels, check_feature_size
from bids_cad.splitting import OUTER_FOLDS, count_groups_per_class, encode_groups
from bids_cad.tasks import PredictionTask
from bids_cad.tasks.labels import LABEL_VALIDATORS

RESERVED_NAMES = (SELECTED, CONFOUNDS_ONLY, QUALITY_ONLY)


def evaluate(
    X: ArrayLike,
    y: ArrayLike,
    confounds: pd.DataFrame | None = None,
    estimators: Mapping[str, Any] | Sequence[str] | None = None,
    groups: ArrayLike | None = None,
    random_state: int = 0,
    *,
    task: str = "binary",
    harmonization: str = "shrink",
    weighting: str = "overlap",
    repeats: int | None = None,
) -> EvaluationResult:
    """Cross-validate models, and say how much of their score is due to the confounds.

    It runs the nested folds, the harmonization, the audit and the verdict of the command, in this process,
    and reads and writes no file. Rows are matched by position.

    Args:
        X: (participants, features). NaN is a missing cell. A data frame's index names the participants.
        y: for `binary`, 1 for a case and 0 for a control. For `multiclass`, any labels, of which the first in
            sorted or categorical order is the reference. An ordered categorical, or numbers that are not all
            whole, give the classes an order. For `regression`, numbers.
        confounds: `site` and every column that is not numeric are categories, and the rest are continuous.
        estimators: by name, a scikit-learn classifier (for `regression`, a regressor), a pair of one and its
            parameter grid, a `GridSearchCV`, a `ModelSpec`, or the name of a built-in table model. A list of
            built-in names will do too. The default is all the built-in table models.
        groups: a family ID for each row, or a missing value for a participant without relatives. Rows that
            are as alike as rescans share a fold in any case.
        random_state: the seed of the folds, and of each estimator whose own `random_state` is None.
        task: as for `--task`.
        harmonization: as for `--harmonization`.
        weighting: as for `--weighting`.
        repeats: as for `--repeats`.

    Raises:
        ValueError: if an argument is invalid.
    """
    check_choice("task", task, TASKS)
    check_choice("harmonization", harmonization, HARMONIZATIONS)
    check_choice("weighting", weighting, WEIGHTINGS)
    if not isinstance(random_state, Integral) or not 0 <= random_state <= MAX_SEED:
        raise UsageError(f"random_state must be an integer from 0 to {MAX_SEED}; got {random_state!r}.")
    if repeats is not None and (not isinstance(repeats, Integral) or not 1 <= repeats <= MAX_REPEATS):
        raise UsageError(f"repeats must be None, or an integer from 1 to {MAX_REPEATS}; got {repeats!r}.")
    labels, prediction_task = LABEL_VALIDATORS[task](y)
    options = TrainingOptions(
        _build_specs(estimators, prediction_task.estimator_type),
        harmonization,
        weighting,
        random_state=int(random_state),
        repeat_count=repeats,
    )
    dataset = _build_dataset(X, labels, confounds, groups, prediction_task)
    cross_validation = CrossValidation(ScoreAudit(dataset, options))
    return cross_validation.collect_results(SerialExecutor().run(cross_validation.build_tasks()))


def _build_dataset(
    X: ArrayLike,
    labels: np.ndarray,
    confounds: pd.DataFrame | None,
    groups: ArrayLike | None,
    task: PredictionTask,
) -> Dataset:
    check_feature_size(X)
    try:
        # Column-major, as the command's features are, so that sums round in the same way.
        features = check_array(X, dtype=float, order="F", ensure_all_finite="allow-nan", input_name="X")
    except (TypeError, ValueError) as error:
        raise BadDataError(f"X must be a dense (participants, features) array of numbers: {error}") from error
    row_count = len(features)
    if len(labels) != row_count:
        raise BadDataError(f"X has {row_count} rows, but y has {len(labels)}.")
    if confounds is None:
        confounds = pd.DataFrame(index=range(row_count))
    check_confounds(confounds, row_count)
    check_feature_size(features)
    check_confound_levels(confounds)
    confounds = confounds.reset_index(drop=True)
    if groups is not None and np.shape(groups) != (row_count,):
        raise BadDataError(f"groups must have shape ({row_count},), as y has; got {np.shape(groups)}.")
    family_codes = _join_rescans(encode_groups(groups, row_count), features, confounds)
    counts = count_groups_per_class(task.stratify(labels), family_codes, len(task.stratum_names))
    if min(counts) < OUTER_FOLDS:
        listing = " and ".join(
            f"{count} {name}" for count, name in zip(counts, task.stratum_names, strict=True)
        )
        raise BadDataError(
            f"y needs {OUTER_FOLDS} unrelated participants in each class or half; got {listing}."
        )
    participant_ids = X.index.to_flat_index() if isinstance(X, pd.DataFrame) else None
    return Dataset.from_array(features, confounds, family_codes, labels, participant_ids, task)


def _join_rescans(family_codes: np.ndarray, features: np.ndarray, confounds: pd.DataFrame) -> np.ndarray:
    """Return `family_codes`, with two families merged wherever their rows are as alike as rescans."""
    detected = assign_families(pd.DataFrame(index=confounds.index), pd.DataFrame(features), confounds)
    families = DisjointSet(family_codes)
    for rows in detected.groupby(detected).indices.values():
        for row in rows[1:]:
            families.merge(family_codes[rows[0]], family_codes[row])
    return encode_groups([families[code] for code in family_codes], len(family_codes))


def _build_specs(
    estimators: Mapping[str, Any] | Sequence[str] | None, estimator_type: str
) -> tuple[ModelSpec, ...]:
    if estimators is None:
        return select_specs(MODEL_SPECS.values(), InputType.TABLES)
    if isinstance(estimators, list | tuple) and all(isinstance(name, str) for name in estimators):
        estimators = {name: name for name in estimators}
    if not isinstance(estimators, Mapping) or not estimators:
        raise UsageError(
            f"estimators must be a non-empty dict of {estimator_type}s by name; got {estimators!r}."
        )
    for name in estimators:
        if not isinstance(name, str) or name in RESERVED_NAMES:
            raise UsageError(
                f"estimators: a name must be text other than {', '.join(RESERVED_NAMES)}; got {name!r}."
            )
    return tuple(_build_spec(name, estimator, estimator_type) for name, estimator in estimators.items())


def _build_spec(name: str, estimator: Any, estimator_type: str) -> ModelSpec:
    match estimator:
        case str():
            spec = replace(get_model_spec(estimator), name=name)
        case ModelSpec():
            spec = replace(estimator, name=name)
        case GridSearchCV():
            # Its own folds would split families, and would share the harmonization between their two sides.
            spec = ModelSpec(name, estimator.estimator, estimator.param_grid)
        case (classifier, param_grid) if isinstance(estimator, tuple | list):
            spec = ModelSpec(name, classifier, param_grid)
        case _:
            spec = ModelSpec(name, estimator)
    if spec.input_type is not InputType.TABLES:
        raise UsageError(f"estimators[{name!r}] is an image model, which only the command can run.")
    try:
        classifier = spec.build_estimator()
        for params in ParameterGrid(spec.param_grid):
            candidate = clone(classifier).set_params(**params)
            # A built-in model has a loss for every task.
            if get_tags(candidate).estimator_type != estimator_type and not hasattr(candidate, "fit_values"):
                raise TypeError(f"{classifier!r} is not a {estimator_type}")
        if not len(ParameterGrid(spec.param_grid)):
            raise ValueError("the grid is empty")
    except (AttributeError, ImportError, TypeError, ValueError) as error:
        raise UsageError(
            f"estimators[{name!r}] must be a scikit-learn {estimator_type}, with a valid grid if any: {error}"
        ) from error
    return spec
