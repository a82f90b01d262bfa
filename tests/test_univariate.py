"""Effect sizes and permutation tests, against SciPy, nilearn and simulated nulls."""

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from factories import make_confounded_features, make_confounds, make_sham_labels
from hypothesis import given
from hypothesis import strategies as st
from nilearn.mass_univariate import permuted_ols
from scipy import stats

from bids_cad.analysis import voxel_maps
from bids_cad.analysis.voxel_statistics import VoxelStatistics, list_clusters, write_voxel_statistics
from bids_cad.derivatives.group import AnalysisFiles
from bids_cad.derivatives.writing import read_tsv
from bids_cad.reports.regions import match_regions
from bids_cad.univariate.effects import compute_feature_effects
from bids_cad.univariate.linear_model import LinearModel
from bids_cad.univariate.permutation import PermutationResult, draw_contrasts


def make_study(seed, row_count=90):
    rng = np.random.default_rng(seed)
    confounds = make_confounds(row_count, rng)
    return (
        pd.DataFrame(make_confounded_features(confounds, rng, 20)),
        make_sham_labels(confounds, rng),
        confounds,
    )


def test_without_confounds_it_is_the_two_sample_test():
    features, labels, confounds = make_study(0)
    features[0] += 2 * labels
    effects = compute_feature_effects(features, labels, confounds[[]]).sort_index()
    expected = stats.ttest_ind(features[labels], features[~labels])
    scale = np.sqrt(1 / labels.sum() + 1 / (~labels).sum())
    np.testing.assert_allclose(effects["p"], expected.pvalue)
    np.testing.assert_allclose(effects["df"], expected.df)
    np.testing.assert_allclose(effects["d"], expected.statistic * scale)
    np.testing.assert_allclose(effects["p_fdr"], stats.false_discovery_control(expected.pvalue))
    for column, tail in (("d_low", 0.025), ("d_high", 0.975)):
        exact_tails = stats.nct.sf(expected.statistic, expected.df, effects[column] / scale)
        np.testing.assert_allclose(exact_tails, tail, atol=0.003)


def test_t_and_corrected_p_match_nilearn():
    features, labels, confounds = make_study(1, 150)
    features += np.outer(labels, np.linspace(0, 0.7, 20))
    effects = compute_feature_effects(features, labels, confounds).sort_index()
    basis = LinearModel.build(labels, confounds).nuisance_basis
    reference = permuted_ols(labels[:, None] * 1.0, features.to_numpy(), basis, False, 2000, random_state=0)
    np.testing.assert_allclose(effects["t"], reference["t"][0], rtol=1e-6)
    np.testing.assert_allclose(effects["p_fwe"], 10 ** -reference["logp_max_t"][0], atol=0.05)
    assert 0 < (effects["p_fwe"] < 0.05).sum() < 20


@pytest.mark.slow
def test_shams_in_families_with_missing_cells_keep_their_error_rates():
    rates = {True: [], False: []}
    for seed in range(100):
        features, labels, confounds = make_study(seed, 40)
        rng = np.random.default_rng(seed)
        groups = np.repeat(np.arange(40), rng.integers(1, 4, 40))
        features = features.iloc[groups] + 0.3 * rng.normal(size=(len(groups), 20))
        features.iloc[::4, :5] = np.nan
        for knows_families, results in rates.items():
            arguments = labels[groups], confounds.iloc[groups], groups if knows_families else None
            effects = compute_feature_effects(features, *arguments, seed, 200)
            results.append([(effects["p"] < 0.05).mean(), (effects["p_fwe"] < 0.05).any()])
    assert (np.mean(rates[True], 0) < [0.07, 0.1]).all()
    assert (np.mean(rates[False], 0) > [0.15, 0.5]).all()


def test_matched_relatives_are_permuted_within_their_families():
    rng = np.random.default_rng(0)
    groups = np.repeat(np.arange(30), 2)
    labels = np.arange(60) % 2 == 0
    features = pd.DataFrame(3 * rng.normal(size=(30, 5))[groups] + 0.5 * rng.normal(size=(60, 5)))
    features[0] += labels
    effects = compute_feature_effects(features, labels, pd.DataFrame(index=range(60)), groups)
    assert effects["name"][effects["p_fwe"] < 0.05].tolist() == [0]


