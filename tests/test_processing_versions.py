"""Scans and models from an earlier version of the processing are used, and are never extended or mixed."""

import shutil
from pathlib import Path

import pytest
from commands import hash_files
from factories import get_scan_path, write_bids_dataset, write_derivatives, write_processed_study

from bids_cad.derivatives.dataset import prepare_output_directory
from bids_cad.derivatives.scan import ALGORITHM_VERSION, ScanFiles
from bids_cad.derivatives.writing import read_json, read_tsv, write_text

SVM_OPTIONS = ["group", "--models", "svm", "--confounds", "--harmonization", "none", "--nprocs", 1]
STORED_SCAN = Path(__file__).parent / "data/scan_v2"


@pytest.mark.parametrize(("engine", "version"), [("torch", 1), ("torch", 2), ("fsl", 1)])
@pytest.mark.parametrize(
    "options",
    [
        ["participant"],
        ["participant", "--dry-run"],
        ["participant", "--participant-label", "03"],
        ["participant", "--registration", "torch"],
        SVM_OPTIONS,
        [*SVM_OPTIONS, "--dry-run"],
    ],
)
def test_processing_into_an_earlier_directory_is_refused_before_any_write(
    tmp_path, run, engine, version, options
):
    write_processed_study(tmp_path, ["a"] * 12, engine=engine, algorithm=version)
    shutil.rmtree(tmp_path / "out/sub-03")
    paths = set(tmp_path.rglob("*"))
    exit_code, output = run(*options)
    assert exit_code == 64, output
    assert f"version {version} of the processing" in output
    assert "a new output directory" in output
    assert set(tmp_path.rglob("*")) == paths


def test_an_earlier_scan_among_current_ones_is_neither_replaced_nor_analysed(tmp_path, run):
    write_processed_study(tmp_path, ["a"] * 12)
    write_derivatives(tmp_path / "bids", tmp_path / "out", "sub-03", {"eTIV": 1}, algorithm=2)
    hashes = hash_files(tmp_path / "out/sub-03")
    exit_code, output = run("participant")
    assert exit_code == 64, output
    assert "such as sub-03" in output
    assert "11 of 12" in run(*SVM_OPTIONS, "--no-process", "--dry-run")[1]
    assert hash_files(tmp_path / "out/sub-03") == hashes


def test_scans_of_a_later_version_are_refused(tmp_path, run):
    bids = write_bids_dataset(tmp_path / "bids", ["sub-1", "sub-2"])
    write_derivatives(bids, tmp_path / "out", "sub-1", {"eTIV": 1}, algorithm=ALGORITHM_VERSION + 1)
    exit_code, output = run("participant", "--participant-label", "2")
    assert exit_code == 64
    assert "A later bids-cad" in output


@pytest.mark.slow
def test_earlier_scans_are_analysed_and_their_model_scores_only_that_version(tmp_path, run):
    write_processed_study(tmp_path, ["a"] * 14, algorithm=2)
    shutil.rmtree(tmp_path / "out/sub-13")
    exit_code, output = run(*SVM_OPTIONS, "--no-process")
    assert exit_code == 0, output
    assert "affine fit to the skull" in " ".join(
        (tmp_path / "out/group/main/report.html").read_text().split()
    )
    model = shutil.copytree(tmp_path / "out/group/main", tmp_path / "training") / "model"
    assert read_json(model / "model.json")["about"]["processing"]["algorithm"] == 2

    options = ["group", "--model", model, "--analysis", "scored", "--nprocs", 1]
    exit_code, output = run(*options, "--no-process")
    assert exit_code == 0, output
    assert read_tsv(tmp_path / "out/group/scored/predictions.tsv")["participant_id"].nunique() == 13

    shutil.rmtree(tmp_path / "out")
    exit_code, output = run(*options)
    assert exit_code == 64, output
    assert "train the model again" in output
    assert not (tmp_path / "out").exists()

    write_processed_study(tmp_path, ["a"] * 14)
    exit_code, output = run(*options)
    assert exit_code == 64, output
    assert f"Train the model again on scans from version {ALGORITHM_VERSION}" in output


def test_a_stored_scan_keeps_its_file_names_and_tissue_labels():
    files = ScanFiles(STORED_SCAN / "out", get_scan_path("sub-01_ses-1"))
    assert files["modulated"].is_file()
    assert files.tissue_labels == {"CSF": 1, "GM": 2, "WM": 3}
    assert files.read_thickness().empty


@pytest.mark.parametrize("has_earlier_scans", [False, True])
def test_the_earlier_tissue_table_is_kept_only_with_its_scans(tmp_path, has_earlier_scans):
    if has_earlier_scans:
        shutil.copytree(STORED_SCAN / "out", tmp_path, dirs_exist_ok=True)
    write_text("index\tname\n1\tCSF\n2\tGM\n3\tWM\n", tmp_path / "dseg.tsv")
    prepare_output_directory(tmp_path)
    assert (tmp_path / "dseg.tsv").exists() == has_earlier_scans
