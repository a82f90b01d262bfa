"""--clinical, and --predictions with several models."""

import numpy as np
import pandas as pd
import pytest
from factories import make_confounded_features, make_confounds, write_bids_dataset

from bids_cad.cohort.tables.predictions import read_predictions
from bids_cad.config import AnalysisConfig
from bids_cad.derivatives.writing import read_tsv
from bids_cad.errors import BadDataError
from bids_cad.evaluation.clinical import predict_clinical_models
from bids_cad.evaluation.cross_validation import CrossValidation
from bids_cad.evaluation.dataset import Dataset
from bids_cad.evaluation.score_audit import ScoreAudit
from bids_cad.evaluation.tasks import SerialExecutor


def write_study(root, row_count=400):
    """`added` is independent of MMSE within each class, and `redundant` is a noisy copy of it."""
    rng = np.random.default_rng(0)
    labels = np.arange(row_count) % 2
    table = make_confounds(row_count, rng).assign(
        participant_id=[f"sub-{index}" for index in range(row_count)],
        group=np.where(labels, "patient", "control"),
        MMSE=(26 - 2 * labels + 2 * rng.normal(size=row_count)).round(1),
        smoker=rng.choice(["yes", "no"], row_count),
    )
    scores = table[["participant_id"]].assign(
        added=1.5 * labels + rng.normal(size=row_count), redundant=rng.normal(size=row_count) - table["MMSE"]
    )
    table.loc[:2, "MMSE"] = np.nan
    write_bids_dataset(root / "bids", [], table.to_csv(sep="\t", index=False, na_rep="n/a"))
    return scores


@pytest.mark.slow
@pytest.mark.parametrize("primary", ["added", "redundant"])
def test_mri_adds_only_what_the_clinic_does_not_know(tmp_path, run, primary):
    scores = write_study(tmp_path)
    scores.insert(1, primary, scores.pop(primary))
    scores.set_index("participant_id").add_prefix("probability_").to_csv(tmp_path / "scores.csv")
    code, output = run("group", "--predictions", tmp_path / "scores.csv", "--clinical", "mmse", "smoker")
    assert code == 0, output
    output = " ".join(output.split())
    assert ("Does MRI add to the clinic? Yes." in output) == (primary == "added")
    assert "sub-0, sub-1, sub-2: No value for MMSE." in output
    directory = tmp_path / "out/group/main"
    aucs = read_tsv(directory / "scores.tsv").set_index("model")["auc_deconfounded"]
    assert aucs["selected"] == aucs[primary]
    # The true AUCs are those of differences of 1 SD, and of the root of 1 + 1.5 squared.
    assert aucs["clinical"] == pytest.approx(0.76, abs=0.05)
    assert aucs["combined"] == pytest.approx(0.9 if primary == "added" else aucs["clinical"], abs=0.03)
    pairs = read_tsv(directory / "comparisons.tsv").set_index(["model", "other"])["difference"]
    assert pairs["combined", "clinical"] == pytest.approx(aucs["combined"] - aucs["clinical"], abs=1e-6)
    assert pairs[tuple(scores.columns[1:])] == pytest.approx(
        aucs[primary] - aucs[scores.columns[2]], abs=1e-6
    )
    columns = read_tsv(directory / "columns.tsv").set_index("column")
    assert columns["reason"]["MMSE"] == "--clinical names it."


@pytest.mark.slow
def test_no_label_of_a_test_fold_reaches_its_combined_model():
    rng = np.random.default_rng(0)
    confounds = make_confounds(80, rng, 2)
    labels = np.arange(80) % 4 < 2
    X = make_confounded_features(confounds, rng, 6) + labels[:, None]
    clinical = pd.DataFrame({"score": labels + rng.normal(size=80)})
    options = AnalysisConfig(models=("ridge",), repeats=1).training_options
    folds = np.arange(80) % 5
    predictions = []
    for y in (labels, labels ^ (folds == 0)):
        audit = ScoreAudit(Dataset.from_array(X, confounds, y=y), options, clinical=clinical)
        vars(audit)["folds"] = folds
        validation = CrossValidation(audit)
        results = SerialExecutor().run(validation._build_stacking_tasks())
        training_scores = validation._collect_training_scores(results)
        predictions.append(predict_clinical_models(audit.dataset, clinical, folds, X[:, 0], training_scores))
    before, after = predictions
    pd.testing.assert_frame_equal(before[folds == 0], after[folds == 0])
    assert (before["combined"] != before["clinical"]).all()
    assert not np.allclose(before[folds == 1], after[folds == 1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--clinical", "group"], "is the target"),
        (["--clinical", "MSE"], "Did you mean 'MMSE'?"),
        (["--prevalence", "10"], "between 0 and 1"),
        (["--class-names", "patient"], "takes VALUE=NAME"),
        (["--class-names", "patients=AD"], "Did you mean 'patient'?"),
        (["--individual-reports"], "has no model to explain"),
    ],
)
def test_bad_options_are_refused_before_the_analysis(tmp_path, run, options, message):
    scores = write_study(tmp_path, 30)
    scores.set_index("participant_id").add_prefix("probability_").to_csv(tmp_path / "scores.csv")
    code, output = run("group", "--predictions", tmp_path / "scores.csv", *options)
    assert (code, message in output) == (64, True), output
    assert not (tmp_path / "out/group/main").exists()