@given(st.lists(st.integers(1, 3), min_size=8, max_size=30), st.integers(0, 100))
def test_permutations_keep_families_whole_and_within_their_site(sizes, seed):
    rng = np.random.default_rng(seed)
    groups = rng.permutation(np.repeat(np.arange(len(sizes)), sizes))
    confounds = pd.DataFrame({"site": (groups % 2).astype(str)})
    # Without a nuisance basis, the magnitude of a permuted contrast identifies the family that it came from.
    model = LinearModel(np.zeros((len(groups), 0)), groups + 1.0)
    model.__dict__["compute_unit_residuals"] = lambda values: values
    sources = np.abs(draw_contrasts(model, groups < 4, confounds, groups, 20, seed)[:, 0]).astype(int) - 1
    assert np.array_equal(sources[0], groups)
    assert (np.sort(sources, 1) == np.sort(groups)).all()
    assert (sources % 2 == groups % 2).all()
    assert (pd.DataFrame(sources.T).groupby(groups).nunique() == 1).all(axis=None)


@pytest.mark.filterwarnings("error")
def test_what_cannot_be_tested_has_no_p_value():
    features, labels, confounds = make_study(2)
    features[0] = 0.1
    features[1] = np.nan
    effects = compute_feature_effects(features, labels, confounds).sort_index()
    assert effects["p_fwe"].isna().tolist() == [True, True, *[False] * 18]
    assert (
        compute_feature_effects(features, confounds["site"].eq("s0").to_numpy(), confounds)["p"].isna().all()
    )


def test_the_threshold_separates_the_significant_statistics():
    result = PermutationResult(np.arange(0.5, 200), np.arange(1.0, 201))
    assert np.array_equal(result.p_values < 0.05, result.statistics > result.threshold)


def test_clusters_have_their_size_peak_and_regions():
    t_map = np.zeros((10, 10, 10))
    t_map[:4, :2, :2] = -6
    t_map[3, 1, 1] = -9
    t_map[4, 0, 0] = 7
    t_map[8, 8, 8] = 3
    atlas = np.zeros(t_map.shape, int)
    atlas[3:] = 1
    affine = np.diag([2.0, 2, 2, 1])
    affine[0, 3] = -10
    clusters = list_clusters(t_map, np.where(np.abs(t_map) > 5, 0.01, 0.3), affine, atlas, ["a", "b"])
    assert clusters.to_numpy().tolist() == [
        ["less", 128, -9, 0.01, -4, 2, 2, "b", "a 75%; b 25%"],
        ["more", 8, 7, 0.01, -2, 0, 0, "b", "b 100%"],
    ]


@pytest.mark.slow
def test_significant_voxels_are_written_to_their_map_and_named_by_the_atlas(tmp_path):
    atlas, names = voxel_maps.load_map_atlas()
    is_region = atlas == names.index("Left-Putamen")
    is_significant = np.stack([np.zeros_like(is_region), is_region])[voxel_maps.build_voxel_mask()]
    files = AnalysisFiles(tmp_path, "main")
    write_voxel_statistics(
        VoxelStatistics(-7.0 * is_significant, np.where(is_significant, 0.01, 1), 5, 50), files
    )
    largest = read_tsv(files["clusters"]).iloc[0]
    assert largest[["map", "direction", "regions"]].tolist() == ["logjacobian", "less", "Left-Putamen 100%"]
    assert largest["x"] < 0
    np.testing.assert_allclose(nib.load(files["logp_log_jacobian"]).get_fdata(), 2 * is_region)
    assert not nib.load(files["logp_modulated"]).get_fdata().any()


@pytest.mark.parametrize("pattern", ["lh_{}_thickness", "L_{}_thickavg", "Left-{}_thickness"])
def test_other_programs_names_find_the_regions_of_their_side(pattern):
    regions = ["rostralmiddlefrontal", "inferiortemporal", "insula", "cuneus", "lingual", "fusiform", "other"]
    volumes = [f"Right-{name}" for name in ("Accumbens-area", "Inf-Lat-Vent", "Thalamus-Proper", "Putamen")]
    matches = match_regions([*map(pattern.format, regions), *volumes, "rh_insula_volume", "3rd-Ventricle"])
    assert list(matches["thickness"]) == list(map(pattern.format, regions[:-1]))
    assert list(matches["thickness"].values())[:2] == [[52], [54]]
    assert [matches["volume"][name] for name in volumes[:2]] == [[4], [5]]
    assert len(matches["volume"]["3rd-Ventricle"]) == 2
