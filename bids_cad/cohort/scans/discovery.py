"""Find the T1-weighted scans of a BIDS dataset."""

import json
import logging
import re
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any

from bids_cad.cohort.scans.contrast import is_enhanced
from bids_cad.cohort.scans.metadata import SidecarReader, list_images, parse_suffix
from bids_cad.config import ScanFilter, Shard, format_suggestion
from bids_cad.derivatives.scan import build_output_prefix
from bids_cad.errors import InvalidDatasetError, MissingInputError, NothingMatchedError, UsageError

log = logging.getLogger(__name__)
FILTER_EXAMPLE = '{"t1w": {"acquisition": "mprage"}}'
ENHANCED_REMEDY = 'To use them, give --bids-filter-file with {"t1w": {"ceagent": [null, "*"]}}.'


@dataclass(frozen=True)
class Scan:
    """One image of a participant and session, or the input that replaces the image."""

    path: PurePath
    """The image's path relative to the BIDS directory, a FreeSurfer subject directory, or a row's ID."""
    subject: str
    session: str | None

    @property
    def is_row(self) -> bool:
        """Whether this scan is a row of a table, and has no file."""
        return len(self.path.parts) == 1

    @classmethod
    def from_path(cls, path: PurePath) -> Scan:
        """Return the scan of the image `path`, which is relative to the BIDS directory."""
        session = path.parts[1].removeprefix("ses-") if len(path.parts) > 3 else None
        return cls(path, path.parts[0].removeprefix("sub-"), session)


def get_natural_sort_key(text: object) -> list[Any]:
    """Return a sort key that compares the digits in `text` as numbers, so that ses-2 precedes ses-10."""
    tokens = re.split(r"([0-9]+)", str(text))
    return [int(token) if index % 2 else token for index, token in enumerate(tokens)]


def build_image_sort_key(image: PurePath) -> tuple[Any, ...]:
    """Return a key that orders `image` by participant and session, then T1w before UNIT1, then by name."""
    return (
        get_natural_sort_key(image.parent),
        parse_suffix(image.name) != "T1w",
        get_natural_sort_key(image.name),
    )


def list_subjects(root: Path) -> list[str]:
    """Return the sorted labels of the sub-* directories in `root`."""
    return sorted(path.name.removeprefix("sub-") for path in root.glob("sub-*/"))


def has_one_session(root: Path, subject: str) -> bool:
    """Return whether `subject` has images in at most one session under `root`, regardless of any filter."""
    return len({path.parent for path in list_images(root / f"sub-{subject}", "ses-*/anat/")}) <= 1


def filter_scans(scans: list[Scan], scan_filter: ScanFilter, input_kind: str) -> list[Scan]:
    """Return the `scans` (table rows or FreeSurfer directories) that have the labels in `scan_filter`.

    Raises NothingMatchedError if there are none. `input_kind` names a scan in that message.
    """
    subjects = set(scan_filter.participants)
    sessions = set(scan_filter.sessions)
    scans = [scan for scan in scans if not subjects or scan.subject in subjects]
    scans = [scan for scan in scans if not sessions or scan.session in sessions]
    if scans:
        return scans
    if subjects or sessions:
        raise NothingMatchedError(f"No {input_kind} matches the labels given.")
    raise NothingMatchedError(f"There is no {input_kind}.")


def find_scans(root: Path, scan_filter: ScanFilter, shard: Shard | None = None) -> list[Scan]:
    """Return the scans in `root` to process: those of `scan_filter` that are not contrast-enhanced.

    They are ordered by participant, session and run. The list may be empty only for a `shard`.
    """
    scans, enhanced = find_all_scans(root, scan_filter, shard)
    return [scan for scan in scans if scan not in enhanced]


def find_all_scans(
    root: Path, scan_filter: ScanFilter, shard: Shard | None = None
) -> tuple[list[Scan], set[Scan]]:
    """Return the scans in `root` that `scan_filter` and `shard` match, and the contrast-enhanced among them.

    No scan counts as enhanced if the filter file selects a contrast agent.
    """
    filters = _read_filters(scan_filter.filter_file)
    scans = [Scan.from_path(path) for path in _query_images(root, scan_filter, shard, filters)]
    if filters.get("ceagent") not in (None, [None]):
        return scans, set()
    reader = SidecarReader(root)
    enhanced = [scan for scan in scans if is_enhanced(scan.path, reader)]
    if len(enhanced) == len(scans) and not shard:
        raise NothingMatchedError(
            f"Every selected scan in {root} is contrast-enhanced, such as {scans[0].path}. {ENHANCED_REMEDY}"
        )
    log_enhanced_scans(enhanced, ENHANCED_REMEDY)
    return scans, set(enhanced)


