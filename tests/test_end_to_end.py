"""Simulate a small study, and run `group` on it as the only command."""

import json
import os
import re
import shlex
import shutil
import signal
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from commands import GROUP, PARTICIPANT_COUNT, SIMULATE, SMALL_STUDY, Study, run_command, wait_until
from playwright.sync_api import expect

from bids_cad.simulate.main import build_parser

pytestmark = pytest.mark.slow

SPACE = "MNI152NLin2009cSym"


def read_table(path):
    return pd.read_csv(path, sep="\t")


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """Return the BIDS directory, the output directory and the completed process of `group`."""
    directory = tmp_path_factory.mktemp("a study")
    run_command("bids-cad-simulate", directory / "bids", *SIMULATE)
    result = run_command("bids-cad", directory / "bids", directory / "out", *GROUP)
    return directory / "bids", directory / "out", result


def test_the_command_shows_progress_and_ends_with_the_verdict_and_the_report(study):
    _, out, result = study
    assert f"{PARTICIPANT_COUNT}/{PARTICIPANT_COUNT} scans, 00:00 left" in result.stderr
    assert "Warning" not in result.stderr
    # Ten participants are too few for a deconfounded AUC. test_image_analysis.py checks a larger cohort.
    assert "Verdict: inconclusive" in result.stdout
    assert result.stdout.endswith(f"Report: {out / 'group/main/report.html'}\n")
    assert "These data are simulated" in (out / "group/main/report.html").read_text()


def test_the_files_are_those_documented(study):
    out = study[1]
    assert {path.name.removeprefix("sub-001_") for path in (out / "sub-001/anat").iterdir()} == {
        *(
            f"{space}desc-preproc_T1w.{extension}"
            for space in ("", f"space-{SPACE}_")
            for extension in ("nii.gz", "json")
        ),
        *(f"label-{tissue}_probseg.nii.gz" for tissue in ("GM", "WM", "CSF", "L")),
        *(f"space-{SPACE}_res-2_label-GM_desc-modulated_map.{extension}" for extension in ("nii.gz", "json")),
        f"space-{SPACE}_res-2_desc-logjacobian_map.nii.gz",
        f"from-T1w_to-{SPACE}_mode-image_xfm.h5",
        f"from-{SPACE}_to-T1w_mode-image_xfm.h5",
        *["desc-brain_mask.nii.gz", "dseg.nii.gz", "atlas-CerebrA_dseg.nii.gz"],
        *["atlas-CerebrA_volumes.tsv", "atlas-CerebrA_thickness.tsv", "qc.json"],
    }
    assert {path.name for path in (out / "group/main").iterdir()} == {
        *["report.html", "settings.json", "verdict.json", "features_harmonized.json"],
        *["cohort.tsv", "columns.tsv", "features.tsv", "features_harmonized.tsv", "folds.tsv"],
        *["predictions.tsv", "scores.tsv", "predictability.tsv", "qc_exclusions.tsv"],
        *["predictability_images.tsv", "gradcam.nii.gz", "gradcam_regions.tsv"],
        *["weights.tsv", "subgroups.tsv", "feature_effects.tsv", "quality.tsv", "model", "figures"],
        *["clusters.json", "clusters.tsv", "contributions.tsv", "feature_importance.tsv"],
        *["decision_curve.tsv", "flow.tsv", "metrics.tsv"],
        *(f"{kind}_{name}.nii.gz" for kind in ("tmap", "tmask", "logp") for name in ("GM", "logjacobian")),
    }
    assert (out / "sub-001.html").read_text().count("<img") == 4
    assert not list(out.glob(".work/*"))


@pytest.mark.parametrize("path_index", [0, 1], ids=["simulated", "derivatives"])
def test_the_official_validator_accepts_the_dataset(study, path_index):
    issues = json.loads(run_command("bids-validator-deno", "--format", "json", study[path_index]).stdout)[
        "issues"
    ]
    assert [issue for issue in issues["issues"] if issue["severity"] == "error"] == []


def test_the_tissue_labels_are_those_of_bids_and_one_table_applies_to_the_atlas(study):
    anat_directory = study[1] / "sub-001/anat"
    labels = nib.load(anat_directory / "sub-001_dseg.nii.gz").get_fdata()
    for label, tissue in enumerate(["GM", "WM", "CSF"], 1):
        fractions = nib.load(anat_directory / f"sub-001_label-{tissue}_probseg.nii.gz").get_fdata()
        assert set(labels[fractions > 0.6]) == {label}
    for path in anat_directory.glob("*_probseg.nii.gz"):
        assert nib.load(path).get_fdata().max() <= 1
    assert [path.name for path in study[1].rglob("*dseg.tsv")] == ["atlas-CerebrA_dseg.tsv"]


def test_thickness_is_among_the_features_of_the_analysis_and_of_its_model(study):
    thickness = read_table(study[1] / "sub-001/anat/sub-001_atlas-CerebrA_thickness.tsv")
    assert list(thickness) == ["name", "thickness_mm"]
    names = list(thickness["name"] + "_thickness")
    assert "Left-Entorhinal_thickness" in names
    features = read_table(study[1] / "group/main/features.tsv")
    assert features.loc[0, names].tolist() == thickness["thickness_mm"].tolist()
    model = json.loads((study[1] / "group/main/model/model.json").read_text())
    assert set(names) < set(model["about"]["feature_names"])


