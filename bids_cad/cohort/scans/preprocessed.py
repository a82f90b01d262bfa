"""Find the outputs of another pipeline, such as fMRIPrep or sMRIPrep, for a scan."""

import re
from collections.abc import Iterable
from pathlib import Path

from bids_cad.cohort.scans.discovery import Scan, has_one_session
from bids_cad.cohort.scans.metadata import list_images, parse_suffix
from bids_cad.data import TISSUES
from bids_cad.derivatives.scan import OUTPUT_SUFFIXES, build_output_prefix
from bids_cad.errors import BadDataError

# Other pipelines use the same suffixes for these outputs as bids-cad.
REUSED_SUFFIXES = {key: OUTPUT_SUFFIXES[key].removesuffix(".nii.gz") for key in ("t1w", "mask", *TISSUES)}


def find_preprocessed(derivative_directories: Iterable[Path], bids_dir: Path, scan: Scan) -> dict[str, Path]:
    """Return the reusable files in the native space of `scan`, by their key in REUSED_SUFFIXES.

    Later `derivative_directories` take precedence. An image that was merged from several runs has its own
    space, so a mask or tissue map that is not named for `scan` exactly is reused only with that image.
    """
    reused_files: dict[str, Path] = {}
    for derivative_directory in derivative_directories:
        search_directories = {derivative_directory / scan.path.parent}
        # An average of several sessions represents none of them.
        if has_one_session(bids_dir, scan.subject):
            search_directories.add(derivative_directory / f"sub-{scan.subject}" / "anat")
        candidates = {
            key: path
            for key, suffix in REUSED_SUFFIXES.items()
            if (path := _find_closest_file(search_directories, scan, suffix))
        }
        if _is_unit1_with_t1w(bids_dir, scan):
            candidates = {
                key: path
                for key, path in candidates.items()
                if _parse_acquisition_entities(path.name) == _get_output_entities(scan)
            }
        if not all(tissue in candidates for tissue in TISSUES):
            candidates = {key: path for key, path in candidates.items() if key not in TISSUES}
        if "t1w" in candidates:
            reused_files = candidates
        else:
            accepted_entities = [_parse_acquisition_entities(reused_files.get("t1w", scan.path).name)]
            if "t1w" not in reused_files:
                accepted_entities.append(_get_output_entities(scan))
            reused_files |= {
                key: path
                for key, path in candidates.items()
                if _parse_acquisition_entities(path.name) in accepted_entities
            }
    return reused_files


def _is_unit1_with_t1w(bids_dir: Path, scan: Scan) -> bool:
    """Return whether `scan` is a UNIT1 image beside a T1w image, which owns the files without rec-UNIT1."""
    return parse_suffix(scan.path.name) == "UNIT1" and any(
        parse_suffix(path.name) == "T1w" for path in list_images(bids_dir / scan.path.parent)
    )


def _get_output_entities(scan: Scan) -> set[str]:
    return _parse_acquisition_entities(f"{build_output_prefix(scan.path)}_T1w")


def _parse_acquisition_entities(name: str) -> set[str]:
    """Return the entities in `name` that identify an acquisition, such as sub-01 and unpadded run-2."""
    pairs = [pair for pair in name.split("_")[:-1] if not pair.startswith(("desc-", "label-", "part-"))]
    return {re.sub(r"^(run|echo)-0+", r"\1-", pair) for pair in pairs}


def _find_closest_file(search_directories: set[Path], scan: Scan, suffix: str) -> Path | None:
    """Return the file with `suffix` that has the most entities of `scan`, and no other entity.

    That excludes files in a template space.
    """
    scan_entities = _parse_acquisition_entities(scan.path.name) | _get_output_entities(scan)
    paths = [
        path
        for directory in search_directories
        for extension in ("nii", "nii.gz")
        for path in directory.glob(f"*_{suffix}.{extension}")
    ]
    entity_counts = {
        path: len(entities)
        for path in paths
        if (entities := _parse_acquisition_entities(path.name)) <= scan_entities
    }
    best_paths = sorted(
        path for path, entity_count in entity_counts.items() if entity_count == max(entity_counts.values())
    )
    if len(best_paths) > 1:
        raise BadDataError(
            f"Both {best_paths[0]} and {best_paths[1]} could belong to {scan.path.name}. Keep one."
        )
    return best_paths[0] if best_paths else None
