"""Analyses of the user's own tables, with no image."""

import json
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from factories import (
    make_confounded_features,
    make_confounds,
    make_sham_labels,
    read_cohort_with_options,
    write_bids_dataset,
)

from bids_cad.derivatives.writing import read_tsv
from bids_cad.errors import BidsCadError
from bids_cad.harmonization import HARMONIZERS


def generate_tables(participant_count=24, effect=0.0):
    """Return the participants, and their features under an ID heading such as FreeSurfer's."""
    rng = np.random.default_rng(0)
    participants = make_confounds(participant_count, rng).round(1)
    labels = make_sham_labels(participants, rng)
    values = make_confounded_features(participants, rng, 12) - effect * labels[:, None]
    participants.insert(0, "participant_id", [f"sub-{i:02}" for i in range(1, participant_count + 1)])
    features = pd.DataFrame(
        values.round(3), participants["participant_id"].rename("Measure:volume")
    ).add_prefix("r")
    features["IntraCranialVol"] = rng.normal(1.5e6, 1e5, participant_count).round()
    return participants.assign(group=np.where(labels, "AD", "HC")), features


PARTICIPANTS, FEATURES = generate_tables()
FEATURES_TSV = FEATURES.to_csv(sep="\t")


def read_cohort(directory, *texts, participants=PARTICIPANTS, options=()):
    bids = write_bids_dataset(
        directory / "bids", [], None if participants is None else participants.to_csv(sep="\t", index=False)
    )
    for number, text in enumerate(texts):
        (bids / f"table{number}.txt").write_bytes(text.encode())
    return read_cohort_with_options(
        bids, "--features", *(f"table{number}.txt" for number in range(len(texts))), *options
    )


@pytest.mark.parametrize(
    ("text", "expected_code", "message"),
    [
        ("plugin: Linear", 0, "Verdict"),
        ("plugin: SLURMGraph", 64, "Did you mean 'SLURM'?"),
        ("plugin: [", 64, "must be YAML"),
        ("", 64, "must be YAML"),
    ],
)
@pytest.mark.slow
def test_another_nipype_plugin_runs_the_tasks(tmp_path, run, text, expected_code, message):
    read_cohort(tmp_path, FEATURES_TSV)
    (tmp_path / "plugin.yml").write_text(text)
    exit_code, output = run("group", "--features", "table0.txt", "--use-plugin", tmp_path / "plugin.yml")
    assert exit_code == expected_code
    assert message in output


def test_head_size_is_a_confound_and_the_rest_are_features(tmp_path):
    cohort = read_cohort(tmp_path, FEATURES_TSV)
    np.testing.assert_array_equal(cohort.features, FEATURES.iloc[:, :12])
    assert cohort.confounds["eTIV"].tolist() == FEATURES["IntraCranialVol"].tolist()
    assert cohort.included["participant_id"].tolist() == PARTICIPANTS["participant_id"].tolist()


@pytest.mark.parametrize(
    "texts",
    [
        [FEATURES_TSV.replace("\t", ";").replace(".", ",")],
        [FEATURES_TSV.replace(".", ",")],
        [FEATURES_TSV.replace("\t", " ")],
        ["\ufeffVolumes of each subject, in mm3\r\n\r\n" + FEATURES_TSV.replace("\n", "\r\n\t\t\r\n")],
        ["Volumes" + "," * 13 + "\n" + FEATURES_TSV.replace("\t", ",")],
        [FEATURES_TSV.replace("sub-0", "").replace("sub-", "")],
        [FEATURES_TSV.replace("Measure:volume", "")],
        [FEATURES_TSV.replace("sub-", "SUB-").replace("IntraCranialVol", "ICV")],
        [FEATURES[::-1].to_csv().replace("IntraCranialVol", "Intra Cranial Vol")],
        [FEATURES.reset_index()[[*FEATURES, "Measure:volume"]].to_csv(index=False)],
        [FEATURES.rename_axis("Subject").reset_index().to_csv()],
        [FEATURES.iloc[:, :5].to_csv(), FEATURES.iloc[::-1, 3:].to_csv(sep=";", decimal=",")],
        [FEATURES[:9].to_csv(), FEATURES[9:].rename(columns={"IntraCranialVol": "eTIV"}).to_csv()],
        [FEATURES[:9].to_csv() + FEATURES[7:].to_csv()],
    ],
    ids=range(14),
)
def test_feature_table_format_does_not_change_the_cohort(tmp_path, texts):
    actual = read_cohort(tmp_path / "a", *texts)
    expected = read_cohort(tmp_path / "b", FEATURES_TSV)
    pd.testing.assert_frame_equal(actual.table, expected.table)
    pd.testing.assert_frame_equal(actual.features, expected.features)


