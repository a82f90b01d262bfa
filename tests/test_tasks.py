"""The multiclass and the regression task, on arrays."""

import numpy as np
import pandas as pd
import pytest
from factories import make_confounded_features, make_confounds
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import mean_absolute_error, r2_score, roc_auc_score

from bids_cad import evaluate
from bids_cad.audit import deconfounded_auc
from bids_cad.audit.interval import compute_limits, compute_p_value
from bids_cad.config import AnalysisConfig
from bids_cad.evaluation.dataset import Dataset
from bids_cad.evaluation.folds import pool_predictions, run_fold
from bids_cad.evaluation.training import VoxelOptions
from bids_cad.inference.bundle import ModelBundle, read_model, write_model
from bids_cad.inference.contributions import compute_feature_contributions, compute_region_contributions
from bids_cad.tasks import MulticlassTask, RegressionTask
from bids_cad.tmask.statistic import compute_t_statistic
from bids_cad.univariate.linear_model import LinearModel
from bids_cad.univariate.permutation import draw_contrasts, run_permutation_test

NOMINAL = MulticlassTask(["a", "b", "c"])
ORDINAL = MulticlassTask(["a", "b", "c"], is_ordered=True, has_controls=True)
REGRESSION = RegressionTask()
VOXELS = VoxelOptions(np.ones((2, 8, 8, 8), bool))


def make_dataset(task, row_count=240, effect=1.0, feature_count=20, seed=0):
    """Return a cohort whose target depends on site and age, and moves the first features by `effect`."""
    rng = np.random.default_rng(seed)
    confounds = make_confounds(row_count, rng)
    risk = ((confounds["age"] - 60) / 10 + (confounds["site"] == "s1")).to_numpy()
    X = make_confounded_features(confounds, rng, feature_count)
    width = feature_count // 5
    if task is REGRESSION:
        y = 50 + 3 * (risk + rng.normal(size=row_count))
        X[:, :width] += effect * (y[:, None] - 50) / 6
    else:
        y = rng.multinomial(1, softmax(np.outer(risk - risk.mean(), [-0.6, 0, 0.6]), 1)).argmax(1)
        X[:, :width] += effect * (y[:, None] if task.is_ordered else y[:, None] == 1)
        X[:, width : 2 * width] += 0 if task.is_ordered else effect * (y[:, None] == 2)
    return Dataset.from_array(X, confounds, y=y, task=task)


def make_options(*models, **options):
    return AnalysisConfig(models=models, **options).training_options


def build_outputs(predictions):
    return np.column_stack([predictions] * 4)


@given(st.floats(-6, 6), st.integers(1, 45))
def test_a_corrected_interval_excludes_chance_exactly_where_the_corrected_test_rejects(z, count):
    low, high = compute_limits(z, 0.05 / count)
    assert low < z < high
    assert (low > 0) == (count * compute_p_value(z) < 0.05) or abs(count * compute_p_value(z) - 0.05) < 1e-6


def test_the_mean_auc_is_that_of_a_binary_analysis_of_each_pair():
    dataset = make_dataset(NOMINAL, 400)
    rng = np.random.default_rng(1)
    logits = rng.normal(size=(400, 3)) + np.eye(3)[dataset.y]
    scorer = dataset.build_scorer()
    expected_ordinary, expected_deconfounded = [], []
    for first, second in ((0, 1), (0, 2), (1, 2)):
        rows = np.isin(dataset.y, (first, second))
        arguments = dataset.y[rows] == second, (logits[:, second] - logits[:, first])[rows]
        expected_ordinary.append(roc_auc_score(*arguments))
        expected_deconfounded.append(deconfounded_auc(*arguments, dataset.confounds[rows]))
    outputs = softmax(logits, 1)
    assert scorer.estimate_ordinary(outputs).value == pytest.approx(np.mean(expected_ordinary))
    assert scorer.estimate_deconfounded(outputs).value == pytest.approx(
        np.mean([auc.value for auc in expected_deconfounded])
    )
    for pair, expected in zip(scorer.iterate_pairs(), expected_deconfounded, strict=True):
        corrected = pair.scorer.estimate_deconfounded(pair.select_outputs(outputs))
        assert corrected.p_value == pytest.approx(3 * expected.p_value, abs=0)
        assert corrected.low < expected.low


