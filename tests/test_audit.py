import math

import numpy as np
import pandas as pd
import pytest
from factories import make_binary_scorer, make_confounded_features, make_confounds, make_sham_labels
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from bids_cad.audit import Auc, breakdown, deconfounded_auc
from bids_cad.audit.association import compute_associations, summarize_exclusions
from bids_cad.audit.auc import compute_auc_influence, compute_ordinary_auc
from bids_cad.audit.class_scorers import BinaryScorer
from bids_cad.audit.discordance import compute_discordant_auc
from bids_cad.audit.learners import fit_and_predict
from bids_cad.audit.predictability import (
    REPEATS,
    TEST,
    is_predictable,
    predict_confounds,
    split_audit_sets,
    summarize_predictability,
)
from bids_cad.audit.propensity import compute_overlap_weights, fit_logistic
from bids_cad.audit.terms import PENALTY
from bids_cad.audit.verdict import determine_verdict
from bids_cad.errors import BadDataError
from bids_cad.harmonization import GlmMad, Unadjusted
from bids_cad.splitting import make_splitter


def make_sham_cohort(n, seed):
    rng = np.random.default_rng(seed)
    confounds = make_confounds(n, rng)
    return confounds, make_sham_labels(confounds, rng), rng


@given(st.integers(0, 10**6))
def test_the_weighted_auc_matches_scikit_learn_with_ties(seed):
    rng = np.random.default_rng(seed)
    labels, scores, weights = rng.permutation(30) < 12, rng.integers(0, 6, 30), rng.random(30)
    expected = roc_auc_score(labels, scores, sample_weight=weights)
    assert compute_auc_influence(labels, scores, weights).value == pytest.approx(expected)


@pytest.mark.slow
def test_a_score_made_of_confounds_falls_to_chance_and_is_rarely_a_signal():
    ordinary = []
    results = []
    for seed in range(60):
        confounds, labels, rng = make_sham_cohort(300, seed)
        scores = confounds["age"] / 10 - (confounds["site"] == "s0") + rng.normal(0, 0.7, 300)
        ordinary.append(roc_auc_score(labels, scores))
        results.append(deconfounded_auc(labels, scores, confounds))
    assert np.mean(ordinary) > 0.7
    assert np.mean([result.value for result in results]) == pytest.approx(0.5, abs=0.015)
    assert sum(result.low > 0.5 for result in results) <= 2


@pytest.mark.parametrize(
    "formula",
    [
        "age * sex",
        "site * age",
        "site * sex",
        "(age**2 - 1) * sex",
        "site * age * sex",
        "2.0 * (abs(age - 0.5) < 0.4)",
    ],
)
@pytest.mark.slow
def test_a_score_that_knows_an_interaction_of_the_confounds_is_no_signal(formula):
    ordinary = []
    results = []
    for seed in range(10):
        confounds, _, rng = make_sham_cohort(600, seed)
        age, sex, site = (confounds["age"] - 60) / 9, confounds["sex"] == "F", confounds["site"] == "s0"
        terms = {"age": age.to_numpy(), "sex": 2.0 * sex.to_numpy() - 1, "site": 2.0 * site.to_numpy() - 1}
        risk = eval(formula, terms)
        labels = rng.logistic(size=600) < 1.5 * risk
        ordinary.append(roc_auc_score(labels, risk))
        results.append(deconfounded_auc(labels, risk, confounds))
    assert np.mean(ordinary) > 0.65
    assert min(result.p_value for result in results) > 0.025


def test_terms_that_are_selected_by_chance_do_not_shrink_a_small_sample():
    sizes = []
    for seed in range(30):
        confounds, _, rng = make_sham_cohort(40, seed)
        confounds["eTIV"] = rng.normal(size=40)
        sizes.append(2 * compute_overlap_weights(np.arange(40) % 2 == 0, confounds).sum())
    assert np.mean(sizes) > 24


def test_a_real_effect_keeps_its_theoretical_auc():
    confounds, labels, rng = make_sham_cohort(3000, 0)
    result = deconfounded_auc(labels, labels + rng.normal(size=3000), confounds)
    assert result.low < 0.5 * (1 + math.erf(0.5)) < result.high < result.low + 0.08


def test_the_weights_balance_every_confound():
    confounds, labels, _ = make_sham_cohort(600, 1)
    table = compute_associations(labels, confounds, compute_overlap_weights(labels, confounds)).set_index(
        "confound"
    )
    assert (table["p"] < 0.001).to_dict() == {"site": True, "age": True, "sex": False}
    assert table["difference_weighted"].abs().max() < 0.01


