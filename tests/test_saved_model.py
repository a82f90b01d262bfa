"""A saved model: its files, and --model."""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from factories import make_confounded_features, make_confounds, write_bids_dataset
from test_training import VOXELS, make_study

from bids_cad.audit.auc import compute_ordinary_auc
from bids_cad.cli.main import main
from bids_cad.config import HARMONIZATIONS, AnalysisConfig
from bids_cad.derivatives.writing import compute_file_sha256, compute_json_sha256, read_json, read_tsv
from bids_cad.errors import BidsCadError
from bids_cad.evaluation.dataset import Dataset
from bids_cad.inference.bundle import ModelBundle, read_model, write_model
from bids_cad.inference.sites import draw_controls

FIXTURES = Path(__file__).parent / "data/model_v1"


def make_new_site_dataset(x, confounds):
    return Dataset.from_array(x + 2, confounds.assign(site="new"))


@pytest.mark.parametrize(
    ("harmonization", "voxels"), [*((name, None) for name in HARMONIZATIONS), ("shrink", VOXELS)]
)
@pytest.mark.slow
def test_a_bundle_scores_and_calibrates_the_same_after_saving(tmp_path, harmonization, voxels):
    dataset, _ = make_study(60, voxels, effect=1)
    x = dataset.X
    confounds = dataset.confounds
    labels = dataset.y
    bundle = ModelBundle.fit(
        Dataset.from_array(x, confounds, y=labels), AnalysisConfig(harmonization).training_options, voxels
    )
    write_model(tmp_path, {}, {"part": bundle})
    actual = []
    new_site_table = make_new_site_dataset(x, confounds)
    for candidate in (bundle, read_model(tmp_path)["part"]):
        before = (
            pd.DataFrame(candidate.score(Dataset.from_array(x, confounds))),
            pd.DataFrame(candidate.score(new_site_table)),
        )
        candidate.calibrate(new_site_table[~labels])
        actual.append(
            pd.concat(
                [
                    *before,
                    pd.DataFrame(candidate.score(new_site_table)),
                    pd.DataFrame(candidate.score(new_site_table[7:8])),
                ],
                ignore_index=True,
            )
        )
    pd.testing.assert_frame_equal(*actual, check_exact=True)
    pd.testing.assert_series_equal(actual[1].iloc[-1], actual[1].iloc[127], check_names=False, rtol=1e-12)


@pytest.mark.parametrize("harmonization", HARMONIZATIONS)
def test_a_bundle_stores_no_training_row_even_of_a_site_with_one_control(tmp_path, harmonization):
    dataset, _ = make_study(61)
    x = dataset.X
    labels = dataset.y
    labels[0], confounds = False, pd.DataFrame({"site": ["alone", *"ab" * 30]})
    write_model(
        tmp_path,
        {},
        {
            "tables": ModelBundle.fit(
                Dataset.from_array(x, confounds, y=labels), AnalysisConfig(harmonization).training_options
            )
        },
    )
    with np.load(tmp_path / "arrays.npz") as arrays:
        rows = [
            row for values in arrays.values() if values.shape[-1:] == (30,) for row in values.reshape(-1, 30)
        ]
    rows = [row for row in rows if row.std() > 1e-9]
    for participants in (x, x - x[~labels].mean(0)):
        assert np.corrcoef(participants, rows)[:61, 61:].max() < 0.95


def score_fixture_participants(bundle):
    """Calibrate `bundle` on the fixture's new site, and return its scores of every participant."""
    inputs = read_tsv(FIXTURES / "people.tsv")
    features = (
        inputs.filter(regex=r"^r\d").to_numpy()
        if bundle.brain_mask is None
        else np.load(FIXTURES / "voxels.npy")
    )
    dataset = Dataset.from_array(features, inputs[["site", "age", "sex"]])
    bundle.calibrate(dataset[(inputs["site"] == "new").to_numpy()])
    return pd.DataFrame(bundle.score(dataset)).drop(columns="unusual")


