"""Locate the tables that the options name, and derive the settings that the options imply."""

from pathlib import Path
from typing import Any

from bids_cad.cli.running import parse_absolute_path
from bids_cad.config import FEATURE_SOURCES, Shard, format_suggestion
from bids_cad.errors import MissingInputError, UsageError

TRAINING_OPTIONS = ("harmonization", "t_threshold", "weighting", "held_out_cnn", "repeats", "image_repeats")
OPTIONS_UNUSED_WITH_MODEL = (
    *TRAINING_OPTIONS,
    "models",
    "study",
    "predictions",
    "match",
    "feature_columns",
    "clinical",
    "task",
    "class_order",
)
OPTIONS_UNUSED_IN_STUDIES = ("clinical", "prevalence", "class_names", "individual_reports")
_BINARY_OPTIONS = ("study", "predictions", "clinical", "match", "prevalence", "session_policy")
OPTIONS_UNUSED_BY_TASK = {
    "binary": ("class_order",),
    "multiclass": _BINARY_OPTIONS,
    "regression": (*_BINARY_OPTIONS, "control", "case", "class_order", "class_names"),
}


def _find_table(text: str, flag: str, bids_dir: Path) -> Path:
    """Resolve `text`, the value of the option `flag`, in the current directory and then in `bids_dir`."""
    for path in (parse_absolute_path(text), bids_dir / text):
        if path.is_file():
            return path
    if flag == "--features" and text.isalpha():
        raise UsageError(
            f"--features cannot be {text!r}, which is not a file. {format_suggestion(text, FEATURE_SOURCES)}"
        )
    raise MissingInputError(f"{flag}: there is no file {text} in the current directory or in {bids_dir}.")


def _reject_unused_options(options: dict[str, Any]) -> None:
    """Raise a `UsageError` if one of `options` would have no effect."""
    is_masking = options.get("study") == "t-masking"
    task = options.get("task", "binary")
    for name in options:
        flag = "--" + name.replace("_", "-")
        if is_masking and name in (*TRAINING_OPTIONS, "features"):
            raise UsageError(f"--study t-masking follows the paper, and takes no {flag}.")
        if "model" in options and name in OPTIONS_UNUSED_WITH_MODEL:
            raise UsageError(f"--model applies a trained model to all participants, and takes no {flag}.")
        if name in OPTIONS_UNUSED_BY_TASK.get(task, ()) and options[name] != "first":
            raise UsageError(f"--task {task} takes no {flag}.")
        if "study" in options and name in OPTIONS_UNUSED_IN_STUDIES:
            raise UsageError(f"--study follows a paper, and takes no {flag}.")
        if "predictions" in options and name == "individual_reports":
            raise UsageError(f"--predictions has no model to explain, and takes no {flag}.")
        if name.startswith("study_") and not is_masking:
            raise UsageError(f"{flag} needs --study t-masking.")
        if name.startswith("calibration") and "model" not in options:
            raise UsageError(f"{flag} needs --model.")


def _parse_class_names(pairs: tuple[str, ...]) -> dict[str, str]:
    """Return the name of each value in `pairs`, the arguments of --class-names."""
    names: dict[str, str] = {}
    for pair in pairs:
        value, _, name = map(str.strip, pair.rpartition("="))
        if not value or not name:
            raise UsageError(f"--class-names takes VALUE=NAME, such as 1=autism, not {pair!r}.")
        if names.setdefault(value, name) != name:
            raise UsageError(f"--class-names gives {value!r} two names: {names[value]!r} and {name!r}.")
    return names


def derive_settings(options: dict[str, Any]) -> dict[str, Any]:
    """Return the settings that differ from the plain values in `options`, the parsed arguments by name."""
    _reject_unused_options(options)
    derived: dict[str, Any] = {
        name: _find_table(options[name], "--" + name.replace("_", "-"), options["bids_dir"])
        for name in ("phenotype", "predictions", "qc_override")
        if name in options
    }
    if options.get("dry_run"):
        derived["database_dir"] = None
    if "part" in options:
        derived["part"] = Shard.parse(options["part"])
        if options["level"] == "group":
            if options.get("reports_only"):
                raise UsageError("--part cannot be combined with --reports-only, which computes nothing.")
            # All shards must have the same cohort, so none may process scans.
            derived["no_process"] = True
    if options.get("study") == "t-masking":
        derived["harmonization"] = "none"
    if "max_gap_days" in options and "visit_column" not in options:
        raise UsageError("--max-gap-days needs --visit-column.")
    if conditions := options.get("where"):
        derived["where"] = (
            " and ".join(f"({text})" for text in conditions) if len(conditions) > 1 else conditions[0]
        )
    if "class_names" in options:
        derived["class_names"] = _parse_class_names(options["class_names"])
    derived["is_external"] = "predictions" in options
    derived["is_scoring"] = "model" in options
    sources = options.get("features")
    if not sources:
        return derived | {"features": "none" if {"predictions", "model"} & set(options) else "atlas"}
    if not set(sources) & set(FEATURE_SOURCES):
        files = tuple(_find_table(text, "--features", options["bids_dir"]) for text in sources)
        return derived | {"features": "files", "feature_files": files}
    if len(sources) > 1:
        raise UsageError("--features takes atlas, or freesurfer, or files, and not a mix of them.")
    return derived | {"features": sources[0]}
