"""Read the target as its task has it. This is the one place where --task chooses a task."""

from collections.abc import Callable
from typing import NamedTuple

import pandas as pd

from bids_cad.cohort.columns.catalog import ColumnCatalog
from bids_cad.cohort.columns.classes import read_classes, read_trained_classes
from bids_cad.cohort.columns.diagnosis import (
    Diagnosis,
    find_trained_target,
    read_diagnosis,
    read_optional_diagnosis,
    read_target_column,
)
from bids_cad.cohort.columns.vocabulary import Kind, classify_name
from bids_cad.cohort.tables.ages import check_ages
from bids_cad.cohort.tables.values import looks_numeric, to_numbers
from bids_cad.config import CohortConfig
from bids_cad.errors import BadDataError, UsageError
from bids_cad.tasks import PredictionTask, RegressionTask


class TargetReader(NamedTuple):
    """`read` takes which scans meet --where. `read_trained` takes a saved model's columns and task."""

    read: Callable[[ColumnCatalog, CohortConfig, pd.Series], Diagnosis]
    read_trained: Callable[[ColumnCatalog, CohortConfig, CohortConfig, PredictionTask], Diagnosis]


def _read_numbers(catalog: ColumnCatalog, requested: CohortConfig, is_included: pd.Series) -> Diagnosis:
    target, texts = read_target_column(catalog.phenotypes, requested)
    if not looks_numeric(texts):
        raise BadDataError(
            f"--task regression needs numbers, but {target!r} has {texts.dropna().iloc[0]!r}. "
            "For classes, use --task multiclass."
        )
    diagnosis = _parse_target(catalog, target)
    if diagnosis.labels[is_included].nunique() == 2:
        raise BadDataError(
            f"{target!r} has only two values, so they are classes. Leave --task regression out."
        )
    return diagnosis


def _read_trained_numbers(
    catalog: ColumnCatalog, requested: CohortConfig, trained: CohortConfig, task: PredictionTask
) -> Diagnosis:
    if requested.control or requested.case:
        raise UsageError(f"The model predicts the number {trained.target}, and takes no --control or --case.")
    target = find_trained_target(catalog.phenotypes, requested, trained)
    if not target and classify_name(str(trained.target)) is Kind.AGE:
        target = catalog.find_age(set())
    if target:
        return _parse_target(catalog, target)
    values = pd.Series(index=range(len(catalog.phenotypes.scans)), dtype=float)
    return Diagnosis(str(trained.target), values, values, task)


def _parse_target(catalog: ColumnCatalog, target: str) -> Diagnosis:
    is_age = catalog.get_kind(target) is Kind.AGE
    numbers = to_numbers(catalog.phenotypes.get_cells(target, is_diagnosis=True), positive=is_age)
    if is_age:
        check_ages(numbers)
    numbers = numbers.reset_index(drop=True)
    return Diagnosis(target, numbers, numbers, RegressionTask())


TARGET_READERS = {
    "binary": TargetReader(
        lambda catalog, requested, _: read_diagnosis(catalog.phenotypes, requested),
        lambda catalog, requested, trained, _: read_optional_diagnosis(
            catalog.phenotypes, requested, trained
        ),
    ),
    "multiclass": TargetReader(read_classes, read_trained_classes),
    "regression": TargetReader(_read_numbers, _read_trained_numbers),
}
