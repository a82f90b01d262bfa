"""The settings of a run: one frozen, validated object, whose parts are passed down."""

import difflib
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from bids_cad import resource_limits
from bids_cad.classifiers.registry import MODEL_SPECS, InputType, get_model_spec, select_specs
from bids_cad.errors import MissingInputError, UsageError
from bids_cad.evaluation.options import MAX_REPEATS, MAX_SEED, TrainingOptions

ENGINES = ("torch", "fsl")
FEATURE_SOURCES = ("atlas", "freesurfer")
DEVICES = ("auto", "cpu", "cuda")
HARMONIZATIONS = ("none", "glm", "glm-mad", "combat", "combat-gam", "covbat", "shrink")
WEIGHTINGS = ("overlap", "classes")
SESSION_POLICIES = ("first", "first-case")
TASKS = ("binary", "multiclass", "regression")
STUDIES = ("adjustment", "t-masking")
PAPER_THRESHOLDS = tuple(round(0.4 * step, 1) for step in range(21))
MAX_PERMUTATIONS = 100
MAX_VOXEL_MM = 8
MAX_SUGGESTION_COUNT = 20
MODELS = tuple(MODEL_SPECS)
TABLE_MODELS = tuple(spec.name for spec in select_specs(MODEL_SPECS.values(), InputType.TABLES))
IMAGE_MODELS = tuple(spec.name for spec in select_specs(MODEL_SPECS.values(), InputType.IMAGES))


def format_suggestion(word: str, valid: Iterable[str]) -> str:
    """Return a sentence for an error message: the `valid` value nearest to `word`, or else a list of them."""
    spellings = {name.casefold(): name for name in valid}
    if matches := difflib.get_close_matches(word.casefold(), spellings, 1):
        return f"Did you mean {spellings[matches[0]]!r}?"
    names = list(spellings.values())
    listed = names if len(names) <= MAX_SUGGESTION_COUNT else [*names[:MAX_SUGGESTION_COUNT], "..."]
    return f"There are: {', '.join(listed)}."


def check_choice(option: str, value: str, valid: tuple[str, ...]) -> None:
    """Raise UsageError, which names `option`, unless `value` is one of `valid`."""
    if value not in valid:
        raise UsageError(f"{option} cannot be {value!r}. {format_suggestion(str(value), valid)}")


@dataclass(frozen=True)
class ScanFilter:
    """Which scans to read. Labels are without `sub-` or `ses-`."""

    participants: tuple[str, ...] = ()
    sessions: tuple[str, ...] = ()
    filter_file: Path | None = None
    database_dir: Path | None = None


@dataclass(frozen=True)
class Shard:
    """One job of an array, counted from 1."""

    number: int
    count: int

    @classmethod
    def parse(cls, text: str) -> Shard:
        """Return the shard that `text` names, in the form K/N."""
        if not (match := re.fullmatch(r"(\d+)/(\d+)", text)) or not 1 <= int(match[1]) <= int(match[2]):
            raise UsageError(f"--part must be K/N, with K from 1 to N, such as 3/10, not {text!r}.")
        return cls(int(match[1]), int(match[2]))

    def __str__(self) -> str:
        return f"{self.number}/{self.count}"

    def select_items[T](self, items: Sequence[T]) -> Sequence[T]:
        """Return this shard's share of `items`, which are assigned round-robin."""
        return items[self.number - 1 :: self.count]


@dataclass(frozen=True)
class Resources:
    """Limits on computing resources. None of them changes a result, beyond rounding."""

    nprocs: int = field(default_factory=resource_limits.get_cpu_limit)
    omp_nthreads: int = 1
    mem_mb: int = field(default_factory=resource_limits.get_memory_limit_mb)
    device: str = "auto"
    work_dir: Path | None = None
    stop_on_first_crash: bool = False
    use_plugin: Path | None = None

    def __post_init__(self) -> None:
        check_choice("--device", self.device, DEVICES)
        for option in ("nprocs", "omp_nthreads", "mem_mb"):
            if (value := getattr(self, option)) < 1:
                raise UsageError(f"--{option.replace('_', '-')} must be at least 1, not {value}.")

    @property
    def threads(self) -> int:
        """The number of threads for each step."""
        return min(self.omp_nthreads, self.nprocs)


