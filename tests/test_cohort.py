"""The cohort that a participants table, the options and the scans' statuses give."""

import math
import re

import pandas as pd
import pytest
from factories import read_cohort_with_options, write_bids_dataset, write_derivatives
from hypothesis import given
from hypothesis import strategies as st

from bids_cad.cohort.builder import build_cohort
from bids_cad.cohort.feature_loader import ScanFeatures
from bids_cad.cohort.selection import select_scans, update_selection
from bids_cad.cohort.statuses import (
    FINISHED_STATUS,
    NOT_PROCESSED_STATUS,
    Exclusion,
    ExclusionKind,
    ScanState,
    ScanStatus,
)
from bids_cad.cohort.tables.values import get_level_key, to_numbers
from bids_cad.config import CohortConfig, Settings, TableInputs
from bids_cad.derivatives.writing import read_tsv, write_text, write_tsv
from bids_cad.errors import BadDataError, BidsCadError
from bids_cad.workflows.group import complete_selection, read_cohort_inputs

PARTICIPANT_IDS = [f"sub-{index:02}" for index in range(1, 15)]
PARTICIPANTS_TSV = "participant_id\tgroup\tsite\tage\tsex\n" + "".join(
    f"{name}\t{'AD' if index % 2 else 'control'}\t{index % 3 + 1}\t{60.5 + index}\t{'FM'[index // 2 % 2]}\n"
    for index, name in enumerate(PARTICIPANT_IDS)
)


def read_inputs(directory, text=PARTICIPANTS_TSV, scans=PARTICIPANT_IDS, tables=None, **columns):
    """Write a dataset with the participants table `text`, and read it with the options `columns`."""
    bids_directory = write_bids_dataset(directory / "bids", scans, text)
    settings = Settings(
        bids_directory, directory / "out", columns=CohortConfig(**columns), tables=tables or TableInputs()
    )
    return read_cohort_inputs(settings)


def get_scan_name(scan):
    return scan.path.name.removesuffix("_T1w.nii.gz")


def read_cohort(
    directory, text=PARTICIPANTS_TSV, scans=PARTICIPANT_IDS, failing=(), etiv=1.5e6, statuses=None, **options
):
    """Return the cohort where the scans `failing` fail QC, and those in `statuses` have that status."""
    inputs = read_inputs(directory, text, scans, **options)

    def process_scans(required_scans):
        for name in map(get_scan_name, required_scans):
            qc_reasons = ["Blurred."] if name in failing else []
            write_derivatives(
                directory / "bids", directory / "out", name, {"eTIV": etiv, "Region": 1.0}, qc_reasons
            )
        return {scan: (statuses or {}).get(get_scan_name(scan), FINISHED_STATUS) for scan in required_scans}

    return build_cohort(complete_selection(select_scans(inputs), process_scans))


def test_default_labels_confounds_and_features(tmp_path):
    cohort = read_cohort(tmp_path)
    assert cohort.included["label"].tolist() == [0, 1] * 7
    assert cohort.confounds.iloc[1].to_dict() == {"site": "2", "age": 61.5, "sex": "F", "eTIV": 1.5e6}
    assert list(cohort.features) == ["Region"]


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + PARTICIPANTS_TSV.replace("\n", "\r\n"),
        PARTICIPANTS_TSV.replace("\t", " \t "),
        PARTICIPANTS_TSV.replace("\n", "\t\t\n\n"),
        "My study\n\n" + PARTICIPANTS_TSV,
        PARTICIPANTS_TSV.replace("\t", ","),
        PARTICIPANTS_TSV.replace("\t", ";").replace(".5", ",5"),
        PARTICIPANTS_TSV.replace("sub-0", "").replace("sub-", ""),
        PARTICIPANTS_TSV.replace("participant_id\tgroup", "Participant ID\tDiagnosis"),
        PARTICIPANTS_TSV.replace("\tF\n", "\tfemale\n", 2)
        .replace("\tM\n", "\tm\n")
        .replace("\tAD", "\tad", 1),
        PARTICIPANTS_TSV.replace("\t1\t", "\t1.0\t", 1),
        PARTICIPANTS_TSV.replace("60.5", "60-61"),
        PARTICIPANTS_TSV + PARTICIPANTS_TSV.splitlines()[3],
        re.sub(r"([^\t\n]+)", r'"\1"', PARTICIPANTS_TSV),
    ],
    ids=range(13),
)
def test_table_format_does_not_change_the_cohort(tmp_path, text):
    pd.testing.assert_frame_equal(read_cohort(tmp_path / "a", text).table, read_cohort(tmp_path / "b").table)


