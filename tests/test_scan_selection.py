"""Which images of a BIDS dataset are used, in which order, and with which metadata."""

import json
from collections import Counter
from pathlib import Path, PurePath

import pytest
from factories import get_scan_path, read_cohort_with_options, write_bids_dataset
from hypothesis import given
from hypothesis import strategies as st

from bids_cad.cohort.scans.discovery import Scan, find_scans, has_one_session
from bids_cad.cohort.scans.preprocessed import find_preprocessed
from bids_cad.cohort.scans.sidecars import Sidecars
from bids_cad.cohort.scans.validation import validate_dataset
from bids_cad.config import ScanFilter
from bids_cad.derivatives.scan import ScanFiles, iterate_recorded_scans
from bids_cad.derivatives.writing import write_json, write_text
from bids_cad.errors import BadDataError, InvalidDatasetError, NothingMatchedError, UsageError

PARTICIPANTS = [f"sub-{index:02}" for index in range(12)]
PARTICIPANTS_TSV = "participant_id\tgroup\n" + "".join(
    f"{name}\t{'AD' if index % 2 else 'CN'}\n" for index, name in enumerate(PARTICIPANTS)
)


def list_scan_names(root, filters=None):
    filter_file = None
    if filters is not None:
        filter_file = root / "filter.json"
        filter_file.write_text(json.dumps(filters))
    return [
        scan.path.name.partition(".")[0] for scan in find_scans(root, ScanFilter(filter_file=filter_file))
    ]


def write_sidecar(root, name, **fields):
    write_json(fields, (root / get_scan_path(name)).with_name(f"{name}_T1w.json"))


def write_unit1(root, name):
    path = get_scan_path(name).with_name(f"{name}_UNIT1.nii.gz")
    write_text(name, root / path)
    return path


def write_scans_table(root, name, rows):
    lines = "".join(f"{filename}\t{time}\n" for filename, time in rows.items())
    write_text(f"filename\tacq_time\n{lines}", root / name.replace("_", "/") / f"{name}_scans.tsv")


@pytest.mark.parametrize(
    ("entity", "sidecar", "is_expected"),
    [
        ("ce-gad", {}, False),
        ("ce-Dotarem", {}, False),
        ("acq-postGad", {}, False),
        ("acq-a", {"ContrastBolusIngredient": "GADOLINIUM"}, False),
        ("acq-a", {"ContrastBolusAgent": "Gadovist 7 ml"}, False),
        ("acq-a", {"ContrastBolusIngredient": "NONE", "ContrastBolusAgent": ""}, True),
        ("ce-none", {"ContrastBolusAgent": "Gadovist"}, True),
        ("ce-pre", {}, True),
        ("acq-pregad", {}, True),
        ("acq-space", {}, True),
    ],
)
def test_enhanced_scans_are_excluded_and_logged(tmp_path, caplog, entity, sidecar, is_expected):
    name = f"sub-1_{entity}_run-1"
    write_bids_dataset(tmp_path, [name, "sub-1_run-1"])
    write_sidecar(tmp_path, name, **sidecar)
    assert (f"{name}_T1w" in list_scan_names(tmp_path)) == is_expected
    assert (name in caplog.text) != is_expected


def test_filter_that_names_an_agent_includes_enhanced_scans(tmp_path):
    write_bids_dataset(tmp_path, ["sub-1_ce-gad", "sub-2"])
    write_json({"ContrastBolusIngredient": "GADOLINIUM"}, tmp_path / "T1w.json")
    with pytest.raises(NothingMatchedError, match=r"contrast-enhanced.*ceagent"):
        list_scan_names(tmp_path)
    assert list_scan_names(tmp_path, {"t1w": {"ceagent": "gad"}}) == ["sub-1_ce-gad_T1w"]
    assert list_scan_names(tmp_path, {"t1w": {"ceagent": [None, "*"]}}) == ["sub-1_ce-gad_T1w", "sub-2_T1w"]


def test_cohort_uses_the_unenhanced_scan_and_lists_the_other(tmp_path):
    names = [f"{name}_run-1" for name in PARTICIPANTS]
    write_bids_dataset(tmp_path, [*names, "sub-01_ce-gad_run-1"], PARTICIPANTS_TSV)
    write_sidecar(tmp_path, "sub-03_run-1", ContrastBolusIngredient="GADOLINIUM")
    table = read_cohort_with_options(tmp_path).table.set_index("participant_id")
    assert table.index[~table["included"]].tolist() == ["sub-03"]
    assert "contrast-enhanced" in table.loc["sub-03", "reason"]
    assert table.loc["sub-01", "scan"] == "sub-01/anat/sub-01_run-1_T1w.nii.gz"
    assert table["enhanced_scans"].dropna().to_dict() == {
        "sub-01": "sub-01/anat/sub-01_ce-gad_run-1_T1w.nii.gz",
        "sub-03": "sub-03/anat/sub-03_run-1_T1w.nii.gz",
    }


