"""The cohort of a finished analysis, for the benchmarks of the image models."""

from dataclasses import dataclass
from pathlib import Path, PurePath

import numpy as np
import pandas as pd

from bids_cad.analysis import voxel_maps
from bids_cad.derivatives.group import AnalysisFiles
from bids_cad.derivatives.scan import ScanFiles
from bids_cad.disk_array import DiskArray
from bids_cad.reports.results import Results


@dataclass(frozen=True)
class FinishedAnalysis:
    """The results of an analysis, with the scan, label and confounds of each included participant."""

    results: Results
    scans: list[ScanFiles]
    labels: np.ndarray
    confounds: pd.DataFrame

    @classmethod
    def read(cls, directory: Path) -> FinishedAnalysis:
        """Read the analysis in `directory`, which is OUTPUT_DIR/group/NAME."""
        results = Results(AnalysisFiles(directory.parents[1], directory.name))
        participants = results.included.reset_index(drop=True)
        scans = [ScanFiles(directory.parents[1], PurePath(path)) for path in participants["scan"]]
        return cls(
            results, scans, participants["label"].to_numpy(bool), participants[results.settings["confounds"]]
        )

    def build_stack(self, directory: str) -> DiskArray:
        """Write the smoothed maps of all scans to `directory`, as one (participants, voxels) array."""
        stack = voxel_maps.create_map_stack(Path(directory), len(self.scans))
        voxel_maps.stack_maps(self.scans, stack)
        return stack
