"""The outputs of one scan: their paths, and the completion record."""

import glob
import re
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any

import pandas as pd

from bids_cad import __version__
from bids_cad.data import ATLAS, SPACE
from bids_cad.derivatives.locks import hold_lock
from bids_cad.derivatives.writing import (
    compute_file_sha256,
    get_file_sizes,
    read_json,
    read_tsv,
    remove_files,
    verify_file_sizes,
    write_json,
)

# Increment it with any change that alters a scan's outputs. Only this version is run. The outputs of earlier
# ones must still open, and are never mixed with it.
ALGORITHM_VERSION = 3

OUTPUT_SUFFIXES = {
    "t1w": "desc-preproc_T1w.nii.gz",
    "t1w_sidecar": "desc-preproc_T1w.json",
    "mask": "desc-brain_mask.nii.gz",
    "tissues": "dseg.nii.gz",
    "CSF": "label-CSF_probseg.nii.gz",
    "GM": "label-GM_probseg.nii.gz",
    "WM": "label-WM_probseg.nii.gz",
    "lesions": "label-L_probseg.nii.gz",
    "atlas": f"atlas-{ATLAS}_dseg.nii.gz",
    "to_template": f"from-T1w_to-{SPACE}_mode-image_xfm.h5",
    "to_native": f"from-{SPACE}_to-T1w_mode-image_xfm.h5",
    "normalized": f"space-{SPACE}_desc-preproc_T1w.nii.gz",
    "normalized_sidecar": f"space-{SPACE}_desc-preproc_T1w.json",
    "modulated": f"space-{SPACE}_res-2_label-GM_desc-modulated_map.nii.gz",
    "modulated_sidecar": f"space-{SPACE}_res-2_label-GM_desc-modulated_map.json",
    "log_jacobian": f"space-{SPACE}_res-2_desc-logjacobian_map.nii.gz",
    "volumes": f"atlas-{ATLAS}_volumes.tsv",
    "thickness": f"atlas-{ATLAS}_thickness.tsv",
    "qc": "qc.json",
}
# The values in dseg.nii.gz: the standard labels of BIDS, which fMRIPrep uses too.
TISSUE_LABELS = {"GM": 1, "WM": 2, "CSF": 3}
# The stored format of versions 1 and 2.
V2_OUTPUT_SUFFIXES = {
    output: suffix.replace("modulated_map", "modulated_probseg")
    for output, suffix in OUTPUT_SUFFIXES.items()
    if output not in ("lesions", "thickness")
}
V2_TISSUE_LABELS = {"CSF": 1, "GM": 2, "WM": 3}
# In the order that BIDS gives the entities.
ENTITIES_BEFORE_REC = ("sub-", "ses-", "task-", "acq-", "ce-")


def compute_fingerprint(
    source: Path, registration: str, reused: Mapping[str, Path] | None = None, algorithm: int | None = None
) -> dict[str, Any]:
    """Return everything that the outputs of the image `source` depend on.

    Args:
        registration: the name of the registration engine.
        reused: the files of another pipeline that are reused, by output key.
        algorithm: the version of the processing. The default is `ALGORITHM_VERSION`.
    """
    return {
        "sha256": compute_file_sha256(source),
        "reused": {name: compute_file_sha256(path) for name, path in (reused or {}).items()},
        "registration": registration,
        "algorithm": algorithm or ALGORITHM_VERSION,
    }


def build_output_prefix(source: PurePath) -> str:
    """Return the entities that name the outputs of the image `source`, such as sub-01_ses-2_run-1.

    Outputs have their own suffixes, so the suffix UNIT1 moves into the rec entity. That keeps them apart from
    the outputs of a T1w image with the same entities.
    """
    stem = re.sub(r"\.nii(\.gz)?$", "", source.name)
    if not stem.endswith("_UNIT1"):
        return stem.removesuffix("_T1w")
    pairs = stem.split("_")[:-1]
    label = "".join(pair.removeprefix("rec-") for pair in pairs if pair.startswith("rec-"))
    leading = [pair for pair in pairs if pair.startswith(ENTITIES_BEFORE_REC)]
    trailing = [pair for pair in pairs if not pair.startswith((*ENTITIES_BEFORE_REC, "rec-"))]
    return "_".join([*leading, f"rec-{label}UNIT1", *trailing])