@pytest.mark.parametrize("directory", sorted(FIXTURES.glob("*/")), ids=lambda directory: directory.name)
def test_models_of_the_first_format_still_give_their_scores(directory):
    expected = read_tsv(directory / "expected.tsv")
    actual = [score_fixture_participants(bundle) for bundle in read_model(directory).values()]
    pd.testing.assert_frame_equal(pd.concat(actual, axis=1), expected, atol=1e-4)


@pytest.mark.slow
def test_a_whole_model_of_the_first_format_still_runs_from_the_command(tmp_path, run):
    write_bids_dataset(tmp_path / "bids", [], (FIXTURES / "people.tsv").read_text())
    inputs = read_tsv(FIXTURES / "people.tsv")
    exit_code, output = run("group", "--model", FIXTURES / "command", "--features", "participants.tsv")
    assert exit_code == 0, output
    actual = read_tsv(tmp_path / "out/group/main/predictions.tsv").query("model == 'svm' and not unseen_site")
    expected = read_tsv(FIXTURES / "command/expected.tsv")["svm"][inputs["site"] != "new"]
    assert list(actual["participant_id"]) == list(inputs["participant_id"][expected.index])
    np.testing.assert_allclose(actual["probability"], expected, atol=1e-6)


class ExecutionProbe:
    def __reduce__(self):
        return pytest.fail, ("A pickle was run.",)


def edit_and_rehash(directory, change):
    document = read_json(directory / "model.json")
    del document["sha256"]
    change(document)
    document["arrays_sha256"] = compute_file_sha256(directory / "arrays.npz")
    (directory / "model.json").write_text(json.dumps(document | {"sha256": compute_json_sha256(document)}))


def replace_bytes(path, original, replacement):
    path.write_bytes(path.read_bytes().replace(original, replacement, 1))


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda f: (f / "model.json").unlink(), "has no model.json"),
        (lambda f: (f / "arrays.npz").unlink(), "damaged.*arrays.npz"),
        (lambda f: (f / "arrays.npz").write_bytes(b"PK"), "arrays.npz does not match"),
        (lambda f: (f / "model.json").write_text("{"), "damaged.*model.json"),
        (lambda f: (f / "model.json").write_text("[]"), "damaged.*model.json"),
        (lambda f: replace_bytes(f / "model.json", b'"slope": ', b'"slope": -'), "model.json does not match"),
        (
            lambda f: replace_bytes(f / "model.json", b'"format_version": 1', b'"format_version": 99'),
            "version 99.*Upgrade",
        ),
        (
            lambda f: edit_and_rehash(f, lambda d: d["objects"][0].update({"class": "Popen"})),
            "damaged.*Popen",
        ),
        (
            lambda f: (
                (f / "arrays.npz").write_bytes(pickle.dumps(ExecutionProbe())),
                edit_and_rehash(f, dict),
            ),
            "damaged",
        ),
    ],
    ids=range(9),
)
def test_a_damaged_or_newer_model_is_refused_with_the_cause(tmp_path, corrupt, message):
    directory = shutil.copytree(FIXTURES / "glm", tmp_path / "model")
    (directory / "model.json").write_bytes((directory / "model.json").read_bytes().replace(b"\n", b"\r\n"))
    assert read_model(directory)
    corrupt(directory)
    with pytest.raises(BidsCadError, match=message):
        read_model(directory)


def test_half_of_the_controls_calibrate_unless_there_is_nothing_to_validate():
    sites = pd.Series([*"a" * 12, *"b" * 5, *"c" * 100, "d"])
    labels = pd.Series([*[0] * 9, 1, 1, np.nan, 0, 0, 0, 0, np.nan, *[0] * 100, 0])
    drawn = draw_controls(sites, labels, None, 0)
    assert (labels[drawn] == 0).all()
    assert sites[drawn].value_counts().to_dict() == {"a": 4, "b": 4, "c": 30}
    assert sites[draw_controls(sites, labels, 2, 0)].value_counts().to_dict() == {
        "a": 2,
        "b": 2,
        "c": 2,
        "d": 1,
    }


