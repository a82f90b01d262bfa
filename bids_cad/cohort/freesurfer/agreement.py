"""Compare the volumes of bids-cad with FreeSurfer's, for the structures that both measure."""

from collections.abc import Iterable
from pathlib import Path

import pandas as pd

from bids_cad.cohort.freesurfer.recons import Recons
from bids_cad.cohort.freesurfer.stats import read_stats
from bids_cad.cohort.scans.discovery import Scan
from bids_cad.derivatives.scan import ScanFiles, list_report_scans
from bids_cad.errors import BadDataError

SIDES = {"Left": "lh", "Right": "rh"}
SUBCORTICAL_STRUCTURES = (
    "Hippocampus",
    "Amygdala",
    "Thalamus",
    "Caudate",
    "Putamen",
    "Pallidum",
    "Lateral-Ventricle",
)
# FreeSurfer's name for each structure of bids-cad.
FREESURFER_NAMES = {
    "eTIV": "eTIV",
    "Total-Brain": "BrainSegVolNotVent",
    "Total-Gray-Matter": "TotalGrayVol",
    **{f"{side}-Cerebral-Cortex": f"{hemisphere}CortexVol" for side, hemisphere in SIDES.items()},
    **{
        f"{side}-Cerebral-White-Matter": f"{hemisphere}CerebralWhiteMatterVol"
        for side, hemisphere in SIDES.items()
    },
    **{f"{side}-Cerebellum-Gray-Matter": f"{side}-Cerebellum-Cortex" for side in SIDES},
    **{f"{side}-{name}": f"{side}-{name}" for name in SUBCORTICAL_STRUCTURES for side in SIDES},
}
MIN_CORRELATION_SAMPLE_COUNT = 5


def compare_volumes(files: ScanFiles, recons: Recons) -> pd.DataFrame | None:
    """Return the volumes in mm3 of the scan `files` (column `ours`) and of its recon (`freesurfer`).

    The index has the structure names of bids-cad. Return None if `recons` has no complete results for the
    scan's session.
    """
    scan = Scan.from_path(files.source)
    if not (recon_directory := recons.find_directory(scan.subject, scan.session)):
        return None
    try:
        freesurfer_volumes = read_stats(recon_directory).volumes
    except BadDataError:
        return None
    freesurfer_volumes = freesurfer_volumes.reindex(list(FREESURFER_NAMES.values())).set_axis(
        list(FREESURFER_NAMES)
    )
    volumes = pd.DataFrame(
        {"ours": files.read_volumes().reindex(freesurfer_volumes.index), "freesurfer": freesurfer_volumes}
    )
    return volumes[(volumes > 0).all(axis=1)]


def summarize_agreement(scans: Iterable[Scan], output_dir: Path, recons: Recons) -> pd.DataFrame | None:
    """Return the content of agreement.tsv, or None if no session was measured by both pipelines.

    For each structure, it has the mean volumes and their correlation over the sessions of `scans` that have
    results in both `output_dir` and `recons`.
    """
    if not recons.roots:
        return None
    comparisons = []
    for scan in scans:
        candidates = [
            files
            for files in list_report_scans(output_dir / f"sub-{scan.subject}.html")
            if files.read_qc()["passed"] and scan.session in (None, Scan.from_path(files.source).session)
        ]
        candidates.sort(key=lambda files: files.source != scan.path)
        if candidates and (comparison := compare_volumes(candidates[0], recons)) is not None:
            comparisons.append(comparison)
    if not comparisons:
        return None
    rows = [
        {
            "name": name,
            "people": len(volumes),
            "ours_mm3": volumes["ours"].mean(),
            "freesurfer_mm3": volumes["freesurfer"].mean(),
            "correlation": volumes.corr(min_periods=MIN_CORRELATION_SAMPLE_COUNT).iloc[0, 1],
        }
        for name, volumes in pd.concat(comparisons).groupby(level=0, sort=False)
    ]
    return pd.DataFrame(rows)
