"""The options of `bids-cad`, and their conversion to `Settings`."""

import argparse
import dataclasses
from pathlib import Path
from typing import Any

from bids_cad import __version__
from bids_cad.cli.inputs import derive_settings
from bids_cad.cli.running import Parser, parse_absolute_path
from bids_cad.config import (
    DEVICES,
    ENGINES,
    HARMONIZATIONS,
    MODELS,
    SESSION_POLICIES,
    STUDIES,
    TASKS,
    WEIGHTINGS,
    AnalysisConfig,
    CohortConfig,
    ReportOptions,
    Resources,
    ScanFilter,
    Settings,
    TableInputs,
)


def _parse_threshold(text: str) -> float | None:
    try:
        return None if text == "auto" else float(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected auto or a number, not {text!r}") from None


def _parse_derivative_path(text: str) -> Path:
    """Parse PATH, or NAME=PATH as in fMRIPrep."""
    name, _, path = text.partition("=")
    return parse_absolute_path(path if path and "/" not in name and not Path(text).exists() else text)


def _format_choices(names: tuple[str, ...]) -> str:
    return "{" + ",".join(names) + "}"


def build_parser() -> Parser:
    """Return the argument parser of `bids-cad`."""
    # Omitted options are absent from the namespace, so that each default is defined once, in config.py.
    parser = Parser(
        prog="bids-cad",
        usage="%(prog)s BIDS_DIR OUTPUT_DIR {participant,group} [options]",
        description="Tell patients from controls on T1-weighted scans, and say how much of that is brain, "
        "and how much is site, age, sex or head size.",
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("bids_dir", type=parse_absolute_path, metavar="BIDS_DIR", help="the dataset")
    add("output_dir", type=parse_absolute_path, metavar="OUTPUT_DIR", help="where derivatives and reports go")
    add("level", choices=("participant", "group"), help="group first processes any scan that it needs")
    add("--version", action="version", version=f"bids-cad {__version__}")
    add("-v", "--verbose", action="count", default=0, help="also show Nipype's log")
    one_or_more: dict[str, Any] = {"nargs": "+", "action": "extend"}
    zero_or_more: dict[str, Any] = {"nargs": "*", "action": "extend"}

    add = parser.add_argument_group("scan selection").add_argument
    add(
        "--participant-label",
        "--participant_label",
        dest="participants",
        type=lambda label: label.removeprefix("sub-"),
        metavar="LABEL",
        help="with or without sub-",
        **one_or_more,
    )
    add(
        "--session-label",
        "--session_label",
        dest="sessions",
        type=lambda label: label.removeprefix("ses-"),
        metavar="LABEL",
        help="with or without ses-",
        **one_or_more,
    )
    add(
        "--bids-filter-file",
        dest="filter_file",
        type=parse_absolute_path,
        metavar="FILE",
        help="as in fMRIPrep",
    )
    add(
        "--bids-database-dir",
        dest="database_dir",
        type=parse_absolute_path,
        metavar="DIR",
        help="PyBIDS's index of the dataset; created if it does not exist",
    )
    add(
        "--skip-bids-validation",
        "--skip_bids_validator",
        action="store_true",
        help="do not run the BIDS validator",
    )

    add = parser.add_argument_group("processing").add_argument
    add(
        "--registration",
        metavar=_format_choices(ENGINES),
        help="default: the engine used so far, or else torch",
    )
    add(
        "-d",
        "--derivatives",
        type=_parse_derivative_path,
        metavar="DIR",
        help="results of fMRIPrep, sMRIPrep or FreeSurfer to reuse",
        **one_or_more,
    )
    add("--device", metavar=_format_choices(DEVICES), help="default: auto, a GPU if there is one")
    add(
        "--nprocs",
        "--n_cpus",
        type=int,
        metavar="N",
        help="total number of CPU cores (default: all available)",
    )
    add("--omp-nthreads", type=int, metavar="N", help="threads for each step (default: 1)")
    add(
        "--mem-mb",
        "--mem_mb",
        type=int,
        metavar="MB",
        help="memory limit for scheduling (default: 90%% of the available memory)",
    )
    add(
        "-w",
        "--work-dir",
        type=parse_absolute_path,
        metavar="DIR",
        help="for temporary files (default: OUTPUT_DIR/.work)",
    )
    add(
        "--use-plugin",
        type=parse_absolute_path,
        metavar="FILE",
        help="YAML that names a Nipype plugin, such as SLURM",
    )
    add(
        "--part",
        metavar="K/N",
        help="in a job array: run the Kth of N shards of the participants, or of the analysis",
    )
    add("--stop-on-first-crash", action="store_true", help="stop when a scan fails")
    add("--reports-only", action="store_true", help="write the reports again, and compute nothing")

    add = parser.add_argument_group("the cohort").add_argument
    add("--phenotype", metavar="FILE", help="a table to use in place of participants.tsv and sessions.tsv")
    add("--id-column", metavar="COL", help="the column of participant IDs (default: participant_id)")
    add("--target", metavar="COL", help="the diagnosis or score (default: group or diagnosis)")
    add("--task", metavar=_format_choices(TASKS), help="two classes (the default), several, or a number")
    add(
        "--control",
        metavar="VALUE",
        help="the controls' values (default: control, HC, CN and the like)",
        **one_or_more,
    )
    add("--case", metavar="VALUE", help="the cases' values (default: the one other value)", **one_or_more)
    add(
        "--class-order",
        metavar="VALUE",
        help="for multiclass: the classes in order, or nothing if they have none (default: detected)",
        **zero_or_more,
    )
    add(
        "--site",
        metavar="COL",
        help="columns that together name the site (default: detected)",
        **zero_or_more,
    )
    add(
        "--confounds",
        metavar="COL",
        help="default: age, sex, head size and any that are detected",
        **zero_or_more,
    )
    add("--categorical", metavar="COL", help="numeric confounds to treat as categories", **one_or_more)
    add("--family", metavar="COL", help="participants who must share a fold (default: detected)")
    add(
        "--feature-columns", metavar="PATTERN", help="make these the features, by name or glob", **one_or_more
    )
    add(
        "--ignore-columns",
        metavar="PATTERN",
        help="neither use nor screen these, by name or glob",
        **one_or_more,
    )
    add("--visit-column", metavar="COL", help="--phenotype holds visits: join them by this date or day count")
    add("--max-gap-days", type=float, metavar="N", help="maximum days between scan and visit (default: 180)")
    add(
        "--session-policy",
        metavar=_format_choices(SESSION_POLICIES),
        help="which of a participant's scans to use (default: first)",
    )
    add(
        "--where",
        action="append",
        metavar="EXPR",
        help="keep the scans that satisfy EXPR, such as 'age >= 50'",
    )
    add("--match", metavar="COL", help="match one control to each case on these columns", **one_or_more)
    add("--qc-override", metavar="FILE", help="visual QC ratings: participant_id, and passed (true or false)")
    add("--dry-run", action="store_true", help="print the cohort, the overlap and the cost, and stop")

    add = parser.add_argument_group("the analysis").add_argument
    add("--features", metavar="SOURCE", help="atlas (the default), freesurfer, or tables", **one_or_more)
    add("--harmonization", metavar=_format_choices(HARMONIZATIONS), help="default: shrink")
    add(
        "--models",
        metavar="NAME",
        help=f"any of {', '.join(MODELS)} (default: all that the features allow)",
        **one_or_more,
    )
    add(
        "--t-threshold",
        type=_parse_threshold,
        metavar="{auto,T}",
        help="default: auto, chosen in each training fold",
    )
    add("--weighting", metavar=_format_choices(WEIGHTINGS), help="what training balances (default: overlap)")
    add(
        "--repeats",
        type=int,
        metavar="N",
        help="repeats of the cross-validation (default: 3600 / effective sample size, at most 60)",
    )
    add("--image-repeats", type=int, metavar="N", help="the same for the image models (default: 1)")
    add("--held-out-cnn", action="store_true", help="test the CNN on held-out sites too, at twice the cost")
    add(
        "--study",
        metavar=_format_choices(STUDIES),
        help="run a paper's protocol in place of the default analysis",
    )
    add(
        "--study-thresholds",
        type=float,
        metavar="T",
        help="for t-masking (default: 0, 0.4, ... 8)",
        **one_or_more,
    )
    add("--study-permutations", type=int, metavar="N", help="for t-masking (default: 5)")
    add("--study-voxel-size", type=float, metavar="MM", help="for t-masking (default: 1; 2 costs a sixth)")
    add("--predictions", metavar="FILE", help="audit other tools' scores: participant_id, probability, model")
    add("--clinical", metavar="COL", help="test whether MRI adds to these clinical predictors", **one_or_more)
    add("--random-seed", type=int, metavar="N", help="default: 0")
    add("--analysis", metavar="NAME", help="results go to group/NAME (default: main)")
    add(
        "--overwrite", action="store_true", help="replace a finished analysis that had other settings or data"
    )
    add("--no-process", action="store_true", help="use only scans that are already processed")

    add = parser.add_argument_group("the reports").add_argument
    add(
        "--prevalence",
        type=float,
        metavar="P",
        help="for predictive values (default: the cohort's) and individual probabilities (default: 0.5)",
    )
    add(
        "--class-names",
        metavar="VALUE=NAME",
        help="names for the target's values, such as 1=autism",
        **one_or_more,
    )
    add(
        "--individual-reports",
        type=lambda label: label.removeprefix("sub-"),
        metavar="LABEL",
        help="write a page for these members of the cohort, or without a label, for all",
        **zero_or_more,
    )

    add = parser.add_argument_group("a saved model").add_argument
    add("--model", type=parse_absolute_path, metavar="DIR", help="score this dataset with group/NAME/model")
    add(
        "--calibration",
        type=parse_absolute_path,
        metavar="DIR",
        help="reuse the new sites' group/NAME/calibration",
    )
    add("--calibration-controls", type=int, metavar="N", help="at each new site (default: half, up to 30)")
    return parser


def build_settings(arguments: argparse.Namespace) -> Settings:
    """Return the validated settings for `arguments`, the result of the parser. Lists are deduplicated."""
    options = {
        name: tuple(dict.fromkeys(value)) if isinstance(value, list) else value
        for name, value in vars(arguments).items()
    }
    options |= derive_settings(options)

    def build_config[T](config_type: type[T], **nested_configs: Any) -> T:
        names = {field.name for field in dataclasses.fields(config_type)}  # type: ignore[arg-type]
        return config_type(
            **{name: value for name, value in options.items() if name in names}, **nested_configs
        )

    return build_config(
        Settings,
        selection=build_config(ScanFilter),
        resources=build_config(Resources),
        columns=build_config(CohortConfig),
        tables=build_config(TableInputs),
        analysis_config=build_config(AnalysisConfig),
        report_options=build_config(ReportOptions),
    )