def test_the_measures_correlate_with_the_ground_truth(study):
    truth = read_table(study[0] / "derivatives/truth/truth.tsv")
    features = read_table(study[1] / "group/main/features.tsv")
    cohort = read_table(study[1] / "group/main/cohort.tsv")
    assert cohort["included"].all()
    assert cohort["eTIV"].corr(truth["intracranial_mm3"]) > 0.98
    assert features.filter(like="Hippocampus").sum(axis=1).corr(truth["hippocampus_mm3"]) > 0.9
    assert features["Total-Ventricles"].corr(truth["ventricles_mm3"]) > 0.95


def test_the_t_map_finds_the_planted_region(study):
    planted = nib.load(study[0] / f"derivatives/truth/space-{SPACE}_desc-disease_dseg.nii.gz").get_fdata()
    t_map = nib.load(study[1] / "group/main/tmap_GM.nii.gz").get_fdata()
    medial_temporal = planted[::2, ::2, ::2] == 1
    assert t_map[medial_temporal].mean() < -3
    assert abs(np.median(t_map[t_map != 0])) < 1


def test_grad_cam_peaks_in_the_brain_and_names_its_regions(study):
    grad_cam, t_map = (
        nib.load(study[1] / f"group/main/{name}.nii.gz").get_fdata() for name in ("gradcam", "tmap_GM")
    )
    assert grad_cam[t_map != 0].max() == 1
    assert not grad_cam[t_map == 0].any()
    assert read_table(study[1] / "group/main/gradcam_regions.tsv")["share"].sum() == pytest.approx(1)


def test_each_model_scores_each_participant_once(study):
    predictions = read_table(study[1] / "group/main/predictions.tsv")
    probabilities = predictions.pivot(index="participant_id", columns="model", values="probability")
    assert set(probabilities) == {
        "selected",
        "svm",
        "gbdt",
        "ridge",
        "adaptive",
        "additive",
        "focal",
        "voxel-linear",
        "cnn",
        "confounds-only",
        "quality-only",
    }
    assert probabilities.shape[0] == PARTICIPANT_COUNT
    assert ((probabilities >= 0) & (probabilities <= 1)).all(axis=None)


def test_the_report_works_offline_and_its_viewer_responds_to_input(study, browser):
    with browser(study[1] / "group/main/report.html") as page:
        readout = page.locator("#viewer output")
        canvas = page.locator("#viewer canvas").nth(2)
        expect(readout).to_contain_text("mm)")
        before = canvas.screenshot()
        for name, voxel in {"Left to right": 46, "Back to front": 90, "Bottom to top": 60}.items():
            page.get_by_label(name).fill(str(voxel))
        t_map = nib.load(study[1] / "group/main/tmap_GM.nii.gz")
        value = t_map.get_fdata()[*np.rint(np.linalg.inv(t_map.affine) @ [-28, -20, -14, 1]).astype(int)[:3]]
        match = re.match(r"Left-Hippocampus \(-28, -20, -14 mm\): (\S+)\.", readout.text_content())
        assert float(match[1]) == pytest.approx(value, abs=0.05 + np.abs(t_map.get_fdata()).max() / 254)
        assert canvas.screenshot() != before
        canvas.click(position={"x": 0.8 * canvas.bounding_box()["width"], "y": 100})
        assert re.search(r"\(4\d, ", readout.text_content())
        page.get_by_label("Show").select_option("Grad-CAM")
        expect(readout).to_contain_text("mm): 1.0")
        worst_participant = read_table(study[1] / "group/main/quality.tsv")["participant_id"][0]
        page.locator("table a").first.click()
        expect(page.locator("h1")).to_have_text(worst_participant)


def test_the_tutorials_commands_run(study, tmp_path):
    """The commands run on this module's smaller study, whose scans are already processed."""
    (tmp_path / "study").symlink_to(study[0])
    shutil.copytree(study[1], tmp_path / "out", ignore=shutil.ignore_patterns("group"))
    # The tutorial's sham diagnosis has too few controls in this study, so the real one stands in for it.
    participants = read_table(study[0] / "participants.tsv").set_index("participant_id")
    participants["group"].rename("sham").to_csv(tmp_path / "sham.csv")
    text = (Path(__file__).parents[1] / "docs/tutorial.md").read_text()
    commands = [shlex.split(line) for line in re.findall(r"(?m)^    (bids-cad.*)", text)]
    assert build_parser().parse_args(commands[0][1:])
    output = ""
    for arguments in commands[1:]:
        # The image models have run on these scans already.
        if "--confounds" in arguments:
            arguments += ["--models", "svm"]
        output += run_command(*arguments, cwd=tmp_path).stdout
    for documented_line in re.findall(r"(?m)^    ((?:Verdict|Overlap|Is there|Who was)[^:?]*[:?])", text):
        assert documented_line in output
    assert len(read_table(tmp_path / "out/group/one/predictions.tsv").query("model == 'selected'")) == 1