@pytest.mark.parametrize(
    ("filename", "pre_time", "post_time"),
    [
        ("anat/{}_T1w.nii.gz", "2020-01-05T09:00:00", "2020-06-05T08:00:00"),
        ("anat/{}_T1w.nii", "1850-12-31", "1851-01-01T00:00:00.5"),
        ("anat/{}_T1w.nii.gz", "2020-01-05T12:00:00+05:00", "2020-01-05T09:00:00Z"),
        ("anat/{}_T1w.nii.gz", "25/12/2019", "03/01/2020"),
        ("func/{}_task-rest_bold.nii.gz", "2020-01-05T09:00:00", "2020-06-05T08:00:00"),
    ],
)
def test_sessions_are_ordered_by_acquisition_time(tmp_path, filename, pre_time, post_time):
    for participant in PARTICIPANTS:
        for session, time in (("pre", pre_time), ("post", post_time)):
            name = f"{participant}_ses-{session}"
            write_bids_dataset(tmp_path, [name], PARTICIPANTS_TSV)
            write_scans_table(tmp_path, name, {filename.format(name): time})
    # A sessions.tsv for one participant must not hide the other participants' times.
    write_text(
        "session_id\tacq_time\nses-pre\t2021-01-01\nses-post\t2020-01-01\n",
        tmp_path / "sub-00/sub-00_sessions.tsv",
    )
    assert (
        read_cohort_with_options(tmp_path).included["session_id"].tolist() == ["ses-post"] + ["ses-pre"] * 11
    )


def test_ambiguous_acquisition_dates_are_rejected(tmp_path):
    write_bids_dataset(
        tmp_path, [*(f"{name}_ses-a" for name in PARTICIPANTS), "sub-00_ses-b"], PARTICIPANTS_TSV
    )
    for session, time in (("a", "02/01/2020"), ("b", "01/02/2020")):
        write_scans_table(tmp_path, f"sub-00_ses-{session}", {f"anat/sub-00_ses-{session}_T1w.nii.gz": time})
    with pytest.raises(BadDataError, match="YYYY-MM-DD"):
        read_cohort_with_options(tmp_path)


def test_unit1_is_found_validated_and_ordered_after_t1w(tmp_path):
    root = write_bids_dataset(tmp_path / "bids", ["sub-1_ses-a_run-1"])
    write_unit1(root, "sub-1_ses-a")
    path = write_unit1(root, "sub-1_ses-b")
    assert list_scan_names(root) == ["sub-1_ses-a_run-1_T1w", "sub-1_ses-a_UNIT1", "sub-1_ses-b_UNIT1"]
    assert not has_one_session(root, "1")
    write_json({"EchoTime": "short"}, (root / path).with_name("sub-1_ses-b_UNIT1.json"))
    with pytest.raises(InvalidDatasetError, match=r"UNIT1\.json.*EchoTime"):
        validate_dataset(root, find_scans(root, ScanFilter()), tmp_path)


@given(
    st.sets(st.sampled_from(["ses-a", "task-rest", "acq-UNIT1", "ce-none", "rec-norm", "run-2", "chunk-1"]))
)
def test_unit1_output_names_are_valid_and_differ_from_those_of_t1w(entities):
    bids_order = ["sub", "ses", "task", "acq", "ce", "rec", "run", "chunk", "desc"]
    name = "_".join(sorted({"sub-1", *entities}, key=lambda pair: bids_order.index(pair.split("-")[0])))
    t1w = ScanFiles(Path("out"), get_scan_path(name))
    unit1 = ScanFiles(Path("out"), t1w.source.with_name(f"{name}_UNIT1.nii"))
    keys = [pair.split("-")[0] for pair in unit1["mask"].name.split("_")[:-1]]
    assert keys == [key for key in bids_order if key in keys]
    assert unit1["mask"] != t1w["mask"]
    assert unit1.record != t1w.record


def test_images_with_the_same_outputs_are_rejected(tmp_path):
    write_unit1(write_bids_dataset(tmp_path, ["sub-1_rec-UNIT1"]), "sub-1")
    with pytest.raises(InvalidDatasetError, match="same outputs"):
        list_scan_names(tmp_path)


