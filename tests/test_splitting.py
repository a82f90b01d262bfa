import numpy as np
import pandas as pd
import pytest
from factories import make_confounds
from hypothesis import assume, given
from hypothesis import strategies as st
from sklearn.model_selection import cross_val_score
from sklearn.neighbors import KNeighborsClassifier

from bids_cad.audit.predictability import (
    predict_confounds,
    predict_diagnosis,
    probe_features,
    summarize_predictability,
)
from bids_cad.config import AnalysisConfig
from bids_cad.errors import BadDataError
from bids_cad.evaluation.dataset import Dataset
from bids_cad.evaluation.folds import train_fold
from bids_cad.evaluation.training import train_models
from bids_cad.harmonization import Unadjusted
from bids_cad.splitting import count_groups_per_class, make_splitter, permute_groups
from bids_cad.studies.masking.split import Split

seeds = st.integers(0, 10**6)
family_sizes = st.lists(st.sampled_from([1, 1, 2, 2, 3, 7, 40]), min_size=5, max_size=30)


def generate_cohort(sizes, seed):
    rng = np.random.default_rng(seed)
    groups = rng.permutation(np.repeat(np.arange(len(sizes)), sizes))
    labels = rng.random(len(groups)) < rng.choice([0, 0.5, 1], len(sizes))[groups]
    return pd.DataFrame({"site": rng.choice(list("abcd"), len(groups))}), labels, groups


def generate_duplicates(pair_count=100):
    """Return pairs of identical rows whose features say nothing about their label or confounds."""
    rng = np.random.default_rng(0)
    groups = np.repeat(np.arange(pair_count), 2)
    confounds = make_confounds(pair_count, rng).iloc[groups].reset_index(drop=True)
    return rng.normal(size=(pair_count, 80))[groups], confounds, groups < pair_count // 2, groups


@given(family_sizes, seeds)
def test_every_fold_has_both_classes_whenever_that_is_possible(sizes, seed):
    confounds, labels, groups = generate_cohort([*sizes, 2], seed)
    splitter = make_splitter("outer", seed)
    if min(count_groups_per_class(labels, groups)) < 5:
        with pytest.raises(BadDataError, match="each class needs 5"):
            splitter.assign_folds(confounds, labels, groups)
        return
    splits = list(splitter.split(confounds, labels, groups))
    assert sorted(np.hstack([test for _, test in splits])) == list(range(len(labels)))
    assert [set(labels[test]) for _, test in splits] == [{False, True}] * 5
    for rows, _ in splits:
        inner = make_splitter("inner", seed).split(confounds.iloc[rows], labels[rows], groups[rows])
        assert [set(labels[rows][test]) for _, test in inner] == [{False, True}] * 3


@pytest.mark.parametrize("kind", ["outer", "inner", "sites", "audit", "learner", "holdout"])
@given(sizes=family_sizes, seed=seeds)
def test_no_family_is_on_both_sides(kind, sizes, seed):
    confounds, labels, groups = generate_cohort(sizes + [1] * 30, seed)
    assume(min(count_groups_per_class(labels, groups)) >= 5)
    for train_rows, test_rows in make_splitter(kind, seed).split(confounds, labels, groups):
        assert set(groups[train_rows]).isdisjoint(groups[test_rows])


@given(seeds)
def test_folds_of_families_are_stratified_by_class_and_site(seed):
    rng = np.random.default_rng(seed)
    groups = np.repeat(np.arange(200), rng.choice([1, 1, 2, 4], 200))
    labels = (rng.random(200) < 0.3)[groups]
    sites = rng.choice(list("abc"), 200)[groups]
    folds = make_splitter("outer", seed).assign_folds(pd.DataFrame({"site": sites}), labels, groups)
    assert np.ptp(pd.crosstab(folds, labels).to_numpy(), axis=0).max() <= 4
    assert np.ptp(pd.crosstab(folds, [labels, sites]).to_numpy(), axis=0).max() <= 4


def test_held_out_sites_stay_whole_and_drop_relatives_from_training():
    confounds = pd.DataFrame({"site": np.repeat(list("abc"), 20)})
    groups = np.arange(60)
    groups[25] = groups[0]
    splits = list(make_splitter("sites").split(confounds, np.arange(60) % 2, groups))
    assert [test.tolist() for _, test in splits] == np.arange(60).reshape(3, 20).tolist()
    assert [set(range(60)) - {*train_rows, *test} for train_rows, test in splits] == [{25}, {0}, set()]


def test_scikit_learn_accepts_the_splitter():
    features, _, labels, groups = generate_duplicates()
    options = {"cv": make_splitter("outer"), "X": pd.DataFrame(features), "y": labels}
    assert cross_val_score(KNeighborsClassifier(1), **options).mean() > 0.85
    assert cross_val_score(KNeighborsClassifier(1), groups=groups, **options).mean() < 0.62


def test_training_refuses_folds_that_separate_relatives():
    features, confounds, labels, groups = generate_duplicates()
    with pytest.raises(ValueError, match="both the training set and the test set"):
        train_fold(
            Dataset.from_array(features, confounds, groups, labels),
            np.arange(200) % 5,
            0,
            AnalysisConfig().training_options,
        )


@pytest.mark.slow
def test_the_inner_folds_do_not_reward_memorizing():
    features, confounds, labels, groups = generate_duplicates()
    training_options = AnalysisConfig("none", models=("svm",)).training_options
    assert (
        train_models(Dataset.from_array(features, confounds, y=labels), training_options)["svm"].inner_score
        > 0.75
    )
    assert (
        train_models(Dataset.from_array(features, confounds, groups, labels), training_options)[
            "svm"
        ].inner_score
        < 0.62
    )


@pytest.mark.slow
def test_the_audit_does_not_predict_from_relatives():
    features, confounds, labels, groups = generate_duplicates()
    sex = confounds[["sex"]]

    def compute_accuracy(groups):
        scores = []
        for seed in ([repeat] for repeat in range(4)):
            scores += predict_confounds(features, sex, Unadjusted().fit, seed, groups=groups)
            scores += predict_diagnosis(features, sex, labels, Unadjusted().fit, seed, groups)
        return summarize_predictability(scores).groupby("confound")["mean"].mean()

    assert compute_accuracy(None).min() > 0.6 > compute_accuracy(groups).max()
    with pytest.raises(ValueError, match="both the training set and the test set"):
        probe_features(features, sex, labels, np.arange(200) % 5 == 0, [0], groups)


@given(seeds)
def test_the_masking_study_has_balanced_sets_of_whole_families(seed):
    _, labels, groups = generate_cohort([2] * 60 + [1] * 30, seed)
    split = Split.draw(labels, seed, 0, groups)
    sets = split.train, split.validation, split.test
    assert [labels[rows].mean() for rows in sets] == [0.5] * 3
    assert sum(len(set(groups[rows])) for rows in sets) == len(set(groups[np.hstack(sets)]))
    assert len(split.train) / sum(map(len, sets)) == pytest.approx(0.6, abs=0.05)


@given(seeds)
def test_the_permutation_exchanges_whole_families(seed):
    groups = generate_cohort([1] * 20 + [2] * 20 + [3] * 20, seed)[2]
    permutation = permute_groups(groups, np.random.default_rng(seed))
    assert sorted(permutation) == list(range(120))
    assert (pd.Series(groups[permutation]).groupby(groups).nunique() == 1).all()
    assert (groups[permutation] != groups).mean() > 0.7
