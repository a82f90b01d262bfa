"""FreeSurfer's stats files and subject directories, and analyses that use them."""

import numpy as np
import pandas as pd
import pytest
from factories import write_bids_dataset, write_derivatives

from bids_cad.cohort.freesurfer.recons import Recons
from bids_cad.cohort.freesurfer.stats import read_stats
from bids_cad.config import ScanFilter, Settings
from bids_cad.derivatives.writing import read_tsv, write_text
from bids_cad.errors import BadDataError

PARTICIPANT_IDS = [f"sub-{index:02}" for index in range(60)]
PARTICIPANTS_TSV = "participant_id\tgroup\n" + "".join(
    f"{name}\t{'AD' if index % 2 else 'CN'}\n" for index, name in enumerate(PARTICIPANT_IDS)
)


def write_recon(directory, hippocampus=4000.0, release="7.3.2", seed=0):
    """Write stats files in the format of FreeSurfer 7 under `directory`, and return it."""
    rng = np.random.default_rng(seed)
    write_text(
        f"# cvs_version {release}\n"
        "# Measure lhSurfaceHoles, lhSurfaceHoles, Number of defect holes, 6, unitless\n"
        f"# Measure EstimatedTotalIntraCranialVol, eTIV, Estimated Total, {rng.normal(1.5e6, 1e5)}, mm^3\n"
        "# NRows 2\n# ColHeaders  Index SegId NVoxels Volume_mm3 StructName\n"
        f"1 10 7000 {rng.normal(7000, 300)} Left-Thalamus\n2 17 4000 {hippocampus} Left-Hippocampus\n",
        directory / "stats/aseg.stats",
    )
    for side in ("lh", "rh"):
        rows = "".join(f"parcel{index} 500 {rng.integers(2000, 3000)} 2.5\n" for index in range(34))
        write_text(
            f"# ColHeaders StructName NumVert GrayVol ThickAvg\n{rows}",
            directory / f"stats/{side}.aparc.stats",
        )
    return directory


def test_real_files_of_two_releases_give_the_same_names(real_data, tmp_path):
    stats = []
    for name in ("fs5.3_ds000114", "fs6_aomic"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "stats").symlink_to(real_data / "tables/freesurfer" / name)
        stats.append(read_stats(tmp_path / name))
    version_5, version_6 = stats
    assert (version_5.release, version_6.release) == ("5.3", "6.0")
    assert set(version_5.volumes.index) ^ set(version_6.volumes.index) == {"VentricleChoroidVol"}
    names = ["eTIV", "Left-Thalamus", "lhCerebralWhiteMatterVol", "lh_insula_volume"]
    assert version_5.volumes[names].round(1).tolist() == [1154584.2, 5247.8, 173529.7, 5730]
    assert version_6.volumes[names].round(1).tolist() == [1560838.8, 7311.5, 248004.4, 9436]
    assert version_5.volumes.filter(regex="Holes|-to-").empty


def test_a_file_saved_on_windows_reads_the_same(tmp_path):
    expected = read_stats(write_recon(tmp_path)).volumes
    path = tmp_path / "stats/aseg.stats"
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b" \r\n"))
    pd.testing.assert_series_equal(read_stats(tmp_path).volumes, expected)


@pytest.mark.parametrize(
    ("name", "corrupt", "cause"),
    [
        ("aseg", lambda text: text[: text.index("2 17")], "incomplete"),
        ("aseg", lambda text: text.replace("4000.0", "nan"), "Left-Hippocampus is 'nan'"),
        ("aseg", lambda text: text.replace("eTIV", "other"), "no eTIV"),
        ("rh.aparc", lambda text: text[:-9], "incomplete"),
        ("lh.aparc", lambda text: "", "no table"),
    ],
)
def test_a_corrupt_file_is_refused_with_its_cause(tmp_path, name, corrupt, cause):
    path = write_recon(tmp_path) / f"stats/{name}.stats"
    path.write_text(corrupt(path.read_text()))
    with pytest.raises(BadDataError, match=cause):
        read_stats(tmp_path)