def test_stored_unit1_outputs_keep_their_names(tmp_path):
    write_json({"source": "sub-1/anat/sub-1_UNIT1.nii.gz"}, tmp_path / "sub-1/log/sub-1_UNIT1_record.json")
    assert [files["qc"].name for files in iterate_recorded_scans(tmp_path)] == ["sub-1_UNIT1_qc.json"]


def test_unit1_does_not_reuse_the_derivatives_of_a_t1w_image(tmp_path):
    root = write_bids_dataset(tmp_path / "bids", ["sub-1"])
    scan = Scan.from_path(write_unit1(root, "sub-1"))
    derivatives = tmp_path / "derivatives"
    for ending in ("desc-preproc_T1w", "desc-brain_mask"):
        write_text("", derivatives / f"sub-1/anat/sub-1_{ending}.nii.gz")
    assert find_preprocessed([derivatives], root, scan) == {}
    mask = derivatives / "sub-1/anat/sub-1_rec-UNIT1_desc-brain_mask.nii.gz"
    mask.touch()
    assert find_preprocessed([derivatives], root, scan) == {"mask": mask}


@pytest.mark.parametrize("filters", [{}, {"bold": {"task": "rest"}}, {"t1w": {}}])
def test_filter_file_without_t1w_filters_nothing(tmp_path, filters):
    assert list_scan_names(write_bids_dataset(tmp_path, ["sub-1", "sub-2"]), filters) == [
        "sub-1_T1w",
        "sub-2_T1w",
    ]


@pytest.mark.parametrize("filters", [{"T1w": {"run": 1}}, {"acquisition": "mprage"}, ["t1w"], {"t1w": "a"}])
def test_malformed_filter_file_is_rejected(tmp_path, filters):
    with pytest.raises(UsageError, match=r"filter\.json"):
        list_scan_names(write_bids_dataset(tmp_path, ["sub-1"]), filters)


def test_fields_hold_entities_inherited_sidecars_and_the_scans_table(tmp_path):
    write_bids_dataset(tmp_path, ["sub-1_acq-fast", "sub-2", "sub-2_ce-gad"])
    write_unit1(tmp_path, "sub-3")
    write_json({"FlipAngle": 8, "EchoTime": 0.003}, tmp_path / "T1w.json")
    write_json({"FlipAngle": 9}, tmp_path / "acq-fast_T1w.json")
    write_json({"FlipAngle": 4}, tmp_path / "UNIT1.json")
    write_sidecar(tmp_path, "sub-2_ce-gad", FlipAngle=20)
    write_scans_table(
        tmp_path, "sub-2", {"anat/sub-2_T1w.nii.gz": "2020-01-01", "anat/sub-2_ce-gad_T1w.nii.gz": "n/a"}
    )
    expected = [
        {"acq": "fast", "rec": "(none)", "FlipAngle": "9", "EchoTime": "0.003"},
        {"acq": "(none)", "rec": "(none)", "FlipAngle": "8", "EchoTime": "0.003", "acq_time": "2020-01-01"},
        {"acq": "(none)", "rec": "UNIT1", "FlipAngle": "4"},
    ]
    assert Sidecars(tmp_path, find_scans(tmp_path, ScanFilter())).fields == expected
    table_rows = [Scan(PurePath(f"sub-{label}"), label, None) for label in "1234"]
    assert Sidecars(tmp_path, table_rows).fields == [*expected, {}]


def test_fields_read_each_file_once_and_list_no_directory_for_a_table_row(tmp_path, monkeypatch):
    names = [f"sub-1_run-{run}" for run in range(20)]
    write_bids_dataset(tmp_path, names)
    write_json({"FlipAngle": 8}, tmp_path / "T1w.json")
    write_scans_table(tmp_path, "sub-1", {f"anat/{name}_T1w.nii.gz": "2020-01-01" for name in names})
    calls = Counter()

    def count_calls(method):
        def call_method(path, *arguments, **options):
            calls[method.__name__, path.name] += 1
            return method(path, *arguments, **options)

        return call_method

    monkeypatch.setattr(Path, "open", count_calls(Path.open))
    monkeypatch.setattr(Path, "glob", count_calls(Path.glob))
    assert len(Sidecars(tmp_path, [Scan.from_path(get_scan_path(name)) for name in names]).fields) == 20
    assert calls["open", "T1w.json"] == calls["open", "sub-1_scans.tsv"] == 1
    calls.clear()
    table_rows = [Scan(PurePath(f"sub-x{index}"), f"x{index}", None) for index in range(1000)]
    assert Sidecars(tmp_path, table_rows).fields == [{}] * 1000
    assert calls.total() == 1
