import pickle
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from factories import make_confounded_features, make_confounds
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import median_abs_deviation
from sklearn.base import clone

from bids_cad.errors import BadDataError
from bids_cad.harmonization import HARMONIZERS, ComBat, ComBatGam, CovBat, Glm, GlmMad, Shrink

for_each_harmonizer = pytest.mark.parametrize("harmonizer_class", HARMONIZERS.values())
for_each_adjusting_harmonizer = pytest.mark.parametrize(
    "harmonizer_class", [Glm, GlmMad, ComBat, ComBatGam, CovBat, Shrink]
)


def make_data(row_count=120, seed=0, sites=3):
    rng = np.random.default_rng(seed)
    confounds = make_confounds(row_count, rng, sites)
    return make_confounded_features(confounds, rng), confounds


def test_glm_leaves_the_least_squares_residuals_and_the_mean():
    x, confounds = make_data()
    design = pd.get_dummies(confounds).to_numpy(float)
    residuals = x - design @ np.linalg.lstsq(design, x)[0]
    np.testing.assert_allclose(Glm().fit_transform(x, confounds), residuals + x.mean(0), atol=1e-9)


@for_each_adjusting_harmonizer
def test_memory_does_not_grow_with_the_square_of_the_row_count(harmonizer_class):
    x, confounds = make_data(3000)
    tracemalloc.start()
    harmonizer_class().fit_transform(x, confounds)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < len(x) ** 2


def test_glm_mad_gives_all_sites_one_median_and_one_mad():
    x, confounds = make_data()
    x[confounds["site"] == "s1"] *= 3
    sites = pd.DataFrame(GlmMad().fit_transform(x, confounds)).groupby(confounds["site"])
    assert np.ptp(sites.median(), axis=0).max() < 1e-9
    assert np.ptp(sites.agg(median_abs_deviation), axis=0).max() < 1e-9


@for_each_adjusting_harmonizer
def test_site_and_age_effects_are_removed_from_new_rows_and_disease_is_kept(harmonizer_class):
    x, confounds = make_data(1800)
    is_case = np.arange(len(x)) >= 1200
    x[is_case] += 1
    adjusted = harmonizer_class().fit(x[:600], confounds[:600]).transform(x, confounds)
    new = adjusted[600:1200]
    table = confounds[600:1200]
    assert pd.DataFrame(new).groupby(table["site"].to_numpy()).mean().std().mean() < 0.15
    assert np.abs(pd.DataFrame(new).corrwith(table["age"].reset_index(drop=True))).mean() < 0.07
    assert adjusted[is_case].mean() - new.mean() == pytest.approx(1, abs=0.06)


def test_shrink_does_not_add_confound_effects_to_noise():
    rng = np.random.default_rng(0)
    confounds = make_confounds(60, rng, sites=10)
    noise = rng.normal(size=(60, 200))

    def compute_induced_sd(harmonizer_class):
        return (harmonizer_class().fit_transform(noise, confounds) - noise).std()

    assert compute_induced_sd(Shrink) < 0.05
    assert compute_induced_sd(Glm) > 0.4


def test_shrink_does_not_add_site_effects_to_correlated_noise():
    rng = np.random.default_rng(0)
    confounds = make_confounds(160, rng, sites=20)
    noise = rng.normal(size=(160, 120)) + rng.normal(size=(160, 4)) @ rng.normal(size=(4, 120))
    assert (Shrink().fit_transform(noise, confounds) - noise).std() < 0.05 * noise.std()


def test_shrink_removes_a_curve_in_age_and_a_real_difference_in_spread():
    rng = np.random.default_rng(0)
    confounds = make_confounds(900, rng)
    noisy = (confounds["site"] == "s2").to_numpy()
    curve = ((confounds["age"].to_numpy()[:, None] - 60) / 10) ** 2
    x = curve + rng.normal(size=(900, 20)) * np.where(noisy, 2, 1)[:, None]
    adjusted = Shrink().fit_transform(x, confounds)
    assert abs(np.corrcoef(adjusted.mean(1), curve[:, 0])[0, 1]) < 0.15
    assert adjusted[noisy].std() / adjusted[~noisy].std() == pytest.approx(1, abs=0.05)


@for_each_harmonizer
def test_a_row_is_transformed_the_same_alone_even_from_a_new_site(harmonizer_class):
    x, confounds = make_data()
    fitted = harmonizer_class().fit(x[:90], confounds[:90])
    confounds.loc[100, ["site", "sex"]] = "new", "other"
    batch_result = fitted.transform(x, confounds)
    assert np.isfinite(batch_result).all()
    for row in (0, 95, 100):
        np.testing.assert_allclose(fitted.transform(x[[row]], confounds.iloc[[row]])[0], batch_result[row])


@for_each_harmonizer
def test_results_do_not_depend_on_the_unit_or_on_a_constant_feature(harmonizer_class):
    x, confounds = make_data()
    units = np.geomspace(1e-9, 1e6, x.shape[1])
    scaled = harmonizer_class().fit_transform(np.c_[x * units, np.full(len(x), 0.1)], confounds)
    np.testing.assert_allclose(
        scaled[:, :-1] / units, harmonizer_class().fit_transform(x, confounds), rtol=1e-6
    )
    assert (scaled[:, -1] == 0.1).all()