def test_no_diagnosis_id_or_confound_becomes_a_feature_under_any_name(tmp_path):
    table = PARTICIPANTS.join(FEATURES.reset_index(drop=True)).assign(
        code=(PARTICIPANTS["group"] == "AD") + 1,
        months=PARTICIPANTS["age"] * 12,
        number=np.arange(24) + 1,
        scanner=pd.factorize(PARTICIPANTS["site"])[0],
        litres=FEATURES["IntraCranialVol"].to_numpy() / 1e6,
        EstimatedTotalIntraCranialVol=FEATURES["IntraCranialVol"].to_numpy(),
        scan_id=np.arange(24) * 7 % 24,
        note="fine",
    )
    cohort = read_cohort(
        tmp_path, table.to_csv(), participants=None, options=["--confounds", "age", "eTIV", "r0"]
    )
    assert list(cohort.features) == [f"r{i}" for i in range(1, 12)]


def test_two_tables_with_the_same_headings_and_other_values_are_both_kept(tmp_path):
    cohort = read_cohort(tmp_path, FEATURES_TSV, (FEATURES.iloc[:, :2] + 1).to_csv())
    assert list(cohort.features)[-2:] == ["bids/table1.txt:r0", "bids/table1.txt:r1"]


def test_each_exclusion_has_a_reason_and_a_missing_cell_excludes_no_participant(tmp_path):
    features = FEATURES.assign(BrainSegVol=FEATURES["IntraCranialVol"] * np.linspace(0.7, 0.8, 24))
    features.loc["sub-02", "IntraCranialVol"] = 8e5
    features.loc["sub-03", "r0":"r9"] = features.loc["sub-04", "r1"] = np.nan
    features.loc["sub-06"] = features.loc["sub-05"]
    features.loc["other_1"] = features.loc["sub-09"] + 1
    right = FEATURES.iloc[:, :4].add_prefix("rh_")
    right.loc["sub-06"] = right.loc["sub-05"]
    cohort = read_cohort(tmp_path, features[1:].to_csv(), right.drop(["sub-01", "sub-07"]).to_csv())
    assert cohort.table.set_index("participant_id")["reason"].dropna().str.split(".").str[0].to_dict() == {
        "other_1": "Not in participants",
        "sub-01": "Not in the feature tables",
        "sub-02": "eTIV is impossible: the brain is larger",
        "sub-03": "Most of the features are missing",
        "sub-06": "The same features as sub-05",
        "sub-07": "Not in table1",
    }
    assert cohort.features.isna().sum().sum() == 1


def test_tables_with_different_participants_and_columns_are_balanced_as_pipelines(tmp_path):
    cohort = read_cohort(tmp_path, FEATURES[:10].to_csv(), FEATURES[10:].drop(columns="r0").to_csv())
    assert cohort.confounds["preprocessing"].tolist() == ["layout 1"] * 10 + ["layout 2"] * 14


def test_participant_is_included_once_if_the_ids_name_scans(tmp_path):
    participants = PARTICIPANTS.assign(
        scan=PARTICIPANTS["participant_id"], participant_id=[*"aab", *range(21)], age=80 - PARTICIPANTS.index
    )
    table = read_cohort(
        tmp_path, FEATURES_TSV, participants=participants, options=["--id-column", "scan"]
    ).table
    assert table.set_index("participant_id")["reason"].dropna().to_dict() == {
        "sub-01": "The same person as sub-02."
    }