@dataclass(frozen=True)
class CohortConfig:
    """Which columns hold the diagnosis and the confounds, and who is included. None means the default."""

    target: str | None = None
    control: tuple[str, ...] = ()
    case: tuple[str, ...] = ()
    site: tuple[str, ...] | None = None
    confounds: tuple[str, ...] | None = None
    categorical: tuple[str, ...] = ()
    where: str | None = None
    match: tuple[str, ...] = ()
    session_policy: str = "first"
    family: str | None = None
    feature_columns: tuple[str, ...] = ()
    ignore_columns: tuple[str, ...] = ()
    clinical: tuple[str, ...] = ()
    task: str = "binary"
    class_order: tuple[str, ...] | None = None
    """If empty, the classes have no order."""

    def __post_init__(self) -> None:
        check_choice("--task", self.task, TASKS)
        check_choice("--session-policy", self.session_policy, SESSION_POLICIES)


@dataclass(frozen=True)
class TableInputs:
    """The user's own tables, and how their rows are joined to the scans."""

    feature_files: tuple[Path, ...] = ()
    phenotype: Path | None = None
    predictions: Path | None = None
    qc_override: Path | None = None
    id_column: str | None = None
    visit_column: str | None = None
    max_gap_days: float = 180

    def __post_init__(self) -> None:
        if self.visit_column and not self.phenotype:
            raise UsageError("--visit-column needs --phenotype, the table of visits.")
        if not 0 <= self.max_gap_days < math.inf:
            raise UsageError(f"--max-gap-days must be a number from 0 up, not {self.max_gap_days}.")


@dataclass(frozen=True)
class AnalysisConfig:
    """Which analysis the group level runs, and with which methods."""

    harmonization: str = "shrink"
    models: tuple[str, ...] = ()
    """If empty, all the models that the source of the features allows."""
    t_threshold: float | None = None
    """If None, it is chosen inside each training fold."""
    random_seed: int = 0
    features: str = "atlas"
    """One of `FEATURE_SOURCES`; `files`; or `none`, for an audit of scores alone."""
    weighting: str = "overlap"
    held_out_cnn: bool = False
    repeats: int | None = None
    """If None, it is chosen by the size of the cohort."""
    image_repeats: int = 1
    study: str | None = None
    study_thresholds: tuple[float, ...] = PAPER_THRESHOLDS
    study_permutations: int = 5
    study_voxel_size: float = 1
    is_external: bool = False
    """Another tool's scores are audited, and nothing is trained."""
    is_scoring: bool = False
    """A saved model scores the participants, and gives the models, the features and the harmonization."""
    calibration_controls: int | None = None

    def __post_init__(self) -> None:
        check_choice("--features", self.features, (*FEATURE_SOURCES, "files", "none"))
        check_choice("--harmonization", self.harmonization, HARMONIZATIONS)
        check_choice("--weighting", self.weighting, WEIGHTINGS)
        for model in self.models:
            check_choice("--models", model, MODELS)
        if self.t_threshold is not None and not 0 <= self.t_threshold < math.inf:
            raise UsageError(f"--t-threshold must be auto, or a number from 0 up, not {self.t_threshold}.")
        if not 0 <= self.random_seed <= MAX_SEED:
            raise UsageError(f"--random-seed must be from 0 to {MAX_SEED}, not {self.random_seed}.")
        for option, count in (("--repeats", self.repeats), ("--image-repeats", self.image_repeats)):
            if count is not None and not 1 <= count <= MAX_REPEATS:
                raise UsageError(f"{option} must be from 1 to {MAX_REPEATS}, not {count}.")
        if self.study is not None:
            check_choice("--study", self.study, STUDIES)
        self._check_masking_study()
        if (self.calibration_controls or 0) < 0:
            raise UsageError(f"--calibration-controls must be 0 or more, not {self.calibration_controls}.")
        if sum(map(bool, (self.study, self.is_external, self.models))) > 1:
            raise UsageError("--study, --predictions and --models do not go together. Give one of them.")
        default_models = MODELS if self.features == "atlas" else TABLE_MODELS
        models = self.models or (() if self.study or self.is_external else default_models)
        object.__setattr__(self, "models", tuple(name for name in MODELS if name in models))

    def _check_masking_study(self) -> None:
        if invalid := [t for t in self.study_thresholds if not 0 <= t < 100]:
            raise UsageError(f"--study-thresholds must be from 0 to under 100, not {invalid[0]}.")
        for option, maximum in (("study_permutations", MAX_PERMUTATIONS), ("study_voxel_size", MAX_VOXEL_MM)):
            if not 1 <= (value := getattr(self, option)) <= maximum:
                raise UsageError(f"--{option.replace('_', '-')} must be from 1 to {maximum}, not {value}.")
        thresholds = sorted({round(abs(t), 3) for t in self.study_thresholds})
        object.__setattr__(self, "study_thresholds", tuple(thresholds))

    @property
    def training_options(self) -> TrainingOptions:
        """The part of these settings that the evaluation uses."""
        specs = tuple(map(get_model_spec, self.models))
        return TrainingOptions(
            specs,
            self.harmonization,
            self.weighting,
            self.t_threshold,
            self.random_seed,
            self.held_out_cnn,
            self.repeats,
            self.image_repeats,
        )

    @property
    def uses_images(self) -> bool:
        """Whether any model is trained on voxels."""
        return any(model in IMAGE_MODELS for model in self.models)

    @property
    def uses_torch(self) -> bool:
        """Whether any task of the analysis needs PyTorch, which takes seconds to import."""
        return self.uses_images or self.study == "t-masking"

    @property
    def needs_scans(self) -> bool:
        """Whether the analysis needs the participant level's outputs."""
        return self.uses_images or self.features == "atlas"


