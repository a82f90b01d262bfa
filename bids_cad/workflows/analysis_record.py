"""The content of settings.json. Its keys are a stored format, and must not change when a field is renamed."""

import hashlib
from typing import Any

import numpy as np

from bids_cad import __version__
from bids_cad.cohort.cohort import Cohort
from bids_cad.config import CohortConfig, Settings
from bids_cad.derivatives.group import ALGORITHM_VERSION
from bids_cad.derivatives.writing import compute_file_sha256, compute_json_sha256
from bids_cad.design_matrix import is_continuous
from bids_cad.reports.citation import Origins
from bids_cad.tasks import encode_task


def encode_requested_config(settings: Settings, columns: CohortConfig) -> dict[str, Any]:
    """Return the options that determine an analysis, as JSON types.

    `columns` replaces `settings.columns`. It has the defaults filled in, and nothing that the screen found.
    """
    analysis_config = settings.analysis_config
    return {
        "target": columns.target,
        "task": columns.task,
        "class_order": None if columns.class_order is None else list(columns.class_order),
        "control": list(columns.control),
        "case": list(columns.case),
        "site": list(columns.site or ()),
        "confounds": list(columns.confounds or ()),
        "categorical": list(columns.categorical),
        "where": columns.where,
        "match": list(columns.match),
        "session_policy": columns.session_policy,
        "family": columns.family,
        "feature_columns": list(columns.feature_columns),
        "ignore_columns": list(columns.ignore_columns),
        "clinical": list(columns.clinical),
        "visit_column": settings.tables.visit_column,
        "max_gap_days": settings.tables.max_gap_days,
        "harmonization": analysis_config.harmonization,
        "models": list(analysis_config.models),
        "t_threshold": analysis_config.t_threshold,
        "random_seed": analysis_config.random_seed,
        "features": analysis_config.features,
        "weighting": analysis_config.weighting,
        "held_out_cnn": analysis_config.held_out_cnn,
        "repeats": analysis_config.repeats,
        "image_repeats": analysis_config.image_repeats,
        "study": analysis_config.study,
        "study_thresholds": list(analysis_config.study_thresholds),
        "study_permutations": analysis_config.study_permutations,
        "study_voxel_size": analysis_config.study_voxel_size,
        "is_external": analysis_config.is_external,
        "is_scoring": analysis_config.is_scoring,
        "calibration_controls": analysis_config.calibration_controls,
    }


def build_fingerprint(requested_config: dict[str, Any], cohort: Cohort, settings: Settings) -> dict[str, Any]:
    """Return the entries of settings.json that together determine the results."""
    return {
        "asked": requested_config,
        "inputs": compute_input_hash(cohort, settings),
        "algorithm": ALGORITHM_VERSION,
    }


def compute_input_hash(cohort: Cohort, settings: Settings) -> str:
    """Return the SHA-256 of `cohort`, of its scans' current records, and of any saved model's files."""
    model_paths = []
    if settings.model:
        model_paths = [*settings.model.glob("*.json"), *settings.model.parent.glob("cohort.tsv")]
        if settings.calibration:
            model_paths += settings.calibration.glob("*.json")
    return compute_json_sha256(
        [
            cohort.table.to_csv(),
            cohort.omitted.to_csv(),
            cohort.suspects.to_csv(),
            cohort.clinical.to_csv(),
            [*cohort.features, *cohort.scores],
            hashlib.sha256(np.c_[cohort.features, cohort.scores.to_numpy(float)].tobytes()).hexdigest(),
            *map(compute_file_sha256, model_paths),
            *(files.fingerprint for files in cohort.files),
        ]
    )


def encode_cohort_details(cohort: Cohort) -> dict[str, Any]:
    """Return the entries of settings.json that only the reports read."""
    origins = Origins.from_scans(cohort.files)
    return {
        "confounds": list(cohort.confounds),
        "categories": [name for name, values in cohort.confounds.items() if not is_continuous(values)],
        "task": encode_task(cohort.task),
        "class_names": cohort.class_names,
        "simulated": cohort.is_simulated,
        "origins": {
            "scans": origins.scans,
            "engines": origins.engines,
            "reused": origins.reused,
            "algorithm": origins.algorithm,
        },
        "version": __version__,
    }
