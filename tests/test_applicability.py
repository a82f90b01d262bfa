"""Participants whom a saved model does not score, or does not count in a validation."""

import numpy as np
import pandas as pd
import pytest
from factories import write_bids_dataset

from bids_cad.cli.main import main
from bids_cad.cohort.phenotypes.saved_condition import select_saved_clauses
from bids_cad.derivatives.writing import read_json, read_tsv
from bids_cad.inference.applicability import explain_extrapolation, explain_missing_features
from bids_cad.inference.sites import draw_controls

FEATURES = [f"r{index}" for index in range(30)]


def make_participants(row_count, prefix, seed):
    """Return a table of participants aged 60 to 90, in which the cases differ in r0 and r1 only."""
    rng = np.random.default_rng(seed)
    labels = np.arange(row_count) % 2 == 1
    table = pd.DataFrame(rng.normal(10, 1, (row_count, 30)).round(4), columns=FEATURES)
    table.loc[labels, ["r0", "r1"]] -= 1.5
    return table.assign(
        participant_id=[f"sub-{prefix}{index:03}" for index in range(row_count)],
        group=np.where(labels, "AD", "HC"),
        site="a",
        age=rng.permutation(np.linspace(60, 90, row_count)).round(1),
        usable="yes",
        family_id=[f"{prefix}family{index}" for index in range(row_count)],
    )


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    root = tmp_path_factory.mktemp("training")
    table = make_participants(120, "t", 0)
    table.loc[table["age"].between(70, 71), "usable"] = "no"
    write_bids_dataset(root / "bids", [], table.to_csv(sep="\t", index=False))
    options = ["--features", "participants.tsv", "--family", "family_id", "--models", "svm", "--nprocs", "1"]
    condition = "usable != 'no' and site == 'a' and participant_id != 'sub-t007'"
    assert main([str(root / "bids"), str(root / "out"), "group", *options, "--where", condition]) == 0
    return root / "out/group/main/model"


@pytest.fixture
def score_table(model_directory, tmp_path, run):
    def score_table(table, *options):
        """Return cohort.tsv, the selected model's predictions, the terminal's text and the directory."""
        write_bids_dataset(tmp_path / "bids", [], table.to_csv(sep="\t", index=False))
        directory = tmp_path / "out/group" / f"run{len(list(tmp_path.glob('out/group/*')))}"
        options = ["--features", "participants.tsv", "--analysis", directory.name, "--nprocs", 1, *options]
        exit_code, output = run("group", "--model", model_directory, *options)
        assert exit_code == 0, output
        cohort = read_tsv(directory / "cohort.tsv").set_index("participant_id")
        predictions = read_tsv(directory / "predictions.tsv").query("model == 'selected'")
        return cohort, predictions.set_index("participant_id"), " ".join(output.split()), directory

    return score_table


@pytest.mark.slow
def test_a_participant_without_a_score_is_listed_with_the_reason(score_table):
    table = make_participants(6, "n", 1)
    table.loc[0, ["r0", "r1"]] = np.nan
    table.loc[1, ["r10", "r11"]] = np.nan
    table.loc[2:3, "age"] = [28, 55]
    table.loc[4, "usable"] = "no"
    cohort, predictions, output, directory = score_table(table)
    assert list(predictions.index) == ["sub-n001", "sub-n003", "sub-n005"]
    assert predictions["age_out_of_range"].tolist() == [False, True, False]
    report = next(directory.glob("*.html")).read_text()
    expected = {"sub-n000": "missing features", "sub-n002": "age is far outside", "sub-n004": "usable !="}
    for participant_id, reason in expected.items():
        assert reason in cohort.loc[participant_id, "reason"]
        assert all(participant_id in text and reason in text for text in (output, report))


@pytest.mark.slow
def test_a_run_in_which_no_participant_gets_a_score_reports_why(score_table):
    _, predictions, output, _ = score_table(make_participants(1, "n", 1).assign(age=28))
    assert predictions.empty
    assert "sub-n000. No score: age is far outside" in output


