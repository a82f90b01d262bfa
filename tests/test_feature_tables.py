"""features_harmonized.tsv and feature_effects.tsv, against least squares."""

import numpy as np
import pandas as pd
import pytest
from scipy.stats import ttest_ind

from bids_cad.analysis.feature_tables import harmonize_features
from bids_cad.harmonization import HARMONIZERS
from bids_cad.univariate.effects import compute_feature_effects


def make_cohort(site_offset, missing_rate):
    """Return features, labels and confounds. Three quarters of the cases are at site a."""
    rng = np.random.default_rng(1)
    labels = np.arange(200) < 100
    is_site_a = np.where(labels, np.arange(200) % 4 > 0, np.arange(200) % 4 == 0)
    confounds = pd.DataFrame({"site": np.where(is_site_a, "a", "b"), "age": rng.normal(70, 8, 200)})
    values = rng.normal(4000, 400, (200, 30)) + site_offset * is_site_a[:, None]
    values -= 30 * confounds[["age"]].to_numpy()
    values[labels, 0] -= 470
    values[rng.random(values.shape) < missing_rate] = np.nan
    return pd.DataFrame(values), labels, confounds


def fit_coefficients(values, *predictors):
    rows = values.notna()
    return np.linalg.lstsq(np.column_stack([*predictors, np.ones(len(values))])[rows], values[rows])[0]


@pytest.mark.parametrize(("site_offset", "missing_rate"), [(0, 0), (600, 0), (600, 0.1)])
@pytest.mark.parametrize("harmonization", [name for name in HARMONIZERS if name != "none"])
def test_site_is_removed_and_diagnosis_and_age_are_kept(harmonization, site_offset, missing_rate):
    features, labels, confounds = make_cohort(site_offset, missing_rate)
    harmonized, sidecar = harmonize_features(features, labels, confounds, harmonization)
    predictors = labels, confounds["age"], confounds["site"] == "a"
    expected = fit_coefficients(features[0], *predictors)[:2]
    assert fit_coefficients(harmonized[0], *predictors[:2])[:2] == pytest.approx(expected, rel=0.05)
    assert abs(fit_coefficients(harmonized[0], *predictors)[2]) < 30
    assert harmonized.isna().equals(features.isna())
    assert sidecar["Model"] == "feature ~ site + diagnosis + age"


def test_features_are_unchanged_without_a_site_or_a_harmonization():
    features, labels, confounds = make_cohort(600, 0.1)
    assert harmonize_features(features, labels, confounds, "none")[0].equals(features)
    assert harmonize_features(features, labels, confounds[["age"]], "shrink")[0].equals(features)


def test_the_sidecar_says_when_site_determines_the_diagnosis():
    features, labels, confounds = make_cohort(600, 0)
    assert harmonize_features(features, labels, confounds, "shrink")[1]["DiagnosisIsEstimable"]
    confounds["site"] = np.where(labels, "a", "b")
    assert not harmonize_features(features, labels, confounds, "shrink")[1]["DiagnosisIsEstimable"]


def test_a_t_statistic_uses_the_observed_cells_only():
    features, labels, confounds = make_cohort(0, 0.3)
    effects = compute_feature_effects(features, labels, confounds[[]]).sort_index()
    expected = ttest_ind(features[labels], features[~labels], nan_policy="omit").statistic
    np.testing.assert_allclose(effects["t"], expected, rtol=1e-5)
