"""`shrink` is fitted on the cases too, without losing the disease or misplacing a new site."""

import numpy as np
import pandas as pd
from factories import make_confounded_features, make_confounds, make_sham_labels

from bids_cad.config import AnalysisConfig
from bids_cad.evaluation.dataset import Dataset
from bids_cad.evaluation.preprocessing import Preprocessor
from bids_cad.harmonization.diagnosis import estimate_diagnosis_effect
from bids_cad.inference.bundle import ModelBundle


def make_cohort(row_count, effect, feature_count=30):
    """Return features of which the first three have `effect`, labels that follow the site, and confounds."""
    rng = np.random.default_rng(0)
    confounds = make_confounds(row_count, rng)
    labels = make_sham_labels(confounds, rng)
    features = make_confounded_features(confounds, rng, feature_count)
    features[labels, :3] += effect
    return features, labels, confounds


def test_a_real_effect_is_kept_and_a_chance_one_is_shrunk_to_zero():
    effect, shrunk_effect = estimate_diagnosis_effect(*make_cohort(400, 1, 200))
    np.testing.assert_allclose(shrunk_effect[:3], 1, atol=0.3)
    assert np.mean(shrunk_effect[3:] == 0) > 0.9
    assert np.all(effect != 0)


def test_a_diagnosis_that_the_site_determines_has_no_estimate():
    features, _, confounds = make_cohort(90, 0)
    assert estimate_diagnosis_effect(features, (confounds["site"] == "s0").to_numpy(), confounds) is None


def test_sites_with_more_cases_keep_their_disease():
    features, labels, confounds = make_cohort(3000, 2)
    preprocessor = Preprocessor("shrink")
    values = preprocessor.fit_transform(features, labels, confounds, np.ones(3000, bool))
    means = (
        pd.Series(values[:, 0] / preprocessor.inverse_scale_[0]).groupby([labels, confounds["site"]]).mean()
    )
    np.testing.assert_allclose(means[True] - means[False].mean(), 2, atol=0.2)
    assert np.ptp(means[False]) < 0.15


def test_a_new_sites_controls_are_calibrated_to_the_training_controls_not_to_both_classes():
    # The effect is weak enough for most of it to stay in the rows that the harmonizer is fitted on.
    features, labels, confounds = make_cohort(600, 0.1, 60)
    dataset = Dataset.from_array(features, confounds, y=labels)
    bundle = ModelBundle.fit(dataset, AnalysisConfig(models=("ridge",)).training_options)
    controls = dataset[~labels]
    new_site = Dataset.from_array(controls.X + 3, controls.confounds.assign(site="new"))
    bundle.calibrate(new_site)
    expected = bundle.score(controls)["ridge"].mean()
    mixed_mean = bundle.score(dataset)["ridge"].mean()
    assert abs(bundle.score(new_site)["ridge"].mean() - expected) < (mixed_mean - expected) / 4
