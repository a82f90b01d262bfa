"""Collect the metadata of scans from their filenames, JSON sidecars and scans.tsv rows."""

from functools import cached_property
from pathlib import Path, PurePath

from bids_cad.cohort.scans.contrast import is_enhanced
from bids_cad.cohort.scans.discovery import Scan, build_image_sort_key, list_subjects
from bids_cad.cohort.scans.metadata import IMAGE_ENDINGS, SidecarReader, parse_entities
from bids_cad.cohort.tables.reader import read_table
from bids_cad.cohort.tables.values import is_missing
from bids_cad.derivatives.scan import build_output_prefix

ACQUISITION_ENTITIES = ("acq", "rec")
# The value of an entity that this scan lacks and others have. It cannot collide with a BIDS label.
NO_ENTITY = "(none)"
Fields = dict[str, str]


class Sidecars:
    """The metadata of `scans` in the dataset directory `root`. Files are read on first use, and once."""

    def __init__(self, root: Path, scans: list[Scan]) -> None:
        self.root = root
        self.scans = scans
        self._reader = SidecarReader(root)
        self._scans_tables: dict[PurePath, dict[str, Fields]] = {}

    @cached_property
    def fields(self) -> list[Fields]:
        """For each scan: its acq and rec entities, its sidecar fields and its row in scans.tsv, as text.

        The entities are those of the scan's outputs, so a UNIT1 image differs from a T1w image in rec.
        """
        entities = {image: parse_entities(build_output_prefix(image)) for image in filter(None, self._images)}
        keys = [key for key in ACQUISITION_ENTITIES if any(key in pairs for pairs in entities.values())]
        return [
            {key: entities[image].get(key, NO_ENTITY) for key in keys} | self._read_fields(image)
            if image
            else {}
            for image in self._images
        ]

    @cached_property
    def session_times(self) -> list[str | None]:
        """For each scan: when its session took place, as text. A session's scans all have one value."""
        times: dict[PurePath, str | None] = {}
        for image in filter(None, self._images):
            times[image.parent] = times.get(image.parent) or self._read_time(image)
        return [times[image.parent] if image else None for image in self._images]

    @cached_property
    def _images(self) -> list[PurePath | None]:
        subjects = set(list_subjects(self.root))
        return [self._find_image(scan) if scan.subject in subjects else None for scan in self.scans]

    def _find_image(self, scan: Scan) -> PurePath | None:
        """Return the image of `scan`. A table row or a recon maps to its session's first unenhanced image."""
        if not scan.is_row and not scan.path.is_absolute() and scan.path.name.endswith(IMAGE_ENDINGS):
            return scan.path
        directory = PurePath(f"sub-{scan.subject}", f"ses-{scan.session}" if scan.session else "", "anat")
        # A sidecar counts even without its image, which a dataset of tables may omit.
        images = [
            directory / name
            for path in (self.root / directory).glob("sub-*")
            if (name := f"{_strip_extension(path.name)}.nii").endswith(IMAGE_ENDINGS)
        ]
        return min(
            images,
            key=lambda image: (is_enhanced(image, self._reader), build_image_sort_key(image)),
            default=None,
        )

    def _read_fields(self, image: PurePath) -> Fields:
        metadata = self._reader.read_metadata(image)
        return metadata | self._read_rows(image).get(_strip_extension(image.name), {})

    def _read_time(self, image: PurePath) -> str | None:
        """Return the image's acq_time, or else that of another file of its session, or else its sidecar's."""
        fields = self._read_fields(image)
        session = parse_entities(image.name).get("ses")
        rows = [
            row for name, row in self._read_rows(image).items() if parse_entities(name).get("ses") == session
        ]
        times = [*(row.get("acq_time", "") for row in (fields, *rows)), fields.get("AcquisitionDateTime", "")]
        return next((time for time in times if not is_missing(time)), None)

    def _read_rows(self, image: PurePath) -> dict[str, Fields]:
        """Return the rows of the session's scans.tsv, or else the participant's, by file stem."""
        return self._read_scans_table(image.parents[1]) or self._read_scans_table(PurePath(image.parts[0]))

    def _read_scans_table(self, directory: PurePath) -> dict[str, Fields]:
        if directory not in self._scans_tables:
            rows = {}
            for path in sorted((self.root / directory).glob("sub-*_scans.tsv")):
                table = read_table(path, ["filename"])
                names = table.columns[1:].tolist()
                for filename, *cells in table.to_numpy().tolist():
                    basename = filename.replace("\\", "/").rpartition("/")[2]
                    rows[_strip_extension(basename)] = dict(zip(names, cells, strict=True))
            self._scans_tables[directory] = rows
        return self._scans_tables[directory]


def _strip_extension(filename: str) -> str:
    return filename.partition(".")[0]