@pytest.mark.parametrize(
    ("text", "columns", "message"),
    [
        (PARTICIPANTS_TSV.replace("control", "0").replace("AD", "1"), {}, "--control"),
        (PARTICIPANTS_TSV.replace("AD", "MCI", 1), {}, "--case.*'MCI'"),
        (PARTICIPANTS_TSV, {"target": "gruop"}, "Did you mean 'group'"),
        (PARTICIPANTS_TSV, {"control": ("contrl",)}, "Did you mean 'control'"),
        (PARTICIPANTS_TSV, {"confounds": ("group",)}, "is the target"),
        (PARTICIPANTS_TSV, {"control": ("AD",), "case": ("ad",)}, "both"),
        (PARTICIPANTS_TSV.replace("62.5", "6z.5"), {}, "'6z.5' for sub-03"),
        (PARTICIPANTS_TSV.replace("62.5", "-9999"), {}, "code for a missing value"),
        (PARTICIPANTS_TSV.replace("62.5", "999"), {}, "code for a missing value"),
        (PARTICIPANTS_TSV.replace("\tF\n", "\t1\n", 1), {}, "both letters and the code"),
        (PARTICIPANTS_TSV.replace("\t62.5", ""), {}, "line 4: 4 cells"),
        (PARTICIPANTS_TSV + "sub-01\tAD\t1\t60.5\tF\n", {}, "sub-01 has rows that disagree on 'group'"),
        (PARTICIPANTS_TSV.replace("site", "Age"), {}, "more than one column"),
        (PARTICIPANTS_TSV.replace("site", "age_v1").replace("\tage\t", "\tage_v2\t"), {}, "could be"),
        (PARTICIPANTS_TSV.replace("AD", "n/a", 3), {}, "4 and 7.\n  3 left out: No value for group"),
        ("id\tgroup\n", {}, "no column participant_id"),
        (None, {}, "Cannot read"),
    ],
    ids=range(17),
)
def test_ambiguous_or_invalid_table_is_rejected_before_any_scan_is_processed(
    tmp_path, text, columns, message
):
    with pytest.raises(BidsCadError, match=message):
        read_cohort(tmp_path, text, **columns)
    assert not (tmp_path / "out").exists()


def test_id_that_matches_two_participants_is_rejected(tmp_path):
    with pytest.raises(BadDataError, match="could be 001 or 01"):
        read_cohort(tmp_path, PARTICIPANTS_TSV.replace("sub-01", "1"), [*PARTICIPANT_IDS, "sub-001"])


def test_every_excluded_participant_has_a_reason(tmp_path):
    text = PARTICIPANTS_TSV.replace("60.5", "N/A").replace("AD", "MCI", 1) + "sub-20\tAD\t1\t70\tF\n"
    table = read_cohort(tmp_path, text, [*PARTICIPANT_IDS, "sub-15"], ["sub-03"], case=("AD",)).table
    assert table[~table["included"]].set_index("participant_id")["reason"].to_dict() == {
        "sub-01": "No value for age.",
        "sub-02": "Neither case nor control: group is MCI.",
        "sub-03": "Fails quality control: Blurred.",
        "sub-15": "Not in participants.tsv.",
        "sub-20": "No T1w scan.",
    }


