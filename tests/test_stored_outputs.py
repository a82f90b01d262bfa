"""Outputs that earlier releases wrote open unchanged. The fixtures are never regenerated.

| Directory in tests/data | Written by | Content |
|---|---|---|
| analysis_v2 | 87c6a35 | `group --features volumes.tsv` on training_sites. |
| analysis_v3 | c8d69e0 | The same, with its saved model. |
| scoring_v3 | c8d69e0 | `group --model analysis_v3/model` on new_site, with its site calibration. |
| scan_v2 | c8d69e0 | A simulated scan's record, volumes and QC. Images are coarse or blank. |

All data are synthetic. Reports and figures are omitted, since `--reports-only` writes them.
"""

import shutil
from pathlib import Path

import pandas as pd
import pytest

from bids_cad.derivatives.writing import read_tsv

DATA_DIRECTORY = Path(__file__).parent / "data"


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("fixture_name", "dataset_name", "expected_verdict", "expected_auc"),
    [
        ("analysis_v2", "training_sites", "signal", "0.99"),
        ("analysis_v3", "training_sites", "signal", "0.99"),
        ("scoring_v3", "new_site", "inconclusive", "0.90"),
    ],
)
@pytest.mark.slow
def test_stored_analysis_is_reported_and_not_replaced(
    tmp_path, run, fixture_name, dataset_name, expected_verdict, expected_auc
):
    shutil.copytree(DATA_DIRECTORY / dataset_name, tmp_path / "bids")
    analysis_directory = shutil.copytree(DATA_DIRECTORY / fixture_name, tmp_path / "out/group/main")
    stored_files = read_files(analysis_directory)

    exit_code, output = run("group", "--reports-only")
    assert exit_code == 0, output
    assert f"Verdict: {expected_verdict}" in output
    assert f"Ordinary AUC      {expected_auc}" in output
    report = (analysis_directory / "report.html").read_text()
    assert expected_auc in report
    for site in read_tsv(analysis_directory / "cohort.tsv")["site"].unique():
        assert site in report

    exit_code, output = run("group", "--features", "volumes.tsv")
    assert exit_code == 64, output
    assert "another version" in output
    assert {path: path.read_bytes() for path in stored_files} == stored_files


@pytest.mark.slow
def test_stored_model_and_calibration_reproduce_the_stored_scores(tmp_path, run):
    shutil.copytree(DATA_DIRECTORY / "new_site", tmp_path / "bids")
    stored = read_tsv(DATA_DIRECTORY / "scoring_v3/predictions.tsv")
    # Without controls in the run, the site terms can only come from the stored calibration.
    expected = stored[stored["label"] == 1].reset_index(drop=True)
    # Cases alone are no validation, so none of them is counted.
    expected["counted"] = False
    cases = expected["participant_id"].unique()
    exit_code, output = run(
        *("group", "--features", "volumes.tsv", "--nprocs", 1),
        *("--model", DATA_DIRECTORY / "analysis_v3/model"),
        *("--calibration", DATA_DIRECTORY / "scoring_v3/calibration"),
        *("--participant-label", *cases),
    )
    assert exit_code == 0, output
    actual = read_tsv(tmp_path / "out/group/main/predictions.tsv")
    pd.testing.assert_frame_equal(actual[expected.columns], expected, atol=1e-6)


@pytest.mark.slow
def test_stored_scan_is_reported_and_not_processed_again(tmp_path, run):
    shutil.copytree(DATA_DIRECTORY / "scan_v2", tmp_path, dirs_exist_ok=True)
    participant_directory = tmp_path / "out/sub-01"
    stored_files = read_files(participant_directory)

    exit_code, output = run("participant", "--dry-run")
    assert exit_code == 0, output
    assert "0 scans are to be processed" in output

    exit_code, output = run("participant", "--reports-only", "--nprocs", 1)
    assert exit_code == 0, output
    assert "1 of 1 scans pass quality control" in output
    report = (tmp_path / "out/sub-01.html").read_text()
    assert "sub-01_ses-1" in report
    assert "Hippocampus" in report
    assert {path: path.read_bytes() for path in stored_files} == stored_files
