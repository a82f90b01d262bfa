"""The stored format of models and calibrations. The fixtures are never regenerated."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from test_saved_model import edit_and_rehash, score_fixture_participants

from bids_cad.derivatives.writing import read_json, read_tsv
from bids_cad.errors import BadDataError
from bids_cad.evaluation.dataset import Dataset
from bids_cad.inference.bundle import CODECS, read_model, read_model_and_norms
from bids_cad.inference.metadata import ModelMetadata
from bids_cad.inference.saved_model import load_model
from bids_cad.inference.sites import SiteCalibration

VERSION_1 = Path(__file__).parent / "data/model_v1"
VERSION_2 = Path(__file__).parent / "data/model_v2"
VERSION_3 = Path(__file__).parent / "data/model_v3"
REGIONAL_CNN = Path(__file__).parent / "data/model_v3_regional"
VERSION_4 = Path(__file__).parent / "data/model_v4"
VERSION_5 = Path(__file__).parent / "data/model_v5"


@pytest.mark.parametrize("name", sorted(path.name for path in VERSION_1.glob("*/")))
def test_a_version_2_copy_of_a_version_1_model_gives_the_same_scores(name):
    (bundle,) = read_model(VERSION_2 / name).values()
    expected = read_tsv(VERSION_1 / name / "expected.tsv")
    pd.testing.assert_frame_equal(score_fixture_participants(bundle), expected, atol=1e-4)


def test_a_version_2_imputer_and_calibration_give_their_scores():
    directory = VERSION_2 / "imputing"
    table = read_tsv(directory / "expected.tsv")
    calibration = SiteCalibration.read(
        directory / "calibration", read_json(directory / "model.json")["sha256"]
    )
    bundle = read_model(directory)["tables"]
    bundle.update_site_parameters(calibration.terms["tables"])
    scores = bundle.score(
        Dataset.from_array(table.filter(regex=r"^r\d").to_numpy(), table[["site", "age", "sex"]])
    )
    np.testing.assert_allclose(scores["svm"], table["svm"], atol=1e-6)


def test_a_version_3_ensemble_and_its_members_give_their_scores():
    inputs = VERSION_3.with_name("training_sites")
    table = read_tsv(inputs / "participants.tsv").merge(read_tsv(inputs / "volumes.tsv"))
    for name, expected in read_tsv(VERSION_3 / "expected.tsv").items():
        actual = load_model(VERSION_3, name).predict_proba(table, table)[:, 1]
        np.testing.assert_allclose(actual, expected, atol=1e-6, err_msg=name)


def test_a_stored_regional_cnn_gives_its_scores():
    actual = score_fixture_participants(read_model(REGIONAL_CNN)["images"])
    pd.testing.assert_frame_equal(actual, read_tsv(REGIONAL_CNN / "expected.tsv"), atol=1e-4)


def test_version_4_norms_give_their_z_scores():
    inputs = VERSION_4.with_name("new_site")
    table = read_tsv(inputs / "participants.tsv").merge(read_tsv(inputs / "volumes.tsv"))
    expected = read_tsv(VERSION_4 / "expected.tsv")
    _, norms = read_model_and_norms(VERSION_4)
    np.testing.assert_allclose(
        norms.compute_z_scores(table[list(expected)].to_numpy(), table), expected, atol=1e-6
    )
    assert read_model_and_norms(VERSION_3)[1] is None


@pytest.mark.parametrize(("task", "method"), [("multiclass", "predict_proba"), ("regression", "predict")])
def test_version_5_models_of_each_task_give_their_outputs(task, method):
    table = read_tsv(VERSION_5 / "participants.tsv")
    actual = getattr(load_model(VERSION_5 / task), method)(table, table)
    np.testing.assert_allclose(actual, read_tsv(VERSION_5 / task / "expected.tsv").squeeze(), atol=1e-5)


def test_every_stored_type_has_a_fixture():
    paths = [
        directory / "model.json"
        for directory in (*VERSION_2.glob("*/"), VERSION_3, REGIONAL_CNN, VERSION_4, *VERSION_5.glob("*/"))
    ]
    stored = {entry["type"] for path in paths for entry in read_json(path)["objects"]}
    assert stored == {codec.name for codec in CODECS}


@pytest.mark.parametrize(
    ("change", "read", "message"),
    [
        (lambda document: document["objects"][0]["state"].pop("knots"), read_model, "lacks the keys.*knots"),
        (lambda document: document["objects"][0]["state"].update(extra=1), read_model, "unknown keys.*extra"),
        (lambda document: document["about"].pop("where"), ModelMetadata.read, "lacks the keys.*where"),
    ],
)
def test_a_missing_or_unknown_key_is_an_error(tmp_path, change, read, message):
    directory = shutil.copytree(VERSION_2 / "command", tmp_path / "model")
    read(directory)
    edit_and_rehash(directory, change)
    with pytest.raises(BadDataError, match=message):
        read(directory)
