"""The models, and the rule that nothing learns from a test participant."""

import joblib
import numpy as np
import pandas as pd
import pytest
from factories import make_confounded_features, make_confounds, make_sham_labels
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit
from sklearn.metrics import roc_auc_score

from bids_cad import disk_array
from bids_cad.audit.predictability import probe_features, summarize_predictability
from bids_cad.classifiers.calibration import Calibration
from bids_cad.config import HARMONIZATIONS, IMAGE_MODELS, TABLE_MODELS, WEIGHTINGS, AnalysisConfig
from bids_cad.disk_array import DiskArray
from bids_cad.evaluation.baselines import predict_baselines
from bids_cad.evaluation.dataset import Dataset
from bids_cad.evaluation.folds import (
    pool_predictions,
    run_fold,
    train_fold,
)
from bids_cad.evaluation.preprocessing import Preprocessor, VoxelPreprocessor
from bids_cad.evaluation.score_audit import ScoreAudit
from bids_cad.evaluation.scoring import score_models
from bids_cad.evaluation.training import VoxelOptions, train_models
from bids_cad.splitting import OUTER_FOLDS, make_splitter
from bids_cad.tmask.statistic import compute_t_statistic

VOXELS = VoxelOptions(np.ones((2, 6, 7, 5), bool))
for_tables_and_images = pytest.mark.parametrize(
    "voxels", [pytest.param(None, id="tables"), pytest.param(VOXELS, id="images", marks=pytest.mark.slow)]
)


def make_options(*arguments, **keywords):
    return AnalysisConfig(*arguments, **keywords).training_options


