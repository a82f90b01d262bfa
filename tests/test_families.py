"""Families from declared IDs, and from the similarity of the features."""

import logging

import numpy as np
import pandas as pd
import pytest
from factories import make_confounds
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse.csgraph import connected_components

from bids_cad.cohort import residuals, similarity
from bids_cad.cohort.families import assign_families
from bids_cad.cohort.similarity import find_similar_pairs, match_reference_rows


def assign_declared_families(**columns):
    declared = pd.DataFrame(columns, dtype=object)
    return assign_families(declared, declared[[]], declared[[]])


def generate_rescans(pair_count, correlation=0.95, noise="independent", feature_count=80, row_count=300):
    """Return correlated features with site and age effects. The last rows repeat the first `pair_count`."""
    rng = np.random.default_rng(0)
    loadings = rng.normal(size=(5, feature_count)) * 0.5

    def draw_rows(count):
        return rng.normal(size=(count, 5)) @ loadings + rng.normal(size=(count, feature_count))

    sources = np.r_[np.arange(row_count - pair_count), np.arange(pair_count)]
    confounds = make_confounds(row_count, rng).iloc[sources].reset_index(drop=True)
    values = draw_rows(row_count)[sources]
    errors = draw_rows(pair_count)
    if noise == "independent":
        errors = rng.normal(size=errors.shape) * values.std(0)
    values[row_count - pair_count :] *= correlation
    values[row_count - pair_count :] += np.sqrt(1 - correlation**2) * errors
    values += 3 * rng.normal(size=(row_count, feature_count))[pd.factorize(confounds["site"])[0]]
    values += np.outer(confounds["age"] / confounds["age"].std(), rng.normal(size=feature_count))
    expected = {(row, row_count - pair_count + row) for row in range(pair_count)}
    return pd.DataFrame(values), confounds, expected


def find_pairs(features, confounds):
    pairs = find_similar_pairs(features, confounds)
    return set(zip(pairs["first"], pairs["second"], strict=True))


@given(st.lists(st.tuples(*[st.none() | st.sampled_from("12345")] * 2), min_size=1, max_size=12))
def test_families_are_the_connected_components_of_all_columns(rows):
    mothers, fathers = zip(*rows, strict=True)
    names = assign_declared_families(mother=mothers, father=fathers)
    links = [[any(a and a == b for a, b in zip(row, other, strict=True)) for other in rows] for row in rows]
    components = pd.Series(connected_components(np.array(links, bool))[1])
    expected = components.where(components.duplicated(keep=False))
    assert pd.factorize(names)[0].tolist() == pd.factorize(expected)[0].tolist()


@pytest.mark.parametrize(
    "placeholder", ["0", "0.0", "-1", "-999", "9999", "none", "?", "Non-twin", "sporadic"]
)
def test_a_placeholder_is_not_a_family(placeholder):
    names = assign_declared_families(family=["F1", "F1", "F2", "F2", "F3"] + [placeholder] * 40)
    assert names.tolist() == ["F1", "F1", "F2", "F2"] + [None] * 41


@pytest.mark.parametrize(
    "family_ids",
    [["0"] * 3 + ["1", "1", "99", "99"], ["P17"] * 60 + ["P2"] * 2, list("ABCDE") * 30],
    ids=["numbered from zero", "one large pedigree", "large named families"],
)
def test_real_ids_are_not_placeholders(family_ids):
    assert assign_declared_families(family=family_ids).tolist() == family_ids


@pytest.mark.parametrize("noise", ["independent", "correlated"])
@pytest.mark.parametrize("feature_count", [40, 2000])
def test_rescans_are_found(noise, feature_count):
    features, confounds, expected = generate_rescans(45, noise=noise, feature_count=feature_count)
    actual = find_pairs(features, confounds)
    assert expected <= actual
    assert len(actual - expected) <= 1


def test_most_twins_are_found_without_a_column():
    features, confounds, expected = generate_rescans(100, 0.8, "correlated", row_count=200)
    actual = find_pairs(features, confounds)
    assert len(actual & expected) >= 95
    assert len(actual - expected) <= 2


def test_rescans_are_found_despite_missing_cells():
    features, confounds, expected = generate_rescans(45)
    features = features.mask(np.random.default_rng(0).random(features.shape) < 0.1)
    features.loc[confounds["site"] == "s0", :9] = np.nan
    features.loc[100:200, 6:] = np.nan
    features[["empty", "constant"]] = [np.nan, 1.0]
    assert find_pairs(features, confounds) == expected


@pytest.mark.parametrize(
    "perturbation", ["none", "zeros", "outliers", "unlisted scanner", "binary", "few features"]
)
def test_unrelated_participants_form_no_pairs(perturbation):
    features, confounds, _ = generate_rescans(0)
    if perturbation == "zeros":
        features += 100
        features.iloc[:4, 30:] = 0
    elif perturbation == "outliers":
        features.iloc[:3] -= 4
    elif perturbation == "unlisted scanner":
        features.iloc[:40] += 3 * np.random.default_rng(1).normal(size=80)
    elif perturbation == "binary":
        features = features.iloc[:, :12] > 0
    elif perturbation == "few features":
        features = features.iloc[:, :3]
    assert find_pairs(features, confounds) == set()


def test_the_block_size_does_not_change_the_pairs(monkeypatch):
    features, confounds, expected = generate_rescans(20, row_count=1200)
    assert find_pairs(features, confounds) == expected
    for module in (residuals, similarity):
        monkeypatch.setattr(module, "BLOCK_VALUES", 30_000)
    assert find_pairs(features, confounds) == expected


def test_a_rescan_joins_the_declared_family_of_its_original(caplog):
    features, confounds, _ = generate_rescans(2, row_count=100)
    declared = pd.DataFrame({"family": ["F1", None, "F1"] + [None] * 97}, np.arange(100) + 500)
    with caplog.at_level(logging.INFO, "bids_cad"):
        names = assign_families(declared, features, confounds)
    assert names.dropna().to_dict() == {500: "F1", 501: "similar-1", 502: "F1", 598: "F1", 599: "similar-1"}
    assert "2 participants in 1 families" in caplog.text
    assert "2 pairs" in caplog.text


def test_a_rescan_of_a_reference_row_is_recognized():
    features, confounds, _ = generate_rescans(3)
    matches = match_reference_rows(features[290:], confounds[290:], features[:290], confounds[:290])
    assert matches.tolist() == [-1] * 7 + [0, 1, 2]
