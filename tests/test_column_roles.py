"""Every column gets a role from its name, its description, its values and the options."""

import json

import numpy as np
import pandas as pd
import pytest
from factories import read_cohort_with_options, write_bids_dataset
from hypothesis import given, settings
from hypothesis import strategies as st

from bids_cad.cohort.columns.vocabulary import Kind, classify_description, classify_name
from bids_cad.derivatives.writing import write_text
from bids_cad.errors import BadDataError, UsageError

ROW_COUNT = 60
IDS = pd.Index([f"sub-{number:03}" for number in range(101, 101 + ROW_COUNT)], name="participant_id")
IS_CASE = np.arange(ROW_COUNT) % 2 == 1
VOLUMES = ["Left-Hippocampus", "Right-Hippocampus", "Left-Amygdala", "Brain-Stem", "lh_insula_volume"]
ARBITRARY = ["alpha", "beta", "gamma", "delta", "kappa"]


def draw_columns(names, seed=0):
    return pd.DataFrame(
        np.random.default_rng(seed).normal(4000, 400, (ROW_COUNT, len(names))).round(1), IDS, names
    )


def read_cohort(directory, features, *options, **participant_columns):
    participants = pd.DataFrame({"group": np.where(IS_CASE, "AD", "HC"), **participant_columns}, IDS)
    write_bids_dataset(directory, [], participants.to_csv(sep="\t", na_rep="n/a"))
    features.to_csv(directory / "features.csv")
    return read_cohort_with_options(directory, "--features", "features.csv", *options)


def get_roles(cohort):
    return cohort.roles.set_index("column")["role"].to_dict()


@pytest.mark.parametrize(
    ("kind", "names"),
    [
        (Kind.SITE, "scanner,SITEID,site_id_l,ScannerSerialNumber,Centre,MRI site"),
        (Kind.AGE, "PTAGE,ScanAge,AGE_AT_SCAN,interview_age,age_ses-T2"),
        (Kind.SEX, "PTGENDER,M/F,sex_at_birth,Gender"),
        (Kind.HEAD_SIZE, "total intracranial,DLICV,sTIV,ICV_mm3,TICV,ST10CV,DL_MUSE_Volume_702,TIV"),
        (Kind.HEAD_RATIO, "BrainSegVol-to-eTIV,Hippocampus_ICV"),
        (Kind.FAMILY, "family_id,rel_family_id,FamID,twin_pair"),
        (Kind.ID, "RID,IMAGEUID,No.,LONIUID,MRID,SubjID,Unnamed: 0"),
        (Kind.QUALITY, "SurfaceHoles,lhSurfaceHoles,euler_number,IQR,anat_cnr,OVERALLQC,qc_score"),
        (Kind.CLINICAL, "MMSE,CDRSB,ADAS13,age_onset,brain_age,family_history,tumor_site,mPACCdigit"),
        (Kind.CLINICAL, "Frontal Assessment Battery,medication,FIQ"),
        (Kind.DEMOGRAPHIC, "PTEDUCAT,Educ,SES,handedness"),
        (Kind.ANATOMY, "Left-Thalamus-Proper,left cerebral cortex,L_bankssts_thickavg,Lhippo,LLatVent,nWBV"),
        (Kind.ANATOMY, "ST29SV,MidTemp,lh_G_oc-temp_med-Lingual_thickness,WM-hypointensities,MaskVol"),
        (Kind.MEASURE, "roi1,emb_12,lSupFroG,CSF"),
        (Kind.UNKNOWN, "average,stage_name,x7,702"),
    ],
)
def test_names_from_common_programs_and_studies_are_classified(kind, names):
    assert {name: classify_name(name) for name in names.split(",")} == dict.fromkeys(names.split(","), kind)


@pytest.mark.parametrize(
    ("description", "kind"),
    [
        ("Age of the participant at the clinical visit", Kind.AGE),
        ("Age at the first symptom", Kind.CLINICAL),
        ("The scanner used for the T1w image", Kind.SITE),
        ("Participant's sex", Kind.SEX),
        ("Total of the depression questionnaire", Kind.CLINICAL),
        ("Favourite colour", Kind.UNKNOWN),
    ],
)
def test_description_gives_the_kind(description, kind):
    assert classify_description(description) is kind


@settings(max_examples=100, derandomize=True, deadline=None)
@given(
    st.sampled_from(["scan age", "total intracranial", "family id", "surface holes", "site id"]), st.data()
)
def test_letter_case_and_punctuation_do_not_change_the_kind(name, data):
    separator = data.draw(st.sampled_from("_-. "))
    change_case = data.draw(st.sampled_from([str.upper, str.lower, str.title]))
    assert classify_name(separator.join(map(change_case, name.split()))) is classify_name(name)