def test_duplicate_image_is_excluded(tmp_path, monkeypatch):
    monkeypatch.setattr("factories.write_text", lambda text, path: write_text(text.replace("09", "04"), path))
    table = read_cohort(tmp_path).table
    assert table["reason"].dropna().to_dict() == {8: "The same image as sub-04."}


def test_first_passing_scan_is_selected_with_its_session_label_and_age(tmp_path):
    sessions = tmp_path / "bids/sub-01/sub-01_sessions.tsv"
    sessions.parent.mkdir(parents=True)
    sessions.write_text("session_id\tage\tgroup\nses-1\t60\tn/a\nses-2\t64\tAD\nses-10\t70\tAD\n")
    scans = ["sub-01_ses-1", "sub-01_ses-10", "sub-01_ses-2", *PARTICIPANT_IDS[1:]]
    cohort = read_cohort(tmp_path, scans=scans, failing=["sub-01_ses-1"])
    assert len(cohort.table) == 14
    assert cohort.table.loc[0, ["session_id", "label", "age", "site"]].tolist() == ["ses-2", 1, 64, "1"]
    assert not (tmp_path / "out/sub-01/ses-10").exists()


def test_default_confounds_omit_the_target_and_a_missing_head_size(tmp_path):
    cohort = read_cohort(tmp_path, etiv=math.nan, target="sex", control=("female",))
    assert list(cohort.confounds) == ["site", "age"]
    assert cohort.included["label"].tolist()[:4] == [0, 0, 1, 1]


def test_requested_head_size_that_is_missing_raises_with_the_cause(tmp_path):
    with pytest.raises(BadDataError, match="skull-stripped"):
        read_cohort(tmp_path, etiv=math.nan, confounds=("eTIV",))


@pytest.mark.parametrize(
    ("where", "expected_rows"),
    [
        ("age >= 62.5 and site in [1, 2.0, 3]", range(2, 14)),
        ("61 < AGE < 72 & ~(age == 63.50)", [1, 2, *range(4, 12)]),
        ("group = ad or gender == 'female' or `age` > 70", [0, 1, 3, 4, 5, 7, 8, 9, 10, 11, 12, 13]),
        ("participant_id not in ['sub-01', 'sub-02']", range(2, 14)),
    ],
)
def test_where_includes_matching_rows_and_gives_the_others_a_reason(tmp_path, where, expected_rows):
    table = read_cohort(tmp_path, where=where).table
    assert table.index[table["included"]].tolist() == list(expected_rows)
    assert set(table["reason"].dropna()) == {f"Does not meet --where: {where}."}


def test_a_missing_value_meets_no_condition_that_depends_on_it(tmp_path):
    text = PARTICIPANTS_TSV.replace("60.5", "n/a").replace("61.5", "n/a")
    reasons = read_cohort(tmp_path, text, confounds=(), where="age != 3 or group == 'AD'").table["reason"]
    assert reasons.dropna().str[:13].to_dict() == {0: "Lacks a value"}


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ("aeg > 3", "Did you mean 'age'"),
        ("group == 'contrl'", "Did you mean 'control'"),
        ("age > old", "'old' is not one"),
        ("age >", "not a condition"),
        ("age", "not a condition"),
        ("print(age) == 1", "not a condition"),
    ],
)
def test_invalid_condition_is_rejected(tmp_path, where, message):
    with pytest.raises(BidsCadError, match=message):
        read_cohort(tmp_path, where=where)


def test_matching_selects_the_nearest_controls_that_pass_and_processes_no_other(tmp_path):
    ages = {"AD": [60, 65, 70, 75, 80], "HC": [20, 61, 66, 71, 76, 81, 83, 95]}
    rows = [(group, age, "F") for group in ages for age in ages[group]] + [("HC", 60, "M"), ("AD", 60, "X")]
    text = "participant_id\tgroup\tage\tsex\n" + "".join(
        f"{number}\t{group}\t{age}\t{sex}\n" for number, (group, age, sex) in enumerate(rows, 1)
    )
    cohort = read_cohort(tmp_path, text, [*PARTICIPANT_IDS, "sub-15"], ["sub-11"], match=("age", "sex"))
    assert cohort.included.query("label == 0")["age"].tolist() == [61, 66, 71, 76, 83]
    reasons = cohort.table["reason"].dropna().str.split(" is left").str[0].to_dict()
    assert reasons == dict.fromkeys([5, 12, 13], "No case") | {
        10: "Fails quality control: Blurred.",
        14: "No control",
    }
    assert not (tmp_path / "out/sub-06").exists()