@dataclass(frozen=True)
class ScanFiles:
    """The output paths of one scan under the directory `root`, by the keys of `OUTPUT_SUFFIXES`."""

    root: Path
    source: PurePath
    """The T1w or UNIT1 image, relative to the BIDS directory."""

    @property
    def name(self) -> str:
        """The source's entities, such as sub-01_ses-2_run-1."""
        stem = self.source.name.partition(".")[0]
        # Stored outputs whose names have the suffix UNIT1 in the middle keep those names.
        if stem.endswith("_UNIT1") and self._get_record_path(stem).exists():
            return stem
        return build_output_prefix(self.source)

    def __getitem__(self, output: str) -> Path:
        suffix = OUTPUT_SUFFIXES[output]
        # The record is read only for an output whose name depends on the version.
        if V2_OUTPUT_SUFFIXES.get(output, suffix) != suffix:
            suffix = self._suffixes[output]
        return self._directory / f"{self.name}_{suffix}"

    def __contains__(self, output: str) -> bool:
        """Return whether the scan's version of the processing has `output`."""
        return output in self._suffixes

    @property
    def version(self) -> int:
        """The recorded version of the processing, or the current one if the scan is not processed."""
        return self.fingerprint.get("algorithm", ALGORITHM_VERSION)

    @property
    def tissue_labels(self) -> dict[str, int]:
        """The value of each tissue in the output `tissues`."""
        return V2_TISSUE_LABELS if self.version <= 2 else TISSUE_LABELS

    @property
    def _suffixes(self) -> dict[str, str]:
        return _get_output_suffixes(self.version)

    @property
    def _directory(self) -> Path:
        return self.root / self.source.parent

    def _list_paths(self, suffixes: Mapping[str, str]) -> list[Path]:
        prefix = self.name
        return [self._directory / f"{prefix}_{suffix}" for suffix in suffixes.values()]

    @property
    def record(self) -> Path:
        """The path of the completion record."""
        return self._get_record_path(self.name)

    def _get_record_path(self, prefix: str) -> Path:
        return self.root / self.source.parts[0] / "log" / f"{prefix}_record.json"

    @property
    def report(self) -> Path:
        """The path of the participant's HTML report."""
        return self.root / f"{self.source.parts[0]}.html"

    def read_record(self) -> dict[str, Any]:
        """Return the completion record, or an empty dictionary if it is missing or invalid."""
        try:
            return read_json(self.record)
        except FileNotFoundError, NotADirectoryError, ValueError:
            return {}

    @property
    def is_bad(self) -> bool:
        """Whether a defect of the scan itself prevented processing. Its qc.json gives the reason."""
        return self.read_record().get("status") == "bad"

    @property
    def fingerprint(self) -> dict[str, Any]:
        """The recorded fingerprint if the scan was processed, and otherwise an empty dictionary."""
        record = self.read_record()
        return record["fingerprint"] if record.get("status") == "processed" else {}

    def is_finished(self, expected: dict[str, Any]) -> bool:
        """Return whether the outputs are complete and match the fingerprint `expected`.

        Outputs that reused another pipeline's files remain valid if `expected` reuses none.
        """
        if self.is_bad:
            return self.read_record()["fingerprint"] == expected and self["qc"].is_file()
        actual = self.fingerprint if expected["reused"] else self.fingerprint | {"reused": {}}
        paths = self._list_paths(_get_output_suffixes(expected["algorithm"]))
        return actual == expected and verify_file_sizes(
            paths, self._directory, self.read_record().get("bytes", {})
        )

    def remove_outputs(self) -> None:
        """Remove the record, then the report and the outputs. The caller holds the participant's lock."""
        # An interrupted run of an earlier release may have left outputs without a record.
        paths = [*self._list_paths(OUTPUT_SUFFIXES), *self._list_paths(V2_OUTPUT_SUFFIXES)]
        remove_files([self.record, self.report, *dict.fromkeys(paths)])

    def write_record(self, fingerprint: dict[str, Any], status: str = "processed") -> None:
        """Write the completion record for `fingerprint`. `status` is "processed" or "bad"."""
        provenance = {"source": self.source.as_posix(), "fingerprint": fingerprint, "version": __version__}
        # The sizes of JSON files are not recorded, because users may reformat or annotate them.
        paths = self._list_paths(_get_output_suffixes(fingerprint["algorithm"]))
        verified_paths = [path for path in paths if path.suffix != ".json" and status == "processed"]
        write_json(
            {"status": status, **provenance, "bytes": get_file_sizes(verified_paths, self._directory)},
            self.record,
        )

    def write_qc(self, reasons: list[str], metrics: dict[str, float]) -> None:
        """Write qc.json with the quality `metrics`. The scan passes if it has no failure `reasons`."""
        write_json({"passed": not reasons, "reasons": reasons, **metrics}, self["qc"])

    def write_failure_record(self, fingerprint: dict[str, Any], reason: str) -> None:
        """Record that the scan with `fingerprint` cannot be processed, for `reason`.

        Outputs of an earlier file with the same name are removed, since they no longer describe the scan.
        """
        with lock_participant(self.report):
            self.remove_outputs()
            self.write_qc([reason], {})
            self.write_record(fingerprint, "bad")

    def read_qc(self) -> dict[str, Any]:
        """Return the content of qc.json."""
        return read_json(self["qc"])

    def read_volumes(self) -> pd.Series:
        """Return the volumes in mm3, indexed by region name."""
        return read_tsv(self["volumes"]).set_index("name")["volume_mm3"]

    def read_thickness(self) -> pd.Series:
        """Return the cortical thickness in mm, indexed by region name. Versions 1 and 2 have no rows."""
        if "thickness" not in self:
            return pd.Series(dtype=float)
        return read_tsv(self["thickness"]).set_index("name")["thickness_mm"].astype(float)


def _get_output_suffixes(version: int) -> dict[str, str]:
    return V2_OUTPUT_SUFFIXES if version <= 2 else OUTPUT_SUFFIXES


def lock_participant(report: Path) -> AbstractContextManager[None]:
    """Return the lock that guards all outputs of the participant whose report path is `report`."""
    return hold_lock(report.with_suffix("") / "log" / ".lock")


def iterate_recorded_scans(root: Path, participant_glob: str = "sub-*") -> Iterator[ScanFiles]:
    """Yield a `ScanFiles` for each record in `root` whose participant matches `participant_glob`."""
    for record in root.glob(f"{participant_glob}/log/*_record.json"):
        with suppress(FileNotFoundError, ValueError):
            yield ScanFiles(root, PurePath(read_json(record)["source"]))


def read_directory_version(root: Path) -> int | None:
    """Return the version of the processing of the scans in `root`, or None if no scan is processed."""
    return next((files.version for files in iterate_recorded_scans(root) if files.fingerprint), None)


def list_report_scans(report: Path) -> list[ScanFiles]:
    """Return the recorded scans of the participant whose report path is `report`, sorted by name."""
    return sorted(
        iterate_recorded_scans(report.parent, glob.escape(report.stem)), key=lambda files: files.record
    )