@for_each_harmonizer
@pytest.mark.filterwarnings("error")
@given(
    row_count=st.integers(1, 25), sites=st.integers(1, 12), is_float32=st.booleans(), seed=st.integers(0, 999)
)
def test_tiny_and_degenerate_fits_give_finite_results(harmonizer_class, row_count, sites, is_float32, seed):
    x, confounds = make_data(40, seed, sites)
    x[confounds["site"] == "s0", 0] = 7
    x[seed % 3 :: 3, 1] = x[:20, 2] = np.nan
    x = x.astype(np.float32 if is_float32 else float)
    fitted = harmonizer_class().fit(x[:row_count], confounds[:row_count])
    adjusted = fitted.transform(x, confounds)
    assert adjusted.dtype == x.dtype
    assert np.isfinite(adjusted).all()
    assert np.isfinite(fitted.calibrate(x[30:], confounds[30:]).transform(x, confounds)).all()


@for_each_harmonizer
def test_inputs_are_kept_and_a_data_frame_comes_back_as_one(harmonizer_class):
    x, confounds = make_data()
    frame = pd.DataFrame(x.copy(), index=np.arange(len(x)) + 5).add_prefix("region")
    adjusted = harmonizer_class().fit_transform(frame, confounds)
    np.testing.assert_array_equal(frame, x)
    assert adjusted.index.equals(frame.index)
    assert adjusted.columns.equals(frame.columns)


def test_missing_confounds_are_named():
    x, confounds = make_data()
    with pytest.raises(BadDataError, match=r"lack.*age"):
        Shrink().fit(x, confounds).transform(x, confounds.drop(columns="age"))
    confounds.loc[3, "age"] = np.nan
    with pytest.raises(BadDataError, match="'age' has missing"):
        Shrink().fit(x, confounds)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("unadjusted", {}),
        ("adjusted", {}),
        ("adjusted_batchref", {"reference_site": 1}),
        ("adjusted_meanonly", {"mean_only": True}),
        ("adjusted_noeb", {"empirical_bayes": False}),
    ],
)
def test_combat_matches_the_reference_in_r(real_data, name, options):
    x, expected = (
        pd.read_csv(real_data / f"tables/combat/testdata{end}.csv").T
        for end in ("", f"_combat_parametric_{name}_r")
    )
    confounds = pd.DataFrame(
        {"site": [1] * 5 + [2] * 5} | ({} if name == "unadjusted" else {"g": list("12" * 5)})
    )
    combat = clone(ComBat(keep_covariates=True, **options))
    np.testing.assert_allclose(combat.fit_transform(x, confounds), expected, atol=1e-9)


def make_nonlinear_data():
    x, confounds = make_data(150)
    age = (confounds["age"].to_numpy()[:, None] - 60) / 10
    return x[:, :6] + np.linspace(0, 2, 6) * np.sin(2 * age), confounds


def test_combat_gam_matches_neuroharmonize_where_a_straight_line_does_not():
    """The file is what neuroHarmonize 2.5.2 gives for these data, with smooth_terms=["age"]."""
    x, confounds = make_nonlinear_data()
    expected = np.loadtxt(Path(__file__).parent / "data/neuroharmonize.tsv")
    gam, line = (
        harmonizer_class(keep_covariates=True).fit_transform(x, confounds)
        for harmonizer_class in (ComBatGam, ComBat)
    )
    assert (gam - expected).std() < 0.04 < 0.08 < (line - expected).std()


def test_covbat_removes_a_difference_in_covariance_that_combat_leaves():
    rng = np.random.default_rng(0)
    confounds = make_confounds(2000, rng, sites=2)
    first = (confounds["site"] == "s0").to_numpy()
    x = rng.normal(size=(2000, 10)) + first[:, None] * rng.normal(size=(2000, 1))

    def compute_correlation_gap(harmonizer_class):
        adjusted = harmonizer_class().fit(x[:1000], confounds[:1000]).transform(x, confounds)[1000:]
        return np.abs(np.corrcoef(adjusted[::2].T) - np.corrcoef(adjusted[1::2].T)).mean()

    assert compute_correlation_gap(CovBat) < 0.1 < 0.4 < compute_correlation_gap(ComBat)


def test_shrink_uses_what_the_sites_and_features_share():
    """Twenty small sites differ along one pattern. ComBat shrinks each cell alone."""
    rng = np.random.default_rng(0)
    confounds = make_confounds(200, rng, sites=20)[["site"]]
    truth = rng.normal(size=(200, 80))
    x = truth + np.tile(rng.normal(size=(20, 1)) * rng.normal(size=80), (10, 1))
    errors = {
        harmonizer_class: (harmonizer_class().fit_transform(x, confounds) - truth).std(0).mean()
        for harmonizer_class in (Shrink, ComBat)
    }
    assert errors[Shrink] < 0.6 * errors[ComBat]


