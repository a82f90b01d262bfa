"""Volumes from the stats files of FreeSurfer 5.3 to 8 and FastSurfer: the features of Touvron et al. 2019."""

import math
import re
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from bids_cad.cohort.columns.names import ETIV, HEAD_SIZE_NAMES
from bids_cad.cohort.tables.reader import get_column_key
from bids_cad.errors import BadDataError

# The name in version 7 for each older structure name, or part of one.
CURRENT_NAMES = {"Thalamus-Proper": "Thalamus", "CorticalWhiteMatter": "CerebralWhiteMatter"}
# Before version 7 the files give the revision of mri_segstats, and not the release.
RELEASES_BY_REVISION = {"1.75.2.9": "5.3", "1.121": "6.0"}
MEASURE_LINE = re.compile(r"^#\s*Measure [^,]+,\s*([\w-]+).*,\s*([^,\s]+),\s*mm\^3\s*$", re.MULTILINE)
# The Desikan-Killiany atlas has 34 parcels and the DKT atlas 31, and a small one is sometimes absent.
MIN_PARCEL_COUNT = 30
# The table has no row count, but in both atlases this row is written last.
LAST_PARCEL = "insula"
# FastSurfer writes only this parcellation, unless it is given --fsaparc.
DKT_PARCELLATION = "aparc.DKTatlas.mapped"
# FreeSurfer 8's second estimate of head size. It is 0 in release 8.0.0.
STIV = "sTIV"


@dataclass(frozen=True)
class Stats:
    """The measurements in the stats files of one subject directory."""

    volumes: pd.Series
    """The volume in mm3 of each structure, including eTIV."""
    release: str
    """The FreeSurfer or FastSurfer release that wrote the files."""


def normalize_feature_name(name: str) -> str:
    """Return eTIV if `name` is a head size, and otherwise `name` as FreeSurfer 7 spells it."""
    if get_column_key(name).replace("_", "") in HEAD_SIZE_NAMES:
        return ETIV
    return re.sub("|".join(CURRENT_NAMES), lambda match: CURRENT_NAMES[match[0]], name)


def read_stats(recon_directory: Path, keep_stiv: bool = False) -> Stats:
    """Read the volumes in `recon_directory`. Counts and ratios are omitted.

    sTIV, a head size, is omitted unless `keep_stiv` is set: a saved model may have it among its features.
    """
    path = recon_directory / "stats" / "aseg.stats"
    text = _read_text(path)
    declared_row_count = re.search(r"^#\s*NRows\s+(\d+)", text, re.MULTILINE)
    min_row_count = int(declared_row_count[1]) if declared_row_count else 1
    cells = dict(MEASURE_LINE.findall(text)) | _parse_column(path, text, "Volume_mm3", min_row_count)
    if not keep_stiv:
        cells.pop(STIV, None)
    is_dkt = not any(path.parent.glob("?h.aparc.stats")) and any(
        path.parent.glob(f"?h.{DKT_PARCELLATION}.stats")
    )
    for side in ("lh", "rh"):
        column = _read_parcels(path.with_name(f"{side}.{DKT_PARCELLATION if is_dkt else 'aparc'}.stats"))
        cells |= {f"{side}_{name}_volume": cell for name, cell in column.items()}
    volumes = pd.to_numeric(pd.Series(cells), errors="coerce").astype(float)
    if len(invalid_names := volumes.index[~volumes.between(0, math.inf, "left")]):
        raise BadDataError(
            f"{path.parent}: {invalid_names[0]} is {cells[invalid_names[0]]!r}, which is not a volume."
        )
    volumes = volumes.rename(lambda name: name if name == STIV else normalize_feature_name(name))
    if not volumes.get(ETIV):
        raise BadDataError(f"{path} has no eTIV.")
    return Stats(volumes, _parse_release(text, is_dkt))


def _parse_release(text: str, is_dkt: bool) -> str:
    """Return the release that wrote the aseg.stats `text`.

    With `is_dkt` it names the atlas too, because parcels with one name differ between the two atlases.
    """
    revision = re.search(r"^#\s*cvs_version\D*([\d.]+)", text, re.MULTILINE)
    release = RELEASES_BY_REVISION.get(revision[1], revision[1]) if revision else "unknown"
    if not is_dkt:
        return release
    version = re.search(r"^#\s*FastSurfer_version\s+(\S+)", text, re.MULTILINE)
    return f"(FastSurfer {version[1]}, DKT atlas)" if version else f"{release} (FastSurfer, DKT atlas)"


def _read_parcels(path: Path) -> dict[str, str]:
    volumes = _parse_column(path, _read_text(path), "GrayVol", 1)
    if len(volumes) < MIN_PARCEL_COUNT and list(volumes)[-1] != LAST_PARCEL:
        raise BadDataError(f"{path} is incomplete. Did recon-all finish?")
    return volumes


def _read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig", errors="replace")
    except OSError as error:
        raise BadDataError(f"{path} cannot be read ({error.strerror}).") from error


def _parse_column(path: Path, text: str, name: str, min_row_count: int) -> dict[str, str]:
    """Return the column `name` of `text`, the content of the stats file `path`, by structure name."""
    header = re.search(r"^#\s*ColHeaders(.*)", text, re.MULTILINE)
    names = header[1].split() if header else []
    if not {"StructName", name} <= set(names):
        raise BadDataError(f"{path} has no table with the columns StructName and {name}.")
    rows = [words for line in text.splitlines() if (words := line.split()) and not words[0].startswith("#")]
    if len(rows) < min_row_count or any(len(row) != len(names) for row in rows):
        raise BadDataError(f"{path} is incomplete. Did recon-all finish?")
    return {row[names.index("StructName")]: row[names.index(name)] for row in rows}
