"""The command, on datasets whose scans are not real images."""

import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from factories import get_scan_path, write_bids_dataset, write_processed_study

from bids_cad.cli.main import main
from bids_cad.cli.options import build_parser, build_settings
from bids_cad.derivatives.scan import ScanFiles
from bids_cad.simulate import main as simulate


@pytest.mark.parametrize(
    ("options", "expected_exit_code", "message"),
    [
        (["grup"], 17, "invalid choice"),
        ([], 64, "required: level"),
        (["group", "--unknown"], 64, "unrecognized arguments"),
        (["group", "--nprocs", "two"], 64, "invalid int value"),
        (["group", "--harmonization", "shrnk"], 64, "Did you mean 'shrink'"),
        (["group", "--analysis", "../elsewhere"], 64, "names a directory"),
        (["group", "--t-threshold", "-1"], 64, "from 0 up"),
        (["participant", "--nprocs", "0"], 64, "at least 1"),
        (["participant", "--participant-label", "02"], 18, "no participant '02'"),
        (["group", "--features", "freesurfr"], 64, "Did you mean 'freesurfer'"),
        (["group", "--features", "x.tsv"], 66, "no file x.tsv"),
        (["group", "--visit-column", "day"], 64, "needs --phenotype"),
        (["group", "--study", "adjustment", "--models", "svm"], 64, "do not go together"),
        (["group"], 66, "participants.tsv"),
        (["group", "--reports-only"], 66, "no finished analysis"),
    ],
)
def test_invalid_input_gives_a_message_and_its_exit_code(tmp_path, run, options, expected_exit_code, message):
    write_bids_dataset(tmp_path / "bids", ["sub-01"])
    exit_code, output = run(*options)
    assert (exit_code, message in output) == (expected_exit_code, True), output


@pytest.mark.skipif(torch.cuda.is_available(), reason="There is a GPU.")
def test_cuda_is_rejected_without_a_gpu(tmp_path, run):
    write_bids_dataset(tmp_path / "bids", ["sub-01"])
    assert run("participant", "--device", "cuda")[0] == 64


def test_unusable_directories_are_rejected_and_not_modified(tmp_path, run):
    assert run("participant")[0] == 66
    description = write_bids_dataset(tmp_path / "bids", ["sub-01"]) / "dataset_description.json"
    (tmp_path / "out").write_text("a file")
    assert run("participant")[0] == 73
    (tmp_path / "out").unlink()
    original_paths = sorted(write_bids_dataset(tmp_path / "out", ["sub-09"]).rglob("*"))
    assert run("participant")[0] == 64
    assert sorted((tmp_path / "out").rglob("*")) == original_paths
    description.unlink()
    assert main([str(tmp_path / "bids"), str(tmp_path / "new"), "participant"]) == 16


def test_the_option_aliases_of_other_bids_apps_are_accepted(tmp_path):
    options = ["--participant_label", "sub-01", "02", "--n_cpus", "3", "--skip_bids_validator"]
    settings = build_settings(build_parser().parse_args([str(tmp_path), "out", "participant", *options]))
    assert settings.selection.participants == ("01", "02")
    assert (settings.resources.nprocs, settings.skip_bids_validation) == (3, True)


@pytest.mark.parametrize("parser", [build_parser(), simulate.build_parser()], ids=lambda parser: parser.prog)
def test_every_option_is_documented(parser):
    docs = "".join(path.read_text() for path in Path(__file__).parents[1].glob("docs/*.md"))
    options = set(re.findall(r"(?<![\w-])--[a-z_-]+", parser.format_help())) - {"--help"}
    assert options - set(re.findall(r"--[a-z_-]+", docs)) == set()


@pytest.mark.slow
def test_an_invalid_scan_is_not_reprocessed_until_it_changes(tmp_path, run):
    bids = write_bids_dataset(tmp_path / "bids", ["sub-01", "sub-02"])
    (bids / get_scan_path("sub-02")).unlink()
    (bids / get_scan_path("sub-02")).symlink_to("nowhere")
    exit_code, output = run("participant")
    assert exit_code == 1
    assert "damaged or incomplete" in output
    assert "broken link" in output
    assert "damaged or incomplete" in (tmp_path / "out/sub-01.html").read_text()
    exit_code, output = run("participant")
    assert (exit_code, "Processing" in output, "damaged or incomplete" in output) == (1, False, True)
    (bids / get_scan_path("sub-01")).write_text("another file")
    assert "Processing" in run("participant")[1]