@pytest.fixture(scope="module")
def trained_model(tmp_path_factory):
    """A model of three sites, those participants, and others at a fourth site."""
    rng = np.random.default_rng(0)
    root = tmp_path_factory.mktemp("trained")
    participants = make_confounds(320, rng, 4).round(1)
    labels = rng.random(320) < 0.5
    x = (
        make_confounded_features(participants, rng, 12)
        + 1.5 * (participants["site"] == "s3").to_numpy()[:, None]
    )
    participants.insert(0, "participant_id", [f"sub-p{i:03}" for i in range(320)])
    participants = participants.assign(group=np.where(labels, "AD", "HC")).join(
        pd.DataFrame(x - 0.7 * labels[:, None]).add_prefix("r").round(4)
    )
    training_table = participants.query("site != 's3'")
    new_site_table = participants.query("site == 's3'").reset_index(drop=True)
    write_bids_dataset(root / "bids", [], training_table.to_csv(sep="\t", index=False))
    assert main([str(root / "bids"), str(root / "out"), "group", "--features", "participants.tsv"]) == 0
    return root / "out/group/main/model", training_table, new_site_table


@pytest.fixture
def score(trained_model, tmp_path, run):
    """The selected model's rows, the folder, and what was printed. Or, on failure, only that."""

    def score(participants, *options, model=trained_model[0]):
        write_bids_dataset(tmp_path / "bids", [], participants.to_csv(sep="\t", index=False))
        directory = tmp_path / "out/group" / f"run{len(list(tmp_path.glob('out/group/*')))}"
        exit_code, output = run(
            "group",
            "--model",
            model,
            "--features",
            "participants.tsv",
            "--analysis",
            directory.name,
            *options,
        )
        if exit_code:
            return output
        rows = read_tsv(directory / "predictions.tsv").query("model == 'selected'")
        return rows.set_index("participant_id"), directory, " ".join(output.split())

    return score


@pytest.mark.slow
def test_the_model_stores_no_participant_id_or_path(trained_model):
    assert {path.name for path in trained_model[0].iterdir()} == {"model.json", "arrays.npz"}
    for path in trained_model[0].iterdir():
        assert not any(
            word.encode() in path.read_bytes()
            for word in ("sub-", "participants", trained_model[0].parts[-5])
        )


@pytest.mark.slow
def test_a_new_site_is_calibrated_validated_and_then_scored_the_same_one_by_one(trained_model, score):
    new_site_table = trained_model[2]
    rows, directory, output = score(new_site_table)
    control_ids = read_json(directory / "calibration/calibration.json")["about"]["controls"]["s3"]
    assert len(control_ids) == (new_site_table["group"] == "HC").sum() // 2
    assert set(rows.index) == set(new_site_table["participant_id"]) - set(control_ids)
    assert rows[["unseen_site", "site_calibrated", "counted"]].all(axis=None)
    scores = read_tsv(directory / "scores.tsv").iloc[0]
    assert (scores["n"], scores["verdict"]) == (len(rows), "signal")
    assert read_json(directory / "verdict.json")["external"] and "Yes, an external one" in output
    frozen = compute_ordinary_auc(
        rows["label"].to_numpy(bool), rows["probability"].to_numpy(), is_frozen=True
    )
    assert scores["auc_low"] == pytest.approx(frozen.low, abs=1e-4)

    unlabelled, _, output = score(new_site_table.drop(columns="group"))
    assert "No control calibrated s3" in output
    accuracy = [(table["predicted"][rows.index] == rows["label"]).mean() for table in (unlabelled, rows)]
    assert accuracy[0] < 0.75 < 0.8 < accuracy[1]

    pair = new_site_table[new_site_table["participant_id"].isin([rows.index[3], control_ids[0]])].drop(
        columns="group"
    )
    pair = (
        pair[pair.columns[::-1]]
        .rename(columns={"sex": "Gender", "age": "age_at_scan"})
        .replace({"M": "male", "F": "f", "s3": "S3"})
    )
    pair_scores, _, _ = score(pair.assign(extra=1), "--calibration", directory / "calibration")
    assert pair_scores["probability"].to_dict() == {rows.index[3]: rows["probability"].iloc[3]}