@pytest.mark.parametrize("root", ["freesurfer", "freesurfer-7.3.2", "fmriprep/sourcedata/freesurfer"])
def test_subject_directories_are_found_under_common_names(tmp_path, root):
    expected = {
        "sub-1": ("1", None),
        "sub-2_ses-a": ("2", "a"),
        "sub-3/ses-b": ("3", "b"),
        "04": ("04", None),
    }
    for name in [*expected, "fsaverage", "sub-2", "sub-2_ses-a.long.sub-2"]:
        write_recon(tmp_path / "derivatives" / root / name)
    recons = Recons.from_settings(Settings(tmp_path, tmp_path / "out"))
    scans_by_name = {
        scan.path.relative_to(recons.roots[0]).as_posix(): scan for scan in recons.list_scans(ScanFilter())
    }
    assert {name: (scan.subject, scan.session) for name, scan in scans_by_name.items()} == expected


@pytest.mark.slow
def test_an_analysis_needs_no_image_and_balances_mixed_releases(tmp_path, run):
    bids_directory = write_bids_dataset(tmp_path / "bids", [], PARTICIPANTS_TSV)
    rng = np.random.default_rng(0)
    exit_code, output = run("group", "--features", "freesurfer")
    assert exit_code == 66
    assert "No FreeSurfer results" in output
    for index, name in enumerate(PARTICIPANT_IDS[1:], 1):
        hippocampus = rng.normal(4000 - 1500 * (index % 2), 200)
        write_recon(
            bids_directory / "derivatives/freesurfer" / name,
            hippocampus,
            "7.3.2" if index % 3 else "7.1.1",
            index,
        )
    (bids_directory / "derivatives/freesurfer/sub-01/stats/rh.aparc.stats").unlink()
    exit_code, output = run("group", "--features", "freesurfer")
    assert exit_code == 0, output
    assert "Verdict: signal" in output
    assert "eTIV, preprocessing" in output
    analysis_directory = tmp_path / "out/group/main"
    assert set(read_tsv(analysis_directory / "scores.tsv")["model"]) == {
        "selected",
        "svm",
        "gbdt",
        "ridge",
        "adaptive",
        "additive",
        "focal",
        "confounds-only",
    }
    assert read_tsv(analysis_directory / "features.tsv").shape == (58, 1 + 2 + 68)
    reasons = read_tsv(analysis_directory / "cohort.tsv").set_index("participant_id")["reason"]
    assert reasons["sub-00"] == "No FreeSurfer results."
    assert "rh.aparc.stats" in reasons["sub-01"]
    report = (analysis_directory / "report.html").read_text()
    assert "volumes from FreeSurfer" in report
    assert "deepbet" not in report


@pytest.mark.slow
def test_the_report_compares_the_volumes_of_both_pipelines(tmp_path, run):
    bids_directory = write_bids_dataset(tmp_path / "bids", PARTICIPANT_IDS[:12], PARTICIPANTS_TSV)
    for index, name in enumerate(PARTICIPANT_IDS[:12]):
        write_derivatives(
            bids_directory,
            tmp_path / "out",
            name,
            {"eTIV": 1.5e6 + index, "Left-Hippocampus": 3000 + 90 * index},
        )
        if index < 7:
            write_recon(tmp_path / "recons" / name, 2 * (3000 + 90 * index), seed=index)
    exit_code, output = run("group", "--models", "svm", "-d", tmp_path / "recons")
    assert exit_code == 0, output
    row = read_tsv(tmp_path / "out/group/main/agreement.tsv").set_index("name").loc["Left-Hippocampus"]
    assert row.tolist() == pytest.approx([7, 3270, 6540, 1])
    assert "Agreement with FreeSurfer" in (tmp_path / "out/group/main/report.html").read_text()
