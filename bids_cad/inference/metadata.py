"""The metadata of a saved model, and the validation of new data against it."""

import hashlib
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
from numpy.typing import ArrayLike

from bids_cad.cohort.cohort import Cohort
from bids_cad.cohort.columns.variables import ORIGIN
from bids_cad.cohort.columns.vocabulary import Kind, classify_name
from bids_cad.cohort.phenotypes.saved_condition import select_saved_clauses
from bids_cad.cohort.tables.reader import get_column_key
from bids_cad.cohort.tables.values import get_level_key, normalize_sex
from bids_cad.config import AnalysisConfig, CohortConfig
from bids_cad.data import ATLAS
from bids_cad.design_matrix import SITE, get_site_names, is_continuous
from bids_cad.errors import BadDataError, UsageError
from bids_cad.evaluation.dataset import Dataset
from bids_cad.evaluation.names import SELECTED
from bids_cad.evaluation.result import EvaluationResult
from bids_cad.normative.model import MIN_CONTROLS_TO_SAVE
from bids_cad.persistence.archive import read_about
from bids_cad.persistence.codec import Codec
from bids_cad.tasks import PredictionTask, decode_task, encode_task
from bids_cad.thresholds import OPERATING_POINT

UNNAMED_SITE = "unnamed"
# A confound that is this many times outside the training range is in another unit.
UNIT_FACTOR = 10
# The columns of scores.tsv that a model keeps, as far as its task has them.
REPORTED_COLUMNS = [
    "auc",
    "auc_deconfounded",
    "bac",
    "sensitivity",
    "specificity",
    "r2",
    "r2_deconfounded",
    "mae",
    "n",
    "verdict",
]


def compute_cohort_sha256(participant_ids: Iterable[str]) -> str:
    """Return a hash of `participant_ids`, which identifies a cohort without disclosing its members."""
    return hashlib.sha256("\n".join(sorted(participant_ids)).encode()).hexdigest()


def _get_semantic_key(name: str) -> str:
    kind = classify_name(name)
    return kind.name if kind in (Kind.AGE, Kind.SEX, Kind.HEAD_SIZE) else get_column_key(name)