def draw_non_features():
    rng = np.random.default_rng(1)
    return {
        "score": np.where(IS_CASE, rng.integers(15, 28, ROW_COUNT), rng.integers(27, 31, ROW_COUNT)),
        "half points": IS_CASE * rng.choice([0, 0.5, 1], ROW_COUNT),
        "record number": rng.permutation(90_000)[:ROW_COUNT] + 100_000 * IS_CASE,
        "counter": rng.permutation(ROW_COUNT) + 1,
        "month": [f"20{rng.integers(10, 20)}-0{rng.integers(1, 10)}" for _ in IDS],
    }


@pytest.mark.parametrize("content", draw_non_features())
@pytest.mark.parametrize(
    ("names", "extra_name"),
    [(VOLUMES, "zq"), (ARBITRARY, "zq"), ([f"x{number}" for number in range(8)], "x8")],
    ids=["anatomical", "arbitrary", "numbered"],
)
def test_a_score_or_record_number_is_not_a_feature_under_any_name(tmp_path, names, extra_name, content):
    cohort = read_cohort(tmp_path, draw_columns(names).assign(**{extra_name: draw_non_features()[content]}))
    assert list(cohort.features) == names
    assert get_roles(cohort)[extra_name] != "feature"


def test_a_code_is_no_feature_although_its_name_suggests_a_measurement(tmp_path):
    cohort = read_cohort(tmp_path, draw_columns(VOLUMES).assign(region=np.arange(ROW_COUNT) % 7 + 1))
    assert list(cohort.features) == VOLUMES


def test_a_fractional_column_with_an_unknown_name_is_not_a_feature_beside_brain_measures(tmp_path):
    assert list(read_cohort(tmp_path, draw_columns([*VOLUMES, "zq"])).features) == VOLUMES


@pytest.mark.parametrize(
    "names",
    [
        ARBITRARY,
        ["roi1", "roi2"],
        [f"score_{number}" for number in range(6)],
        ["Hippocampus_to_ICV", "Amygdala_to_ICV"],
    ],
)
@pytest.mark.parametrize("decimals", [0, 1])
def test_arbitrary_features_need_no_option(tmp_path, names, decimals):
    features = draw_columns(names).round(decimals) + 0.1 * names[0].startswith("score")
    assert list(read_cohort(tmp_path, features).features) == names


def test_unknown_abbreviations_that_correlate_with_the_brain_measures_are_features(tmp_path):
    names = [*VOLUMES, *(f"q{letter}z" for letter in "abcdefghi")]
    features = draw_columns(names).add(draw_columns(["size"], seed=1)["size"], axis=0)
    assert list(read_cohort(tmp_path / "alike", features).features) == names
    assert list(read_cohort(tmp_path / "unlike", draw_columns(names)).features) == VOLUMES


@pytest.mark.parametrize(("name", "scale"), [("Total", 1), ("702", 1000), ("whole_vol", 1000)])
def test_the_head_size_is_recognized_by_its_values(tmp_path, name, scale):
    head_size = np.random.default_rng(1).normal(1500, 140, ROW_COUNT) * scale
    features = (draw_columns(VOLUMES) * scale / 1000).assign(
        **{name: head_size, "vol_factor": 1755 / head_size}
    )
    cohort = read_cohort(tmp_path, features)
    assert (list(cohort.confounds), list(cohort.features)) == ([name], VOLUMES)


def test_synthsegs_quality_scores_are_not_features(tmp_path):
    names = ["general white matter", "cerebellum", "thalamus", "putamen+pallidum", "hippocampus+amygdala"]
    (draw_columns(names) / 5000).to_csv(tmp_path / "qc.csv")
    assert list(read_cohort(tmp_path, draw_columns(VOLUMES), "qc.csv").features) == VOLUMES


def test_the_age_at_onset_is_not_the_age_and_values_reveal_the_sex_and_the_scanner(tmp_path):
    cohort = read_cohort(
        tmp_path,
        draw_columns(VOLUMES),
        age_onset=np.linspace(20, 60, ROW_COUNT),
        geslacht=np.resize(["male", "M", "female"], ROW_COUNT),
        apparaat=np.resize(["Prisma", "Prisma", "Achieva", "Achieva"], ROW_COUNT),
    )
    assert cohort.confounds.iloc[:3].to_dict("list") == {
        "site": ["Prisma", "Prisma", "Achieva"],
        "geslacht": [*"MMF"],
    }
    assert get_roles(cohort)["age_onset"] == "clinical"


