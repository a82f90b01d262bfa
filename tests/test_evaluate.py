"""`evaluate`, the registry of models, and the scikit-learn contract of the built-in estimators."""

import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from factories import make_confounded_features, make_confounds, make_sham_labels, write_bids_dataset
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import ExtraTreeClassifier
from sklearn.utils.estimator_checks import parametrize_with_checks

from bids_cad import evaluate
from bids_cad.classifiers.adapter import fit_estimator
from bids_cad.classifiers.registry import MODEL_SPECS, InputType, select_specs
from bids_cad.classifiers.tables import Gbdt
from bids_cad.derivatives.writing import read_tsv

TABLE_ESTIMATORS = [spec.build_estimator() for spec in select_specs(MODEL_SPECS.values(), InputType.TABLES)]


def make_study(row_count=120, effect=1.0):
    rng = np.random.default_rng(0)
    confounds = make_confounds(row_count, rng)[["site", "age"]].round(1)
    labels = make_sham_labels(confounds, rng)
    features = make_confounded_features(confounds, rng, 10)
    features[labels, :4] += effect
    return features.round(4), labels.astype(int), confounds


X, Y, CONFOUNDS = make_study()


def list_expected_failures(estimator):
    reason = "The minimum leaf size counts rows, so a weight of 2 differs from a repeated row."
    return {"check_sample_weight_equivalence_on_dense_data": reason} if isinstance(estimator, Gbdt) else {}


@parametrize_with_checks(TABLE_ESTIMATORS, expected_failed_checks=list_expected_failures)
def test_the_built_in_table_models_are_scikit_learn_classifiers(estimator, check):
    check(estimator)


@pytest.mark.slow
def test_it_gives_the_commands_results_and_writes_nothing(tmp_path, run, monkeypatch):
    ids = pd.Index([f"sub-{number:03}" for number in range(len(Y))], name="participant_id")
    groups = [f"family{number // 2}" if number < 20 else None for number in range(len(Y))]
    participants = CONFOUNDS.assign(group=np.where(Y, "AD", "HC"), family_id=groups).set_axis(ids)
    features = pd.DataFrame(X, ids).add_prefix("roi")
    features.to_csv(write_bids_dataset(tmp_path / "bids", [], participants.to_csv(sep="\t")) / "x.csv")
    assert run("group", "--features", "x.csv", "--random-seed", 3, "--nprocs", 1)[0] == 0
    files_before = set(tmp_path.rglob("*"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "absent"))
    result = evaluate(features, Y, CONFOUNDS, groups=groups, random_state=3)
    assert set(tmp_path.rglob("*")) == files_before

    directory = tmp_path / "out/group/main"
    for name in ("scores", "predictions", "predictability", "folds", "weights", "held_out_sites"):
        expected = read_tsv(directory / f"{name}.tsv")
        pd.testing.assert_frame_equal(getattr(result, name), expected, check_dtype=False, rtol=1e-6, obj=name)
    verdict = json.loads((directory / "verdict.json").read_text())
    assert (list(result.verdict), result.verdict["verdict"]) == (list(verdict), verdict["verdict"])


@pytest.mark.slow
def test_any_classifier_gets_the_folds_the_grid_and_the_verdict():
    estimators = {
        "weighted": LogisticRegression(),
        "unweighted": LinearDiscriminantAnalysis(),
        "probabilities only": (KNeighborsClassifier(), {"n_neighbors": [1, 25]}),
        "search": GridSearchCV(
            make_pipeline(StandardScaler(), LinearDiscriminantAnalysis()),
            {"standardscaler__with_std": [True, False]},
        ),
        "built-in": "svm",
    }
    result = evaluate(X, Y, CONFOUNDS, estimators)
    scores = result.scores.set_index("model")
    assert scores["verdict"].dropna().to_dict() == dict.fromkeys(["selected", *estimators], "signal")
    assert set(result.folds.query("model == 'probabilities only'")["setting"]) == {25}
    assert set(result.verdict["models"]) == {"selected", *estimators}
    assert not hasattr(estimators["weighted"], "coef_")


@pytest.mark.slow
def test_a_classifier_that_reads_the_confounds_is_called_confounded():
    features, labels, confounds = make_study(400, effect=0)
    result = evaluate(
        features, labels, confounds, {"mine": LinearDiscriminantAnalysis()}, harmonization="none"
    )
    assert result.verdict["verdict"] == "confounded"
    assert result.verdict["models"]["mine"]["confounds_predictable"] == ["site", "age"]