def test_the_generalized_overlap_weights_match_those_of_the_true_propensities():
    rng = np.random.default_rng(0)
    confounds = pd.DataFrame({"age": rng.normal(size=6000)})
    propensities = softmax(np.outer(confounds["age"], [-0.7, 0.2, 0.7]), 1)
    y = rng.multinomial(1, propensities).argmax(1)
    weights = NOMINAL.build_scorer(y, confounds, np.arange(6000)).weights
    expected = 1.5 / propensities[np.arange(6000), y] / (1 / propensities).sum(1)
    assert np.abs(weights - expected).mean() < 0.02
    assert np.ptp([np.average(confounds["age"][y == k], weights=weights[y == k]) for k in range(3)]) < 0.03


def test_a_site_that_lacks_one_class_still_counts_for_the_other_pair():
    y = np.r_[np.arange(90) % 3, np.arange(60) % 2]
    scorer = NOMINAL.build_scorer(y, pd.DataFrame({"site": ["x"] * 90 + ["y"] * 60}), np.arange(150))
    assert [round(pair.scorer.effective_n) for pair in scorer.iterate_pairs()] == [120, 60, 60]
    np.testing.assert_allclose(scorer.weights, np.r_[[0.5] * 90, [0] * 60], atol=0.01)


def test_the_regression_scores_match_references_and_the_true_partial_variance():
    rng = np.random.default_rng(0)
    confounds = make_confounds(4000, rng)
    nuisance = (
        (confounds["age"] - 60) ** 2 / 50 + (confounds["site"] == "s1") * confounds["age"] / 10
    ).to_numpy()
    brain = rng.normal(size=4000)
    y = nuisance + brain + 3**0.5 * rng.normal(size=4000)
    scorer = REGRESSION.build_scorer(y, confounds, np.arange(4000))
    outputs = build_outputs(nuisance + brain)
    deconfounded = scorer.estimate_deconfounded(outputs, is_frozen=True)
    assert deconfounded.low < 0.25 < deconfounded.high < deconfounded.low + 0.06
    assert scorer.estimate_ordinary(outputs).value == pytest.approx(r2_score(y, nuisance + brain))
    assert scorer.summarize_outputs(outputs)["mae"] == pytest.approx(mean_absolute_error(y, nuisance + brain))
    assert scorer.estimate_deconfounded(build_outputs(-brain)).value < -0.2


def test_predictions_that_only_track_the_confounds_are_rarely_significant():
    p_values = []
    for seed in range(60):
        rng = np.random.default_rng(seed)
        confounds = make_confounds(150, rng)
        z = ((confounds["age"] - 60) / 9).to_numpy()
        nuisance = z**2 + z * pd.factorize(confounds["site"])[0]
        y, predictions = nuisance + rng.exponential(size=(2, 150))
        scorer = REGRESSION.build_scorer(y, confounds, np.arange(150))
        p_values.append(scorer.estimate_deconfounded(build_outputs(predictions), is_frozen=True).p_value)
    assert np.mean(np.array(p_values) < 0.05) <= 0.1
    assert 0.35 < np.mean(p_values) < 0.65


def test_repeated_rows_do_not_narrow_the_regressions_interval():
    dataset = make_dataset(REGRESSION, 200)
    outputs = build_outputs(dataset.X[:, 0])
    once, thrice = (
        dataset[rows].build_scorer().estimate_deconfounded(outputs[rows])
        for rows in (np.arange(200), np.arange(600) % 200)
    )
    assert thrice.high - thrice.low > 0.9 * (once.high - once.low)


def test_a_target_that_the_site_determines_gets_no_number():
    confounds = make_confounds(90, np.random.default_rng(0))
    y = pd.factorize(confounds["site"])[0].astype(float)
    assert np.isnan(
        REGRESSION.build_scorer(y, confounds, np.arange(90)).estimate_deconfounded(build_outputs(y)).value
    )