def test_without_confounds_it_is_the_ordinary_auc():
    _, labels, rng = make_sham_cohort(100, 0)
    scores = rng.normal(size=100)
    result = deconfounded_auc(labels, scores, pd.DataFrame(index=range(100)))
    assert result.value == pytest.approx(roc_auc_score(labels, scores))


@pytest.mark.parametrize("split", ["site", "age"])
def test_groups_that_do_not_overlap_get_no_number(split):
    confounds, _, rng = make_sham_cohort(150, 0)
    labels = confounds["site"] == "s0" if split == "site" else confounds["age"] > 60
    result = deconfounded_auc(labels, labels + rng.normal(size=150), confounds)
    assert math.isnan(result.value)
    assert determine_verdict(Auc(0.9, 0.8, 1, 150), result, 150)[0] == "inconclusive"


def test_perfect_separation_still_has_an_interval():
    labels = np.arange(40) < 20
    assert 0.8 < compute_ordinary_auc(labels, labels.astype(float)).low < 0.97


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("labels", value) for value in ([1, 2, 1], [1, 1, 1], None, [[0], [1], [1]], [0, 1, pd.NA])),
        *(("labels", value) for value in (["0", "1", "1"], [0, 1, [1]])),
        *(("scores", value) for value in ([0, 1, np.nan], [0, 1], ["a", "b", "c"], {"a": 1}, np.eye(3))),
        *(("confounds", value) for value in (None, np.ones((3, 1)), pd.DataFrame({"age": [1, 2]}))),
        ("confounds", pd.DataFrame({"age": [1, 2, np.nan]})),
        *(("groups", value) for value in ("abc", [1, 2], [1, 2, [3]])),
    ],
)
def test_invalid_arguments_are_named(name, value):
    arguments = {"labels": [0, 1, 1], "scores": [0, 1, 2], "confounds": pd.DataFrame({"age": [1, 2, 3]})}
    with pytest.raises(BadDataError, match=name):
        deconfounded_auc(**arguments | {name: value})


@pytest.mark.parametrize("confound", ["age", "site"])
def test_only_a_model_that_uses_a_confound_has_a_low_discordant_auc(confound):
    confounds, labels, rng = make_sham_cohort(600, 0)
    confounded_scores = confounds["age"] if confound == "age" else confounds["site"] != "s0"
    assert compute_discordant_auc(labels, confounded_scores.to_numpy(float), confounds[confound])["auc"] < 0.1
    assert (
        compute_discordant_auc(labels, 2 * labels + rng.normal(size=600), confounds[confound])["auc"] > 0.85
    )


def test_held_out_groups_are_whole_sites_and_leave_enough_to_train_on():
    confounds = make_confounds(120, np.random.default_rng(0), sites=12)
    labels = np.arange(120) < 60
    splitter = make_splitter("sites")
    groups = pd.Series(splitter.assign_folds(confounds, labels))
    assert (groups.groupby(confounds["site"]).nunique() == 1).all()
    assert sorted(groups.value_counts()) == [20, 20, 20, 30, 30]
    has_all_cases = (confounds["site"] == "s3").to_numpy()
    assert ((splitter.assign_folds(confounds, has_all_cases) == -1) >= has_all_cases).all()
    assert set(splitter.assign_folds(confounds[["age"]], labels)) == {-1}


def test_exclusions_that_fall_on_one_class_are_noticed():
    checked = pd.DataFrame(
        {"site": ["a", "b"] * 30, "label": [1] * 20 + [0] * 40, "failed": np.arange(60) < 8}
    )
    table, p = summarize_exclusions(checked)
    assert table[["people", "failed"]].to_numpy().tolist() == [[20, 0], [10, 4]] * 2
    assert p["label"] < 0.001 < 0.5 < p["site"]


def test_only_the_nonlinear_learners_find_a_curve_and_a_spread():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(800, 4))
    curve = (x[:, 0] ** 2 - 1) / 2**0.5
    is_extreme = np.abs(x[:, 0]) > 0.7
    fuv = {}
    accuracy = {}
    for kind in ("linear", "nonlinear"):
        fuv[kind] = np.mean((fit_and_predict(kind, x[:400], curve[:400], x[400:], rng) - curve[400:]) ** 2)
        accuracy[kind] = np.mean(
            fit_and_predict(kind, x[:400], is_extreme[:400], x[400:], rng) == is_extreme[400:]
        )
    assert fuv["nonlinear"] < 0.6 * fuv["linear"]
    assert accuracy["linear"] < 0.65 < 0.9 < accuracy["nonlinear"]


def compute_predictability(features, confounds, adjust, seed):
    repeats = [predict_confounds(features, confounds, adjust, [seed, repeat]) for repeat in range(REPEATS)]
    return summarize_predictability(score for scores in repeats for score in scores)


