"""The outputs of one analysis. settings.json is written last, and marks the others as complete."""

from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

from bids_cad.derivatives.locks import hold_lock
from bids_cad.derivatives.writing import (
    compute_json_sha256,
    get_file_sizes,
    read_json,
    remove_files,
    verify_file_sizes,
    write_json,
)

# Raise this with any change that alters an analysis's results.
ALGORITHM_VERSION = 6

# The implied values of options that an older settings.json does not contain.
LEGACY_CONFIG_DEFAULTS: dict[str, Any] = {
    "where": None,
    "match": [],
    "session_policy": "first",
    "visit_column": None,
    "weighting": "classes",
    "study": None,
    "is_external": False,
    "is_scoring": False,
    "clinical": [],
    "task": "binary",
    "class_order": None,
}

# The inputs of the image models: each key of a scan's output, and its label in group-level file names.
MAPS = {"modulated": "GM", "log_jacobian": "logjacobian"}
TABLES = (
    "cohort",
    "columns",
    "features",
    "features_harmonized",
    "predictions",
    "scores",
    "predictability",
    "predictability_images",
    "gradcam_regions",
    "folds",
    "held_out_sites",
    "agreement",
    "subgroups",
    "comparisons",
    "pairs",
    "confusion",
    "weights",
    "feature_effects",
    "feature_importance",
    "deviations",
    "contributions",
    "model_confounds",
    "clusters",
    "quality",
    "flow",
    "metrics",
    "decision_curve",
)
CHARTS = (
    "scores",
    "roc",
    "calibration_curve",
    "confounds",
    "predictability",
    "features_before",
    "features_after",
    "flow",
    "decision_curve",
    "effects",
    "pairs",
    "confusion",
    "predicted",
    "gap",
)
# In contributions.tsv, it marks what the image models draw from the voxels of a region.
VOXEL_SUFFIX = "_voxels"
INDIVIDUAL_DIRECTORY = "participants"
MAX_PAGE_NAME_LENGTH = 200
BRAIN_FIGURES = ("tmap_GM", "tmap_logjacobian", "gradcam")
OUTPUT_FILENAMES = {
    **{name: f"{name}.tsv" for name in TABLES},
    **{
        f"{kind}_{name}": f"{kind}_{label}.nii.gz"
        for kind in ("tmap", "tmask", "logp")
        for name, label in MAPS.items()
    },
    "gradcam": "gradcam.nii.gz",
    "features_harmonized_sidecar": "features_harmonized.json",
    "clusters_sidecar": "clusters.json",
    "exclusions": "qc_exclusions.tsv",
    "demographics": "table1_demographics.tsv",
    "simulation": "figure1.tsv",
    "simulation_densities": "figure1_densities.tsv",
    "simulation_figure": "figure1.png",
    "splits": "splits.tsv",
    "trainings": "trainings.tsv",
    "performance": "table1_performance.tsv",
    "enhancement": "table2_enhancement.tsv",
    "selection_rates": "figure3.tsv",
    "masks_figure": "figure3.png",
    "curves_figure": "figure4.png",
    "tmap_T1w": "tmap_T1w.nii.gz",
    "model_arrays": "model/arrays.npz",
    "model": "model/model.json",
    "norms_arrays": "norms/arrays.npz",
    "norms": "norms/norms.json",
    "calibration_arrays": "calibration/arrays.npz",
    "calibration": "calibration/calibration.json",
    **{
        f"{name}.{extension}": f"figures/{name}.{extension}"
        for name in CHARTS
        for extension in ("png", "pdf")
    },
    **{f"{name}.png": f"figures/{name}.png" for name in BRAIN_FIGURES},
    **{f"{name}_glass.png": f"figures/{name}_glass.png" for name in BRAIN_FIGURES},
    "effects_brain.png": "figures/effects_brain.png",
    "scoring": "scoring.json",
    "report_options": "report_options.json",
    "verdict": "verdict.json",
    "report": "report.html",
    "settings": "settings.json",
}


