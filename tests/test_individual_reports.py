"""From one small study with processed scans to its paper's text, its deviations and its individual pages."""

import json
import os
import re
import shutil

import numpy as np
import pandas as pd
import pytest
from commands import Study
from factories import make_confounds, write_bids_dataset, write_derivatives
from scipy.special import expit, logit
from sklearn.metrics import confusion_matrix
from speed.inputs import write_tables

from bids_cad.cli.main import main
from bids_cad.data import DIRECTORY
from bids_cad.derivatives.writing import read_tsv
from bids_cad.inference.contributions import _occlude_regions
from bids_cad.reports.caveats import explain_refusal

REGIONS = [*pd.read_csv(DIRECTORY / "atlas.tsv", sep="\t")["name"][:9], "Left-Hippocampus"]
CASE_NAME = "<b>AD</b>"


def write_study(root, name, row_count, site=None):
    """Odd participants are cases, with a hippocampus that is 3 SD smaller. The first has a second session."""
    rng = np.random.default_rng(row_count)
    table = make_confounds(row_count, rng, 2).assign(site=site or rng.choice(["a", "b"], row_count))
    labels = np.arange(row_count) % 2
    volumes = 4000 + 200 * rng.normal(size=(row_count, 10)) - 10 * table[["age"]].to_numpy()
    volumes += 500 if site else 0
    volumes[:, -1] -= 600 * labels
    ids = [f"sub-{name}{index}" for index in range(row_count)]
    table = table.assign(participant_id=ids, dx=2 - labels)
    table.loc[row_count - 1, "age"] = 110 if site else np.nan
    scans = [f"{ids[0]}_ses-1", *ids[1:], f"{ids[0]}_ses-2"]
    bids = write_bids_dataset(root / name, scans, table.to_csv(sep="\t", index=False, na_rep="n/a"))
    (bids / "participants.json").write_text(json.dumps({"dx": {"Levels": {"1": "ill", "2": "healthy"}}}))
    for index, (scan, row) in enumerate(zip(scans, volumes, strict=False)):
        measures = {"eTIV": np.nan} | dict(zip(REGIONS, row, strict=True))
        files = write_derivatives(
            bids, root / f"{name}-out", scan, measures, ["Too noisy."] if index == 3 else []
        )
        files.report.write_text("<h1>Scan</h1>")


def run_group(root, name, *options):
    arguments = [
        root / name,
        root / f"{name}-out",
        "group",
        "--no-process",
        "--skip-bids-validation",
        "--nprocs",
        1,
        *options,
    ]
    assert main(list(map(str, arguments))) == 0
    return root / f"{name}-out/group/main"


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """Return the directories of a training analysis, and of its model's run on a new site."""
    root = tmp_path_factory.mktemp("individuals")
    write_study(root, "t", 90)
    write_study(root, "n", 24, "new")
    options = "--control", 2, "--models", "ridge", "additive", "gbdt", "--repeats", 1
    training = run_group(root, "t", *options, "--class-names", f"1={CASE_NAME}")
    return training, run_group(
        root, "n", "--model", training / "model", "--prevalence", 0.1, "--calibration-controls", 9
    )


def read_text(path):
    return " ".join(re.sub(r"<[^>]*>", " ", path.read_text().partition("<body>")[2]).split())


@pytest.mark.slow
def test_deviations_find_the_atrophy_in_training_and_at_a_calibrated_site(study):
    for directory in study:
        z = read_tsv(directory / "deviations.tsv").set_index("participant_id")
        is_case = z.index.str[-1].astype(int) % 2 == 1
        assert list(z) == REGIONS
        assert z["Left-Hippocampus"][is_case].mean() < -2
        assert abs(z[REGIONS[:-1]].mean(axis=None)) < 0.3
    for name in ("feature_effects", "feature_importance"):
        assert read_tsv(study[0] / f"{name}.tsv")["name"][0] == "Left-Hippocampus"


@pytest.mark.slow
def test_contributions_add_up_to_the_log_odds(study):
    totals = read_tsv(study[1] / "contributions.tsv").set_index("participant_id").sum(axis=1)
    predictions = read_tsv(study[1] / "predictions.tsv").query("model == 'selected'")
    assert totals.std() > 1
    assert np.ptp(logit(predictions["probability"].to_numpy()) - totals) < 1e-3


@pytest.mark.slow
def test_a_scored_participants_page(study, browser):
    predictions = read_tsv(study[1] / "predictions.tsv").set_index(["model", "participant_id"])
    expected = expit(logit(predictions["probability"]["selected", "sub-n1"]) + logit(0.1))
    with browser(study[1] / "participants/sub-n1.html") as page:
        answer = page.inner_text("#answer")
        value, low, high = map(float, re.findall(r"([\d.]+)%", answer.replace("95% range", ""))[:3])
        assert value == pytest.approx(100 * expected, abs=0.5)
        assert low <= value <= high
        assert low < high
        assert CASE_NAME in answer
        assert "prevalence of 10%" in answer
        assert page.locator("b, script").count() == 0
        assert page.locator(".drivers td").first.inner_text() == "Left-Hippocampus"
        assert page.locator(".charts svg").count() == 6
        assert page.locator(".maps img").count() == 1
        assert "research tool" in page.inner_text("body")
        assert len(re.findall(rb"/Type\s*/Page\b", page.pdf(format="Letter"))) == 1
        page.click("text=See the scan")
        page.click("#individual-reports a")
        assert page.url.endswith("group/main/participants/sub-n1.html")