def log_enhanced_scans(scans: list[Scan], remedy: str = "") -> None:
    """List the contrast-enhanced `scans` in the log, if there are any. `remedy` says how to include them."""
    if scans:
        paths = "".join(f"\n  {scan.path}" for scan in scans)
        log.warning("Contrast-enhanced scans are left out (%d). %s%s", len(scans), remedy, paths)


def _query_images(
    root: Path, scan_filter: ScanFilter, shard: Shard | None, filters: dict[str, Any]
) -> list[PurePath]:
    """Return the sorted images, relative to `root`, that match `scan_filter`, `shard` and `filters`."""
    from bids.layout import Query

    from bids_cad.cohort.scans.index import IMAGE_QUERY, build_layout

    subjects = list_subjects(root)
    if not subjects:
        raise NothingMatchedError(f"{root} has no sub-* directory. Is it the root of a BIDS dataset?")
    if unknown_subjects := sorted(set(scan_filter.participants) - set(subjects)):
        raise NothingMatchedError(
            f"{root} has no participant {unknown_subjects[0]!r}. "
            f"{format_suggestion(unknown_subjects[0], subjects)}"
        )
    subjects = sorted(scan_filter.participants) or subjects
    if shard:
        subjects = list(shard.select_items(subjects))
    subject_directories = {f"sub-{subject}" for subject in subjects}
    query = IMAGE_QUERY | {"part": [Query.NONE, "mag"]}
    query |= {entity: _convert_filter_value(value) for entity, value in filters.items()}
    if scan_filter.sessions:
        query["session"] = list(scan_filter.sessions)
    layout = build_layout(root, sorted(set(subjects)), scan_filter.database_dir)
    try:
        matching_paths = [PurePath(file.relpath) for file in layout.get(**query)]
    except ValueError as error:
        raise UsageError(f"{scan_filter.filter_file}: {error}") from error
    paths = sorted(
        (path for path in matching_paths if path.parts[0] in subject_directories), key=build_image_sort_key
    )
    if not paths and not shard:
        raise NothingMatchedError(
            f"No T1w scan in {root} matches the participants, sessions and filters given."
        )
    paths_by_prefix: dict[str, PurePath] = {}
    for path in paths:
        if (first_path := paths_by_prefix.setdefault(build_output_prefix(path), path)) != path:
            raise InvalidDatasetError(
                f"{root} has one scan twice: {first_path} and {path} would have the same outputs. "
                "Remove or rename one."
            )
    return paths


def _read_filters(path: Path | None) -> dict[str, Any]:
    """Return the `t1w` entry of the fMRIPrep filter file at `path`. As in fMRIPrep, it may be absent."""
    if path is None:
        return {}
    try:
        entries = json.loads(path.read_bytes())
        # Either mistake would otherwise select every scan without a message.
        for key, entry in entries.items():
            if "t1w" not in entries and (key.casefold() == "t1w" or not isinstance(entry, dict)):
                raise UsageError(
                    f'The filter file {path} has the key {key!r} and no "t1w". Write it as {FILTER_EXAMPLE}.'
                )
        return dict(entries.get("t1w", {}).items())
    except OSError as error:
        raise MissingInputError(f"Cannot read the filter file {path}: {error.strerror}.") from error
    except (ValueError, AttributeError) as error:
        raise UsageError(
            f"The filter file {path} must be JSON such as {FILTER_EXAMPLE} ({error!r})."
        ) from error


def _convert_filter_value(value: Any) -> Any:
    """Return `value` for a PyBIDS query: null means that the entity is absent, and "*" that it is present."""
    from bids.layout import Query

    if isinstance(value, list):
        return [_convert_filter_value(item) for item in value]
    return Query.NONE if value is None else Query.ANY if value == "*" else value