@pytest.mark.slow
@pytest.mark.parametrize("is_declared", [True, False])
def test_rescans_share_a_fold_whether_or_not_they_are_declared(is_declared):
    rng = np.random.default_rng(0)
    originals = np.r_[:100, :40]
    features = rng.normal(size=(100, 60))[originals] + rng.normal(0, 0.8 if is_declared else 0.1, (140, 60))
    labels = rng.integers(0, 2, 100)[originals]
    result = evaluate(
        features, labels, None, {"nearest": KNeighborsClassifier(1)}, originals if is_declared else None
    )
    folds = result.predictions.query("model == 'nearest'")["fold"]
    assert folds.groupby(originals).nunique().max() == 1
    assert result.verdict["verdict"] != "signal"


class WeightRecorder(ClassifierMixin, BaseEstimator):
    def fit(self, X, y, sample_weight=None):
        self.weights_ = sample_weight
        X[:] = 0
        return self


def test_weights_reach_the_end_of_a_pipeline_and_the_input_is_protected():
    weights = np.linspace(1, 2, len(Y))
    features = X.copy()
    pipeline = fit_estimator(make_pipeline("passthrough", WeightRecorder()), {}, features, Y, weights, 0)
    np.testing.assert_array_equal(pipeline[-1].weights_, weights)
    np.testing.assert_array_equal(features, X)


@pytest.mark.parametrize(("own_seed", "expected"), [(None, 7), (1, 1)])
def test_only_an_unset_seed_is_set(own_seed, expected):
    pipeline = make_pipeline(ExtraTreeClassifier(random_state=own_seed))
    assert fit_estimator(pipeline, {}, X, Y, np.ones(len(Y)), 7)[-1].random_state == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"X": X[:, 0]}, "X must be"),
        ({"X": X.astype(str).astype(object) + "mm"}, "X must be"),
        ({"X": np.where(X > 12, np.inf, X)}, "X must be"),
        ({"X": None}, "X must be"),
        ({"y": Y[1:]}, "120 rows, but y has 119"),
        ({"y": Y + 1}, "0 .control. and 1 .case."),
        ({"y": np.arange(len(Y)) < 4}, "116 controls and 4 cases"),
        ({"confounds": CONFOUNDS.to_numpy()}, "DataFrame"),
        ({"confounds": CONFOUNDS[1:]}, "119"),
        ({"confounds": CONFOUNDS.assign(age=np.nan)}, "'age' has missing"),
        ({"confounds": CONFOUNDS[["age", "age"]]}, "more than one column 'age'"),
        ({"groups": [1, 2]}, "groups must have shape"),
        ({"groups": Y}, "1 controls and 1 cases"),
        ({"estimators": {}}, "non-empty dict"),
        ({"estimators": LogisticRegression()}, "non-empty dict"),
        ({"estimators": ["svn"]}, "no built-in model 'svn'"),
        ({"estimators": ["cnn"]}, "image model"),
        ({"estimators": {"selected": LogisticRegression()}}, "other than selected"),
        ({"estimators": {"mine": LinearRegression()}}, "'mine'.*not a classifier"),
        ({"estimators": {"mine": LogisticRegression}}, "'mine'.*classifier"),
        ({"estimators": {"mine": (KNeighborsClassifier(), {"k": [1]})}}, "'mine'.*'k'"),
        ({"estimators": {"mine": (KNeighborsClassifier(), {"n_neighbors": 3})}}, "'mine'.*list"),
        ({"estimators": {"mine": (KNeighborsClassifier(), [])}}, "'mine'.*empty"),
        ({"random_state": None}, "random_state must be an integer"),
        ({"harmonization": "kombat"}, "Did you mean 'combat'"),
        ({"weighting": 1}, "weighting cannot be 1"),
    ],
)
def test_a_bad_argument_raises_a_value_error_that_names_it(arguments, message):
    with pytest.raises(ValueError, match=message):
        evaluate(**{"X": X, "y": Y, "confounds": CONFOUNDS} | arguments)


@pytest.mark.slow
def test_the_package_and_the_registry_import_no_numerical_library_and_evaluate_no_workflow_engine():
    script = """
import sys, bids_cad, bids_cad.cli.options
assert not {"numpy", "sklearn"} & set(sys.modules)
bids_cad.evaluate
assert not {"torch", "nipype", "bids"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.slow
def test_the_manuals_example_runs(capsys):
    page = (Path(__file__).parents[1] / "docs/python.md").read_text()
    section = page.partition("## Evaluate")[2].partition("\n## ")[0]
    namespace = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", section, re.DOTALL)), namespace)
    assert capsys.readouterr().out.startswith("signal\n")
    assert set(namespace["result"].scores["model"]) == {
        "selected",
        "logistic",
        "neighbours",
        "confounds-only",
    }
