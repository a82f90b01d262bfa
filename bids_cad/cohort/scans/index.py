"""Build or load the PyBIDS index of a dataset. Import this module lazily: PyBIDS is slow to load."""

import logging
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path

from bids.exceptions import PyBIDSError
from bids.layout import BIDSLayout, BIDSLayoutIndexer
from sqlalchemy.exc import SQLAlchemyError

from bids_cad.cohort.scans.metadata import EXTENSIONS, SUFFIXES, list_images
from bids_cad.derivatives.writing import translate_write_errors
from bids_cad.errors import InvalidDatasetError

log = logging.getLogger(__name__)
DATABASE_FILENAME = "layout_index.sqlite"
IMAGE_QUERY = {"suffix": list(SUFFIXES), "datatype": "anat", "extension": list(EXTENSIONS)}


def build_layout(root: Path, subjects: Sequence[str], database_dir: Path | None) -> BIDSLayout:
    """Return a layout of `root` that includes the anatomical images of `subjects`.

    With `database_dir`, a saved index of the whole dataset is used. Otherwise only those images are indexed.
    """
    try:
        if database_dir and (layout := _load_database(root, subjects, database_dir)):
            return layout
        subject_pattern = "|".join(map(re.escape, subjects))
        ignored_paths = re.compile(rf"^(?!/\.?$|/sub-({subject_pattern})(/ses-[^/]+)?(/anat(/sub-[^/]+)?)?$)")
        indexer = BIDSLayoutIndexer(validate=False, index_metadata=False, ignore=[ignored_paths])
        return BIDSLayout(root, validate=False, indexer=indexer)
    except ValueError as error:
        raise InvalidDatasetError(f"{root / 'dataset_description.json'} cannot be read: {error}") from error


def _load_database(root: Path, subjects: Sequence[str], database_dir: Path) -> BIDSLayout | None:
    """Return the layout in `database_dir`, which is written first if it does not exist.

    Return None if it is unreadable, or differs from the current images of `subjects`: a stale index must not
    hide a scan.
    """
    current_images = {
        path.relative_to(root)
        for subject in subjects
        for session_pattern in ("", "ses-*/")
        for path in list_images(root / f"sub-{subject}", f"{session_pattern}anat/")
    }
    try:
        if not (database_dir / DATABASE_FILENAME).exists():
            _write_database(root, database_dir)
        layout = BIDSLayout.load(database_dir)
        if {
            Path(file.relpath) for file in layout.get(subject=list(subjects), **IMAGE_QUERY)
        } == current_images:
            return layout
        problem = "is out of date"
    except (ValueError, SQLAlchemyError, PyBIDSError) as error:
        problem = f"cannot be used ({str(error).splitlines()[0]})"
    log.warning(
        "The index in %s %s, so the scans are reindexed. Delete it to rebuild it.", database_dir, problem
    )
    return None


def _write_database(root: Path, database_dir: Path) -> None:
    """Index the whole of `root` in `database_dir`, because other BIDS Apps may share the database."""
    with translate_write_errors(database_dir):
        database_dir.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=database_dir) as temporary_directory:
            BIDSLayout(root, validate=False, database_path=temporary_directory)
            Path(temporary_directory, DATABASE_FILENAME).replace(database_dir / DATABASE_FILENAME)