def test_the_f_map_and_the_slope_map_have_the_p_values_of_scipy():
    dataset = make_dataset(NOMINAL, 90, effect=0.8)
    empty = dataset.confounds[[]]
    t = compute_t_statistic([dataset.X], dataset.regressors, empty)
    expected = stats.f_oneway(*(dataset.X[dataset.y == k] for k in range(3))).pvalue
    np.testing.assert_allclose(2 * stats.t.sf(np.abs(t), 87), expected, rtol=5e-3)
    model = LinearModel.build(dataset.regressors, empty)
    contrasts = draw_contrasts(model, dataset.regressors, empty, dataset.groups, 2000, 0)
    result = run_permutation_test(contrasts, [model.compute_unit_residuals(dataset.X)])
    np.testing.assert_allclose(model.convert_to_t(result.statistics), t, atol=1e-3)
    single = run_permutation_test(contrasts, [model.compute_unit_residuals(dataset.X[:, -1:])])
    assert single.p_values[0] == pytest.approx(expected[-1], abs=0.03)

    ages = dataset.confounds["age"].to_numpy()
    fits = [stats.linregress(ages, column) for column in dataset.X.T]
    np.testing.assert_allclose(
        compute_t_statistic([dataset.X], ages, empty), [fit.slope / fit.stderr for fit in fits], rtol=1e-5
    )


@pytest.mark.parametrize("task", [NOMINAL, ORDINAL, REGRESSION])
def test_no_output_depends_on_the_target_of_a_test_participant(task):
    dataset = make_dataset(task, 120)
    folds = np.arange(120) % 4
    y = dataset.y.copy()
    y[folds == 0] = np.roll(y[folds == 0], 1)
    options = make_options("svm", "ridge")
    first, second = (
        pool_predictions(options.models, run_fold(rows, folds, 0, options), 120, task=task).outputs[
            "selected"
        ]
        for rows in (dataset, Dataset.from_array(dataset.X, dataset.confounds, y=y, task=task))
    )
    assert np.isfinite(first[folds == 0]).all()
    np.testing.assert_array_equal(first, second)


@pytest.mark.parametrize("task", [NOMINAL, ORDINAL, REGRESSION])
@pytest.mark.parametrize("voxels", [None, pytest.param(VOXELS, marks=pytest.mark.slow)])
def test_every_model_finds_a_planted_effect_and_survives_saving(task, voxels, tmp_path):
    dataset = make_dataset(task, 300, 0.5 if voxels else 1.5, 1024 if voxels else 20)
    training, test = dataset[:180], dataset[180:]
    bundle = ModelBundle.fit(training, AnalysisConfig().training_options, voxels)
    write_model(tmp_path, {}, {"bundle": bundle})
    outputs = bundle.score(test)
    restored = read_model(tmp_path)["bundle"].score(test)
    scorer = test.build_scorer()
    # The same shift gives this AUC and this share of the variance.
    minimum = {"auc": 0.65, "r2": 0.07}[task.metric.key]
    for name in bundle.models:
        assert scorer.estimate_deconfounded(outputs[name], is_frozen=True).low > minimum, name
        np.testing.assert_array_equal(restored[name], outputs[name])


@pytest.mark.parametrize("voxels", [None, VOXELS])
def test_contributions_add_up_to_the_log_odds_of_the_predicted_class(voxels):
    dataset = make_dataset(NOMINAL, 90, feature_count=1024 if voxels else 20)
    name = "voxel-linear" if voxels else "svm"
    bundle = ModelBundle.fit(dataset, make_options(name, t_threshold=0), voxels)
    outputs = bundle.score(dataset)[name]
    rows = outputs.argmax(1) == 1
    loadings = NOMINAL.compute_loadings(outputs[rows])
    if voxels:
        terms = compute_region_contributions(bundle, dataset[rows], loadings, np.arange(1024) % 5, {name: 1})
    else:
        terms = compute_feature_contributions(bundle, dataset[rows], loadings)
    log_odds = np.log(outputs[rows]) @ [-0.5, 1, -0.5]
    assert np.ptp(log_odds) > 0.5
    assert np.ptp(terms[name].sum(1) - log_odds) < 1e-3