@dataclass(frozen=True)
class ReportOptions:
    """What the reports show. None changes an analysis, and None keeps what an earlier run asked for."""

    prevalence: float | None = None
    class_names: dict[str, str] | None = None
    """The name of each of some values of the target."""
    individual_reports: tuple[str, ...] | None = None
    """The labels of the cohort's members who get a report. If empty, all of them do."""

    def __post_init__(self) -> None:
        if self.prevalence is not None and not 0 < self.prevalence < 1:
            raise UsageError(
                f"--prevalence must be between 0 and 1, such as 0.1 for 10%, not {self.prevalence:g}."
            )


@dataclass(frozen=True)
class Settings:
    """All the options of one run."""

    bids_dir: Path
    output_dir: Path
    selection: ScanFilter = field(default_factory=ScanFilter)
    resources: Resources = field(default_factory=Resources)
    columns: CohortConfig = field(default_factory=CohortConfig)
    tables: TableInputs = field(default_factory=TableInputs)
    analysis_config: AnalysisConfig = field(default_factory=AnalysisConfig)
    report_options: ReportOptions = field(default_factory=ReportOptions)
    derivatives: tuple[Path, ...] = ()
    registration: str | None = None
    """If None, the engine that made the scans' outputs so far, or else torch."""
    algorithm: int | None = None
    """The version of the engine's processing. It is not an option: see workflows.scan_status."""
    model: Path | None = None
    calibration: Path | None = None
    part: Shard | None = None
    analysis: str = "main"
    skip_bids_validation: bool = False
    reports_only: bool = False
    no_process: bool = False
    dry_run: bool = False
    overwrite: bool = False

    def __post_init__(self) -> None:
        if self.registration is not None:
            check_choice("--registration", self.registration, ENGINES)
        if not re.fullmatch(r"\w[\w.-]{0,99}", self.analysis):
            raise UsageError(
                f"--analysis names a directory: use letters, digits, _, . and -, not {self.analysis!r}."
            )
        if not self.bids_dir.is_dir():
            raise MissingInputError(f"The BIDS directory {self.bids_dir} does not exist.")
        for directory in self.derivatives:
            if not any(directory.glob("*/")):
                raise MissingInputError(
                    f"--derivatives: {directory} is not a directory of subjects' results."
                )
            if directory.resolve() == self.output_dir.resolve():
                raise UsageError(
                    "--derivatives cannot be the output directory, whose results are kept anyway."
                )
        if self.output_dir.resolve() == self.bids_dir.resolve():
            suggestion = self.bids_dir / "derivatives" / "bids-cad"
            raise UsageError(f"The output directory cannot be the BIDS directory itself. Try {suggestion}.")

    @property
    def work_dir(self) -> Path:
        """The directory for temporary files."""
        return self.resources.work_dir or self.output_dir / ".work"
