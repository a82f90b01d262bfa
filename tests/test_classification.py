"""The measures of decisions and of calibration, against SciPy, scikit-learn and known truth."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit, logit
from scipy.stats import binomtest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import brier_score_loss

from bids_cad.audit import classification, recalibration
from bids_cad.audit.classification import Proportion


def draw_probabilities(row_count, seed, intercept=0, slope=1):
    rng = np.random.default_rng(seed)
    log_odds = rng.normal(0, 1.5, row_count)
    return rng.random(row_count) < expit(intercept + slope * log_odds), expit(log_odds)


@given(st.integers(0, 40), st.integers(1, 40))
def test_wilson_interval_matches_scipy_and_counts_identical_twins_once(true_count, false_count):
    outcomes = np.arange(true_count + false_count) < true_count
    expected = binomtest(true_count, len(outcomes)).proportion_ci(method="wilson")
    for copies in (1, 2):
        groups = np.repeat(np.arange(len(outcomes)), copies)
        actual = Proportion.from_outcomes(outcomes[groups], groups).compute_wilson_interval()
        assert actual[1:] == pytest.approx(tuple(expected), abs=1e-9)


def test_predictive_values_follow_bayes_rule():
    sensitivity = Proportion(0.9, 100)
    specificity = Proportion(0.8, 100)
    ppv = classification.compute_predictive_value(sensitivity, specificity, 0.1)
    assert ppv.value == pytest.approx(9 / 27)
    # The logit interval of Mercaldo et al. has the variance 0.1 / 90 + 0.8 / 20.
    assert ppv[1:] == pytest.approx(expit(logit(1 / 3) + np.array([-1.96, 1.96]) * 0.2028), abs=0.012)
    assert classification.compute_predictive_value(specificity, sensitivity, 0.9).value == pytest.approx(
        72 / 73
    )
    assert np.isnan(classification.compute_predictive_value(Proportion(0, 9), Proportion(1, 9), 0.5).value)


def test_brier_score_and_calibration_match_scikit_learn():
    labels, probabilities = draw_probabilities(500, 0, -0.5, 0.6)
    brier = classification.compute_brier_score(labels, probabilities, None)
    assert brier.value == pytest.approx(brier_score_loss(labels, probabilities))
    intercept, slope = recalibration.compute_calibration_line(labels, probabilities, None)
    reference = LogisticRegression(alpha=0, tol=1e-9).fit(logit(probabilities)[:, None], labels)
    assert slope.value == pytest.approx(reference.coef_[0, 0], abs=1e-4)
    studies = (draw_probabilities(500, seed, -0.5, 0.6) for seed in range(200))
    slopes = [recalibration.compute_calibration_line(*study, None)[1] for study in studies]
    assert 0.91 < np.mean([slope.low < 0.6 < slope.high for slope in slopes]) < 0.99
    assert expit(logit(probabilities) + intercept.value).mean() == pytest.approx(labels.mean())
    assert np.isnan(recalibration.compute_calibration_line(probabilities > 0.5, probabilities, None)[1].value)


def test_net_benefit_weighs_false_positives_by_the_odds_of_the_threshold():
    labels = np.array([1, 1, 0, 0, 0, 0], bool)
    probabilities = np.array([0.9, 0.1, 0.6, 0.3, 0.1, 0.1])
    benefits = classification.compute_net_benefit(labels, probabilities, 1 / 3, np.array([0.2, 0.5]))
    assert benefits == pytest.approx([1 / 6 - 2 / 6 / 4, 0])


@pytest.mark.parametrize("slope", [1, 0.5])
def test_a_probabilitys_range_covers_the_true_share_of_cases(slope):
    ranges = []
    for seed in range(150):
        fit = recalibration.fit_recalibration(*draw_probabilities(150, seed, 0, slope), np.ones(150), None)
        ranges.append(recalibration.compute_probability_range(0.8, fit))
    _, low, high = np.transpose(ranges)
    truth = expit(slope * logit(0.8))
    assert ((low <= truth) & (truth <= high)).mean() > 0.92
    assert (high - low).mean() < 0.3