@dataclass(frozen=True)
class ModelMetadata:
    """The training data, options and cross-validation scores of a saved model."""

    target: str
    control: list[str]
    case: list[str]
    site_columns: list[str]
    sites: list[str]
    """The sites for which the model has terms."""
    ranges: dict[str, list[float]]
    levels: dict[str, list[str]]
    """With `ranges`, the confounds."""
    features: str
    feature_names: list[str]
    processing: dict[str, Any] | None
    """The `registration` engine, the `atlas` and the `algorithm`'s version, if it takes scans."""
    origins: list[str]
    harmonization: str
    models: list[str]
    recommended_model: str
    ensemble_weights: dict[str, float]
    """Each model's weight in `selected`."""
    operating_point: float
    cross_validation: dict[str, Any]
    cohort_sha256: str
    is_simulated: bool
    where: list[str]
    """The clauses of the training `--where` condition."""
    applies_sidecars: bool
    """Whether training applied the tables' `Levels` and `Units`. Earlier releases did not."""
    class_names: dict[str, str]
    """Those of --class-names in training."""
    recalibration: dict[str, Any] | None
    """From `Scorer.fit_uncertainty` for the out-of-fold outputs of `selected`, if there is one."""
    task_state: dict[str, Any]
    """The result of `encode_task`."""
    target_range: list[float] | None
    """The lowest and the highest label."""

    @classmethod
    def from_cohort(
        cls,
        cohort: Cohort,
        dataset: Dataset,
        analysis_config: AnalysisConfig,
        evaluation: EvaluationResult,
        class_names: dict[str, str],
    ) -> ModelMetadata:
        """Describe the models trained on `dataset`, from `cohort`, with `analysis_config`, which gave
        `evaluation`.
        """
        columns = cohort.columns
        confounds = cohort.confounds.drop(columns=SITE, errors="ignore")
        control_counts = pd.Series(
            get_site_names(cohort.confounds)[dataset.is_reference & dataset.is_control]
        ).value_counts()
        continuous_names = [name for name, values in confounds.items() if is_continuous(values)]
        reported_scores = evaluation.scores.set_index("model").loc[[SELECTED, *analysis_config.models]]
        reported_scores = reported_scores.filter(REPORTED_COLUMNS)
        return cls(
            str(columns.target),
            list(columns.control),
            list(columns.case),
            list(columns.site or ()),
            sorted(control_counts.index[control_counts >= MIN_CONTROLS_TO_SAVE]),
            {name: confounds[name].agg(["min", "max"]).astype(float).tolist() for name in continuous_names},
            {name: sorted(set(confounds[name])) for name in confounds if name not in continuous_names},
            analysis_config.features,
            list(cohort.features),
            _describe_processing(cohort.files[0].fingerprint) if cohort.files else None,
            sorted(set(cohort.origins)),
            analysis_config.harmonization,
            list(analysis_config.models),
            evaluation.verdict["recommended_model"],
            evaluation.verdict["ensemble_weights"],
            OPERATING_POINT,
            reported_scores.astype(object).where(reported_scores.notna(), None).to_dict("index"),
            compute_cohort_sha256(cohort.included["participant_id"]),
            cohort.is_simulated,
            select_saved_clauses(columns.where, cohort.table["participant_id"]),
            applies_sidecars=True,
            class_names=class_names,
            recalibration=evaluation.verdict.get("recalibration"),
            task_state=encode_task(cohort.task),
            target_range=[float(dataset.y.min()), float(dataset.y.max())],
        )

    @classmethod
    def read(cls, model_directory: Path) -> tuple[ModelMetadata, str]:
        """Return the metadata in `model_directory`, and the model's checksum."""
        return read_about(model_directory, "model", METADATA_CODEC)

    def to_dict(self) -> dict[str, Any]:
        """Return the stored keys and their values."""
        return METADATA_CODEC.to_state(self)

    @property
    def task(self) -> PredictionTask:
        """What the model predicts."""
        return decode_task(self.task_state)

    def check_labels(self, labels: pd.Series) -> None:
        """Raise BadDataError if `labels` are so far from the training range as to be in another unit."""
        if self.target_range and labels.notna().any():
            _check_unit(f"The target {self.target!r}", labels, *self.target_range)

    @property
    def columns(self) -> CohortConfig:
        """The column roles of training."""
        names = tuple(name for name in (*self.ranges, *self.levels) if name != ORIGIN)
        categories = tuple(name for name in names if name in self.levels)
        return CohortConfig(
            self.target,
            tuple(self.control),
            tuple(self.case),
            tuple(self.site_columns),
            names,
            categories,
            feature_columns=tuple(self.feature_names),
        )

    def select_features(self, features: pd.DataFrame) -> pd.DataFrame:
        """Return the model's columns of `features`, in the model's order. Other columns are ignored."""
        columns_by_key = {get_column_key(name): name for name in features}
        missing_names = [name for name in self.feature_names if get_column_key(name) not in columns_by_key]
        if missing_names:
            raise BadDataError(
                f"{len(missing_names)} of the model's {len(self.feature_names)} features are missing, such "
                f"as {', '.join(missing_names[:3])}. They must come from the same program and atlas as in "
                "training."
            )
        return features[[columns_by_key[get_column_key(name)] for name in self.feature_names]]

    def select_confounds(self, confounds: pd.DataFrame, origins: ArrayLike | None) -> pd.DataFrame:
        """Return the model's columns of `confounds`, with the names and level spellings of training.

        `origins` says how each scan was processed, and is used only if that was a confound in training.
        """
        default_site = UNNAMED_SITE if self.site_columns else ""
        sites = confounds.get(SITE, pd.Series(default_site, confounds.index))
        table = pd.DataFrame({SITE: map_to_known_levels(sites, self.sites)})
        columns = self.match_confounds(list(confounds))
        if missing_names := [name for name in self.columns.confounds or () if name not in columns]:
            raise UsageError(
                f"The model needs the confound {missing_names[0]}. Name its column in --confounds."
            )
        for name, column in columns.items():
            validate = self._validate_continuous if name in self.ranges else self._validate_categorical
            table[name] = validate(name, confounds[column])
        return table.assign(**{ORIGIN: origins}) if ORIGIN in self.levels else table

    def match_confounds(self, column_names: list[str]) -> dict[str, str]:
        """Return which of `column_names` holds each confound: one of that name, or else of that meaning.

        The site, the origin, and any confound without a match are omitted.
        """
        matches: dict[str, str] = {}
        for get_key in (get_column_key, _get_semantic_key):
            matched_columns = {SITE, ORIGIN, *matches.values()}
            candidates = {
                get_key(name): name for name in reversed(column_names) if name not in matched_columns
            }
            unmatched = [name for name in self.columns.confounds or () if name not in matches]
            matches |= {
                name: candidates.pop(get_key(name)) for name in unmatched if get_key(name) in candidates
            }
        return matches

    def _validate_continuous(self, name: str, values: pd.Series) -> pd.Series:
        if not is_continuous(values):
            raise BadDataError(
                f"Confound {name!r} must be numeric, as it was in training; got {values.iloc[0]!r}."
            )
        _check_unit(f"Confound {name!r}", values, *self.ranges[name])
        return values

    def _validate_categorical(self, name: str, values: pd.Series) -> pd.Series:
        values = map_to_known_levels(values.astype(str), self.levels[name])
        if len(unknown := values[~values.isin(self.levels[name])]):
            raise BadDataError(
                f"Confound {name!r} has the level {unknown.iloc[0]!r}, but its training levels are "
                f"{', '.join(self.levels[name])}: use the same codes, or exclude those participants "
                "with --where."
            )
        return values


