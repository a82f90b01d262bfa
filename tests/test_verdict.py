"""The p value, the interval and the verdict: each holds its level, and none contradicts another."""

import math

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import ndtr, ndtri

from bids_cad.audit import deconfounded_auc
from bids_cad.audit.auc import Auc, compute_ordinary_auc
from bids_cad.audit.interval import compute_limits
from bids_cad.audit.verdict import determine_verdict
from bids_cad.reports.pages import format_interval, format_p_value


def draw_scores(row_count, true_auc, rng):
    labels = np.arange(row_count) % 2 == 0
    return labels, rng.normal(size=row_count) + labels * math.sqrt(2) * ndtri(true_auc)


@pytest.mark.parametrize("truth", [-5, -1, 0, 0.01, 0.3, 1, 1.9, 2.5, 6])
def test_the_interval_covers_any_true_value_in_95_percent(truth):
    estimates = truth + ndtri((np.arange(4000) + 0.5) / 4000)
    low, high = np.array(list(map(compute_limits, estimates))).T
    assert np.mean((low <= truth) & (truth <= high)) == pytest.approx(0.95, abs=0.0015)


@given(st.integers(20, 600), st.floats(0.3, 0.9), st.integers(0, 10**6), st.booleans())
def test_the_verdict_the_p_value_and_the_printed_interval_agree(row_count, true_auc, seed, is_frozen):
    labels, scores = draw_scores(row_count, true_auc, np.random.default_rng(seed))
    auc = compute_ordinary_auc(labels, scores, is_frozen=is_frozen)
    verdict = determine_verdict(auc, auc, row_count)
    low, high = map(float, format_interval({"auc_low": auc.low, "auc_high": auc.high}, "auc").split(" to "))
    assert (verdict.verdict == "signal") == (float(format_p_value(auc.p_value)[2:]) < 0.05) == (low > 0.5)
    assert auc.low <= auc.value <= auc.high
    assert verdict.verdict != "no-signal" or high < 0.6
    if verdict.verdict == "inconclusive":
        assert verdict.participants_needed > row_count
        assert f"About {verdict.participants_needed:,} participants" in verdict.reason


def test_no_limit_or_p_value_is_rounded_to_its_threshold():
    assert format_interval({"auc_low": 0.5004, "auc_high": 0.598}, "auc") == "0.5004 to 0.598"
    assert list(map(format_p_value, [0.0496, 0.2, 0.004, 1e-9])) == [
        "= 0.0496",
        "= 0.20",
        "= 0.004",
        "< 0.001",
    ]


@pytest.mark.parametrize(
    ("ordinary", "deconfounded", "margin", "size", "expected"),
    [
        (0.85, 0.80, 0.1, 25, "signal"),
        (0.80, 0.52, 0.1, 100, "confounded"),
        (0.80, 0.52, 0.1, 40, "inconclusive"),
        (0.53, 0.51, 0.1, 100, "inconclusive"),
        (0.53, 0.51, 0.08, 400, "no-signal"),
        (0.30, 0.30, 0.2, 40, "inconclusive"),
        (0.62, 0.59, 0.1, 100, "inconclusive"),
    ],
)
def test_the_verdict_follows_from_both_aucs(ordinary, deconfounded, margin, size, expected):
    aucs = (
        Auc(value, value - margin, value + margin, size, null_standard_error=margin / 2)
        for value in (ordinary, deconfounded)
    )
    assert determine_verdict(*aucs, size).verdict == expected


@pytest.mark.parametrize("is_frozen", [False, True])
def test_the_stated_number_of_participants_settles_the_verdict_and_half_of_it_does_not(is_frozen):
    rng = np.random.default_rng(0)

    def draw_verdict(row_count):
        # Halfway between chance and 0.6 is the hardest truth to settle.
        auc = compute_ordinary_auc(*draw_scores(row_count, 0.55, rng), is_frozen=is_frozen)
        return determine_verdict(auc, auc, row_count)

    needed_count = next(filter(None, (draw_verdict(100).participants_needed for _ in range(10))))
    settled, halved = (
        np.mean([draw_verdict(count).verdict == "inconclusive" for _ in range(100)])
        for count in (needed_count, needed_count // 2)
    )
    assert settled <= 0.02
    assert halved >= 0.2


def test_a_frozen_models_interval_covers_its_true_auc_and_is_no_wider_than_that_needs():
    rng = np.random.default_rng(0)
    aucs = [compute_ordinary_auc(*draw_scores(200, 0.6, rng), is_frozen=True) for _ in range(1000)]
    assert 0.93 < np.mean([auc.low <= 0.6 <= auc.high for auc in aucs]) < 0.97


def test_only_a_cross_validated_score_has_its_variance_doubled():
    labels, scores = draw_scores(200, 0.6, np.random.default_rng(1))
    confounds = pd.DataFrame(index=range(200))
    frozen = deconfounded_auc(labels, scores, confounds, is_frozen=True)
    assert deconfounded_auc(labels, scores, confounds).p_value == pytest.approx(
        ndtr(ndtri(frozen.p_value) / math.sqrt(2))
    )
