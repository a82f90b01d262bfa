"""--task, from the tables to the reports and a saved model."""

import json

import numpy as np
import pandas as pd
import pytest
from commands import Study
from factories import make_confounded_features, make_confounds, read_cohort_with_options

from bids_cad import load_model
from bids_cad.derivatives.writing import read_tsv
from bids_cad.errors import BidsCadError

FEATURES = ["--features", "features.tsv"]
STAGES = np.array(["CN", "MCI", "<AD>"])


def write_study(directory, row_count=150, first_index=0, **columns):
    """Write tables in which the stage, and a score that follows it, lower the first features."""
    rng = np.random.default_rng(first_index)
    table = make_confounds(row_count, rng)
    stage = rng.permutation(row_count) % 3
    features = make_confounded_features(table, np.random.default_rng(99), 12)
    features = features + rng.normal(size=features.shape) - 1.5 * np.outer(stage, np.arange(12) < 4)
    ids = [f"sub-{first_index + index}" for index in range(row_count)]
    table = table.assign(
        group=STAGES[stage], CDR=stage / 2, MMSE=(29 - 3 * stage - rng.poisson(1, row_count))
    )
    table = table.assign(**{name: build(table) for name, build in columns.items()})
    directory.mkdir(exist_ok=True)
    table.set_axis(ids).rename_axis("participant_id").to_csv(directory / "participants.tsv", sep="\t")
    names = [f"volume_{index}" for index in range(12)]
    pd.DataFrame(features, ids, names).rename_axis("participant_id").to_csv(
        directory / "features.tsv", sep="\t"
    )
    return directory


@pytest.mark.parametrize(
    ("values", "options", "expected"),
    [
        (["0", "0.5", "1"], [], (["0", "0.5", "1"], True, True)),
        (["AD", "CN", "MCI"], [], (["CN", "MCI", "AD"], True, True)),
        (["SZ", "control", "BP"], [], (["control", "BP", "SZ"], False, True)),
        (["1", "2", "3"], [], (["1", "2", "3"], False, False)),
        (["1", "2", "3"], ["--control", "2"], (["2", "1", "3"], False, True)),
        (
            ["mild", "none", "severe"],
            ["--class-order", "none", "mild", "severe"],
            (["none", "mild", "severe"], True, False),
        ),
        (["0", "0.5", "1"], ["--class-order"], (["0", "0.5", "1"], False, False)),
        (
            ["0", "0.5", "1", "2"],
            ["--control", "0", "--case", "1+2", "0.5"],
            (["0", "0.5", "1+2"], True, True),
        ),
        (["0", "0.5", "1", "2"], ["--where", "group < 2"], (["0", "0.5", "1"], True, True)),
    ],
)
def test_the_classes_and_their_order_follow_the_values_and_the_options(tmp_path, values, options, expected):
    bids = write_study(tmp_path, 60, group=lambda table: np.resize(values, len(table)))
    cohort = read_cohort_with_options(bids, *FEATURES, "--task", "multiclass", "--site", *options)
    task = cohort.task
    assert (task.class_names, task.is_ordered, task.has_controls) == expected
    for value, label in zip(
        np.resize(values, 60),
        cohort.table.set_index("participant_id")["label"][[f"sub-{i}" for i in range(60)]],
        strict=True,
    ):
        assert pd.isna(label) or value in task.class_names[label].split("+")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--target", "MMSE"], "--task regression"),
        ([], "--task multiclass"),
        (["--task", "regression"], "needs numbers"),
        (["--task", "multiclass", "--target", "age"], "3 to 10 classes.*--task regression"),
        (["--task", "multiclass", "--case", "MCI"], "For two, leave --task out"),
        (["--task", "multiclass", "--case", "MCI", "AD+MCI"], "no participant with a scan has 'AD'"),
        (["--task", "multiclass", "--case", "MCI", "<AD>+MCI"], "cannot be in two classes"),
        (["--task", "regression", "--target", "MMSE", "--control", "30"], "takes no --control"),
        (["--task", "multiclass", "--match", "age"], "takes no --match"),
        (["--class-order", "CN", "MCI"], "--task binary takes no --class-order"),
    ],
)
def test_an_unsuitable_target_or_option_is_named(tmp_path, options, message):
    with pytest.raises(BidsCadError, match=message):
        read_cohort_with_options(write_study(tmp_path, 60), *FEATURES, *options)