def _check_unit(subject: str, values: pd.Series, low: float, high: float) -> None:
    if low > 0 and not low / UNIT_FACTOR < values.median() < high * UNIT_FACTOR:
        raise BadDataError(
            f"{subject} has median {values.median():g}, more than {UNIT_FACTOR} times outside "
            f"the training range [{low:g}, {high:g}]. Convert it to the same unit as in training."
        )


METADATA_CODEC = Codec(
    "about",
    ModelMetadata,
    {
        "target": "target",
        "control": "control",
        "case": "case",
        "site_columns": "site_columns",
        "sites": "sites",
        "ranges": "ranges",
        "levels": "levels",
        "features": "features",
        "feature_names": "feature_names",
        "processing": "processing",
        "origins": "origins",
        "harmonization": "harmonization",
        "models": "models",
        "recommended_model": "recommended_model",
        "ensemble_weights": "ensemble_weights",
        "operating_point": "operating_point",
        "cross_validation": "cross_validation",
        "cohort_sha256": "cohort_sha256",
        "is_simulated": "is_simulated",
        "where": "where",
        "applies_sidecars": "applies_sidecars",
        "class_names": "class_names",
        "recalibration": "recalibration",
        "task": "task_state",
        "target_range": "target_range",
    },
)


def map_to_known_levels(values: pd.Series, known_levels: Collection[str]) -> pd.Series:
    """Return `values`, with each alternative spelling of one of `known_levels` replaced by it."""
    spellings = {get_level_key(normalize_sex(level)): level for level in known_levels} | {
        get_level_key(level): level for level in known_levels
    }
    return values.map(lambda text: spellings.get(get_level_key(text), text)).astype(object)


def _describe_processing(record: dict[str, Any]) -> dict[str, Any] | None:
    return {"registration": record["registration"], "atlas": ATLAS, "algorithm": record["algorithm"]}