def test_a_new_site_with_higher_targets_keeps_them_after_calibration():
    rng = np.random.default_rng(0)
    confounds = make_confounds(700, rng)[["site"]]
    y = rng.normal(50, 10, 700) + 15 * (np.arange(700) >= 600)
    X = (
        rng.normal(size=(700, 20))
        + y[:, None] / 10
        + rng.normal(size=(3, 20))[np.arange(700) % 3] * (np.arange(700) < 600)[:, None]
    )
    bundle = ModelBundle.fit(
        Dataset.from_array(X[:600], confounds[:600], y=y[:600], task=REGRESSION), make_options("ridge")
    )
    new_site = Dataset.from_array(
        X[600:] + 1.5, confounds[600:].assign(site="new"), y=y[600:], task=REGRESSION
    )
    errors = [np.mean(bundle.score(new_site[30:])["ridge"][:, 0] - y[630:])]
    bundle.calibrate(new_site[:30])
    errors.append(np.mean(bundle.score(new_site[30:])["ridge"][:, 0] - y[630:]))
    assert errors[0] > 10
    assert abs(errors[1]) < 2.5


@pytest.mark.slow
def test_evaluate_tells_which_classes_differ():
    dataset = make_dataset(NOMINAL, 300, effect=0)
    X = dataset.X + 1.2 * np.outer(dataset.y == 2, np.arange(20) < 5)
    names = np.array(["CN", "FTD", "PD"])[dataset.y]
    result = evaluate(
        X,
        names,
        dataset.confounds,
        {"mine": LogisticRegression(), "ridge": "ridge"},
        task="multiclass",
        repeats=2,
    )
    pairs = result.pairs.query("model == 'selected'")
    assert result.verdict["models"]["selected"]["verdict"] == "signal"
    assert pairs.query("verdict == 'signal'")[["first", "second"]].to_numpy().tolist() == [
        ["CN", "PD"],
        ["FTD", "PD"],
    ]
    assert result.scores["auc_deconfounded"][0] == pytest.approx(pairs["auc_deconfounded"].mean())
    selected = result.predictions.query("model == 'selected'")
    np.testing.assert_allclose(selected.filter(like="probability").sum(axis=1), 1)
    assert (
        result.confusion["count"].tolist()
        == pd.crosstab(selected["label"], selected["predicted"]).stack().tolist()
    )


@pytest.mark.slow
@pytest.mark.parametrize(("effect", "verdict"), [(1, "signal"), (0, "confounded")])
def test_evaluate_tells_a_predictable_number_from_a_confounded_one(effect, verdict):
    dataset = make_dataset(REGRESSION, 300, effect)
    result = evaluate(
        dataset.X,
        dataset.y,
        dataset.confounds,
        {"mine": Ridge(), "ridge": "ridge"},
        task="regression",
        repeats=2,
    )
    scores = result.scores.set_index("model")
    assert result.verdict["models"]["selected"]["verdict"] == verdict
    assert scores["r2"]["confounds-only"] > 0.4
    assert (scores["mae"]["selected"] < 0.85 * scores["mae"]["confounds-only"]) == bool(effect)
    selected = result.predictions.query("model == 'selected'")
    assert (selected["prediction"] - selected["label"]).corr(selected["label"]) < -0.3
    assert abs(selected["gap"].corr(selected["label"])) < 0.15


@pytest.mark.parametrize(
    ("y", "options", "message"),
    [
        (np.arange(60) % 3, {}, "set task to 'multiclass' or 'regression'"),
        (np.arange(60) % 2, {"task": "multiclass"}, "3 to 10 classes; got 2"),
        (np.arange(60) % 2, {"task": "regression"}, "over 2 values"),
        (["a", "b", "c"] * 20, {"task": "regression"}, "must hold numbers"),
        (["a", "b", None] * 20, {"task": "multiclass"}, "20 missing values"),
        (["a", "b"] * 29 + ["c"] * 2, {"task": "multiclass"}, "2 in class c"),
        (np.arange(60), {"task": "regression", "estimators": {"m": LogisticRegression()}}, "not a regressor"),
        (np.arange(60), {"task": "regresion"}, "Did you mean 'regression'"),
    ],
)
def test_evaluate_names_the_cause_of_an_unsuitable_target(y, options, message):
    with pytest.raises(ValueError, match=message):
        evaluate(np.random.default_rng(0).normal(size=(60, 4)), y, **options)