@dataclass(frozen=True)
class AnalysisFiles:
    """The paths of the analysis `name` in the output directory `root`, by the keys of `OUTPUT_FILENAMES`."""

    root: Path
    name: str

    @property
    def directory(self) -> Path:
        return self.root / "group" / self.name

    def __getitem__(self, output: str) -> Path:
        return self.directory / OUTPUT_FILENAMES[output]

    def get_grad_cam_path(self, threshold: float) -> Path:
        """Return the path of the t-masking study's Grad-CAM map for the t threshold `threshold`."""
        return self.directory / f"gradcam_t-{threshold:g}.nii.gz"

    def get_individual_report_path(self, participant_id: str) -> Path:
        """Return the path of the page of `participant_id`, whose special characters are percent-encoded."""
        name = quote(participant_id, safe="")
        if len(name) > MAX_PAGE_NAME_LENGTH:
            name = f"{name[:MAX_PAGE_NAME_LENGTH]}-{compute_json_sha256(participant_id)[:16]}"
        return self.directory / INDIVIDUAL_DIRECTORY / f"{name}.html"

    def list_individual_reports(self) -> list[Path]:
        """Return the paths of the individual reports that exist."""
        return sorted(self.directory.glob(f"{INDIVIDUAL_DIRECTORY}/*.html"))

    def _list_grad_cam_paths(self) -> list[Path]:
        return sorted(self.directory.glob("gradcam_t-*[0-9].nii.gz"))

    def read_settings(self) -> dict[str, Any]:
        """Read settings.json, and fill in the options that an older version did not store."""
        settings = read_json(self["settings"])
        return {"task": {"name": "binary"}} | settings | {"asked": LEGACY_CONFIG_DEFAULTS | settings["asked"]}

    def read_finished_settings(self) -> dict[str, Any] | None:
        """Return the result of `read_settings`, or None if settings.json is missing or invalid."""
        try:
            return self.read_settings()
        except FileNotFoundError, NotADirectoryError, ValueError:
            return None

    def is_complete(self) -> bool:
        """Return whether the analysis is finished, and no result has since been deleted or truncated.

        The report is not checked, because it can be regenerated from the results.
        """
        if (settings := self.read_finished_settings()) is None:
            return False
        paths = [self.directory / name for name in settings["outputs"]]
        return verify_file_sizes(paths, self.directory, settings.get("bytes", {}))

    def lock(self, shared: bool = False) -> AbstractContextManager[None]:
        """Lock the analysis: exclusively to write it, or `shared` to compute one of its shards."""
        wait_message = f"Waiting for another job, which is working on {self.directory}."
        return hold_lock(self.root / "logs" / "locks" / self.name, shared, wait_message)

    def remove_outputs(self) -> None:
        """Remove all outputs, settings.json first. Files that the user added are kept."""
        remove_files([*(self[output] for output in reversed(OUTPUT_FILENAMES)), *self._list_grad_cam_paths()])
        remove_files(self.list_individual_reports())
        subdirectories = {self[output].parent for output in OUTPUT_FILENAMES} - {self.directory}
        for subdirectory in (*subdirectories, self.directory / INDIVIDUAL_DIRECTORY):
            with suppress(OSError):
                subdirectory.rmdir()

    def write_settings(self, settings: dict[str, Any]) -> None:
        """Write `settings` with the names and sizes of the outputs, which marks the analysis as finished."""
        paths = [
            path
            for path in (*map(self.__getitem__, OUTPUT_FILENAMES), *self._list_grad_cam_paths())
            if path.exists()
        ]
        sizes = get_file_sizes(paths, self.directory)
        verified_sizes = {name: size for name, size in sizes.items() if not name.endswith(".json")}
        write_json(settings | {"outputs": list(sizes), "bytes": verified_sizes}, self["settings"])