def read_scores(tmp_path, text):
    (path := tmp_path / "scores.csv").write_text(text.replace(" ", "\n"))
    return pd.DataFrame(read_predictions(path, None, []).values()).to_dict("list")


@pytest.mark.parametrize(
    "text",
    [
        "id,model,probability s1,b,.1 s1,a,.4 s2,A,.5 s2,b,.2 s3,b,.3 s3,a,.6 s1,confounds-only,.5",
        "id,label,age,fold,probability_b,probability_a s1,0,50,0,.1,.4 s2,1,60,1,.2,.5 s3,0,70,2,.3,.6",
        "id,prob_b,a_probability,other s1,.1,.4,7 s2,.2,.5,8 s3,.3,.6,9",
    ],
)
def test_long_and_wide_tables_give_the_models_in_their_order(tmp_path, text):
    assert list(read_scores(tmp_path, text).items()) == [("b", [0.1, 0.2, 0.3]), ("a", [0.4, 0.5, 0.6])]


def test_selected_is_primary_and_a_lone_model_is_external(tmp_path):
    assert list(read_scores(tmp_path, "id,model,score s1,svm,1 s1,selected,2")) == ["external", "svm"]
    assert read_scores(tmp_path, "id,model,score s1,svm,1 s2,svm,2") == {"external": [1, 2]}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id,model,score s1,a,1 s1,b,2 s1,a,3", "line 4: sub-s1 has two scores"),
        ("id,model,score s1,a,1 s1,,2", "line 3: the column `model` is empty"),
        ("id,model,score s1,a,1 s2,a,2 s3,a,3 s1,b,1", "'b' has 1 scores, and 'a' has 3"),
        ("id,prob_0,prob_1 s1,.1,.9 s2,.7,.3", "sum to 1"),
        ("id,attention_prob,svm s1,12,.1 s2,3,.2", "attention_prob has values outside 0 to 1"),
        ("id,prob_a,a_probability s1,.1,.3 s2,.2,.4", "both prob_a and a_probability name the model 'a'"),
        ("id,age,guess s1,50,.1 s2,60,.2 s3,70,.3", "needs a column `probability`"),
    ],
)
def test_an_ambiguous_table_is_refused(tmp_path, text, message):
    with pytest.raises(BadDataError, match=message):
        read_scores(tmp_path, text)


@pytest.mark.parametrize("name", ["MMSE", "MMS", "ACE_III", "total_score", "score", "hippocampus", "x1"])
@pytest.mark.parametrize("values", [(28, 22, 25), (0.71, 0.83, 0.78)])
def test_a_clinical_score_or_a_measurement_never_becomes_a_model(tmp_path, name, values):
    rows = "s1,{},.1,.4 s2,{},.2,.5 s3,{},.3,.6".format(*values)
    with pytest.raises(BadDataError, match=r"`probability_NAME`.*svm, cnn could be a clinical score"):
        read_scores(tmp_path, f"id,{name},svm,cnn {rows}")
    expected = {"svm": [0.1, 0.2, 0.3], "cnn": [0.4, 0.5, 0.6]}
    assert read_scores(tmp_path, f"id,{name},probability_svm,probability_cnn {rows}") == expected
    assert read_scores(tmp_path, f"id,{name},probability,cnn {rows}") == {"external": expected["svm"]}


@pytest.mark.parametrize("name", ["probability", "probability_svm", "score"])
def test_a_named_column_may_hold_any_score(tmp_path, name):
    text = f"id,label,age,{name} s1,0,50,-2 s2,1,60,30 s3,0,70,4"
    assert read_scores(tmp_path, text) == {"external": [-2, 30, 4]}