def test_a_scan_gets_the_same_score_alone_as_in_a_batch_and_another_engine_is_refused(study, run, tmp_path):
    (tmp_path / "bids").symlink_to(study[0])
    shutil.copytree(study[1], tmp_path / "out", ignore=shutil.ignore_patterns("group"))
    options = ["group", "--model", study[1] / "group/main/model", "--calibration-controls", 0]
    assert run(*options, "--analysis", "all")[0] == run(*options, "--participant-label", "007")[0] == 0
    batch_predictions, single_predictions = (
        read_table(tmp_path / f"out/group/{name}/predictions.tsv") for name in ("all", "main")
    )
    assert single_predictions["model"].nunique() == 9
    assert set(single_predictions["model"]) == {
        "selected",
        *read_table(study[1] / "group/main/folds.tsv")["model"],
    }
    assert batch_predictions["in_training"].all()
    pd.testing.assert_frame_equal(
        single_predictions,
        batch_predictions.query("participant_id == 'sub-007'").reset_index(drop=True),
        check_exact=True,
    )
    for record in tmp_path.glob("out/sub-*/log/*.json"):
        record.write_text(record.read_text().replace('"algorithm": 3', '"algorithm": 2'))
    exit_code, output = run(*options, "--analysis", "older")
    assert exit_code == 64
    assert "version 3 of the processing" in output
    assert "from version 2" in output
    for record in tmp_path.glob("out/sub-*/log/*.json"):
        record.write_text(record.read_text().replace("torch", "fsl"))
    exit_code, output = run(*options, "--analysis", "fsl")
    assert exit_code == 64
    assert "registered by torch, and features from fsl differ" in output


def test_the_masking_study_resumes_after_a_kill_and_writes_the_papers_figures(study, browser):
    bids, out, _ = study
    with Study(bids, out).start("group", *SMALL_STUDY) as first:
        assert any("10 trainings" in line for line in first.stdout)
        wait_until(lambda: len(list(out.glob(".work/*/results/network*.pickle"))) >= 3)
        os.killpg(first.pid, signal.SIGKILL)
    finished_results = list(out.glob(".work/*/results/network*.pickle"))
    second = Study(bids, out).run("group", *SMALL_STUDY, "-v")
    assert len(set(re.findall(r'Executing "(network\w+)"', second.stdout))) == 10 - len(finished_results)

    directory = out / "group/paper"
    assert {path.name for path in directory.iterdir()} == {
        *["report.html", "settings.json", "cohort.tsv", "columns.tsv"],
        *["splits.tsv", "trainings.tsv", "tmap_T1w.nii.gz"],
        *["table1_performance.tsv", "table2_enhancement.tsv", "figure3.tsv", "figure3.png", "figure4.png"],
        *["gradcam_t-0.nii.gz", "gradcam_t-2.nii.gz", "gradcam_regions.tsv"],
    }
    trainings = read_table(directory / "trainings.tsv")
    assert trainings["configuration"].nunique() == 7 + 5
    empty_mask_trainings = trainings.query("setting == 99")
    assert len(empty_mask_trainings) == 5
    assert (empty_mask_trainings["voxels"] == 0).all()
    assert (empty_mask_trainings.filter(regex="accuracy|auc") == 0.5).all(axis=None)
    with browser(directory / "report.html") as page:
        assert "the mask was empty" in page.inner_text("body")
    grad_cam = nib.load(directory / "gradcam_t-2.nii.gz")
    np.testing.assert_array_equal(grad_cam.affine, nib.load(out / "group/main/tmap_GM.nii.gz").affine)
    assert grad_cam.get_fdata().max() == 1


def test_a_second_run_modifies_no_file(study):
    bids, out, first = study

    def get_modification_times():
        files = [
            *bids.glob("sub-*/anat/*"),
            *out.glob("sub-*/*/*"),
            *out.glob("*.html"),
            *out.glob("group/*/*"),
        ]
        return {path: path.stat().st_mtime_ns for path in files}

    before = get_modification_times()
    run_command("bids-cad-simulate", bids, *SIMULATE)
    assert (
        f"{PARTICIPANT_COUNT} of {PARTICIPANT_COUNT} scans pass"
        in run_command("bids-cad", bids, out, "participant").stdout
    )
    assert run_command("bids-cad", bids, out, *GROUP).stdout == first.stdout
    assert get_modification_times() == before


def test_deleted_files_are_regenerated_identically(study):
    bids, out, _ = study
    deleted_paths = [
        *bids.glob("sub-002/anat/*"),
        *out.glob("sub-002/anat/*volumes.tsv"),
        out / "sub-003.html",
    ]
    contents = [path.read_bytes() for path in deleted_paths]
    for path in deleted_paths:
        path.unlink()
    run_command("bids-cad-simulate", bids, *SIMULATE)
    assert "1/1 scans" in run_command("bids-cad", bids, out, "participant").stderr
    assert [path.read_bytes() for path in deleted_paths] == contents