def test_participants_json_describes_a_column_and_marks_its_codes(tmp_path):
    levels = {"1": "north", "2": "south", "3": "east"}
    sidecar = {"leeftijd": {"Description": "Age at the scan"}, "regio": {"Levels": levels}}
    write_text(json.dumps(sidecar), tmp_path / "participants.json")
    columns = {"leeftijd": np.linspace(50, 80, ROW_COUNT), "regio": np.resize([1, 2, 3], ROW_COUNT)}
    assert list(read_cohort(tmp_path, draw_columns(VOLUMES), **columns).confounds) == ["leeftijd"]
    cohort = read_cohort(tmp_path, draw_columns(VOLUMES), "--confounds", "regio", **columns)
    assert set(cohort.confounds["regio"]) == {"1", "2", "3"}


def test_sidecars_name_the_site_and_only_their_varying_fields_are_listed(tmp_path):
    write_bids_dataset(tmp_path, list(IDS))
    for index, participant in enumerate(IDS):
        fields = {"Manufacturer": "Siemens", "EchoTime": 0.003} | (
            {"DeviceSerialNumber": str(index % 3)} if index % 3 else {}
        )
        write_text(json.dumps(fields), tmp_path / participant / "anat" / f"{participant}_T1w.json")
    cohort = read_cohort(tmp_path, draw_columns(VOLUMES))
    assert cohort.confounds["site"].tolist() == ["unknown", "1", "2"] * 20
    sidecar_roles = cohort.roles.query("table == 'sidecars'")
    assert sidecar_roles[["column", "role"]].to_numpy().tolist() == [["DeviceSerialNumber", "site"]]


@pytest.mark.parametrize(
    ("options", "features", "confounds"),
    [
        ("", VOLUMES, ["age", "eTIV"]),
        ("--feature-columns mmse", [*VOLUMES, "MMSE"], ["age", "eTIV"]),
        ("--feature-columns left-*", ["Left-Hippocampus", "Left-Amygdala"], ["age", "eTIV"]),
        ("--feature-columns *", [*VOLUMES, "MMSE"], ["age", "eTIV"]),
        ("--feature-columns eTIV", [*VOLUMES, "eTIV"], ["age"]),
        ("--ignore-columns *Hippo* age", VOLUMES[2:], ["eTIV"]),
    ],
)
def test_options_override_the_roles(tmp_path, options, features, confounds):
    table = draw_columns([*VOLUMES, "MMSE", "eTIV"])
    cohort = read_cohort(tmp_path, table, *options.split(), age=np.linspace(50, 80, ROW_COUNT))
    assert (list(cohort.features), list(cohort.confounds)) == (features, confounds)
    assert [name for name, role in get_roles(cohort).items() if role == "feature"] == features


@pytest.mark.parametrize("option", ["--feature-columns", "--ignore-columns"])
def test_a_pattern_that_matches_nothing_is_rejected(tmp_path, option):
    with pytest.raises(UsageError, match=f"{option}: 'Brian-Stem'.*Did you mean 'Brain-Stem'"):
        read_cohort(tmp_path, draw_columns(VOLUMES), option, "Brian-Stem")


def test_each_column_of_each_table_is_listed_under_its_own_heading(tmp_path):
    features = draw_columns(["Left-Thalamus-Proper", "IntraCranialVol"]).assign(note="fine")
    roles = read_cohort(tmp_path, features, MMSE=28).roles
    assert roles[["table", "column", "role"]].to_numpy().tolist() == [
        ["participants.tsv", "participant_id", "id"],
        ["participants.tsv", "group", "target"],
        ["participants.tsv", "MMSE", "clinical"],
        ["features.csv", "participant_id", "id"],
        ["features.csv", "Left-Thalamus-Proper", "feature"],
        ["features.csv", "IntraCranialVol", "confound"],
        ["features.csv", "note", "ignored"],
    ]
    assert roles["reason"].str.endswith(".").all()


@pytest.mark.parametrize(
    ("ages", "message"),
    [
        (
            np.where(np.arange(ROW_COUNT) < 30, 12, 1) * np.linspace(50, 80, ROW_COUNT),
            "at the site 'a'.*months",
        ),
        (np.r_[150, np.linspace(50, 80, ROW_COUNT - 1)], "150 for sub-101"),
        (np.r_[888, np.linspace(50, 80, ROW_COUNT - 1)], "888.* for sub-101"),
    ],
)
def test_impossible_ages_are_rejected(tmp_path, ages, message):
    with pytest.raises(BadDataError, match=f"^participants.tsv: .*{message}"):
        read_cohort(tmp_path, draw_columns(VOLUMES), PTAGE=ages, site=np.repeat(["a", "b"], 30))