def test_no_column_of_the_age_is_a_confound_of_brain_age(tmp_path):
    bids = write_study(tmp_path, age_months=lambda table: 12 * table["age"])
    cohort = read_cohort_with_options(bids, *FEATURES, "--task", "regression", "--target", "age")
    assert list(cohort.confounds) == ["site", "sex"]
    assert "age_months" not in [*cohort.omitted, *cohort.suspects, *cohort.features]


def test_without_controls_a_scanner_is_balanced_and_an_unknown_column_is_only_suspected(tmp_path):
    bids = write_study(
        tmp_path,
        240,
        scanner_model=lambda table: np.where(table["CDR"] + np.arange(240) % 5 / 4 > 1, "new", "old"),
        xq7=lambda table: table["CDR"] + np.arange(240) % 7 / 30,
    )
    features = pd.read_csv(bids / "features.tsv", sep="\t", index_col=0)
    is_new = pd.read_csv(bids / "participants.tsv", sep="\t")["scanner_model"].to_numpy() == "new"
    (features + 2 * is_new[:, None]).to_csv(bids / "features.tsv", sep="\t")
    cohort = read_cohort_with_options(
        bids, *FEATURES, "--task", "regression", "--target", "MMSE", "--ignore-columns", "group"
    )
    assert "scanner_model" in cohort.columns.site
    assert list(cohort.suspects) == ["xq7"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "column", "phrases"),
    [
        (
            ["--task", "multiclass", "--class-order", "CN", "MCI", "<AD>"],
            "probability_MCI",
            ["&lt;AD&gt; against CN", "Most probable class"],
        ),
        (
            ["--task", "regression", "--target", "MMSE", "--ignore-columns", "group"],
            "prediction",
            ["mean absolute error", "Predicted MMSE"],
        ),
    ],
)
def test_a_model_is_trained_reported_and_validated_on_other_participants(tmp_path, options, column, phrases):
    shared = ["group", *FEATURES, "--nprocs", 1]
    training = Study(write_study(tmp_path / "training"), tmp_path / "out")
    training.run(*shared, *options, "--repeats", 1, "--models", "ridge", "gbdt", "--individual-reports", "0")
    main = training.out / "group/main"
    new = Study(write_study(tmp_path / "new", 120, 1000), training.out)
    assert "an external one" in " ".join(
        new.run(*shared, "--model", main / "model", "--analysis", "new").stdout.split()
    )
    for directory, participant_id in ((main, "sub-0"), (main.with_name("new"), "sub-1000")):
        assert (
            json.loads((directory / "verdict.json").read_text())["models"]["selected"]["verdict"] == "signal"
        )
        pages = [
            (directory / name).read_text() for name in ("report.html", f"participants/{participant_id}.html")
        ]
        for page, phrase in zip(pages, phrases, strict=True):
            assert phrase in page
            assert "<AD>" not in page
            assert "cases and controls" not in page.lower()

    for source in (["--model", main / "model", "--analysis", "other"], ["--reports-only"]):
        assert (
            "--prevalence needs two classes" in new.run(*shared, *source, "--prevalence", 0.1, code=64).stderr
        )
    assert not main.with_name("other").exists()

    tables = [
        pd.read_csv(new.bids / name, sep="\t", index_col=0) for name in ("features.tsv", "participants.tsv")
    ]
    written = (
        read_tsv(main.with_name("new") / "predictions.tsv")
        .query("model == 'selected'")
        .set_index("participant_id")
        .loc[tables[0].index]
    )
    model = load_model(main / "model")
    if column == "prediction":
        np.testing.assert_allclose(model.predict(*tables), written[column], rtol=1e-6)
        with pytest.raises(ValueError, match="Call predict"):
            model.predict_proba(*tables)
    else:
        np.testing.assert_allclose(model.predict_proba(*tables)[:, 1], written[column], atol=1e-6)
        assert model.predict(*tables).tolist() == STAGES[written["predicted"]].tolist()
