"""`load_model` gives the probabilities of `--model`."""

import dataclasses
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from factories import write_bids_dataset
from scipy.special import logit

from bids_cad.derivatives.writing import read_tsv
from bids_cad.inference.bundle import read_model, write_model
from bids_cad.inference.metadata import ModelMetadata
from bids_cad.inference.saved_model import load_model

DATA_DIRECTORY = Path(__file__).parent / "data"
MODEL_DIRECTORY = DATA_DIRECTORY / "model_v2/command"


@pytest.fixture
def table():
    """Participants from the training sites of the model in `MODEL_DIRECTORY`."""
    return read_tsv(DATA_DIRECTORY / "model_v1/people.tsv").query("site != 'new'")


@pytest.mark.parametrize("model_name", [None, "selected", "svm", "gbdt"])
@pytest.mark.parametrize("version", [1, 2])
def test_both_formats_give_the_stored_probabilities(table, version, model_name):
    model = load_model(str(DATA_DIRECTORY / f"model_v{version}/command"), model_name)
    stored = read_tsv(DATA_DIRECTORY / "model_v1/command/expected.tsv")
    expected = stored.loc[table.index, "gbdt" if model_name == "gbdt" else "svm"]
    for X in (table[table.columns[::-1]], table[model.feature_names_in_].to_numpy()):
        np.testing.assert_allclose(model.predict_proba(X, table), np.c_[1 - expected, expected], atol=1e-6)


@pytest.mark.slow
def test_probabilities_and_withheld_scores_equal_those_of_the_command(tmp_path, run):
    table = read_tsv(DATA_DIRECTORY / "model_v1/people.tsv")
    table.loc[0, "age"] = 20
    table.loc[1, ["r0", "r1", "r2"]] = np.nan
    table.loc[2, "age"] = np.nan
    table.loc[3, "r3"] = np.nan
    table = table.rename(columns={"sex": "Gender"}).replace({"M": "male", "F": "f", "s1": "S1"})
    write_bids_dataset(tmp_path / "bids", [], table.to_csv(sep="\t", index=False))
    options = ["--model", MODEL_DIRECTORY, "--features", "participants.tsv", "--nprocs", 1]
    exit_code, output = run("group", *options)
    assert exit_code == 0, output
    predictions = read_tsv(tmp_path / "out/group/main/predictions.tsv")
    expected = predictions.pivot(index="participant_id", columns="model", values="probability")
    for model_name in ("selected", "svm", "gbdt"):
        with pytest.warns(UserWarning, match=r"\['new'\] were neither in training nor calibrated"):
            actual = load_model(MODEL_DIRECTORY, model_name).predict_proba(table, table)
        assert np.isnan(actual[:3]).all()
        assert np.isfinite(actual[4:]).all()
        np.testing.assert_allclose(actual[:, 1], expected[model_name].reindex(table["participant_id"]), 1e-6)


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_calibration_gives_the_stored_probabilities_and_withholds_its_controls():
    X = read_tsv(DATA_DIRECTORY / "new_site/volumes.tsv").set_index("participant_id")
    confounds = (
        read_tsv(DATA_DIRECTORY / "new_site/participants.tsv").set_index("participant_id").loc[X.index]
    )
    stored = read_tsv(DATA_DIRECTORY / "scoring_v3/predictions.tsv").query("model == 'selected'")
    expected = stored.set_index("participant_id")["probability"].reindex(X.index)
    assert 0 < expected.isna().sum() < len(expected)
    model = load_model(
        DATA_DIRECTORY / "analysis_v3/model", calibration_directory=DATA_DIRECTORY / "scoring_v3/calibration"
    )
    np.testing.assert_allclose(model.predict_proba(X, confounds)[:, 1], expected, atol=1e-6)