def test_selection_requires_only_a_replacement_for_an_excluded_scan_and_writes_nothing(tmp_path):
    scans = ["sub-01_ses-1", "sub-01_ses-2", "sub-01_ses-3", *PARTICIPANT_IDS[1:]]
    initial = select_scans(read_inputs(tmp_path, scans=scans, confounds=("age",)))
    assert list(map(get_scan_name, initial.required_scans)) == ["sub-01_ses-1", *PARTICIPANT_IDS[1:]]

    results = dict.fromkeys(initial.required_scans, ScanFeatures())
    results[initial.required_scans[0]] = Exclusion(ExclusionKind.QC_FAILURE, "Blurred.")
    updated = update_selection(initial, results)
    assert list(map(get_scan_name, updated.required_scans)) == ["sub-01_ses-2"]

    final = update_selection(updated, dict.fromkeys(updated.required_scans, ScanFeatures()))
    assert final.required_scans == []
    assert len(final.included_rows) == 14
    assert initial.exclusions == initial.features == {}
    assert not (tmp_path / "out").exists()


def test_qc_outcomes_follow_the_scan_state_and_not_its_message(tmp_path):
    statuses = {
        "sub-01": NOT_PROCESSED_STATUS,
        "sub-02": ScanStatus(ScanState.FAILED, NOT_PROCESSED_STATUS.message),
    }
    cohort = read_cohort(tmp_path, failing=["sub-03"], statuses=statuses, where="age < 73")
    assert cohort.table["reason"][:2].tolist() == ["No results: It has not been processed."] * 2
    assert cohort.qc_outcomes["failed"].to_dict() == {1: True, 2: True} | dict.fromkeys(range(3, 13), False)


def test_qc_override_can_pass_and_fail_a_scan(tmp_path):
    path = tmp_path / "overrides.csv"
    path.write_text("participant_id,passed,reason\n1,TRUE,\nsub-02,no,Ghosting\nsub-04,n/a,\n")
    cohort = read_cohort(tmp_path, failing=["sub-01", "sub-03"], tables=TableInputs(qc_override=path))
    assert cohort.table["reason"].dropna().to_dict() == {
        1: "Fails the visual check: Ghosting.",
        2: "Fails quality control: Blurred.",
    }
    assert cohort.qc_outcomes["failed"].sum() == 2
    for line, message in {
        "sub-99,no": "no scan of sub-99",
        "sub-01_run-2,no": "no scan of sub-01 run-2",
        "1,maybe": "true or false",
        "1,no\n1,yes": "both",
    }.items():
        path.write_text(f"participant_id,passed\n{line}\n")
        with pytest.raises(BadDataError, match=message):
            read_cohort(tmp_path, tables=TableInputs(qc_override=path))


def test_qc_override_rejects_an_unknown_session_and_accepts_a_filtered_one(tmp_path):
    participant_ids = [f"sub-{number:02}" for number in range(12)]
    rows = "".join(
        f"{participant_id}\t{['control', 'patient'][index % 2]}\n"
        for index, participant_id in enumerate(participant_ids)
    )
    scans = [f"{participant_id}_ses-{session}" for participant_id in participant_ids for session in "ab"]
    bids = write_bids_dataset(tmp_path / "bids", scans, f"participant_id\tgroup\n{rows}")
    path = tmp_path / "overrides.csv"
    options = ["--qc-override", str(path), "--session-label", "a"]
    path.write_text("participant_id,session_id,passed\nsub-00,ses-a,no\nsub-01,ses-b,no\n")
    assert read_cohort_with_options(bids, *options).table["included"].tolist() == [False] + [True] * 11
    path.write_text("participant_id,session_id,passed\nsub-00,ses-aa,no\n")
    with pytest.raises(BadDataError, match="line 2: there is no scan of sub-00 aa"):
        read_cohort_with_options(bids, *options)


