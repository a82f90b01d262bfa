"""The closed-form models, their ensemble, and the repeats of the cross-validation."""

import dataclasses

import numpy as np
import pandas as pd
import pytest
from draws import build_cross_validation, score_outer_folds
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit, logit
from sklearn import linear_model
from sklearn.metrics import roc_auc_score
from sklearn.preprocessing import StandardScaler
from test_training import make_study

from bids_cad.classifiers import ridge
from bids_cad.classifiers.calibration import Calibration
from bids_cad.classifiers.registry import MODEL_SPECS
from bids_cad.evaluation.dataset import Dataset
from bids_cad.evaluation.ensemble import compute_ensemble_weights
from bids_cad.evaluation.folds import FoldResult, pool_predictions, summarize_fold_choices
from bids_cad.evaluation.tasks import SerialExecutor
from bids_cad.tasks import BINARY

SHAPES = st.tuples(st.integers(8, 40), st.integers(1, 60), st.integers(0, 10**6))


def make_weighted_sample(row_count, feature_count, seed):
    rng = np.random.default_rng(seed)
    features = rng.uniform(-2, 2, (row_count, feature_count))
    weights = rng.uniform(0.1, 2, row_count)
    return (
        features,
        np.arange(row_count) % 2,
        weights,
        np.atleast_2d(np.cov(features.T, aweights=weights, ddof=0)),
    )


@given(SHAPES)
def test_ridge_equals_scikit_learns_on_tall_and_wide_tables(shape):
    features, labels, weights, covariance = make_weighted_sample(*shape)
    reference = linear_model.Ridge(ridge.PENALTY * np.trace(covariance)).fit(
        features, 2 * labels - 1, weights
    )
    actual = ridge.Ridge().fit(features, labels, weights).decision_function(features)
    expected = StandardScaler().fit_transform(reference.predict(features)[:, None], sample_weight=weights)
    np.testing.assert_allclose(actual, expected[:, 0], atol=1e-7)


@given(SHAPES)
def test_the_focal_model_equals_its_formula_with_an_explicit_inverse(shape):
    features, labels, weights, covariance = make_weighted_sample(*shape)
    penalty = ridge.FOCAL_PENALTY * np.trace(covariance) / weights.sum()
    precision = np.linalg.inv(covariance + penalty * np.eye(len(covariance)))
    partial = precision @ np.cov(features.T, 2 * labels, aweights=weights, ddof=0)[-1, :-1]
    z = np.abs(partial) / np.sqrt(np.diag(precision @ covariance @ precision))
    expected = precision @ (partial / np.diag(precision) * z)
    expected /= np.sqrt(expected @ covariance @ expected)
    np.testing.assert_allclose(ridge.FocalRidge().fit(features, labels, weights).coef_, expected, atol=1e-7)


@pytest.mark.parametrize("name", ["adaptive", "additive", "focal"])
def test_each_variant_beats_plain_ridge_on_its_own_kind_of_effect(name):
    rng = np.random.default_rng(0)
    labels = np.arange(4200) % 2 == 1
    features = rng.normal(size=(4200, 80))
    if name == "focal":
        features = 0.3 * features + rng.normal(size=(4200, 12)) @ rng.normal(size=(12, 80)) / 12**0.5
    if name == "additive":
        features[labels, :20] = rng.exponential(size=(2100, 20)) - 1
    else:
        features[labels, :2] += 0.7 if name == "adaptive" else 0.4
    aucs = [
        roc_auc_score(labels[200:], model.fit(features[:200], labels[:200]).decision_function(features[200:]))
        for model in (ridge.Ridge(), MODEL_SPECS[name].build_estimator())
    ]
    assert aucs[1] > aucs[0] + 0.03


def compute_weights(inner_aucs, effective_n):
    specs = [MODEL_SPECS[name] for name in inner_aucs]
    return compute_ensemble_weights(specs, pd.DataFrame([inner_aucs]), pd.Series([effective_n])).iloc[0]


def test_models_are_averaged_until_the_inner_folds_tell_them_apart():
    inner_aucs = {"ridge": 0.7, "additive": 0.66}
    assert 0.5 < compute_weights(inner_aucs, 30)["ridge"] < 0.62
    assert compute_weights(inner_aucs, 30_000)["ridge"] > 0.99


def test_the_prior_is_equal_for_tables_and_images_and_is_divided_among_candidates():
    weights = compute_weights(dict.fromkeys(["svm", "ridge", "voxel-linear"], 0.7), 100)
    assert weights.to_dict() == pytest.approx({"svm": 1 / 8, "ridge": 3 / 8, "voxel-linear": 1 / 2})


