"""Scan discovery and BIDS validation."""

import pytest
from factories import write_bids_dataset

from bids_cad.cohort.scans.discovery import find_scans
from bids_cad.cohort.scans.validation import validate_dataset
from bids_cad.config import ScanFilter
from bids_cad.errors import InvalidDatasetError, NothingMatchedError, UsageError

SCAN_NAMES = [
    "sub-1_ses-a",
    "sub-1_ses-b_acq-fast",
    "sub-1_ses-b_part-mag",
    "sub-1_ses-b_part-phase",
    "sub-10_ses-a",
]


@pytest.fixture
def bids_directory(tmp_path):
    root = write_bids_dataset(tmp_path / "bids", SCAN_NAMES, "participant_id\tage\nsub-1\t20-25\n")
    write_bids_dataset(root / "derivatives/other", ["sub-1_ses-c"])
    (root / "sub-10/ses-a/anat/._sub-10_ses-a_T1w.nii.gz").touch()
    return root


def list_scan_names(root, **filter_fields):
    return [
        scan.path.name.removesuffix("_T1w.nii.gz") for scan in find_scans(root, ScanFilter(**filter_fields))
    ]


def test_phase_images_hidden_files_and_derivatives_are_not_scans(bids_directory):
    assert list_scan_names(bids_directory) == [name for name in SCAN_NAMES if "phase" not in name]


def test_labels_and_filters_select_scans(bids_directory, tmp_path):
    assert list_scan_names(bids_directory, participants=("1",), sessions=("a",)) == ["sub-1_ses-a"]
    (tmp_path / "filter.json").write_text('{"t1w": {"acquisition": null, "session": "b"}}')
    assert list_scan_names(bids_directory, filter_file=tmp_path / "filter.json") == ["sub-1_ses-b_part-mag"]


def test_a_filter_that_matches_no_scan_is_refused(bids_directory, tmp_path):
    with pytest.raises(NothingMatchedError, match="Did you mean '10'"):
        list_scan_names(bids_directory, participants=("100",))
    with pytest.raises(NothingMatchedError, match="No T1w scan"):
        list_scan_names(bids_directory, sessions=("z",))
    (tmp_path / "filter.json").write_text('{"t1w": {"aquisition": "fast"}}')
    with pytest.raises(UsageError, match="aquisition"):
        list_scan_names(bids_directory, filter_file=tmp_path / "filter.json")


@pytest.mark.slow
def test_only_the_selected_scans_are_validated(bids_directory, tmp_path):
    (bids_directory / "sub-10/ses-a/anat/sub-10_ses-a_T1w.json").write_text('{"EchoTime": "short"}')
    validate_dataset(bids_directory, find_scans(bids_directory, ScanFilter(("1",))), tmp_path)
    with pytest.raises(InvalidDatasetError, match=r"sub-10_ses-a_T1w\.json.*EchoTime"):
        validate_dataset(bids_directory, find_scans(bids_directory, ScanFilter()), tmp_path)