@pytest.mark.parametrize("change", [{"age": 20}, {"age": np.nan}, {"site": None}, {"sex": np.nan}])
def test_every_row_may_be_withheld(table, change):
    probabilities = load_model(MODEL_DIRECTORY).predict_proba(table, table.assign(**change))
    np.testing.assert_array_equal(probabilities, np.full((len(table), 2), np.nan))


@pytest.mark.parametrize("has_table_models", [False, True])
def test_an_image_model_is_rejected(tmp_path, has_table_models):
    metadata, _ = ModelMetadata.read(MODEL_DIRECTORY)
    bundles = {"images": read_model(DATA_DIRECTORY / "model_v2/shrink")["images"]}
    if has_table_models:
        bundles |= read_model(MODEL_DIRECTORY)
    names = [name for bundle in bundles.values() for name in bundle.models]
    metadata = dataclasses.replace(metadata, models=names, ensemble_weights={names[0]: 1.0})
    write_model(tmp_path, metadata.to_dict(), bundles)
    with pytest.raises(ValueError, match="is an image model") as error:
        load_model(tmp_path)
    assert ("['svm', 'gbdt']" in str(error.value)) == has_table_models


def test_an_ensemble_with_image_models_scores_a_table_by_its_table_models_unless_it_is_named(tmp_path, table):
    metadata, _ = ModelMetadata.read(MODEL_DIRECTORY)
    bundles = {"images": read_model(DATA_DIRECTORY / "model_v2/shrink")["images"]} | read_model(
        MODEL_DIRECTORY
    )
    weights = {"svm": 0.3, "gbdt": 0.1, "cnn": 0.6}
    write_model(tmp_path, dataclasses.replace(metadata, ensemble_weights=weights).to_dict(), bundles)
    svm, gbdt, actual = (
        logit(load_model(tmp_path, name).predict_proba(table, table)[:, 1]) for name in ("svm", "gbdt", None)
    )
    np.testing.assert_allclose(actual, 0.75 * svm + 0.25 * gbdt)
    with pytest.raises(ValueError, match="'cnn' is an image model"):
        load_model(tmp_path, "selected")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([None], "model_directory must be a path"),
        ([DATA_DIRECTORY], "model_directory: .* has no model.json"),
        ([MODEL_DIRECTORY / "model.json"], "model_directory: .* has no model.json"),
        ([MODEL_DIRECTORY, "forest"], "model_name must be one of"),
        ([MODEL_DIRECTORY, None, 1], "calibration_directory must be a path"),
        ([MODEL_DIRECTORY, None, DATA_DIRECTORY], "calibration_directory: .* has no calibration.json"),
        ([MODEL_DIRECTORY, None, DATA_DIRECTORY / "scoring_v3/calibration"], "another model"),
    ],
)
def test_invalid_arguments_of_load_model_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        load_model(*arguments)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda table: (table.drop(columns="r3"), table), "^X: .* such as r3"),
        (lambda table: (pd.concat([table, table["r3"]], axis=1), table), "X has more than one column 'r3'"),
        (lambda table: (table.assign(r3="text"), table), "^X must"),
        (lambda table: (np.ones(4), table), "^X must"),
        (lambda table: (np.ones((len(table), 3)), table), "X has 3 columns"),
        (lambda table: (table, table.to_numpy()), "confounds must be a pandas DataFrame"),
        (lambda table: (table, table[:1]), "confounds has 1 rows"),
        (lambda table: (table, None), "confounds lacks.*age.*sex.*site"),
        (lambda table: (table, table.drop(columns="site")), "confounds lacks.*site"),
        (lambda table: (table, table.assign(age="old")), "'age' must be numeric"),
        (lambda table: (table, table.assign(age=21900)), "'age' has median 21900"),
        (lambda table: (table, table.assign(sex=1)), "'sex' has the level '1'"),
    ],
)
def test_invalid_arguments_of_predict_proba_are_named(table, corrupt, message):
    with pytest.raises(ValueError, match=message):
        load_model(MODEL_DIRECTORY).predict_proba(*corrupt(table))