@pytest.mark.slow
@pytest.mark.parametrize(("label", "reason"), [("n3", "Too noisy."), ("n23", "age is far outside")])
def test_a_page_without_a_score_gives_the_reason(study, label, reason):
    text = read_text(study[1] / f"participants/sub-{label}.html")
    assert "The model should not answer" in text
    assert reason in text
    assert "Probability" not in text


def test_only_a_model_with_a_signal_answers():
    assert not explain_refusal({"included": True}, "signal")
    for verdict in ("confounded", "no-signal", "inconclusive"):
        assert verdict in explain_refusal({"included": True}, verdict)


@pytest.mark.slow
def test_the_report_has_the_flow_the_measures_and_only_methods_that_ran(study):
    directory = study[0]
    flow = read_tsv(directory / "flow.tsv").drop(columns="site").groupby("outcome").sum()
    assert flow.T.to_dict("list") == {
        "Analysed": [43, 45, 0, 1],
        "Failed quality control": [1, 0, 0, 0],
        "Missing a confound": [1, 0, 0, 0],
    }
    predictions = read_tsv(directory / "predictions.tsv").query("model == 'selected'")
    metrics = read_tsv(directory / "metrics.tsv").set_index("metric")["value"]
    cells = metrics[["true_negatives", "false_positives", "false_negatives", "true_positives"]]
    assert (
        cells.tolist()
        == confusion_matrix(predictions["label"], predictions["probability"] > 0.5).ravel().tolist()
    )
    assert metrics["ppv"] == pytest.approx(cells.iloc[3] / (cells.iloc[3] + cells.iloc[1]))
    text = read_text(directory / "report.html")
    for phrase in ("43 cases (&lt;b&gt;AD&lt;/b&gt;) and 45 controls (healthy)", "depth chosen from 1 and 3"):
        assert phrase in text
    for phrase in (
        "quality-only",
        "support vector",
        "imputed",
        "Image models",
        "clinical model",
        "Obuchowski",
    ):
        assert phrase not in text


@pytest.mark.slow
def test_report_options_change_a_finished_analysis_without_running_it_again(study, tmp_path):
    shutil.copytree(study[0].parents[2], tmp_path, dirs_exist_ok=True)
    assert not (study[0] / "participants").exists()
    directory = run_group(tmp_path, "t", "--reports-only", "--individual-reports", "t5", "--prevalence", 0.02)
    assert [path.name for path in (directory / "participants").iterdir()] == ["sub-t5.html"]
    text = read_text(directory / "participants/sub-t5.html")
    for phrase in ("prevalence of 2%", "not trained on this participant", "AD&lt;/b&gt;"):
        assert phrase in text
    assert "At a prevalence of 2%" in read_text(directory / "report.html")
    assert (
        main(
            [
                str(tmp_path / "t"),
                str(tmp_path / "t-out"),
                "group",
                "--reports-only",
                "--individual-reports",
                "x",
            ]
        )
        == 64
    )


@pytest.mark.slow
def test_batches_in_several_workers_give_the_same_scores_and_pages(study, tmp_path, monkeypatch):
    shutil.copytree(study[0].parents[2], tmp_path, dirs_exist_ok=True)
    shutil.rmtree(tmp_path / "n-out/group")
    monkeypatch.setattr("bids_cad.analysis.scoring.TABLE_BATCH_SIZE", 4)
    monkeypatch.setattr("bids_cad.workflows.group.MIN_PAGES_PER_WORKER", 4)
    options = "--model", study[0] / "model", "--prevalence", 0.1, "--calibration-controls", 9
    directory = run_group(tmp_path, "n", *options, "--nprocs", 2, "--mem-mb", 4096)
    for name in ("predictions", "contributions", "deviations"):
        pd.testing.assert_frame_equal(*(read_tsv(root / f"{name}.tsv") for root in (directory, study[1])))
    actual, expected = (
        {path.name: read_text(path) for path in root.glob("participants/*")} for root in (directory, study[1])
    )
    assert len(actual) > 8
    assert actual == expected


@pytest.mark.slow
def test_table_models_are_trained_and_applied_without_importing_pytorch(tmp_path):
    (tmp_path / "torch.py").write_text("raise SystemError('PyTorch was imported')")
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    write_tables(tmp_path / "tables", 120, 5, 2)
    study = Study(tmp_path / "tables", tmp_path / "out")
    options = ["group", "--features", tmp_path / "tables/features.tsv"]
    study.run(*options, "--models", "ridge", "--repeats", 1, env=environment)
    study.run(*options, "--model", study.out / "group/main/model", "--analysis", "new", env=environment)
    assert len(list(study.out.glob("group/new/participants/*.html"))) == 120


def test_occluding_a_region_of_a_linear_network_removes_its_terms():
    class Network:
        feature_mask = np.arange(60) >= 5

        def decision_function(self, X):
            return X @ (self.feature_mask * np.arange(60.0)) + 3

    X = np.random.default_rng(0).normal(size=(1, 60))
    regions = np.arange(60) // 5
    expected = (X[0] * Network.feature_mask * np.arange(60)).reshape(12, 5).sum(1)
    np.testing.assert_allclose(_occlude_regions(Network(), X, regions)[:, 0], expected, atol=1e-9)
