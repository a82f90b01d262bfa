"""Upgrades of older documents to the current format. The tables describe past formats, and are frozen."""

from typing import Any

# Version 1 stored Python class and attribute names.
_V1_TYPES = {
    "Architecture": "architecture",
    "Calibration": "calibrator",
    "Cnn": "cnn",
    "ComBat": "combat",
    "ComBatGam": "combat_gam",
    "CovBat": "covbat",
    "Design": "design",
    "Gbdt": "gbdt",
    "Glm": "glm",
    "GlmMad": "glm_mad",
    "Part": "model_bundle",
    "Preparation": "preprocessor",
    "Shrink": "shrink",
    "SiteMeans": "site_means",
    "Spline": "spline",
    "Stage": "stage",
    "Svm": "svm",
    "Trained": "fitted_pipeline",
    "Unadjusted": "unadjusted",
    "VoxelLinear": "voxel_linear",
    "VoxelPreparation": "voxel_preprocessor",
}
# Any other key only loses its trailing underscore.
_V1_KEYS = {
    "_shares": "level_shares",
    "_splines": "splines",
    "adjusted_": "is_adjusted",
    "calibration": "calibrator",
    "coef_": "coefficients",
    "corner_": "origin",
    "dense": "dense_widths",
    "features": "feature_count",
    "gain_": "inverse_scale",
    "keep": "feature_mask",
    "locations_": "site_locations",
    "mad_": "pooled_mad",
    "middle": "midpoint",
    "n_features_in_": "feature_count",
    "names": "site_names",
    "network_": "parameters",
    "pools": "has_pooling",
    "preparation": "preprocessor",
    "rounding_": "tolerance",
    "sd_": "pooled_sd",
    "separable": "separable_count",
    "setting": "hyperparameter",
    "sites_": "site_terms",
    "slabs_": "column_chunks",
    "spent": "ddof",
    "spread_": "pooled_spread",
    "spreads_": "site_spreads",
    "t_": "t_statistics",
    "unobserved_": "is_unobserved",
    "varies": "is_varying",
    "where": "brain_mask",
}
# Keys that version 1 did not have, or omitted where they had no value.
_V1_DEFAULTS: dict[str, dict[str, Any]] = {
    "preprocessor": {"imputer": None},
    "shrink": {"pooled_spread": None},
    "cnn": {"architecture": None, "is_cropped": None, "origin": None, "parameters": {"dict": {}}},
}
_V1_ABOUT_DEFAULTS: dict[str, dict[str, Any]] = {
    "model": {"where": [], "applies_sidecars": False},
    "calibration": {"families": []},
}
_V4_DEFAULTS: dict[str, dict[str, Any]] = {
    "preprocessor": {"target_effect": None},
    "regional_cnn": {"head_count": 1},
}


def migrate_document(document: dict[str, Any], kind: str) -> dict[str, Any]:
    """Return `document`, a model or a calibration as `kind` says, in the current format.

    Its `sha256` stays that of the file, by which a calibration refers to its model.
    """
    if document["format_version"] == 1:
        document = document | {
            "format_version": 2,
            "about": _V1_ABOUT_DEFAULTS[kind] | document["about"],
            "objects": list(map(_migrate_v1_object, document["objects"])),
        }
    if document["format_version"] == 2:
        about = document["about"]
        if "recommended_model" in about:
            about = about | {"ensemble_weights": {about["recommended_model"]: 1.0}}
        objects = [
            entry | {"state": entry["state"] | {"control_offset": 0}}
            if entry["type"] == "preprocessor"
            else entry
            for entry in document["objects"]
        ]
        document = document | {"format_version": 3, "about": about, "objects": objects}
    if document["format_version"] == 3:
        added: dict[str, Any] = {"class_names": {}, "recalibration": None} if kind == "model" else {}
        document = document | {"format_version": 4, "about": added | document["about"]}
    if document["format_version"] == 4:
        added = {"task": {"name": "binary"}, "target_range": None} if kind == "model" else {}
        objects = [
            entry | {"state": _V4_DEFAULTS.get(entry["type"], {}) | entry["state"]}
            for entry in document["objects"]
        ]
        document = document | {"format_version": 5, "about": added | document["about"], "objects": objects}
    return document


def _migrate_v1_object(entry: dict[str, Any]) -> dict[str, Any]:
    name = _V1_TYPES[entry["class"]]
    state = {_V1_KEYS.get(key, key.removesuffix("_")): value for key, value in entry["state"]["dict"].items()}
    return {"type": name, "state": _V1_DEFAULTS.get(name, {}) | state}