def make_study(row_count, voxels=None, effect=0.0, seed=0):
    """Return a dataset and its outer folds."""
    rng = np.random.default_rng(seed)
    confounds = make_confounds(row_count, rng)
    labels = make_sham_labels(confounds, rng)
    features = make_confounded_features(confounds, rng, voxels.brain_mask.size if voxels else 30)
    features[labels, : features.shape[1] // 6] += effect
    return Dataset.from_array(features, confounds, y=labels), make_splitter("outer", seed).assign_folds(
        confounds, labels
    )


@pytest.mark.parametrize(
    ("harmonization", "voxels"),
    [*((name, None) for name in HARMONIZATIONS), pytest.param("shrink", VOXELS, marks=pytest.mark.slow)],
)
def test_nothing_that_a_fold_fits_depends_on_its_test_participants(harmonization, voxels):
    dataset, folds = make_study(50, voxels, effect=1)
    features = dataset.X
    features[::7, 0] = features[0, 1] = features[1, 0] if voxels else np.nan

    def hash_models_after_changing(rows):
        """Each digest covers all of a model's state: harmonization, scaling, mask, weights and choices."""
        changed_features = features.copy()
        changed_features[rows] = 3 * features[rows] + 50
        confounds = dataset.confounds.copy()
        confounds.loc[rows, ["site", "age", "sex"]] = "elsewhere", 99.0, "M"
        labels = dataset.y ^ np.isin(dataset.rows, rows)
        changed = Dataset.from_array(changed_features, confounds, y=labels)
        models, effective_n = train_fold(changed, folds, 0, make_options(harmonization), voxels)
        return {name: joblib.hash((model, effective_n)) for name, model in models.items()}

    original = hash_models_after_changing([])
    assert tuple(original) == (IMAGE_MODELS if voxels else TABLE_MODELS)
    assert hash_models_after_changing(np.flatnonzero(folds == 0)) == original
    # The digests do detect a change to one training participant.
    assert set(hash_models_after_changing(np.flatnonzero(folds == 1)[:1]).values()).isdisjoint(
        original.values()
    )


@for_tables_and_images
def test_a_score_does_not_depend_on_the_other_test_participants(voxels):
    dataset, folds = make_study(50, voxels, effect=1)
    test = dataset[folds == 0]
    models, _ = train_fold(dataset, folds, 0, make_options(), voxels)
    for model in models.values():
        assert model.predict(test[:1])[0] == pytest.approx(model.predict(test)[0], abs=1e-5)


@for_tables_and_images
def test_every_model_finds_a_planted_effect(voxels):
    dataset, folds = make_study(150, voxels, effect=1.2)
    results = run_fold(dataset, folds, 0, make_options(), voxels)
    assert tuple(result.model for result in results) == (IMAGE_MODELS if voxels else TABLE_MODELS)
    # The focal model is for correlated features, which test_ensemble.py gives it.
    for result in (result for result in results if result.model != "focal"):
        assert roc_auc_score(dataset.y[folds == 0], result.scores) > 0.85, result.model


@pytest.mark.slow
def test_a_sham_diagnosis_is_called_confounded_and_weighted_training_gains_less_from_it():
    dataset, folds = make_study(500)
    scores = {}
    for weighting in WEIGHTINGS:
        options = make_options("none", ("svm", "gbdt"), weighting=weighting)
        results = [
            result for fold in range(OUTER_FOLDS) for result in run_fold(dataset, folds, fold, options)
        ]
        outputs = pool_predictions(options.models, results, len(folds)).outputs
        scores[weighting] = score_models(dataset.build_scorer(), outputs).set_index("model")
    assert scores["classes"]["verdict"].to_dict() == dict.fromkeys(["selected", "svm", "gbdt"], "confounded")
    assert "signal" not in set(scores["overlap"]["verdict"])
    assert (scores["overlap"]["auc"] < scores["classes"]["auc"] - 0.1).all()


def test_training_tolerates_an_inner_fold_that_holds_all_the_cases_with_nonzero_weight():
    rng = np.random.default_rng(0)
    # Each mixed site's one case follows two at a site of cases, so all are assigned to the same inner fold.
    sites = [name for index in range(6) for name in (f"{index}a", f"{index}a", *[f"{index}b"] * 20)]
    labels = np.tile(np.arange(22) < 3, 6)
    dataset = Dataset.from_array(rng.normal(size=(132, 5)), pd.DataFrame({"site": sites}), y=labels)
    model = train_models(dataset, make_options(models=("svm",)))["svm"]
    assert np.isfinite(model.predict(dataset)).all()


def test_a_repeated_control_does_not_change_the_harmonization():
    dataset, _ = make_study(60)
    repeated = dataset[np.r_[:60, :60]]
    options = make_options(models=("svm",))
    expected, actual = (
        train_models(rows, options)["svm"].preprocessor.harmonizer_ for rows in (dataset, repeated)
    )
    np.testing.assert_array_equal(
        actual.transform(dataset.X, dataset.confounds), expected.transform(dataset.X, dataset.confounds)
    )


def test_the_baselines_see_the_confounds_and_the_quality():
    dataset, folds = make_study(500)
    quality = pd.DataFrame({"noise": 2 * dataset.y + np.random.default_rng(1).normal(size=500)})
    probabilities = predict_baselines(dataset.y, dataset.confounds, quality, folds)
    aucs = {name: roc_auc_score(dataset.y, values) for name, values in probabilities.items()}
    assert 0.7 < aucs["confounds-only"] < 0.85 < aucs["quality-only"]


def test_voxels_on_disk_and_in_chunks_are_harmonized_as_they_would_be_at_once(tmp_path, monkeypatch):
    dataset, _ = make_study(40, VOXELS)
    confounds = dataset.confounds
    stored = DiskArray(tmp_path / "voxels", dataset.X.shape)
    stored[:] = dataset.X
    monkeypatch.setattr(disk_array, "CHUNK_COLUMN_COUNT", 100)
    preprocessor = VoxelPreprocessor("glm-mad")
    on_disk = Dataset.from_array(stored, confounds, y=dataset.y)
    preprocessed = preprocessor.fit_transform(on_disk, tmp_path / "preprocessed", "cpu")
    expected = Preprocessor("glm-mad", 5).fit_transform(dataset.X, dataset.y, confounds, dataset.is_reference)
    assert len(preprocessor.list_chunks()) == 8
    np.testing.assert_allclose(preprocessor.transform(dataset.X, confounds), expected, atol=1e-3)
    np.testing.assert_allclose(preprocessed[:], expected, atol=0.033)
    np.testing.assert_allclose(
        preprocessor.t_statistics_, compute_t_statistic([expected], dataset.y, confounds), atol=1e-3
    )


@pytest.mark.slow
@pytest.mark.parametrize(("harmonization", "is_predictable"), [("none", True), ("glm", False)])
def test_the_cnns_last_features_predict_the_site_unless_it_is_harmonized(harmonization, is_predictable):
    dataset, folds = make_study(240, VOXELS, effect=1)
    options = make_options(harmonization, ("cnn",), t_threshold=0)
    (result,) = run_fold(dataset, folds, 0, options, VOXELS, explains=True)
    scores = summarize_predictability(result.explanation.confound_scores)
    site = scores.set_index(["confound", "learner"]).loc["site", "linear"]
    assert (site["mean"] > site["chance"] + 0.15) == is_predictable
    assert site["floor"] < site["chance"] + 0.15


def test_the_probe_does_not_mistake_the_diagnosis_for_a_confound():
    rng = np.random.default_rng(0)
    labels = rng.random(400) < 0.5
    confounds = pd.DataFrame({"age": 4 * labels + rng.normal(size=400)})
    features = 9.0 * labels[:, None] + rng.normal(size=(400, 3))
    scores = summarize_predictability(probe_features(features, confounds, labels, np.arange(400) < 100, [0]))
    assert len(scores) == 2
    assert (scores["mean"] > 0.9).all()


def test_an_empty_mask_gives_every_participant_one_half():
    dataset, folds = make_study(40, VOXELS)
    results = run_fold(dataset, folds, 0, make_options(t_threshold=50), VOXELS)
    assert [
        (result.feature_count, set(expit(result.calibrator.transform(result.scores)))) for result in results
    ] == [(0, {0.5})] * 2


@given(st.integers(10, 200), st.integers(1, 15), st.integers(0, 10**6))
def test_folds_spread_each_class_and_each_site_evenly(row_count, site_count, seed):
    rng = np.random.default_rng(seed)
    confounds = make_confounds(row_count, rng, site_count)
    labels = rng.random(row_count) < 0.3
    folds = make_splitter("outer", seed).assign_folds(confounds, labels)
    for strata in ([labels], [labels, confounds["site"]]):
        assert np.ptp(pd.crosstab(strata, folds).to_numpy(), axis=1).max() <= 1


def test_calibration_recovers_the_true_log_odds_and_never_reverses_the_order():
    rng = np.random.default_rng(0)
    labels = rng.random(20_000) < 0.2
    scores = 5 + 1.5 * labels + rng.normal(size=20_000)
    calibration = Calibration.fit(scores, labels, np.ones(20_000))
    assert (calibration.midpoint, calibration.slope) == pytest.approx((5.75, 1.5), abs=0.05)
    assert Calibration.fit(-scores, labels, np.ones(20_000)).slope > 0


def test_the_confounds_alone_score_at_chance_once_they_are_balanced():
    aucs = []
    for seed in range(20):
        dataset, folds = make_study(80, seed=seed)
        baselines = predict_baselines(dataset.y, dataset.confounds, pd.DataFrame(), folds)
        scores = ScoreAudit(dataset, make_options()).score_outputs(baselines)
        aucs.append(scores.loc[0, ["auc", "auc_deconfounded"]].to_numpy(float))
    ordinary, deconfounded = np.mean(aucs, 0)
    assert ordinary > 0.65
    assert deconfounded == pytest.approx(0.5, abs=0.015)
