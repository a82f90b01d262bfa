"""The default network, and its closed-form readout."""

import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage, stats
from sklearn.linear_model import Ridge
from sklearn.metrics import roc_auc_score
from test_networks import generate_shapes, make_maps_with_effect

from bids_cad.classifiers import regional
from bids_cad.classifiers.readout import RECTIFIED_SD, T_EXPONENT, Readout
from bids_cad.classifiers.regional import RegionalCnn
from bids_cad.classifiers.voxels import VoxelLinear
from bids_cad.design_matrix import compute_balanced_weights
from bids_cad.disk_array import DiskArray


def fit_network(X, labels, brain_mask, feature_mask=None, weights=None, groups=None):
    feature_mask = np.ones(X.shape[1], bool) if feature_mask is None else feature_mask
    weights = np.ones(len(X)) if weights is None else weights
    return RegionalCnn(brain_mask, feature_mask, 0).fit(X, labels, weights, groups)


@given(st.integers(0, 10**6))
def test_the_readout_is_a_weighted_ridge_regression_on_its_scaled_features(seed):
    rng = np.random.default_rng(seed)
    labels = np.arange(30) < 11
    values = torch.from_numpy(rng.normal(size=(30, 40)) + labels[:, None] * rng.random(40)).float()
    weights = compute_balanced_weights(labels, rng.uniform(0.2, 1, 30))
    readout = Readout(torch.from_numpy(labels), torch.from_numpy(weights).float())
    units = [readout.build_linear_unit(values), readout.build_rectified_unit(values, torch.tensor(1.0))]
    gains = torch.tensor([1, 0.3])
    actual = sum(unit.compute_score(values) for unit in readout.fit_weights(units, [values] * 2, gains))
    design = np.hstack(
        [
            unit.compute_features(values) * unit.weight * gain**0.5
            for unit, gain in zip(units, gains, strict=True)
        ]
    )
    shares = weights / weights.sum()
    ridge = Ridge(shares @ (design**2).sum(1) / 30).fit(design, 2.0 * labels - 1, shares)
    expected = ridge.predict(design)
    np.testing.assert_allclose(actual, expected / np.sqrt(shares @ expected**2), atol=1e-3)


def test_a_linear_units_prior_is_a_power_of_the_t_statistic():
    labels = np.arange(400) < 200
    values = np.random.default_rng(0).normal(size=(400, 5)) + labels[:, None] * np.linspace(-1, 1, 5)
    unit = Readout(torch.from_numpy(labels), torch.ones(400)).build_linear_unit(torch.tensor(values).float())
    expected = np.abs(stats.ttest_ind(values[labels], values[~labels]).statistic)
    np.testing.assert_allclose(unit.weight ** (1 / T_EXPONENT), expected, rtol=0.01)


def test_the_rectified_standard_deviation_is_that_of_a_normal_variable():
    mean, mean_square = (stats.norm.expect(lambda z, power=power: (z - 1) ** power, lb=1) for power in (1, 2))
    assert pytest.approx(np.sqrt(mean_square - mean**2), abs=0.005) == RECTIFIED_SD


@pytest.mark.slow
def test_it_learns_and_its_map_peaks_at_the_effect():
    X, labels, brain_mask = make_maps_with_effect(80)
    model = fit_network(X[:40], labels[:40], brain_mask, np.indices(brain_mask.shape)[1].ravel() >= 5)
    assert roc_auc_score(labels[40:], model.decision_function(X[40:])) > 0.95
    assert not torch.equal(model.mixing_, torch.eye(len(model.mixing_)))
    grad_cam = model.compute_grad_cam(X[40:], labels[40:])
    peak = grad_cam.affine[:3] @ [*np.unravel_index(grad_cam.numpy().argmax(), grad_cam.grid.shape), 1]
    assert np.abs(peak - (27.5, 7.5, 7.5)).max() <= 4


@pytest.mark.slow
def test_it_beats_the_linear_model_when_each_case_has_one_of_eight_lesions():
    rng = np.random.default_rng(0)
    labels = np.arange(400) % 2 == 0
    maps = ndimage.gaussian_filter(rng.standard_normal((400, 1, 32, 32, 32), np.float32), (0, 0, 2, 2, 2))
    maps /= maps.std(0)
    for index, row in enumerate(np.flatnonzero(labels)):
        x, y, z = 4 + 16 * np.array(np.unravel_index(index % 8, (2, 2, 2)))
        maps[row, 0, x : x + 8, y : y + 8, z : z + 8] -= 3
    X = (maps - maps[:120].mean(0)).reshape(400, -1)
    t = np.abs(stats.ttest_ind(X[:120][labels[:120]], X[:120][~labels[:120]]).statistic)
    models = [VoxelLinear(t >= threshold).fit(X[:120], labels[:120], np.ones(120)) for threshold in (0, 2, 3)]
    models.append(fit_network(X[:120], labels[:120], np.ones(maps.shape[1:], bool)))
    *linear_aucs, auc = (roc_auc_score(labels[120:], model.decision_function(X[120:])) for model in models)
    assert auc > max(linear_aucs) + 0.05


@pytest.mark.slow
@settings(max_examples=15)
@given(generate_shapes(1, 12), st.integers(1, 2), st.sampled_from([0, 0.05, 1]), st.integers(2, 12))
def test_any_mask_and_cohort_give_finite_scores_that_survive_pickling(shape, map_count, density, row_count):
    X, labels, brain_mask = make_maps_with_effect(row_count, map_count, shape, np.s_[:1, :1, :1], -6)
    feature_mask = np.random.default_rng(0).random(X.shape[1]) < density
    feature_mask[0] = True
    X[:, 1:3] = 0
    model = fit_network(X, labels, brain_mask, feature_mask)
    scores = model.decision_function(X)
    assert scores[labels].mean() > scores[~labels].mean()
    assert np.isfinite(model.compute_grad_cam(X, labels).numpy()).all()
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).decision_function(X), scores)


def test_an_empty_mask_gives_every_row_a_score_of_zero():
    X, labels, brain_mask = make_maps_with_effect(8, shape=(4, 4, 4))
    model = pickle.loads(pickle.dumps(fit_network(X, labels, brain_mask, np.zeros(X.shape[1], bool))))
    assert model.decision_function(X).tolist() == [0] * 8


@pytest.mark.slow
def test_masked_voxels_rows_without_weight_and_the_storage_change_nothing(tmp_path):
    X, labels, brain_mask = make_maps_with_effect(40, shape=(9, 8, 7), region=np.s_[:3, :3, :3])
    feature_mask = X[0] > 0
    expected = fit_network(X[:36], labels[:36], brain_mask, feature_mask).decision_function(X)
    stored = DiskArray(tmp_path / "X", X.shape, np.int8, 2**-4)
    stored[:] = np.where(feature_mask, X, 5)
    model = fit_network(stored, labels, brain_mask, feature_mask, (np.arange(40) < 36).astype(float))
    np.testing.assert_array_equal(model.decision_function(X), expected)


def test_each_training_step_keeps_families_together_and_has_bounded_size():
    labels = np.arange(1000) % 3 == 0
    groups = np.arange(1000) // 5
    splits = list(RegionalCnn(None, None, 0)._iterate_splits(labels, groups))
    assert len(splits) == regional.EPOCH_COUNT * regional.FOLD_COUNT
    for train, test in splits:
        assert len(train) + len(test) == regional.MAX_EPOCH_ROWS
        assert set(groups[train]).isdisjoint(groups[test])