@pytest.mark.slow
def test_participants_from_training_are_not_counted_even_under_another_id(trained_model, score, tmp_path):
    _, training_table, new_site_table = trained_model
    mixed = pd.concat(
        [
            training_table[:3],
            training_table[3:5].assign(participant_id=["sub-x", "sub-y"]),
            new_site_table[:40],
        ]
    )
    mixed.iloc[0, -1] += 1
    rows, directory, output = score(mixed, "--calibration-controls", 0)
    assert sorted(rows.index[rows["in_training"]]) == sorted(mixed["participant_id"][:5])
    assert set(read_tsv(directory / "scores.tsv")["n"]) == {40}
    assert not read_json(directory / "verdict.json")["external"] and "not an external one" in output

    # Beside the cohort of another analysis.
    moved = shutil.copytree(trained_model[0], directory / "model")
    _, directory, _ = score(new_site_table[:4], model=moved)
    assert (
        read_json(directory / "scoring.json").items()
        >= {"external": False, "has_training_cohort": False}.items()
    )


@pytest.mark.slow
def test_another_study_with_the_same_ids_is_distinguished_by_sex(trained_model, score):
    _, training_table, new_site_table = trained_model
    rows, _, output = score(
        new_site_table.assign(participant_id=training_table["participant_id"].to_numpy()[:80]).drop(
            columns="group"
        )
    )
    assert not rows["in_training"].any() and "taken as other people" in output


@pytest.mark.slow
def test_each_row_is_flagged(trained_model, score):
    participants = (
        trained_model[1][:6].assign(participant_id=[*"abcdef"]).drop(columns="group").reset_index(drop=True)
    )
    participants.loc[0, "site"], participants.loc[1, "age"] = "elsewhere", trained_model[1]["age"].min() - 2
    participants.loc[2, "r0":] *= 2
    participants.loc[3, "r5"] += 30
    participants.loc[:, "r7"] = np.nan
    rows = score(participants)[0]
    assert rows["unseen_site"].tolist() == [True] + [False] * 5
    assert rows["age_out_of_range"].tolist() == [False, True] + [False] * 4
    assert rows["unusual_features"].tolist()[2:] == [True, True, False, False]


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda t: t.drop(columns="r3"), [], "1 of the model's 12 features are missing, such as r3"),
        (lambda t: t.drop(columns="age"), [], "no column 'age'"),
        (lambda t: t, ["--confounds", "sex"], "needs the confound age"),
        (lambda t: t.assign(age=t["age"] * 365), [], "same unit"),
        (lambda t: t.replace({"M": 1, "F": 2}), [], "use the same codes"),
        (lambda t: t, ["--harmonization", "glm"], "takes no --harmonization"),
        (lambda t: t, ["--calibration", FIXTURES], "has no calibration.json"),
    ],
    ids=range(7),
)
@pytest.mark.slow
def test_data_that_do_not_fit_the_model_are_refused(trained_model, score, change, options, message):
    assert message in score(change(trained_model[2]), *options)


@pytest.mark.slow
def test_a_run_cannot_replace_the_model_that_it_reads_or_use_other_features(trained_model, run, tmp_path):
    shutil.copytree(trained_model[0].parents[2], tmp_path / "out")
    write_bids_dataset(tmp_path / "bids", [])
    options = ["group", "--model", tmp_path / "out/group/main/model", "--overwrite"]
    assert "which this run reads" in run(*options)[1]
    assert "trained on tables of features" in run(*options, "--analysis", "new", "--features", "atlas")[1]