@pytest.mark.slow
def test_the_training_condition_is_skipped_without_its_column_and_can_be_replaced(score_table):
    table = make_participants(3, "n", 1).assign(site="b")
    assert len(score_table(table.drop(columns=["usable", "group"]))[1]) == 3
    assert len(score_table(table.drop(columns="group"))[1]) == 3
    assert (
        len(score_table(table.drop(columns="group").assign(usable="no"), "--where", "usable == 'no'")[1]) == 3
    )


@pytest.mark.slow
def test_saved_clauses_keep_their_meaning_and_name_no_participant(model_directory):
    assert read_json(model_directory / "model.json")["about"]["where"] == ["usable != 'no'", "site == 'a'"]
    text = "(`scan ok` = 1 & age > 5) AND (a < 1 | b < 2) and code != 'x7'"
    assert select_saved_clauses(text, ["sub-x7"]) == ["`scan ok` == 1", "age > 5", "a < 1 or b < 2"]


def test_missing_features_are_judged_by_their_weight_in_any_model():
    features = pd.DataFrame([[np.nan, 1, 1], [1, np.nan, 1], [1, 1, np.nan]], columns=["a", "b", "c"])
    reasons = explain_missing_features(features, np.array([[0.9, 0.05, 0.05], [0.6, 0.3, 0.1]]))
    assert "(a) carry 90%" in reasons[0]
    assert "(b) carry 30%" in reasons[1]
    assert reasons[2] == ""


def test_every_continuous_confound_may_exceed_its_range_by_a_quarter_of_the_width():
    confounds = pd.DataFrame({"age": [50, 49, 110, 111, 70], "eTIV": [1500, 1500, 1500, 1500, 2300]})
    reasons = explain_extrapolation(confounds, {"age": [60, 100], "eTIV": [1200, 2000]})
    assert (reasons != "").tolist() == [False, True, False, True, True]


@pytest.mark.parametrize("seed", range(5))
def test_calibration_draws_whole_families(seed):
    groups = pd.Series(np.arange(30) // 3)
    drawn = draw_controls(pd.Series(["a"] * 30), pd.Series(np.zeros(30)), 7, seed, groups)
    assert groups[drawn].value_counts().tolist() == [3, 3, 3]


@pytest.mark.slow
def test_relatives_of_calibration_controls_are_scored_and_not_counted(score_table):
    table = make_participants(16, "n", 1).assign(
        site="b", family_id=[f"f{index // 2}" for index in range(16)]
    )
    cohort, predictions, _, directory = score_table(table, "--family", "family_id")
    families = cohort["family_id"][~cohort["included"]]
    relatives = cohort.index[cohort["included"] & cohort["family_id"].isin(families)]
    assert len(relatives) == 4
    assert list(predictions.index[predictions["related_to_calibration"]]) == list(relatives)

    later = table[table["participant_id"].isin(relatives)]
    predictions = score_table(later, "--family", "family_id", "--calibration", directory / "calibration")[1]
    assert predictions["related_to_calibration"].tolist() == [True] * 4


@pytest.mark.slow
def test_relatives_and_rescans_of_training_participants_are_not_counted(score_table):
    table = make_participants(14, "n", 1)
    table.loc[0, "family_id"] = "tfamily3"
    original = make_participants(120, "t", 0).loc[5]
    table.loc[1, FEATURES] = original[FEATURES].astype(float) + np.random.default_rng(2).normal(0, 0.2, 30)
    _, predictions, output, _ = score_table(table, "--family", "family_id")
    assert list(predictions.index[predictions["related_to_training"]]) == ["sub-n000", "sub-n001"]
    assert list(predictions.index[~predictions["counted"]]) == ["sub-n000", "sub-n001"]
    assert "not an external one" in output