@pytest.mark.parametrize("pattern", ["sub-{:02}_ses-{}", "{:02}_MR_{}"])
def test_participant_with_two_feature_rows_is_included_once(tmp_path, pattern):
    first, later = (
        FEATURES.set_axis([pattern.format(i + 1, day) for i in range(24)]) for day in ("d20", "d100")
    )
    cohort = read_cohort(tmp_path, pd.concat([later + 1, first]).to_csv())
    np.testing.assert_array_equal(cohort.features, FEATURES.iloc[:, :12])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (FEATURES_TSV.replace(str(FEATURES["r3"].iloc[2]), "9.5x"), "'r3' has '9.5x' for sub-03"),
        (FEATURES_TSV.replace(str(FEATURES["r3"].iloc[2]), "inf"), "'r3' has 'inf' for sub-03"),
        (FEATURES_TSV.replace(str(FEATURES["r3"].iloc[2]), "-9999"), "code for a missing value"),
        (FEATURES_TSV.replace("sub-02", "sub-01"), "line 3: sub-01 has two rows"),
        (FEATURES_TSV.replace("sub-", "patient"), "patient01: Not in participants.tsv.*look like sub-01"),
        (FEATURES.reset_index(drop=True).to_csv(), "row numbers"),
        (FEATURES_TSV.split("\n", 1)[1], "header line"),
        (FEATURES_TSV.split("\n", 1)[0], "no row"),
        ("", "header line"),
    ],
    ids=range(9),
)
def test_invalid_feature_table_is_rejected_with_the_cause(tmp_path, text, message):
    with pytest.raises(BidsCadError, match=message):
        read_cohort(tmp_path, text)


@pytest.mark.slow
def test_published_abide_tables_give_the_expected_cohort(real_data):
    options = (
        "--features aseg_table.tsv lh.aparc_table_volume.tsv rh.aparc_table_volume.tsv --id-column FILE_ID"
    )
    options += " --phenotype Phenotypic_V1_0b_preprocessed1.csv --target DX_GROUP --control 2 --site SITE_ID"
    cohort = read_cohort_with_options(
        real_data / "tables/abide1", *options.split(), "--confounds", "AGE_AT_SCAN", "SEX", "eTIV"
    )
    assert cohort.table["reason"].str[:18].value_counts().to_dict() == {
        "eTIV is impossible": 227,
        "Not in the feature": 1,
    }
    assert cohort.features.shape == (1035 - 227, 54 + 2 * 34)


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("ds000030", "", "--case.*'ADHD'"),
        ("ds000030", "--case SCHZ --site ScannerSerialNumber", ["site", "age", "gender"]),
        ("ds000171", "", "--control"),
        ("ds000171", "--control 'never-depressed control'", ["age", "sex"]),
        ("ds000220", "", "--target"),
        ("ds000221", "--target gender --control F", ["age (5-year bins)"]),
        ("ds001226", "--target sex --control F", ["age"]),
        ("ds002424", "--target ADHD_diagnosis --control 0", "age_ses-T1.*age_ses-T2"),
        ("ds002424", "--target ADHD_diagnosis --control 0 --confounds age_ses-T1 sex", ["age_ses-T1", "sex"]),
        ("ds003346", "", "--control"),
        ("ds003346", "--control 1 --case 2", ["age", "sex"]),
        ("ds003653", "--case UD", ["age", "sex"]),
        ("ds004199", "--confounds age_scan sex", ["age_scan", "sex"]),
    ],
)
def test_published_participants_tables_work_or_name_the_cause(tmp_path, real_data, name, options, expected):
    shutil.copyfile(
        real_data / "tables/participants" / name / "participants.tsv", tmp_path / "participants.tsv"
    )
    ids = sorted(
        set(re.findall(r"^sub-\w+", (tmp_path / "participants.tsv").read_text("utf-8"), re.MULTILINE))
    )
    pd.DataFrame(np.random.default_rng(0).normal(size=(len(ids), 3)), ids, list("abc")).to_csv(
        tmp_path / "x.csv"
    )
    if isinstance(expected, str):
        with pytest.raises(BidsCadError, match=expected):
            read_cohort_with_options(tmp_path, "--features", "x.csv", *shlex.split(options))
    else:
        cohort = read_cohort_with_options(tmp_path, "--features", "x.csv", *shlex.split(options))
        assert (list(cohort.confounds), len(cohort.table)) == (expected, len(ids))


def write_study(directory, participant_count, effect):
    participants, features = generate_tables(participant_count, effect)
    participants.loc[participants.index[participants["group"] == "AD"][:2], "site"] = "no controls"
    features.iloc[::9, 0] = np.nan
    features.to_csv(
        write_bids_dataset(directory / "bids", [], participants.to_csv(sep="\t", index=False)) / "x.csv"
    )
    return participants


