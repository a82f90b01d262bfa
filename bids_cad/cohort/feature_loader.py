"""Read each scan's features: from its derivatives, FreeSurfer's results, a feature table or --predictions."""

import dataclasses
import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd

from bids_cad.cohort.columns.names import ACQUISITION_COLUMNS
from bids_cad.cohort.freesurfer.stats import read_stats
from bids_cad.cohort.inputs import CohortInputs
from bids_cad.cohort.scans.discovery import Scan
from bids_cad.cohort.statuses import Exclusion, ExclusionKind, ScanState, ScanStatus
from bids_cad.derivatives.scan import ScanFiles
from bids_cad.errors import BadDataError

# A region's volume has the region's name, and its thickness has this suffix too.
THICKNESS_SUFFIX = "_thickness"
# Rows with fewer distinct values can be equal by chance.
MIN_VALUES_OF_A_COPY = 10
# Shared, because constructing a Series for each of many scans is slow.
EMPTY_VOLUMES = pd.Series(dtype=float)
EXCLUSION_KINDS = {
    ScanState.NOT_PROCESSED: ExclusionKind.NOT_PROCESSED,
    ScanState.FAILED: ExclusionKind.PROCESSING_FAILURE,
}


@dataclass(frozen=True)
class ScanFeatures:
    """The values that the group level uses from one scan."""

    volumes: pd.Series = field(default_factory=lambda: EMPTY_VOLUMES)
    """The features and the head size, by name."""
    origins: tuple[str, ...] = ()
    """The programs that computed `volumes`."""
    quality: dict[str, float] = field(default_factory=dict)
    """The measures in `ACQUISITION_COLUMNS`, by their keys. Versions 1 and 2 of the processing have none."""
    scores: dict[str, float] = field(default_factory=dict)
    """Each model's score from --predictions."""
    is_pending: bool = False
    """The scan is still to be processed, so the other fields are empty."""


class FeatureLoader:
    """Reads the features of the scans of one cohort, and excludes any duplicate of a scan read earlier."""

    def __init__(self, inputs: CohortInputs) -> None:
        self._settings = inputs.settings
        self._sources = inputs.sources
        self._rules = inputs.rules
        self._approved_scans = {scan for scan, exclusion in inputs.overrides.items() if exclusion is None}
        self._table_values = pd.DataFrame()
        if inputs.sources.features:
            self._table_values = inputs.sources.features.read_numbers(inputs.variables.feature_headings)
        self._names_by_content: dict[Hashable, str] = {}

    def needs_derivatives(self, scan: Scan) -> bool:
        """Return whether `read_features` needs the processing status of `scan`."""
        return self._settings.analysis_config.needs_scans and not self._lacks_score(scan)

    def read_features(self, scan: Scan, statuses: Mapping[Scan, ScanStatus]) -> ScanFeatures | Exclusion:
        """Return the features of `scan`, or its exclusion.

        `statuses` must contain `scan` if `needs_derivatives(scan)` is true.
        """
        if self._lacks_score(scan):
            return Exclusion(ExclusionKind.UNUSABLE_FEATURES, "No score for this scan.")
        try:
            result = ScanFeatures()
            if self.needs_derivatives(scan):
                derived = self._read_derivatives(scan, statuses[scan])
                if isinstance(derived, Exclusion) or derived.is_pending:
                    return derived
                result = derived
            readers = {"freesurfer": self._read_freesurfer, "files": self._read_table_row}
            if read_volumes := readers.get(self._settings.analysis_config.features):
                volumes, origin = read_volumes(scan)
                result = dataclasses.replace(result, volumes=volumes, origins=(origin, *result.origins))
        except BadDataError as error:
            return Exclusion(ExclusionKind.UNUSABLE_FEATURES, str(error))
        return dataclasses.replace(result, scores=self._get_scores(scan))

    def _lacks_score(self, scan: Scan) -> bool:
        scores = self._get_scores(scan)
        return self._sources.scores is not None and (not scores or any(map(math.isnan, scores.values())))

    def _get_scores(self, scan: Scan) -> dict[str, float]:
        return (self._sources.find_row(self._sources.scores, scan) if self._sources.scores else None) or {}

    def _read_derivatives(self, scan: Scan, status: ScanStatus) -> ScanFeatures | Exclusion:
        if status.state is ScanState.PENDING:
            return ScanFeatures(is_pending=True)
        if status.state is not ScanState.FINISHED:
            return Exclusion(EXCLUSION_KINDS[status.state], f"No results: {status.message}")
        files = ScanFiles(self._settings.output_dir, scan.path)
        qc = files.read_qc()
        if qc["reasons"] and scan not in self._approved_scans:
            return Exclusion(ExclusionKind.QC_FAILURE, f"Fails quality control: {' '.join(qc['reasons'])}")
        self._check_duplicate(files.fingerprint["sha256"], files.name, "image")
        reused = ", ".join(files.fingerprint["reused"])
        quality = {name: qc[name] for name in ACQUISITION_COLUMNS if qc.get(name) is not None}
        measures = files.read_volumes()
        if not (thickness := files.read_thickness()).empty:
            measures = pd.concat([measures, thickness.add_suffix(THICKNESS_SUFFIX)])
        return ScanFeatures(measures, (f"reused {reused}" if reused else "raw",), quality)

    def _read_freesurfer(self, scan: Scan) -> tuple[pd.Series, str]:
        # If the analysis reads no images, the path of a scan is its FreeSurfer directory.
        directory: Path | None = Path(scan.path)
        if self._settings.analysis_config.needs_scans:
            directory = self._sources.recons.find_directory(scan.subject, scan.session)
        if not directory:
            raise BadDataError("No FreeSurfer results for this session.")
        stats = read_stats(directory, keep_stiv=self._rules.keeps_all_features)
        self._check_duplicate(tuple(stats.volumes), f"{directory.parent.name}/{directory.name}", "image")
        return stats.volumes, f"FreeSurfer {stats.release}"

    def _read_table_row(self, scan: Scan) -> tuple[pd.Series, str]:
        tables = self._sources.features
        assert tables
        row = self._sources.find_row(tables.rows, scan)
        if row is None:
            raise BadDataError("Not in the feature tables.")
        values = self._table_values.iloc[row]
        observed = values.to_numpy()[~np.isnan(values.to_numpy())]
        if len(observed) < len(values) / 2:
            raise BadDataError("Most of the features are missing.")
        if len(np.unique(observed)) >= MIN_VALUES_OF_A_COPY:
            self._check_duplicate(observed.tobytes(), scan.path.name, "features")
        return values, tables.get_layout_name(row)

    def _check_duplicate(self, content: Hashable, scan_name: str, content_kind: str) -> None:
        """Raise BadDataError if an earlier scan had `content`, which could leak from training to test."""
        first_name = self._names_by_content.setdefault(content, scan_name)
        if first_name != scan_name:
            raise BadDataError(f"The same {content_kind} as {first_name}.")
