"""Imputed cells cannot be told from observed ones."""

import numpy as np
import pandas as pd
import pytest
from factories import make_confounded_features, make_confounds
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

from bids_cad.audit.predictability import predict_confounds
from bids_cad.classifiers.tables import Gbdt
from bids_cad.evaluation.baselines import QUALITY_ONLY, predict_baselines
from bids_cad.evaluation.preprocessing import Preprocessor
from bids_cad.harmonization import HARMONIZERS
from bids_cad.harmonization.imputation import COVARIANCE_SIZE, Imputer


def make_features(row_count, rng):
    """Return 24 correlated features (3 skewed, 3 discrete, 3 mostly zero, 15 normal), and the confounds."""
    confounds = make_confounds(row_count, rng)
    values = make_confounded_features(confounds, rng, 24) + rng.normal(size=(row_count, 1))
    values = (values - values.mean(0)) / values.std(0)
    values[:, :3] = np.exp(values[:, :3])
    values[:, 3:6] = values[:, 3:6].round()
    values[:, 6:9] = np.maximum(values[:, 6:9] - 0.7, 0)
    return values, confounds


def compute_null_auc(harmonization, is_block, seed):
    """Return the held-out AUC of trees, where the label only changes which cells are missing."""
    rng = np.random.default_rng(seed)
    values, confounds = make_features(2000, rng)
    labels = rng.random(2000) < 0.5
    is_missing = rng.random((2000, 1 if is_block else 12)) < 0.5 * labels[:, None]
    values[:, :12] = np.where(is_missing, np.nan, values[:, :12])
    preprocessor = Preprocessor(harmonization)
    training = preprocessor.fit_transform(values[:500], labels[:500], confounds[:500], np.ones(500, bool))
    model = Gbdt(3, 0).fit(training, labels[:500], np.ones(500))
    scores = model.decision_function(preprocessor.transform(values[500:], confounds[500:]))
    return roc_auc_score(labels[500:], scores)


@pytest.mark.parametrize("is_block", [False, True])
@pytest.mark.parametrize("harmonization", HARMONIZERS)
@pytest.mark.slow
def test_trees_do_not_gain_from_which_cells_are_missing(harmonization, is_block):
    aucs = [compute_null_auc(harmonization, is_block, seed) for seed in range(4)]
    assert np.mean(aucs) == pytest.approx(0.5, abs=0.03)


def test_draws_have_the_true_conditional_mean_and_spread():
    rng = np.random.default_rng(0)
    confounds = make_confounds(3000, rng)
    predictor = rng.normal(size=3000)
    expected_mean = 2 * predictor + (confounds["age"].to_numpy() - 60) / 10
    values = np.column_stack([predictor, expected_mean + rng.normal(0, 0.7, 3000)])
    is_missing = rng.random(3000) < 0.3
    values[is_missing, 1] = np.nan
    residuals = (Imputer.fit(values, confounds).transform(values, confounds)[:, 1] - expected_mean)[
        is_missing
    ]
    assert residuals.mean() == pytest.approx(0, abs=0.07)
    assert residuals.std() == pytest.approx(0.7, rel=0.1)


def test_draws_keep_discrete_levels_and_the_mass_at_zero():
    rng = np.random.default_rng(0)
    complete, confounds = make_features(2000, rng)
    is_missing = rng.random(complete.shape) < 0.3
    values = np.where(is_missing, np.nan, complete)
    imputed = Imputer.fit(values, confounds).transform(values, confounds)
    assert (imputed[:, 3:6] % 1 == 0).mean() > 0.995
    zeros = is_missing[:, 6:9]
    assert (imputed[:, 6:9][zeros] == 0).mean() == pytest.approx((complete[:, 6:9] == 0).mean(), abs=0.04)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(0, 1000), st.integers(4, 60), st.floats(0.01, 0.95))
def test_a_draw_is_finite_and_independent_of_the_batch_and_the_unit(seed, row_count, missing_rate):
    rng = np.random.default_rng(seed)
    values, confounds = make_features(row_count, rng)
    values[rng.random(values.shape) < missing_rate] = np.nan
    imputer = Imputer.fit(values, confounds)
    imputed = imputer.transform(values, confounds)
    assert np.isfinite(imputed).all()
    np.testing.assert_array_equal(imputed[~np.isnan(values)], values[~np.isnan(values)])
    np.testing.assert_allclose(imputer.transform(values[2:3], confounds[2:3]), imputed[2:3], atol=1e-9)
    rescaled = Imputer.fit(values / 1024, confounds).transform(values / 1024, confounds)
    np.testing.assert_allclose(rescaled * 1024, imputed, atol=1e-9)


def test_draws_at_a_calibrated_site_have_no_site_offset():
    rng = np.random.default_rng(0)
    confounds = make_confounds(1200, rng)
    values = rng.normal(size=(1200, 6))
    values[rng.random(1200) < 0.3, 0] = np.nan
    preprocessor = Preprocessor("glm")
    preprocessor.fit_transform(values[:600], np.arange(600) % 2 == 0, confounds[:600], np.ones(600, bool))
    new_values = values[600:] + 5
    new_confounds = confounds[600:].assign(site="new")
    preprocessor.harmonizer_.calibrate(new_values, new_confounds)
    imputed = preprocessor.transform(new_values, new_confounds)[np.isnan(new_values[:, 0]), 0]
    assert imputed.mean() == pytest.approx(0, abs=0.25)
    assert imputed.std() == pytest.approx(1, abs=0.2)


def test_a_wide_table_is_imputed_in_blocks_of_bounded_size():
    rng = np.random.default_rng(0)
    confounds = make_confounds(60, rng)
    values = rng.normal(np.arange(3000), 1, (60, 3000))
    values[rng.random(values.shape) < 0.05] = np.nan
    imputer = Imputer.fit(values, confounds)
    assert sum(block.precision.size for block in imputer.blocks) < 2 * COVARIANCE_SIZE
    assert (imputer.transform(values, confounds) - np.arange(3000))[np.isnan(values)].std() < 1.2


@pytest.mark.slow
def test_the_audit_does_not_predict_a_site_from_its_missing_cells():
    rng = np.random.default_rng(0)
    confounds = pd.DataFrame({"site": np.tile(["a", "b"], 500)})
    values = rng.normal(size=(1000, 8))
    values[::2][rng.random((500, 8)) < 0.5] = np.nan
    scores = predict_confounds(values, confounds, HARMONIZERS["shrink"]().fit, [0])
    assert max(score.value for score in scores) < 0.62


def test_the_quality_baseline_does_not_gain_from_missing_cells():
    rng = np.random.default_rng(0)
    labels = rng.random(2000) < 0.5
    quality = pd.DataFrame(np.exp(2 * rng.normal(size=(2000, 1)))).mask(
        labels[:, None] & (rng.random((2000, 1)) < 0.7)
    )
    scores = predict_baselines(labels, make_confounds(2000, rng), quality, np.arange(2000) % 2)
    assert roc_auc_score(labels, scores[QUALITY_ONLY]) == pytest.approx(0.5, abs=0.04)
