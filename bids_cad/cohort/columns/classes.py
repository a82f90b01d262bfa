"""--task multiclass: find the classes of the target, and their order."""

from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from bids_cad.cohort.columns.catalog import ColumnCatalog
from bids_cad.cohort.columns.diagnosis import (
    MAX_LISTED_LEVELS,
    Diagnosis,
    find_trained_target,
    format_listing,
    is_control_level,
    read_target_column,
    suggest_task,
    warn_of_unlabelled_levels,
)
from bids_cad.cohort.columns.names import TARGET_NAMES
from bids_cad.cohort.phenotypes.lookup import Phenotypes
from bids_cad.cohort.tables.reader import get_column_key
from bids_cad.cohort.tables.values import get_level_key, parse_number
from bids_cad.config import CohortConfig, format_suggestion
from bids_cad.errors import BadDataError, UsageError
from bids_cad.tasks import MulticlassTask, PredictionTask
from bids_cad.tasks.classes import MAX_CLASS_COUNT

# It joins the values that an option makes one class.
SEPARATOR = "+"
# The stages of cognitive decline after the controls, by level key.
STAGES = {"smc": 1, "scd": 1, "emci": 2, "mci": 3, "lmci": 4, "ad": 5, "dementia": 5}


@dataclass(frozen=True)
class _Levels:
    """The distinct `values` of the column `target`."""

    phenotypes: Phenotypes
    target: str
    values: list[str]

    def resolve_class(self, name: str) -> list[str]:
        """Return the level `name`, or else those that it joins, as far as they exist."""
        by_key = {get_level_key(level): level for level in self.values}
        for parts in ([name], name.split(SEPARATOR)):
            keys = [self.phenotypes.resolve_level(self.target, part.strip()) for part in parts]
            if levels := [by_key[key] for key in keys if key in by_key]:
                return levels
        return []

    def require_classes(self, names: Sequence[str], option: str) -> list[list[str]]:
        """Return the levels of each of `names`, the values of `option`."""
        classes = list(map(self.resolve_class, names))
        for name, levels in zip(names, classes, strict=True):
            for part in name.split(SEPARATOR) if SEPARATOR not in "".join(levels) else ():
                if not self.resolve_class(part):
                    hint = format_suggestion(part, self.values)
                    raise UsageError(
                        f"{option}: no participant with a scan has {part!r} for {self.target!r}. {hint}"
                    )
        return classes

    def list_controls(self) -> list[str]:
        """Return the levels whose names mean a control."""
        return [level for level in self.values if is_control_level(self.phenotypes, self.target, level)]


def read_classes(catalog: ColumnCatalog, requested: CohortConfig, is_included: pd.Series) -> Diagnosis:
    """Return the classes that `requested` defines.

    By default, each value in the scans `is_included` is one.
    """
    if requested.class_order and requested.case:
        raise UsageError("--class-order already lists the classes, so it takes no --case.")
    target, values = read_target_column(catalog.phenotypes, requested)
    levels = _Levels(catalog.phenotypes, target, sorted(values.dropna().unique()))
    controls = [level for found in levels.require_classes(requested.control, "--control") for level in found]
    if requested.class_order:
        classes = levels.require_classes(requested.class_order, "--class-order")
        if controls and sorted(controls) != sorted(classes[0]):
            raise UsageError("--class-order must begin with the class that --control names.")
        is_ordered = True
    else:
        included = sorted(values[is_included].dropna().unique())
        classes = levels.require_classes(requested.case, "--case")
        cases = {level for found in classes for level in found}
        controls = controls or [
            level for level in levels.list_controls() if level in included and level not in cases
        ]
        classes = [
            *([controls] if controls else []),
            *(classes or [[level] for level in included if level not in controls]),
        ]
        ranks = (
            _rank_classes(catalog, target, classes, bool(controls)) if requested.class_order is None else None
        )
        is_ordered = ranks is not None
        classes = [found for _, found in sorted(zip(ranks, classes, strict=True))] if ranks else classes
    _check_classes(target, classes)
    is_zero = is_ordered and list(map(parse_number, classes[0])) == [0]
    has_controls = bool(controls) or is_zero or set(classes[0]) <= set(levels.list_controls())
    task = MulticlassTask([SEPARATOR.join(found) for found in classes], is_ordered, has_controls)
    return _build_diagnosis(target, values, classes, task)


