"""The names of FreeSurfer's subject directories, and the stats of FastSurfer and FreeSurfer 8."""

import pytest
from factories import read_cohort_with_options, write_bids_dataset
from test_freesurfer import write_recon

from bids_cad.cohort.freesurfer.recons import Recons
from bids_cad.cohort.freesurfer.stats import read_stats
from bids_cad.config import ScanFilter, Settings
from bids_cad.derivatives.writing import write_text
from bids_cad.errors import BadDataError


def list_keys(recons):
    return [(scan.subject, scan.session) for scan in recons.list_scans(ScanFilter())]


def write_fastsurfer_recon(directory):
    write_recon(directory)
    aseg_path = directory / "stats/aseg.stats"
    aseg_path.write_text(aseg_path.read_text().replace("cvs_version 7.3.2", "FastSurfer_version 2.4.2"))
    for side in ("lh", "rh"):
        (directory / f"stats/{side}.aparc.stats").rename(
            directory / f"stats/{side}.aparc.DKTatlas.mapped.stats"
        )
    return directory


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("Leuven_1_0050682", ("Leuven_1_0050682", None)),
        ("941_S_1202", ("941_S_1202", None)),
        ("sub-941_S_1202", ("941_S_1202", None)),
        ("941_S_1202_ses-m06", ("941_S_1202", "m06")),
        ("OAS30777_MR_d0042", ("OAS30777", "d0042")),
        ("OAS30777_MR_d0042.long.OAS30777", ("OAS30777", "d0042")),
        ("sub-7_ses-b_acq-fast_T1w", ("7", "b")),
        ("sub-7_ses-b_recon", ("7", "b")),
        ("sub-7_recon", ("7", None)),
        ("sub-7_ses-a-b", ("7", None)),
        ("bertha", ("bertha", None)),
        ("s.01", ("s.01", None)),
    ],
)
def test_directory_name_gives_participant_and_session(tmp_path, name, expected):
    directory = write_recon(tmp_path / "subjects" / name)
    recons = Recons((tmp_path / "subjects",), tmp_path)
    assert list_keys(recons) == [expected]
    assert recons.find_directory(*expected) == directory


def test_participants_who_share_a_prefix_are_all_in_the_cohort(tmp_path):
    names = [f"Yale_00{50550 + index}" for index in range(10)]
    rows = "".join(f"{name}\t{'AD' if index % 2 else 'CN'}\n" for index, name in enumerate(names))
    write_bids_dataset(tmp_path, [], f"participant_id\tgroup\n{rows}")
    for index, name in enumerate(names):
        write_recon(tmp_path / "derivatives/freesurfer" / name, seed=index)
    assert (
        read_cohort_with_options(tmp_path, "--features", "freesurfer").included["participant_id"].tolist()
        == names
    )


def test_directory_is_matched_with_its_bids_participant(tmp_path):
    write_bids_dataset(tmp_path, ["sub-ADNI941S1202"])
    directory = write_recon(tmp_path / "subjects/941_S_1202")
    assert Recons((directory.parent,), tmp_path).find_directory("ADNI941S1202", None) == directory


def test_longitudinal_base_and_enhanced_scan_are_not_preferred(tmp_path):
    for name in ("sub-1_ce-gad_run-1", "sub-1_run-1", "template_1"):
        write_recon(tmp_path / name)
    (tmp_path / "template_1/base-tps").touch()
    assert [scan.path.name for scan in Recons((tmp_path,), tmp_path).list_scans(ScanFilter())] == [
        "sub-1_run-1"
    ]


@pytest.mark.parametrize(
    ("raw_sessions", "fmriprep_output", "expected_session"),
    [
        ("ab", "sub-1/anat/sub-1", None),
        ("", "sub-1/anat/sub-1", None),
        ("ab", None, None),
        ("ab", "sub-1/ses-a/anat/sub-1_ses-a", "a"),
        ("a", None, "a"),
    ],
)
def test_fmriprep_average_is_not_a_session(tmp_path, raw_sessions, fmriprep_output, expected_session):
    write_bids_dataset(tmp_path, [f"sub-1_ses-{session}" for session in raw_sessions])
    directory = write_recon(tmp_path / "derivatives/fmriprep/sourcedata/freesurfer/sub-1_ses-a")
    if fmriprep_output:
        write_text("", tmp_path / f"derivatives/fmriprep/{fmriprep_output}_desc-preproc_T1w.nii.gz")
    recons = Recons.from_settings(Settings(tmp_path, tmp_path / "out"))
    assert list_keys(recons) == [("1", expected_session)]
    if raw_sessions:
        assert recons.find_directory("1", "a") == (directory if expected_session else None)


@pytest.mark.parametrize(
    ("input_directory", "expected_session"),
    [("fmriprep_25_2_wf/sub_1_ses_a-b_wf", None), ("fmriprep_25_2_wf/sub_1_ses_a_wf", "a"), ("raw", "a")],
)
def test_log_shows_an_average_outside_the_derivative(tmp_path, input_directory, expected_session):
    write_bids_dataset(tmp_path, ["sub-1_ses-a", "sub-1_ses-b"])
    directory = write_recon(tmp_path / "subjects/sub-1_ses-a")
    write_text(
        f"recon-all\n-autorecon1 -i /x/{input_directory}/t1.nii.gz\n", directory / "scripts/recon-all.log"
    )
    assert list_keys(Recons((directory.parent,), tmp_path)) == [("1", expected_session)]


def test_fastsurfer_stats_are_read_and_have_their_own_release(tmp_path):
    directory = write_fastsurfer_recon(tmp_path / "derivatives/FastSurfer/sub-1")
    assert Recons.from_settings(Settings(tmp_path, tmp_path / "out")).find_directory("1", None) == directory
    stats = read_stats(directory)
    assert stats.volumes.equals(read_stats(write_recon(tmp_path / "reference")).volumes)
    assert stats.release == "(FastSurfer 2.4.2, DKT atlas)"


def test_parcel_table_is_complete_if_it_has_its_last_row(tmp_path):
    path = write_fastsurfer_recon(tmp_path) / "stats/lh.aparc.DKTatlas.mapped.stats"
    truncated = "".join(path.read_text().splitlines(keepends=True)[:20])
    path.write_text(truncated)
    with pytest.raises(BadDataError, match="incomplete"):
        read_stats(tmp_path)
    path.write_text(f"{truncated}insula 500 6100 2.9\n")
    assert read_stats(tmp_path).volumes["lh_insula_volume"] == 6100


@pytest.mark.parametrize("stiv", [0.0, 1456243.8])
def test_freesurfer_8_segmented_head_size_is_not_a_feature(tmp_path, stiv):
    aseg_path = write_recon(tmp_path, release="8.0.0") / "stats/aseg.stats"
    expected = read_stats(tmp_path).volumes
    measure = f"# Measure SegmentedTotalIntraCranialVol, sTIV, Segmented Total Volume, {stiv}, mm^3\n"
    aseg_path.write_text(aseg_path.read_text().replace("# NRows", f"{measure}# NRows"))
    assert read_stats(tmp_path).volumes.equals(expected)
    assert read_stats(tmp_path, keep_stiv=True).volumes.to_dict() == expected.to_dict() | {"sTIV": stiv}
