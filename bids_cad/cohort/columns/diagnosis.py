"""Find the diagnosis column, and decide which of its levels are controls and which are cases."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import pandas as pd

from bids_cad.cohort.columns.names import TARGET_NAMES
from bids_cad.cohort.phenotypes.lookup import Phenotypes
from bids_cad.cohort.tables.participants import format_participant_id
from bids_cad.cohort.tables.reader import get_column_key
from bids_cad.cohort.tables.values import get_level_key, is_number
from bids_cad.config import CohortConfig, format_suggestion
from bids_cad.errors import BadDataError, UsageError
from bids_cad.tasks import BINARY, PredictionTask
from bids_cad.tasks.classes import MAX_CLASS_COUNT

log = logging.getLogger(__name__)
# The level keys that mean a control without --control.
CONTROL_KEYS = {
    "control",
    "controls",
    "ctrl",
    "ctl",
    "con",
    "hc",
    "cn",
    "nc",
    "healthy",
    "healthy control",
    "healthy controls",
}
MAX_LISTED_COLUMNS = 40
MAX_LISTED_LEVELS = 12


@dataclass(frozen=True)
class Diagnosis:
    """The column `target`, and its `values` and `labels` for each scan. A label is NaN if there is none.

    `control_levels` are the first class, if it has controls. `case_levels` are the rest.
    """

    target: str
    values: pd.Series
    labels: pd.Series
    task: PredictionTask
    control_levels: Sequence[str] = ()
    case_levels: Sequence[str] = ()

    @classmethod
    def from_levels(
        cls, target: str, values: pd.Series, control_levels: list[str], case_levels: list[str]
    ) -> Diagnosis:
        """Return the binary diagnosis, with the label 1 for a case and 0 for a control."""
        labels = values.map(dict.fromkeys(control_levels, 0) | dict.fromkeys(case_levels, 1)).astype(float)
        return cls(target, values, labels, BINARY, control_levels, case_levels)


def read_diagnosis(phenotypes: Phenotypes, requested: CohortConfig) -> Diagnosis:
    """Return the diagnosis that --target, --control and --case in `requested` define, or the default one."""
    target, values = read_target_column(phenotypes, requested)
    return Diagnosis.from_levels(target, values, *_split_levels(phenotypes, values, target, requested))


def read_target_column(phenotypes: Phenotypes, requested: CohortConfig) -> tuple[str, pd.Series]:
    """Return the name of the target that `requested` names, or of the default one, and its values as text."""
    target = _find_target(phenotypes, requested, TARGET_NAMES)
    if not target:
        listing = format_listing(list(phenotypes.columns.values()), MAX_LISTED_COLUMNS)
        raise UsageError(
            f"{phenotypes.path} has no column group or diagnosis. Name one with --target: {listing}."
        )
    values = phenotypes.get_categories(target, is_diagnosis=True)
    if values.isna().all() and (missing_reason := phenotypes.get_missing_reason(0)):
        scan_id = format_participant_id(phenotypes.scans[0].subject)
        table_id = format_participant_id(next(iter(phenotypes.subjects), "none"))
        raise BadDataError(
            f"No participant has a value for {target!r}. {scan_id}: {missing_reason} "
            f"The IDs there look like {table_id}: is --id-column right?"
        )
    return target, values


def find_trained_target(phenotypes: Phenotypes, requested: CohortConfig, trained: CohortConfig) -> str | None:
    """Return the column with the target of a saved model, whose columns are `trained`, if there is one."""
    trained_target = str(trained.target)
    synonyms = TARGET_NAMES if get_column_key(trained_target) in TARGET_NAMES else ()
    target = _find_target(phenotypes, requested, [trained_target, *synonyms])
    if not target and (requested.control or requested.case):
        raise UsageError(
            f"{phenotypes.path} has no column {trained_target}. Name the diagnosis with --target."
        )
    return target


def is_control_level(phenotypes: Phenotypes, target: str, level: str) -> bool:
    """Return whether `level` of the column `target`, or its meaning in the sidecar, means a control."""
    meaning = phenotypes.get_level_meaning(target, level)
    return not CONTROL_KEYS.isdisjoint([get_level_key(level), get_level_key(meaning)])


def warn_of_unlabelled_levels(target: str, levels: list[str]) -> None:
    """Log that a saved model has no class for `levels` of `target`, if there are any."""
    if levels:
        log.warning(
            "Participants whose %s is %s are scored as having no label. "
            "To count them, use --control or --case.",
            target,
            ", ".join(levels[:MAX_LISTED_LEVELS]),
        )


def read_optional_diagnosis(
    phenotypes: Phenotypes, requested: CohortConfig, trained: CohortConfig
) -> Diagnosis:
    """Return the diagnosis for a saved model, whose columns `trained` are the defaults for `requested`.

    The column may be absent, and a level of neither class gives no label.
    """
    if not (target := find_trained_target(phenotypes, requested, trained)):
        missing_values = pd.Series(None, range(len(phenotypes.scans)), object)
        return Diagnosis.from_levels(
            str(trained.target), missing_values, list(trained.control), list(trained.case)
        )
    values = phenotypes.get_categories(target, is_diagnosis=True)
    levels = sorted(values.dropna().unique())

    def select_levels(names: Iterable[str], excluded_names: Iterable[str] = ()) -> list[str]:
        keys = {phenotypes.resolve_level(target, name.strip()) for name in names}
        keys -= {phenotypes.resolve_level(target, name) for name in excluded_names}
        return [level for level in levels if get_level_key(level) in keys]

    _check_disjoint(select_levels(requested.control), select_levels(requested.case))
    control_synonyms = CONTROL_KEYS if CONTROL_KEYS & set(map(get_level_key, trained.control)) else ()
    control_levels = select_levels(requested.control or (*trained.control, *control_synonyms), requested.case)
    case_levels = select_levels(requested.case or trained.case, control_levels)
    warn_of_unlabelled_levels(
        target, [level for level in levels if level not in control_levels + case_levels]
    )
    return Diagnosis.from_levels(target, values, control_levels, case_levels)


def _find_target(phenotypes: Phenotypes, requested: CohortConfig, default_names: Iterable[str]) -> str | None:
    if requested.target:
        return phenotypes.require_column(requested.target, "--target")
    return phenotypes.find_column(*default_names)


def _split_levels(
    phenotypes: Phenotypes, values: pd.Series, target: str, requested: CohortConfig
) -> tuple[list[str], list[str]]:
    """Return the control levels and the case levels of `values`. A single remaining level needs no option."""
    levels = {get_level_key(level): level for level in sorted(values.dropna().unique())}
    listing = format_listing(list(map(repr, levels.values())), MAX_LISTED_LEVELS)
    if len(levels) < 2:
        raise BadDataError(
            f"Among the participants with a scan, {target!r} needs two values, and has {listing or 'none'}."
        )

    def resolve_levels(names: tuple[str, ...], option: str) -> list[str]:
        keys = [phenotypes.resolve_level(target, name.strip()) for name in names]
        for name, key in zip(names, keys, strict=True):
            if key not in levels:
                hint = format_suggestion(name, levels.values())
                raise UsageError(f"{option}: no participant with a scan has {name!r} for {target!r}. {hint}")
        return [level for key, level in levels.items() if key in keys]

    control_levels = resolve_levels(requested.control, "--control")
    case_levels = resolve_levels(requested.case, "--case")
    _check_disjoint(control_levels, case_levels)
    if not control_levels:
        control_levels = [
            level
            for level in levels.values()
            if level not in case_levels and is_control_level(phenotypes, target, level)
        ]
    other_levels = [level for level in levels.values() if level not in control_levels + case_levels]
    task_hint = suggest_task(list(levels.values()))
    if not control_levels and not (case_levels and len(other_levels) == 1):
        raise UsageError(f"Say with --control which value of {target!r} means control: {listing}.{task_hint}")
    if not case_levels and len(other_levels) != 1:
        raise UsageError(f"Say with --case which values of {target!r} are cases: {listing}.{task_hint}")
    return control_levels or other_levels, case_levels or other_levels


def _check_disjoint(control_levels: list[str], case_levels: list[str]) -> None:
    if shared_levels := set(control_levels) & set(case_levels):
        raise UsageError(f"{min(shared_levels)!r} cannot be both --control and --case.")


def suggest_task(levels: list[str]) -> str:
    """Return a sentence, after a space, on the --task that would use all `levels`, or "" for two levels."""
    advice = ["--task multiclass for one class each"] if 2 < len(levels) <= MAX_CLASS_COUNT else []
    if len(levels) > 2 and sum(map(is_number, levels)) > len(levels) / 2:
        advice.append("--task regression to predict the number")
    return f" Or use {', or '.join(advice)}." if advice else ""


def format_listing(items: Sequence[str], max_count: int) -> str:
    """Return the first `max_count` of `items`, joined by commas."""
    return ", ".join(items if len(items) <= max_count else [*items[:max_count], "..."])
