"""The normative model, against distributions whose true z-scores are known."""

import numpy as np
import pandas as pd
import pytest
from factories import make_confounds
from hypothesis import given
from hypothesis import strategies as st

from bids_cad.normative import shapes
from bids_cad.normative.model import NormativeModel, compute_cohort_deviations
from bids_cad.normative.regression import INTERCEPT_VARIANCE, SiteRidge
from bids_cad.persistence.normative import read_norms, write_norms

SITE_EFFECTS = {"s0": (0, 1), "s1": (0.5, 1.5), "s2": (-0.4, 0.7), "new": (2, 1.3)}


def draw_controls(row_count, seed, site=None, feature_count=12):
    """Return features, confounds and true z-scores. Odd columns are log-normal, as ventricles are."""
    rng = np.random.default_rng(seed)
    confounds = make_confounds(row_count, rng).assign(age=rng.uniform(20, 80, row_count))
    confounds = confounds.assign(site=site) if site else confounds
    z = rng.normal(size=(row_count, feature_count))
    offset, scale = np.array([SITE_EFFECTS[name] for name in confounds["site"]]).T
    age = (confounds["age"].to_numpy() - 50) / 30
    X = (age + age**2 + offset + 0.5 * (confounds["sex"] == "M").to_numpy())[:, None]
    X = X + (scale * np.exp(0.4 * age))[:, None] * z
    X[:, 1::2] = 9000 * np.exp(0.4 * X[:, 1::2])
    return X, confounds, z


@pytest.fixture(scope="module")
def model():
    return NormativeModel.fit(*draw_controls(900, 0)[:2])


def test_new_controls_get_their_true_z_scores_at_every_site_and_age(model):
    X, confounds, expected = draw_controls(6000, 1)
    z = model.compute_z_scores(X, confounds)
    assert np.sqrt(((z - expected) ** 2).mean(0)).max() < 0.22
    for grouping in (confounds["site"], pd.qcut(confounds["age"], 3, labels=False)):
        for tail in (z > 1.96, z < -1.96):
            assert pd.Series(tail.mean(1)).groupby(grouping).mean().between(0.017, 0.033).all()


def test_a_small_cohort_does_not_overstate_deviations():
    X, confounds, _ = draw_controls(3000, 1, feature_count=40)
    models = (NormativeModel.fit(*draw_controls(24, seed, feature_count=40)[:2]) for seed in range(2, 8))
    assert 0.03 < np.mean([np.abs(model.compute_z_scores(X, confounds)) > 1.96 for model in models]) < 0.08


def test_a_skew_that_changes_with_age_is_followed():
    rng = np.random.default_rng(0)
    confounds = pd.DataFrame({"age": rng.uniform(20, 80, 4000)})
    X = shapes.add_skew(rng.normal(size=(4000, 4)), (confounds[["age"]].to_numpy() - 50) / 100)
    z = NormativeModel.fit(X, confounds).compute_z_scores(X, confounds)
    for rows in (confounds["age"] < 35, confounds["age"] > 65):
        assert abs(pd.Series(X[rows].ravel()).skew()) > 0.25
        assert abs(pd.Series(z[rows].ravel()).skew()) < 0.12


def test_a_new_site_is_biased_until_its_controls_calibrate_it(model):
    X, confounds, expected = draw_controls(1000, 2, "new")
    assert model.compute_z_scores(X, confounds).mean() > 1
    calibrated = model.add_sites(model.estimate_site_terms(X[:40], confounds[:40]))
    z = calibrated.compute_z_scores(X[40:], confounds[40:])
    assert np.sqrt(((z - expected[40:]) ** 2).mean()) < 0.3
    assert "new" not in model.sites


def test_centiles_invert_z_scores_and_survive_saving(model, tmp_path):
    confounds = draw_controls(5, 3)[1]
    write_norms(tmp_path, model)
    levels = [-2.5, 0, 1]
    for level, X in zip(
        levels, read_norms(tmp_path).compute_centiles(levels, confounds, range(12)), strict=True
    ):
        np.testing.assert_allclose(model.compute_z_scores(X, confounds), level, atol=1e-8)


@pytest.mark.filterwarnings("error")
def test_units_missing_cells_constants_and_point_masses():
    X, confounds, expected = draw_controls(450, 4, feature_count=6)
    X[:, 0] = 7
    X[:, 1] = np.where(expected[:, 1] > 0, X[:, 1], 0)
    X[::3, 2] = np.nan
    X[:, 4] = np.nan
    z, rescaled = (NormativeModel.fit(v, confounds).compute_z_scores(v, confounds) for v in (X, X * 1e-9))
    np.testing.assert_allclose(z, rescaled, atol=1e-5)
    assert np.isnan(z[:, [0, 4]]).all()
    assert np.array_equal(np.isnan(z[:, 2]), np.isnan(X[:, 2]))
    assert z[X[:, 1] == 0, 1] == pytest.approx(-0.67, abs=0.1)
    assert z[X[:, 1] > 0, 1].min() > -0.2
    assert np.nanmax(np.abs(z[:, 2] - expected[:, 2])) < 1


def test_no_z_score_depends_on_a_case_or_on_the_participants_own_family():
    X, confounds, _ = draw_controls(50, 5, feature_count=4)
    is_control = np.arange(50) < 40
    groups = np.r_[np.arange(49), 0]
    arguments = confounds, is_control, groups, groups % 5
    before = compute_cohort_deviations(X, *arguments)[1]
    X[45] *= 3
    assert np.array_equal(
        np.delete(compute_cohort_deviations(X, *arguments)[1], 45, 0), np.delete(before, 45, 0)
    )
    X[0] *= 3
    after = compute_cohort_deviations(X, *arguments)[1]
    assert np.array_equal(after[[5, 49]], before[[5, 49]])
    assert not np.allclose(after[[1, 48]], before[[1, 48]])
    assert compute_cohort_deviations(X, confounds, np.arange(50) < 11, groups, groups % 5) is None


def test_a_site_of_two_controls_and_no_training_value_is_stored(tmp_path):
    X, confounds, _ = draw_controls(61, 6)
    confounds.loc[:1, "site"] = "tiny"
    write_norms(tmp_path, NormativeModel.fit(X, confounds))
    assert "tiny" not in (tmp_path / "norms.json").read_text()
    stored = np.concatenate(
        [array.ravel() for array in np.load(tmp_path / "arrays.npz").values() if array.dtype.kind == "f"]
    )
    assert not np.isin(X, stored).any()


@given(st.integers(0, 1000))
def test_site_ridge_matches_explicit_refits(seed):
    rng = np.random.default_rng(seed)
    design = np.column_stack([np.ones(20), rng.normal(size=(20, 2))])
    sites = np.arange(20) % 3
    targets = rng.normal(size=(20, 2))
    weights = rng.uniform(0.5, 2, (20, 2))
    fit = SiteRidge(design, sites, 0.5).fit(targets, weights)
    full = np.hstack([design, np.eye(3)[sites]])
    penalty = np.diag([1 / INTERCEPT_VARIANCE, *[2] * 5])
    for start, actual in ((0, fit.fitted), (1, fit.held_out)):
        weighted = full[start:].T * weights[start:, 1]
        coefficients = np.linalg.solve(weighted @ full[start:] + penalty, weighted @ targets[start:, 1])
        assert actual[0, 1] == pytest.approx(full[0] @ coefficients)
