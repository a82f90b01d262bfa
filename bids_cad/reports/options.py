"""The options of an analysis's reports. They are stored, so that a later run keeps those that it omits."""

import dataclasses
from collections.abc import Collection, Iterable

from bids_cad.cohort.tables.values import get_level_key
from bids_cad.config import ReportOptions, format_suggestion
from bids_cad.derivatives.group import AnalysisFiles
from bids_cad.derivatives.writing import read_json, write_json
from bids_cad.errors import UsageError


def read_report_options(files: AnalysisFiles) -> ReportOptions:
    """Return the options that are stored in `files`, or the defaults."""
    if not files["report_options"].exists():
        return ReportOptions()
    stored = read_json(files["report_options"])
    labels = stored["individual_reports"]
    return ReportOptions(
        stored["prevalence"], stored["class_names"], None if labels is None else tuple(labels)
    )


def merge_report_options(stored: ReportOptions, requested: ReportOptions) -> ReportOptions:
    """Return `stored` with each option that `requested` sets. Individual reports accumulate."""
    changes = {name: value for name, value in vars(requested).items() if value is not None}
    if requested.individual_reports and stored.individual_reports is not None:
        labels = dict.fromkeys([*stored.individual_reports, *requested.individual_reports])
        changes["individual_reports"] = tuple(labels) if stored.individual_reports else ()
    return dataclasses.replace(stored, **changes)


def write_report_options(options: ReportOptions, files: AnalysisFiles) -> None:
    """Store `options` in `files`."""
    content = {
        "prevalence": options.prevalence,
        "class_names": options.class_names,
        "individual_reports": options.individual_reports,
    }
    write_json(content, files["report_options"])


def check_report_options(
    options: ReportOptions, levels: Collection[str], participant_ids: Iterable[str]
) -> None:
    """Raise UsageError if `options` name a value that is not in `levels`, or an unknown participant."""
    for value in options.class_names or ():
        if get_level_key(value) not in map(get_level_key, [*levels, *"+".join(levels).split("+")]):
            hint = format_suggestion(value, levels)
            raise UsageError(f"--class-names: {value!r} is not the value of a case or a control. {hint}")
    labels = {participant_id.removeprefix("sub-") for participant_id in participant_ids}
    if unknown := [label for label in options.individual_reports or () if label not in labels]:
        hint = format_suggestion(unknown[0], sorted(labels))
        raise UsageError(f"--individual-reports: {unknown[0]!r} is not in the cohort. {hint}")


def check_prevalence_applies(options: ReportOptions, task_name: str) -> None:
    """Raise UsageError if `options` have a prevalence, and the stored task `task_name` is not binary."""
    if options.prevalence is not None and task_name != "binary":
        raise UsageError(f"--prevalence needs two classes, and this model's task is {task_name}.")