def test_sidecar_fields_name_the_site_by_inheritance(tmp_path):
    write_text('{"MagneticFieldStrength": 3}', tmp_path / "bids/T1w.json")
    write_text('{"MagneticFieldStrength": 7}', tmp_path / "bids/acq-other_T1w.json")
    write_text('{"MagneticFieldStrength": 1.5}', tmp_path / "bids/sub-02/anat/sub-02_T1w.json")
    write_text('{"MagneticFieldStrength": 3.0}', tmp_path / "bids/sub-04/anat/sub-04_T1w.json")
    cohort = read_cohort(tmp_path, site=("site", "MagneticFieldStrength"))
    assert cohort.confounds["site"].tolist()[:4] == ["1/3", "2/1.5", "3/3", "1/3"]


@pytest.mark.parametrize(("policy", "expected"), [("first", ["ses-pre", 0]), ("first-case", ["ses-post", 1])])
@pytest.mark.parametrize(
    "session_times",
    [
        "age\nlast\tAD\t72\npost\tAD\t71\npre\tcontrol\t70",
        "acq_time\nlast\tAD\t2003-01-01\npost\tAD\t2002-01-01\npre\tcontrol\t2001-01-01",
    ],
)
def test_scans_are_tried_in_chronological_order(tmp_path, policy, expected, session_times):
    write_text(f"session_id\tgroup\t{session_times}\n", tmp_path / "bids/sub-01/sub-01_sessions.tsv")
    scans = [f"sub-01_ses-{name}" for name in ("last", "post", "pre")] + PARTICIPANT_IDS[1:]
    table = read_cohort(tmp_path, scans=scans, session_policy=policy).table
    assert table.loc[0, ["session_id", "label"]].tolist() == expected


@pytest.mark.parametrize(
    ("cells", "numbers"),
    [
        (["20-25", "89+", None], [22.5, 89, math.nan]),
        (["1,234", "1,5"], [1.234, 1.5]),
        (["1,400,000"], [1.4e6]),
    ],
)
def test_ranges_bounds_and_separators_are_parsed_as_numbers(cells, numbers):
    assert to_numbers(pd.Series(cells)).tolist() == pytest.approx(numbers, nan_ok=True)


@pytest.mark.parametrize(
    "spellings",
    [
        ["0", "0.0", "00", "0E-01"],
        ["0.5", ".5", "0,50", "5E-01"],
        ["10", "010", "10."],
        ["Gen\xe8ve", "GENE\u0300VE"],
    ],
)
def test_spellings_of_one_level_share_a_distinct_key(spellings):
    assert len(set(map(get_level_key, spellings))) == 1
    assert get_level_key(spellings[0]) not in map(get_level_key, ["1", "5", "100", "1e1", "Geneve"])


def test_ambiguous_comma_is_rejected():
    with pytest.raises(BadDataError, match="decimals or thousands"):
        to_numbers(pd.Series(["1,234", "950"]))


@given(st.text('=+-@1a<\t" ', min_size=1, max_size=6))
def test_written_text_is_never_a_formula_and_round_trips(tmp_path_factory, text):
    path = tmp_path_factory.mktemp("table") / "table.tsv"
    write_tsv(pd.DataFrame({"site": [text], "n": [1]}), path)
    cell = pd.read_csv(path, sep="\t", dtype=str, keep_default_na=False)["site"][0]
    assert not re.match(r"[=@]|[+-].*[^\d]", cell)
    assert read_tsv(path, ("site",))["site"][0] == text