def test_shrink_does_not_write_the_confounds_into_a_feature_that_is_mostly_zero():
    x, confounds = make_data()
    x[:, 0] = np.maximum(x[:, 0] - np.quantile(x[:, 0], 0.8), 0)
    fitted = Shrink().fit(x[:90], confounds[:90])
    confounds.loc[110:, "site"] = "new"
    np.testing.assert_allclose(
        fitted.calibrate(x, confounds).transform(x, confounds)[:, 0], x[:, 0], atol=1e-12
    )


@for_each_adjusting_harmonizer
def test_a_new_site_is_flagged_until_its_controls_calibrate_it_and_no_other_changes(harmonizer_class):
    x, confounds = make_data(1200, sites=4)
    is_new = (confounds["site"] == "s1").to_numpy()
    is_first = np.arange(1200) < 600
    fitted = harmonizer_class().fit(x[~is_new], confounds[~is_new])
    assert (fitted.unseen(confounds) == is_new).all()
    before = fitted.transform(x, confounds)
    after = fitted.calibrate(x[is_first], confounds[is_first]).transform(x, confounds)
    assert not fitted.unseen(confounds).any()
    np.testing.assert_array_equal(after[~is_new], before[~is_new])
    gaps = [(values[is_new & ~is_first].mean(0) - fitted.mean_).std() for values in (after, before)]
    assert gaps[0] < 0.2 < 0.7 < gaps[1]


@for_each_adjusting_harmonizer
def test_with_one_site_only_the_covariates_are_removed(harmonizer_class):
    x, confounds = make_data(400, sites=1)
    adjusted = harmonizer_class().fit_transform(x, confounds)
    assert np.abs(pd.DataFrame(adjusted).corrwith(confounds["age"])).max() < 0.05
    np.testing.assert_allclose(adjusted, harmonizer_class().fit_transform(x, confounds.drop(columns="site")))


@for_each_harmonizer
def test_missing_cells_are_left_out_of_the_fit_and_are_returned_as_the_mean(harmonizer_class):
    x, confounds = make_data(600)
    gaps = x.copy()
    gaps[:200, 0] = np.nan
    adjusted = harmonizer_class().fit_transform(gaps, confounds)
    assert adjusted[:200, 0] == pytest.approx(x[200:, 0].mean())
    expected = harmonizer_class().fit_transform(x[200:], confounds[200:])[:, 0]
    assert (adjusted[200:, 0] - expected).std() < (0.1 if harmonizer_class is CovBat else 0.02)


@for_each_harmonizer
def test_a_harmonizer_survives_cloning_and_pickling(harmonizer_class):
    x, confounds = make_data()
    fitted = harmonizer_class().fit(x, confounds)
    expected = fitted.transform(x, confounds)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(fitted)).transform(x, confounds), expected)
    np.testing.assert_array_equal(clone(fitted).fit_transform(x, confounds), expected)


@pytest.mark.parametrize("method_name", ["fit", "fit_transform", "transform", "calibrate"])
@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda x, confounds: (None, confounds), "^X must"),
        (lambda x, confounds: ({"a": 1}, confounds), "^X must"),
        (lambda x, confounds: (x[:, 0], confounds), "^X must"),
        (lambda x, confounds: (np.full(x.shape, "text"), confounds), "^X must"),
        (lambda x, confounds: (x * np.inf, confounds), "^X must"),
        (lambda x, confounds: (x, None), "confounds must be a pandas DataFrame"),
        (lambda x, confounds: (x, confounds["site"]), "confounds must be a pandas DataFrame"),
        (lambda x, confounds: (x, confounds[1:]), "confounds has 119 rows"),
        (lambda x, confounds: (x, confounds[["site", "age", "sex", "age"]]), "confounds has more than one"),
        (lambda x, confounds: (x, confounds.assign(site=None)), "confounds, 'site' has missing"),
    ],
)
def test_invalid_arguments_are_named(method_name, corrupt, message):
    x, confounds = make_data()
    with pytest.raises(ValueError, match=message):
        getattr(Glm().fit(x, confounds), method_name)(*corrupt(x, confounds))


def test_arguments_that_differ_from_the_fit_are_named():
    x, confounds = make_data()
    fitted = Glm().fit(x, confounds)
    with pytest.raises(ValueError, match="X has 29 features"):
        fitted.transform(x[:, 1:], confounds)
    with pytest.raises(ValueError, match="confounds, 'age' must be numeric"):
        fitted.transform(x, confounds.assign(age="old"))
    with pytest.raises(ValueError, match=r"confounds lacks.*site"):
        fitted.unseen(confounds[["age", "sex"]])
    with pytest.raises(ValueError, match="confounds must be a pandas DataFrame"):
        fitted.unseen(["s0"])
    with pytest.raises(ValueError, match="not fitted"):
        Glm().transform(x, confounds)


@pytest.mark.parametrize("name", ["keep_covariates", "empirical_bayes", "mean_only", "reference_site"])
def test_invalid_combat_options_are_named(name):
    with pytest.raises(ValueError, match=f"{name} must be"):
        ComBat(**{name: "no"}).fit(*make_data())