def read_trained_classes(
    catalog: ColumnCatalog, requested: CohortConfig, trained: CohortConfig, task: PredictionTask
) -> Diagnosis:
    """Return the classes of a saved model's `task`. --control and --case give their values here."""
    assert isinstance(task, MulticlassTask)
    phenotypes = catalog.phenotypes
    if not (target := find_trained_target(phenotypes, requested, trained)):
        values = pd.Series(None, range(len(phenotypes.scans)), object)
        return Diagnosis(
            str(trained.target), values, values.astype(float), task, trained.control, trained.case
        )
    if requested.control and not task.has_controls:
        raise UsageError("The model has no controls. Give the value of each of its classes with --case.")
    if requested.case and len(requested.case) != len(trained.case):
        raise UsageError(
            f"--case needs a value for each of the model's classes, in its order: {', '.join(trained.case)}."
        )
    values = phenotypes.get_categories(target, is_diagnosis=True)
    levels = _Levels(phenotypes, target, sorted(values.dropna().unique()))
    classes = list(map(levels.resolve_class, requested.case or trained.case))
    if task.has_controls:
        controls = [
            level for name in requested.control or trained.control for level in levels.resolve_class(name)
        ]
        classes.insert(0, controls or levels.list_controls())
    _check_disjoint(classes)
    warn_of_unlabelled_levels(
        target, [level for level in levels.values if not any(level in found for found in classes)]
    )
    return _build_diagnosis(target, values, classes, task)


def _build_diagnosis(
    target: str, values: pd.Series, classes: list[list[str]], task: MulticlassTask
) -> Diagnosis:
    labels = values.map({level: index for index, levels in enumerate(classes) for level in levels}).astype(
        float
    )
    controls, cases = (classes[0], classes[1:]) if task.has_controls else ([], classes)
    return Diagnosis(target, values, labels, task, controls, [SEPARATOR.join(levels) for levels in cases])


def _rank_classes(
    catalog: ColumnCatalog, target: str, classes: list[list[str]], has_controls: bool
) -> list[float] | None:
    """Return a sort key for each of `classes`, or None if they have no order.

    Whole numbers in a column that is named or described as a diagnosis are codes, and not amounts.
    """
    keys = [
        get_level_key(catalog.phenotypes.get_level_meaning(target, found[0]) or found[0]) for found in classes
    ]
    if has_controls and all(key in STAGES for key in keys[1:]):
        ranks: list[float] = [0, *(STAGES[key] for key in keys[1:])]
        return ranks if len(set(ranks)) == len(ranks) else None
    numbers = pd.Series([parse_number(found[0]) for found in classes], dtype=float)
    is_coded = get_column_key(target).startswith(TARGET_NAMES) or catalog.is_coded(target)
    if numbers.hasnans or numbers.empty or (is_coded and (numbers % 1 == 0).all()):
        return None
    if has_controls and numbers[0] > numbers.min():
        return (-numbers).tolist() if numbers[0] == numbers.max() else None
    return numbers.tolist()


def _check_classes(target: str, classes: list[list[str]]) -> None:
    _check_disjoint(classes)
    names = [SEPARATOR.join(levels) for levels in classes]
    if not 2 < len(classes) <= MAX_CLASS_COUNT:
        advice = " For two, leave --task out." if len(classes) == 2 else suggest_task(names)
        raise BadDataError(
            f"--task multiclass takes 3 to {MAX_CLASS_COUNT} classes, and {target!r} gives {len(classes)}: "
            f"{format_listing(list(map(repr, names)), MAX_LISTED_LEVELS)}. "
            f"Choose them with --control and --case.{advice}"
        )


def _check_disjoint(classes: list[list[str]]) -> None:
    levels = pd.Index([level for found in classes for level in dict.fromkeys(found)])
    if levels.has_duplicates:
        raise UsageError(f"{levels[levels.duplicated()][0]!r} cannot be in two classes.")