@pytest.mark.slow
def test_an_analysis_escapes_user_text_and_is_replaced_only_with_overwrite(tmp_path, run):
    write_processed_study(tmp_path, ["<script>", "=1+1", "$\\x$"] * 20, np.arange(60) % 2 == 0)
    analysis_directory = tmp_path / "out/group/main"
    options = ["group", "--models", "svm", "--confounds"]
    exit_code, output = run(*options)
    assert (exit_code, "Verdict: signal" in output, "simulated" in output) == (0, True, False), output
    page = (analysis_directory / "report.html").read_text()
    assert "&lt;script&gt;" in page
    assert not re.search("<script|<b>", page)
    assert "\t'=1+1\t" in (analysis_directory / "cohort.tsv").read_text()

    scores = (analysis_directory / "scores.tsv").read_text()
    (analysis_directory / "notes.txt").write_text("user notes")
    assert "already finished" in run(*options)[1]
    exit_code, output = run(*options, "--random-seed", "1")
    assert (exit_code, "other settings (random_seed)" in output) == (64, True)
    table = tmp_path / "bids/participants.tsv"
    table.write_text(table.read_text().replace("HC", "n/a", 1))
    exit_code, output = run(*options)
    assert (exit_code, "other participants" in output) == (64, True)
    assert (analysis_directory / "scores.tsv").read_text() == scores
    assert run(*options, "--overwrite")[0] == 0
    assert set(pd.read_csv(analysis_directory / "scores.tsv", sep="\t")["n"]) == {59}
    assert (analysis_directory / "notes.txt").read_text() == "user notes"


@pytest.mark.slow
def test_a_dry_run_counts_the_scans_to_process_and_writes_nothing(tmp_path, run):
    write_processed_study(tmp_path, ["a", "b", "c"] * 8, np.arange(24) % 2 == 0)
    for name in ("sub-03", "sub-04"):
        (tmp_path / "bids" / get_scan_path(name)).write_text(f"{name} again")
    modification_times = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    for level in ("participant", "group"):
        exit_code, output = run(level, "--dry-run")
        assert (exit_code, "2 scans are to be processed" in output) == (0, True), output
    assert "The cohort: 24 of 24" in output
    assert "The cohort: 22 of 24" in run("group", "--dry-run", "--no-process")[1]
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")} == modification_times


@pytest.mark.slow
def test_quality_metrics_and_qc_failures_associated_with_the_diagnosis_are_reported(tmp_path, run):
    is_case = np.arange(72) % 2 == 0
    write_processed_study(tmp_path, ["a"] * 72, is_case)
    for index, case in enumerate(is_case):
        reasons = ["Blurred."] if case and index < 16 else []
        ScanFiles(tmp_path / "out", get_scan_path(f"sub-{index:02}")).write_qc(
            reasons, {"noise": 0.05 + case / 100 + index / 9900}
        )
    exit_code, output = run("group", "--models", "svm", "--site", "--confounds")
    assert (exit_code, "Quality alone     1.00" in output) == (0, True), output
    page = (tmp_path / "out/group/main/report.html").read_text()
    assert "Scan quality alone tells the groups apart" in page
    assert "Failures differ between cases and controls" in page
    assert pd.read_csv(tmp_path / "out/group/main/qc_exclusions.tsv", sep="\t")["failed"].tolist() == [0, 8]


@pytest.mark.slow
def test_single_class_sites_give_no_deconfounded_auc_and_an_explanation(tmp_path, run):
    write_processed_study(tmp_path, ["a", "b"] * 12, np.arange(24) % 2 == 0)
    assert run("group", "--models", "svm")[0] == 0
    selected = json.loads((tmp_path / "out/group/main/verdict.json").read_text())["models"]["selected"]
    assert (selected["verdict"], selected["auc_deconfounded"]) == ("inconclusive", None)
    assert (
        "24 participants are at sites with only cases"
        in (tmp_path / "out/group/main/report.html").read_text()
    )
