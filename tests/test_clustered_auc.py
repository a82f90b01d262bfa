import dataclasses

import numpy as np
import pandas as pd
import pytest
from factories import make_binary_scorer, make_confounds
from sklearn.metrics import roc_auc_score

from bids_cad.audit import breakdown, deconfounded_auc
from bids_cad.audit.auc import compute_ordinary_auc
from bids_cad.audit.interval import Z_TWO_SIDED
from bids_cad.audit.propensity import compute_effective_size, compute_overlap_weights
from bids_cad.audit.scorer import CROSS_VALIDATION_FACTOR
from bids_cad.errors import BadDataError
from bids_cad.evaluation.scoring import score_held_out, score_models


def test_duplicated_rows_add_no_information_to_any_interval():
    rng = np.random.default_rng(0)
    labels = np.arange(120) % 2 == 0
    scores = pd.DataFrame({name: labels + rng.normal(size=120) for name in "ab"})
    confounds = pd.DataFrame({"site": rng.choice(["x", "y"], 120)})
    weights = rng.uniform(0.3, 0.7, 120)

    def compute_tables(rows):
        scorer = make_binary_scorer(labels[rows], weights[rows], confounds.iloc[rows], rows)
        outputs = {name: values.to_numpy()[rows] for name, values in scores.items()}
        tables = [
            score_models(scorer, outputs).drop(columns="n"),
            score_held_out(scorer, outputs).drop(columns="n"),
            breakdown.compare_models(scorer, outputs),
        ]
        subgroups = breakdown.score_subgroups(scorer, outputs["a"])
        return [*tables, subgroups.filter(like="auc")]

    for actual, expected in zip(*map(compute_tables, [np.arange(360) % 120, np.arange(120)]), strict=True):
        pd.testing.assert_frame_equal(actual, expected)


@pytest.mark.parametrize("is_concordant", [True, False])
def test_the_standard_error_matches_the_cluster_bootstrap(is_concordant):
    rng = np.random.default_rng(0)
    groups = np.arange(400) // 2
    labels = (groups if is_concordant else np.arange(400)) % 2 == 0
    scores = 0.5 * labels + rng.normal(size=200)[groups] + 0.5 * rng.normal(size=400)
    auc = compute_ordinary_auc(labels, scores, groups)
    draws = np.arange(400).reshape(200, 2)[rng.integers(0, 200, (300, 200))].reshape(300, -1)
    expected = np.std([roc_auc_score(labels[rows], scores[rows]) for rows in draws])
    assert (auc.high - auc.value) / (Z_TWO_SIDED * CROSS_VALIDATION_FACTOR) == pytest.approx(
        expected, rel=0.12
    )
    assert auc.effective_n == pytest.approx(200 if is_concordant else 400)


def test_groups_may_be_text_or_missing_and_gate_the_estimate():
    labels = np.arange(32) < 16
    arguments = labels, np.random.default_rng(0).normal(size=32), pd.DataFrame(index=range(32))
    unrelated = dataclasses.astuple(deconfounded_auc(*arguments))
    assert dataclasses.astuple(deconfounded_auc(*arguments, groups=[None] * 32)) == pytest.approx(unrelated)
    paired = deconfounded_auc(*arguments, groups=[f"family{row // 2}" for row in range(32)])
    assert paired.effective_n == pytest.approx(16)
    assert np.isnan(paired.value)
    with pytest.raises(BadDataError, match="groups must have shape"):
        deconfounded_auc(*arguments, groups=[1, 2])


@pytest.mark.parametrize("seed", range(3))
def test_twins_have_the_effective_sample_of_one_member_each(seed):
    rng = np.random.default_rng(seed)
    confounds = make_confounds(100, rng, sites=10)
    labels = rng.random(100) < 0.5
    groups = np.arange(200) // 2
    weights = compute_overlap_weights(labels[groups], confounds.iloc[groups], groups)
    expected = compute_effective_size(compute_overlap_weights(labels, confounds))
    assert compute_effective_size(weights, labels[groups], groups) == pytest.approx(expected, rel=0.1)
