"""HarmonizingTransformer, in scikit-learn's pipelines and under its estimator checks."""

import pickle

import numpy as np
import pandas as pd
import pytest
from factories import make_confounded_features, make_confounds, make_sham_labels
from sklearn.base import clone
from sklearn.ensemble import ExtraTreesClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GridSearchCV, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks

from bids_cad.harmonization import HARMONIZERS, ComBat, Glm, HarmonizingTransformer, Shrink

CONFOUND_NAMES = ["site", "age", "sex"]


def get_expected_failures(transformer):
    """Return the reason for each estimator check that does not apply to `transformer`."""
    reasons = {
        "check_estimators_dtypes": "Its labels are 1 and 2, so no row is a control.",
        "check_fit2d_1sample": "Its only row is a case, and the error names the lack of controls.",
        "check_dtype_object": "It expects a TypeError for a dict in X; invalid data raise a ValueError here.",
    }
    if transformer.confound_columns:
        reasons["check_estimators_pickle"] = "It puts NaN in the confound, where only features may have NaN."
    else:
        reasons["check_fit2d_1feature"] = reasons["check_estimators_dtypes"]
    return reasons


def make_table(row_count=120):
    """Return the confounds followed by 8 features, and labels that depend on the confounds alone."""
    rng = np.random.default_rng(0)
    confounds = make_confounds(row_count, rng)
    features = pd.DataFrame(make_confounded_features(confounds, rng, 8)).add_prefix("r")
    return confounds.join(features), make_sham_labels(confounds, rng)


@parametrize_with_checks(
    [HarmonizingTransformer(Shrink(), [0]), HarmonizingTransformer(Glm(), [])],
    expected_failed_checks=get_expected_failures,
    xfail_strict=True,
)
def test_scikit_learn_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("harmonizer_class", HARMONIZERS.values())
def test_output_equals_that_of_the_harmonizer_fitted_on_controls(harmonizer_class):
    X, y = make_table()
    features = X.drop(columns=CONFOUND_NAMES)
    confounds = X[CONFOUND_NAMES]
    transformer = HarmonizingTransformer(harmonizer_class(), CONFOUND_NAMES)
    expected = harmonizer_class().fit(features[~y], confounds[~y]).transform(features, confounds)
    np.testing.assert_allclose(pickle.loads(pickle.dumps(transformer.fit(X, y))).transform(X), expected)
    assert not hasattr(transformer.harmonizer, "sites_")
    expected = harmonizer_class().fit_transform(features, confounds)
    np.testing.assert_allclose(clone(transformer).fit_transform(X), expected)
    np.testing.assert_allclose(clone(transformer).fit_transform(X, np.zeros(len(X))), expected)


def test_names_indices_and_a_dict_select_the_same_confounds():
    X, y = make_table()
    expected = HarmonizingTransformer(Shrink(), CONFOUND_NAMES).fit_transform(X, y)
    indices = {"site": 0, "age": 1, "sex": 2}
    coded = X.assign(site=X["site"].factorize()[0], sex=X["sex"] == "M").to_numpy(float)
    for table, columns in [
        (X, [0, 1, -9]),
        (X.rename(columns={"site": "scanner"}), {"site": "scanner", "age": "age", "sex": "sex"}),
        (X.to_numpy(), indices),
        (X.to_numpy().tolist(), indices),
        (coded, indices),
    ]:
        actual = HarmonizingTransformer(Shrink(), columns).fit_transform(table, y)
        np.testing.assert_allclose(actual, expected, rtol=1e-5)


def test_pandas_output_has_the_feature_names_and_the_index():
    X, y = make_table()
    X = X[X.columns[::-1]].set_axis(X.index[::-1] + 5)
    transformer = HarmonizingTransformer(Glm(), CONFOUND_NAMES).set_output(transform="pandas")
    output = transformer.fit_transform(X, y)
    assert list(output) == list(transformer.get_feature_names_out()) == list(X)[:8]
    assert output.index.equals(X.index)


def test_cross_validation_loses_a_score_that_is_due_to_the_confounds():
    X, y = make_table(600)
    pipeline = make_pipeline(HarmonizingTransformer(Shrink(), CONFOUND_NAMES), LogisticRegression())
    harmonized = cross_val_predict(pipeline, X, y, method="decision_function")
    raw = cross_val_predict(LogisticRegression(), X.filter(regex="^r"), y, method="decision_function")
    assert roc_auc_score(y, harmonized) < 0.6 < 0.7 < roc_auc_score(y, raw)


def test_grid_search_sets_nested_parameters():
    X, y = make_table()
    pipeline = make_pipeline(HarmonizingTransformer(ComBat(), CONFOUND_NAMES), LogisticRegression())
    grid = {"harmonizingtransformer__harmonizer__keep_covariates": [False, True]}
    search = GridSearchCV(pipeline, grid, scoring="roc_auc", cv=3, error_score="raise").fit(X, y)
    # The labels depend on age, which only this candidate leaves in the features.
    assert search.best_estimator_[0].harmonizer_.keep_covariates


def test_missing_cells_do_not_become_a_feature():
    X, _ = make_table(1500)
    y = np.random.default_rng(1).random(len(X)) < 0.5
    X.loc[y, "r0":"r3"] = np.nan
    X.loc[::10, "r0":"r3"] = make_table(1500)[0].loc[::10, "r0":"r3"]

    def compute_auc(table, *transformers):
        pipeline = make_pipeline(*transformers, ExtraTreesClassifier(30, random_state=0))
        return roc_auc_score(y[500:], pipeline.fit(table[:500], y[:500]).predict_proba(table[500:])[:, 1])

    mean_filled = Shrink().fit_transform(X.drop(columns=CONFOUND_NAMES), X[CONFOUND_NAMES])
    assert compute_auc(mean_filled) > 0.85
    assert compute_auc(X, HarmonizingTransformer(Shrink(), CONFOUND_NAMES)) == pytest.approx(0.5, abs=0.06)


@pytest.mark.parametrize("harmonizer_class", HARMONIZERS.values())
def test_a_bare_harmonizer_in_a_pipeline_points_to_the_transformer(harmonizer_class):
    with pytest.raises(ValueError, match=rf"HarmonizingTransformer\({harmonizer_class.__name__}"):
        make_pipeline(harmonizer_class(), LogisticRegression()).fit(*make_table())


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("harmonizer", value) for value in ("shrink", Shrink, LogisticRegression())),
        *(("confound_columns", value) for value in ("site", None, ["x"], [11], [0.5], [True], ["site", 0])),
        ("confound_columns", range(11)),
    ],
)
def test_invalid_parameters_are_named(name, value):
    transformer = HarmonizingTransformer(Glm(), CONFOUND_NAMES).set_params(**{name: value})
    with pytest.raises(ValueError, match=f"^{name} "):
        transformer.fit(*make_table())


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda X, y: (X.to_numpy(), y), "For an array, give indices"),
        (lambda X, y: (X.to_numpy(str), y), "X has the text dtype"),
        (lambda X, y: (None, y), "^X must"),
        (lambda X, y: (X.assign(r0="text"), y), "^X must"),
        (lambda X, y: (X.assign(age=np.nan), y), "'age' has missing"),
        (lambda X, y: (X, y[1:]), "y has 119"),
        (lambda X, y: (X, y + 1), "^y must"),
        (lambda X, y: (X, np.ones(120)), "^y must"),
    ],
)
def test_invalid_data_are_named(corrupt, message):
    with pytest.raises(ValueError, match=message):
        HarmonizingTransformer(Glm(), CONFOUND_NAMES).fit(*corrupt(*make_table()))