@pytest.mark.slow
def test_an_analysis_of_tables_holds_out_sites_and_its_scores_can_be_audited_again(tmp_path, run):
    write_study(tmp_path, 150, effect=0.8)
    options = ["group", "--features", "x.csv", "--confounds", "age"]
    directory = tmp_path / "out/group/main"
    code, output = run(*options, "--dry-run")
    assert code == 0, output
    assert "The cohort: 150 of 150" in output
    assert not (tmp_path / "out").exists()
    code, output = run(*options)
    assert code == 0, output
    assert "Verdict: signal" in output
    verdict = json.loads((directory / "verdict.json").read_text())
    assert verdict["unseen_sites"] == {"no controls": 2}
    assert verdict["models"]["svm"]["held_out_sites"]["n"] == 150
    assert verdict["models"]["svm"]["held_out_sites"]["auc_deconfounded"] > 0.7
    assert "Does it hold at a new site?" in (directory / "report.html").read_text()

    predictions_path = directory / "predictions.tsv"
    code, output = run(
        "group", "--predictions", predictions_path, "--confounds", "age", "--analysis", "again"
    )
    assert code == 0, output
    original, audited = (
        read_tsv(path / "scores.tsv").iloc[0] for path in (directory, directory.with_name("again"))
    )
    assert audited.to_dict() == pytest.approx(original.to_dict())


@pytest.mark.slow
def test_external_scores_that_depend_on_age_are_confounded(tmp_path, run):
    participants = write_study(tmp_path, 400, effect=0)
    scores = participants[["participant_id"]].assign(probability=participants["age"] - 60)[1:]
    scores.to_csv(tmp_path / "scores.csv", sep=";", decimal=",", index=False)
    code, output = run("group", "--predictions", tmp_path / "scores.csv")
    assert code == 0, output
    assert "Verdict: confounded" in output
    assert "sub-01: Not in scores.csv" in output
    selected = json.loads((tmp_path / "out/group/main/verdict.json").read_text())["models"]["selected"]
    assert "age" in selected["misled_by"]
    assert selected["confounds_predictable"] is None
    assert read_tsv(tmp_path / "out/group/main/scores.tsv")["bac"].isna().tolist() == [True, True, False]
    pd.concat([scores, scores.assign(probability=0)]).to_csv(tmp_path / "scores.csv", index=False)
    assert "has two scores" in run("group", "--predictions", tmp_path / "scores.csv")[1]


@pytest.mark.slow
def test_adjustment_study_writes_the_papers_tables_and_figure(tmp_path, run):
    participants = write_study(tmp_path, 150, effect=0.8)
    code, output = run("group", "--features", "x.csv", "--study", "adjustment", "--confounds", "age")
    assert code == 0, output
    assert "diag-biased" in output
    directory = tmp_path / "out/group/main"
    first = read_tsv(directory / "table1_demographics.tsv").iloc[0]
    controls = participants.query("group == 'HC'")["age"]
    assert first.tolist() == pytest.approx(
        ["All", "controls", len(controls), controls.mean(), controls.std()]
    )
    table = read_tsv(directory / "predictability.tsv").query("learner == 'linear'")
    table = table.pivot(index="harmonization", columns="confound", values="mean")
    assert (set(table.index), set(table)) == (set(HARMONIZERS), {"site", "age", "diag-std", "diag-biased"})
    assert table["site"]["shrink"] < table["site"]["none"] - 0.3
    assert table["diag-biased"]["shrink"] > table["diag-biased"]["none"]
    assert (directory / "figure1.png").read_bytes().startswith(b"\x89PNG")

    figure = read_tsv(directory / "figure1.tsv").set_index("harmonization")
    assert figure.loc["glm", "mean"].round(2).tolist() == [0, 0, 0, 0, 0, 0, 0.32, -0.32]
    expected = [0.010, 0.010, 0.298, 0.298, 0.298, 0.016, 0.016, 0.298]
    assert figure.loc["glm", "sd"].tolist() == pytest.approx(expected, abs=0.001)
    assert figure.loc["shrink", ["mean", "sd"]].abs().max().max() < 0.03


@pytest.mark.slow
def test_analysis_of_version_1_opens_and_is_not_replaced(tmp_path, run):
    directory = shutil.copytree(Path(__file__).parent / "data/analysis_v1", tmp_path / "out/group/main")
    original_bytes = {path: path.read_bytes() for path in directory.iterdir()}
    write_study(tmp_path, 24, effect=0)
    code, output = run("group", "--reports-only")
    assert code == 0, output
    assert "Ordinary AUC      1.00" in output
    assert "overlap weights where" not in (directory / "report.html").read_text()
    code, output = run("group", "--features", "x.csv")
    assert code == 64, output
    assert "another version" in output
    assert {path: path.read_bytes() for path in original_bytes} == original_bytes