def test_a_saturated_probability_does_not_outvote_the_others():
    probabilities = pd.DataFrame({"a": [1.0, 0.8], "b": [0.0, 0.2]})
    combined = BINARY.combine_outputs(probabilities, {"a": 3, "b": 3})
    np.testing.assert_allclose(combined, 0.5, atol=1e-9)


def test_pooling_averages_the_repeats_and_weighs_by_the_inner_auc_alone():
    specs = [MODEL_SPECS["ridge"], MODEL_SPECS["additive"]]
    results = [
        FoldResult(model, fold, {}, 1, inner_auc, 1e6, np.array([fold]), np.array([score]), Calibration(1, 2))
        for fold in (0, 1)
        for model, inner_auc, score in (("ridge", 0.6, 3.0), ("additive", 0.7 - 0.2 * fold, -1.0))
    ]
    pooled = pool_predictions(specs, results, 3, [{"ridge": np.array([1.0, 2.0])}])
    expected = {"selected": [-4, 3, np.nan], "ridge": [2, 3, np.nan], "additive": [-4, -4, np.nan]}
    pd.testing.assert_frame_equal(
        pd.DataFrame(pooled.outputs), expit(pd.DataFrame(expected)), check_column_type=False
    )
    choices = summarize_fold_choices(results, pooled.weights)
    assert choices.query("selected")["model"].tolist() == ["additive", "ridge"]


@pytest.mark.slow
def test_no_repeat_lets_a_participants_label_or_relative_reach_their_own_prediction(monkeypatch):
    dataset, _ = make_study(60, effect=1)
    dataset = dataclasses.replace(dataset, groups=np.arange(60) // 2)
    original = build_cross_validation(dataset, repeats=8, models=("svm", "ridge", "focal"))
    features = dataset.X
    features[1] = 3 * features[1] + 50
    changed_dataset = dataclasses.replace(dataset, source=features, y=dataset.y ^ (np.arange(60) < 2))
    changed = dataclasses.replace(
        original, audit=dataclasses.replace(original.audit, dataset=changed_dataset)
    )
    # The folds are stratified by label, so they are held fixed.
    monkeypatch.setitem(vars(changed), "schedule", original.schedule)
    before, after = (
        validation.collect_predictions("outer", SerialExecutor().run(validation.build_fold_tasks("outer")))
        for validation in (original, changed)
    )
    assert len({tuple(folds) for folds in original.schedule.folds}) == 8
    expected, actual = (pd.DataFrame(pooled.outputs) for pooled in (before, after))
    np.testing.assert_allclose(actual.iloc[0], expected.iloc[0], rtol=1e-9)
    assert (np.abs(logit(actual[1:]) - logit(expected[1:])) > 1e-9).all(axis=None)


@pytest.mark.slow
def test_repeats_make_the_auc_depend_less_on_the_seed():
    dataset, _ = make_study(80, effect=0.3)
    dataset = Dataset.from_array(dataset.X, dataset.confounds[[]], y=dataset.y)
    options = {"models": ("ridge",), "harmonization": "none"}
    spreads = [
        np.std(
            [
                score_outer_folds(
                    build_cross_validation(dataset, repeats=count, random_seed=seed, **options)
                )["auc_deconfounded"][0]
                for seed in range(8)
            ]
        )
        for count in (1, 20)
    ]
    assert spreads[1] < spreads[0] / 2.5


@pytest.mark.parametrize(
    ("row_count", "models", "repeats", "expected_tuned", "expected_untuned"),
    [
        (130, ("svm", "ridge"), None, 5, 23),
        (130, ("svm",), None, 28, 0),
        (30, ("ridge",), None, 10, 50),
        (16, ("ridge",), None, 1, 0),
        (4000, ("ridge",), None, 1, 0),
        (4000, ("ridge",), 7, 2, 5),
    ],
)
@pytest.mark.usefixtures("default_repeats")
def test_the_repeat_count_follows_the_sample_size(
    row_count, models, repeats, expected_tuned, expected_untuned
):
    rows = np.arange(row_count)
    dataset = Dataset.from_array(rows[:, None], pd.DataFrame(index=rows), y=rows % 2 == 0)
    names = pd.Series(
        list(build_cross_validation(dataset, models=models, repeats=repeats).build_fold_tasks("outer"))
    )
    assert names.str.contains("untuned").sum() == expected_untuned
    assert len(names) == 5 * expected_tuned + expected_untuned
