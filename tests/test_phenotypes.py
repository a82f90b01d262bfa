"""Joining phenotype tables: phenotype/, sidecars, visit codes and IDs."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
from factories import read_cohort_with_options, write_bids_dataset

from bids_cad.cli.options import build_parser, build_settings
from bids_cad.cohort.phenotypes.where import Condition
from bids_cad.cohort.sources import Sources
from bids_cad.cohort.tables.participants import ParticipantIndex, ParticipantTable
from bids_cad.derivatives.writing import read_tsv, write_text
from bids_cad.errors import BadDataError
from bids_cad.workflows.saved import read_inference_inputs

# Written by commit c8d69e0, which read no sidecar: a model of invented data with ages in months and sex
# coded as 1 and 2, and its predictions for a dataset whose participants.json declares both.
CODED_TABLES_FIXTURE = Path(__file__).parent / "data/model_v1_coded_tables"
CODED_TABLES_OPTIONS = ["--features", "features.tsv", "--model", CODED_TABLES_FIXTURE / "model"]
IDS = [f"sub-{index:02}" for index in range(12)]
GROUPS = ["control", "patient"] * 6
AGES = [60 + index * 7 % 12 for index in range(12)]
VOLUMES = [4000.5 + index * 5 % 12 * 31 + index**2 for index in range(12)]


def write_table(path, ids=IDS, sidecar=None, **columns):
    write_text(pd.DataFrame({"participant_id": ids, **columns}).to_csv(sep="\t", index=False), path)
    if sidecar:
        write_text(json.dumps(sidecar), path.with_suffix(".json"))


@pytest.fixture
def root(tmp_path):
    write_table(tmp_path / "volumes.tsv", hippocampus=VOLUMES)
    return tmp_path


def build_cohort(root, *options):
    return read_cohort_with_options(root, "--features", "volumes.tsv", *options)


def read_phenotypes(root, *options, as_written=False):
    arguments = [str(root), str(root / "out"), "group", "--features", "volumes.tsv", *options]
    return Sources(build_settings(build_parser().parse_args(arguments)), as_written).phenotypes


@pytest.mark.parametrize("options", [[], ["--phenotype", "phenotype/diagnosis.tsv"]])
def test_the_phenotype_directory_is_joined_and_unused_tables_raise_no_error(root, options):
    write_table(root / "participants.tsv", age=AGES)
    write_table(root / "phenotype/diagnosis.tsv", group=GROUPS)
    write_table(root / "phenotype/mood.tsv", IDS * 2, total=range(24), age=range(24))
    write_table(root / "phenotype/sleep.tsv", total=5)
    write_table(root / "phenotype/informant.tsv", IDS[:2], sex="F", age_at_scan=30)
    write_text("item\ttext\n1\tHow do you sleep?\n", root / "phenotype/items.tsv")
    included = build_cohort(root, *options).included
    assert included["age"].tolist() == AGES
    assert included["label"].tolist() == [0, 1] * 6
    phenotypes = read_phenotypes(root, *options)
    assert ("phenotype/sleep.tsv", "total") in phenotypes.list_columns()
    assert phenotypes.get_cells("total").isna().all()
    with pytest.raises(BadDataError, match=r"mood\.tsv and phenotype/sleep\.tsv: sub-00 .* 'total'"):
        build_cohort(root, *options, "--confounds", "total")


def test_the_phenotype_option_takes_precedence_and_sessions_are_still_read(root):
    write_bids_dataset(root, [f"{name}_ses-1" for name in IDS])
    write_table(root / "participants.tsv", group=GROUPS, site="old")
    write_table(root / "new.tsv", IDS[:11], diagnosis=GROUPS[1:], site="new")
    for name, age in zip(IDS, AGES, strict=True):
        write_text(f"session_id\tage\nses-1\t{age * 12}\n", root / name / f"{name}_sessions.tsv")
    write_text('{"age": {"Units": "month"}}', root / "sessions.json")
    included = read_cohort_with_options(root, "--phenotype", "new.tsv").included
    assert included["label"].tolist() == ([1, 0] * 6)[:11]
    assert set(included["site"]) == {"new"}
    assert included["age"].tolist() == AGES[:11]


@pytest.mark.parametrize(
    ("name", "units", "factor"),
    [
        ("age", "month", 12),
        ("age", "days", 365.25),
        ("interview_age", "", 12),
        ("Age (weeks)", "", 365.25 / 7),
    ],
)
def test_ages_are_read_in_years_except_for_a_model_of_an_earlier_release(root, name, units, factor):
    ages_in_units = [age * factor for age in AGES]
    write_table(root / "participants.tsv", sidecar={name: {"Units": units}}, **{name: ages_in_units})
    assert read_phenotypes(root).get_cells(name).astype(float).tolist() == pytest.approx(AGES)
    assert read_phenotypes(root, as_written=True).get_cells(name).astype(float).tolist() == ages_in_units


def test_levels_name_the_sexes_the_controls_age_bands_and_missing_values(root):
    sidecar = {
        "group": {"Levels": {"1": "Parkinson's disease", "2": {"Description": "Healthy control"}}},
        "sex": {"Levels": {"1": "male", "2": "female"}},
        "age": {"Levels": {"1": "61-65 years", "2": "66-70 years", "3": "71-75 years"}},
        "education": {"Levels": {"99": "Refused", "0": "No schooling"}},
    }
    columns = {
        "group": [2, 1] * 6,
        "sex": [1, 1, 2] * 4,
        "age": [1, 2, 3, 3] * 3,
        "education": [99, *range(11)],
    }
    write_table(root / "participants.tsv", sidecar=sidecar, **columns)
    for options in ([], ["--control", "2"], ["--case", "parkinson's disease"]):
        included = build_cohort(root, *options).included
        assert included["label"].tolist() == [0, 1] * 6
    assert included["sex"].tolist() == ["M", "M", "F"] * 4
    assert included["age"].tolist() == [63, 68, 73, 73] * 3
    phenotypes = read_phenotypes(root)
    assert phenotypes.get_cells("education").tolist() == [None, *map(str, range(11))]
    for text in ("sex == 1", "sex == 'male'", "sex != 'F'"):
        assert Condition(text, phenotypes).is_met.tolist() == [True, True, False] * 4
    assert read_phenotypes(root, as_written=True).get_categories("sex").tolist() == ["1", "1", "2"] * 4


def test_a_model_of_format_1_gets_coded_sex_and_ages_in_months_as_written(tmp_path):
    dataset = CODED_TABLES_FIXTURE / "dataset"
    arguments = [dataset, tmp_path, "group", *CODED_TABLES_OPTIONS]
    settings = build_settings(build_parser().parse_args(list(map(str, arguments))))
    _, _, variables = read_inference_inputs(settings)
    expected = read_tsv(dataset / "participants.tsv")
    assert variables.confounds["age"].tolist() == expected["age"].tolist()
    assert variables.confounds["sex"].tolist() == expected["sex"].astype(str).tolist()
    # Without that model, the sidecar converts both columns.
    converted = read_cohort_with_options(dataset, "--features", "features.tsv").included
    assert converted["age"].tolist() == pytest.approx((expected["age"] / 12).tolist())
    assert converted["sex"].tolist() == expected["sex"].map({1: "M", 2: "F"}).tolist()


@pytest.mark.slow
def test_a_model_of_format_1_reproduces_its_predictions_on_coded_tables(tmp_path, run):
    shutil.copytree(CODED_TABLES_FIXTURE / "dataset", tmp_path / "bids")
    exit_code, output = run("group", *CODED_TABLES_OPTIONS, "--nprocs", 1)
    assert exit_code == 0, output
    expected = read_tsv(CODED_TABLES_FIXTURE / "predictions.tsv")
    actual = read_tsv(tmp_path / "out/group/main/predictions.tsv")
    pd.testing.assert_frame_equal(actual[expected.columns], expected)


def write_visits(path):
    codes = [code for code in ("m24", "m06", "bl") for _ in IDS]
    groups = ["patient"] * 12 + GROUPS * 2
    write_table(path, IDS * 3, VISCODE=codes, AGE=AGES * 3, group=groups, hippocampus=VOLUMES * 3)


def test_visit_codes_are_sessions_in_the_order_of_time_with_their_own_ages(root):
    write_visits(root / "volumes.tsv")
    assert [scan.session for scan in read_phenotypes(root).scans[:3]] == ["bl", "m06", "m24"]
    assert build_cohort(root).included["AGE"].tolist() == AGES
    later_visits = build_cohort(root, "--where", "VISCODE == 'm06'").included
    assert later_visits["AGE"].tolist() == [age + 0.5 for age in AGES]


def test_where_selects_the_visit_of_features_without_a_session(root):
    write_visits(root / "visits.tsv")
    with pytest.raises(BadDataError, match="select a visit with --where"):
        build_cohort(root, "--phenotype", "visits.tsv")
    included = build_cohort(root, "--phenotype", "visits.tsv", "--where", "VISCODE == 'bl'").included
    assert included["label"].tolist() == [0, 1] * 6
    assert included["AGE"].tolist() == AGES


@pytest.mark.parametrize("columns", [{"session_id": "ses-M006"}, {"VISCODE": "m06"}])
def test_features_are_joined_to_the_visit_that_they_name(root, columns):
    write_visits(root / "visits.tsv")
    write_table(root / "volumes.tsv", hippocampus=VOLUMES, **columns)
    included = build_cohort(root, "--phenotype", "visits.tsv").included
    assert included["AGE"].tolist() == [age + 0.5 for age in AGES]


@pytest.mark.parametrize(
    ("text", "key"),
    [
        ("RID,PTID\n77,123_S_0077", ("ADNI123S0077", None)),
        ("RID,PTID\n77,123_S_0077", ("123S0077", None)),
        ("RID,PTID\n77,123_S_0077", ("0077", None)),
        ("a,participant_id\n1,sub-ADNI123S0077", ("123_S_0077", None)),
        ("collection_id,subjectkey\n1,NDAR_INVAB12", ("NDARINVAB12", None)),
        ("a,SubjID\n1,sub-07", ("07", None)),
        ("a,MRID\n1,sub-07_ses-2_T1w", ("07", "2")),
        ("a,names\n1,/study/sub-07/anat/sub-07_T1w", ("07", None)),
        ("subject,a\nsub-07_run-1_T1w.nii,1", ("07", None)),
        ("Subject,a\nOAS1_0007_MR1_mpr_n4_anon_sbj_111.nii.gz,1", ("OAS1_0007", "1")),
    ],
)
def test_ids_match_as_studies_and_programs_write_them(tmp_path, text, key):
    write_text(text, tmp_path / "table.csv")
    assert ParticipantTable.read(tmp_path / "table.csv", None, ParticipantIndex([key])).keys == [key]


def test_two_ids_that_differ_only_in_separators_are_not_merged(tmp_path):
    write_text("id,a\n1_23,1\n12_3,2\n", tmp_path / "table.csv")
    with pytest.raises(BadDataError, match="both '1_23' and '12_3'"):
        ParticipantTable.read(tmp_path / "table.csv", None, ParticipantIndex([("123", None)]))