@pytest.mark.slow
def test_predictability_finds_real_confounds_and_its_baseline_is_at_chance():
    confounds, _, rng = make_sham_cohort(150, 0)
    table = compute_predictability(
        make_confounded_features(confounds, rng, 12), confounds, Unadjusted().fit, 0
    )
    assert set(table["confound"][is_predictable(table)]) == {"site", "age"}
    np.testing.assert_allclose(table["floor"], table["chance"], atol=0.2)


@pytest.mark.slow
def test_the_permutation_baseline_shows_the_site_effect_that_an_adjustment_creates():
    confounds, _, rng = make_sham_cohort(60, 0)
    table = compute_predictability(rng.normal(size=(60, 60)), confounds[["site"]], GlmMad().fit, 0)
    assert (table["floor"] > table["chance"] + 0.25).all()


def test_the_targets_effect_is_removed_without_reading_the_test_set():
    confounds, _, rng = make_sham_cohort(150, 0)
    target = rng.normal(size=150)
    features = rng.normal(size=(150, 6)) + 3 * target[:, None]
    is_test = split_audit_sets(confounds, np.random.default_rng([0]), np.arange(150)) == TEST
    inputs = []

    def record_input(x, table):
        inputs.append(x)
        return Unadjusted().fit(x, table)

    for values in (features, features + 50 * (is_test * target)[:, None]):
        predict_confounds(values, confounds, record_input, [0], has_baseline=False, target=target)
    np.testing.assert_array_equal(*inputs)
    assert inputs[0].std(0).max() < 1.3


def test_the_inflation_is_attributed_to_the_confound_that_caused_it_and_adds_up():
    rng = np.random.default_rng(0)
    confounds = make_confounds(1500, rng).assign(age=rng.normal(size=1500))
    labels = (
        rng.random(1500) < 1 / (1 + np.exp(-confounds["age"] - 1.0 * (confounds["sex"] == "M"))).to_numpy()
    )
    scores = confounds["age"].to_numpy() + rng.normal(size=1500)
    for table in (confounds, confounds.assign(a=rng.normal(size=1500), b=rng.normal(size=1500))):
        contributions = breakdown.compute_attribution(BinaryScorer(labels, table, np.arange(1500)), scores)
        difference = roc_auc_score(labels, scores) - deconfounded_auc(labels, scores, table).value
        assert sum(contributions.values()) == pytest.approx(difference)
        assert contributions.pop("age") > 0.12
        assert max(map(abs, contributions.values())) < 0.02


def test_the_paired_interval_is_the_bootstraps_and_narrower_than_an_unpaired_one():
    rng = np.random.default_rng(0)
    labels = np.arange(600) < 250
    first = labels + rng.normal(size=600)
    second = first - 0.4 * labels + 0.5 * rng.normal(size=600)
    row = breakdown.compare_models(
        make_binary_scorer(labels, np.full(600, 0.5)), {"a": first, "b": second}
    ).iloc[0]
    draws = rng.integers(0, 600, (300, 600))
    differences = [roc_auc_score(labels[i], first[i]) - roc_auc_score(labels[i], second[i]) for i in draws]
    assert row["difference"] == pytest.approx(roc_auc_score(labels, first) - roc_auc_score(labels, second))
    assert (row["high"] - row["difference"]) / (1.96 * 2**0.5) == pytest.approx(np.std(differences), rel=0.15)


def test_subgroups_show_where_a_model_fails():
    rng = np.random.default_rng(0)
    confounds = make_confounds(600, rng)
    labels = rng.random(600) < 0.5
    scores = np.where(confounds["site"] == "s1", rng.random(600), labels)
    table = breakdown.score_subgroups(
        make_binary_scorer(labels, np.full(600, 0.5), confounds), scores
    ).set_index("level")
    assert table.loc["s0", ["auc", "sensitivity", "specificity"]].tolist() == pytest.approx([1, 1, 1])
    assert table.loc["s1", "auc_low"] < 0.5 < table.loc["s1", "auc_high"]
    assert (table["cases"] + table["controls"]).groupby(table["confound"]).sum().tolist() == [600] * 3


@pytest.mark.parametrize("noise_sd", [0, 3])
def test_the_propensity_fit_equals_scikit_learns_even_if_the_classes_are_separable(noise_sd):
    rng = np.random.default_rng(0)
    columns = rng.normal(size=(60, 30))
    labels = columns[:, 0] + rng.normal(0, noise_sd, 60) > 0.3
    reference = LogisticRegression(alpha=PENALTY, solver="newton-cholesky", tol=1e-10).fit(columns, labels)
    expected = np.r_[reference.intercept_, reference.coef_[0]]
    np.testing.assert_allclose(fit_logistic(columns, labels), expected, atol=1e-5)
