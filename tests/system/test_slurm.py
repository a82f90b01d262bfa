"""`make test-slurm` runs these with a real single-node Slurm. The job arrays need the SIF in SIF."""

import os
import re
import shutil
import signal
import time

import pytest
from commands import (
    AS_NOBODY,
    GROUP,
    ROOT,
    SMALL_STUDY,
    Study,
    build_command,
    hash_files,
    run_command,
    wait_until,
)


def read_queue():
    time.sleep(0.5)
    return run_command("squeue", "--noheader").stdout


def list_jobs(name_prefix):
    """Include finished jobs, which tools/with_slurm.sh retains for a day."""
    lines = run_command("scontrol", "--oneliner", "show", "jobs").stdout.splitlines()
    return [dict(re.findall(r"(\w+)=(\S*)", line)) for line in lines if f"JobName={name_prefix}" in line]


def write_plugin_file(directory, arguments="--time=20"):
    (directory / "slurm.yml").write_text(f"plugin: SLURM\nplugin_args:\n  sbatch_args: {arguments}\n")
    return ["--use-plugin", directory / "slurm.yml"]


@pytest.fixture(scope="module")
def local_study_hashes(reference, tmp_path_factory):
    out = shutil.copytree(reference.out, tmp_path_factory.mktemp("local") / "out")
    Study(reference.bids, out).run("group", *SMALL_STUDY)
    return hash_files(out / "group/paper")


def test_scans_and_folds_as_jobs_give_the_local_results(reference, copy_without, tmp_path):
    study = copy_without("001", "002")
    study.run("participant", *write_plugin_file(tmp_path))
    assert [(job["MinMemoryNode"], job["NumCPUs"]) for job in list_jobs("register")] == [("2.50G", "1")] * 2
    study.run(*GROUP, *write_plugin_file(tmp_path))
    assert hash_files(study.out) == hash_files(reference.out)


def test_a_studys_trainings_as_jobs_give_the_local_results(local_study_hashes, copy_without, tmp_path):
    study = copy_without()
    study.run("group", *SMALL_STUDY, *write_plugin_file(tmp_path, "--mem=3G"))
    assert [job["MinMemoryNode"] for job in list_jobs("network")] == ["3G"] * 10
    assert hash_files(study.out / "group/paper") == local_study_hashes


def test_sigint_cancels_the_jobs(copy_without, tmp_path):
    with copy_without("001", "002", "003").start("participant", *write_plugin_file(tmp_path)) as job:
        queued_lines = wait_until(lambda: len(lines := read_queue().splitlines()) == 3 and lines)
        os.killpg(job.pid, signal.SIGINT)
        assert job.wait(20) == 130
    wait_until(lambda: not read_queue(), 60)
    states = {job["JobId"]: job["JobState"] for job in list_jobs("strip")}
    assert "CANCELLED" in {states[line.split()[0]] for line in queued_lines}


def test_a_rejection_is_quoted_and_a_cancelled_job_fails_only_its_scan(copy_without, tmp_path):
    study = copy_without("001")
    output = study.run("participant", *write_plugin_file(tmp_path, "--partition=none"), code=1).stderr
    assert "invalid partition specified: none" in output
    with study.start("participant", *write_plugin_file(tmp_path)) as job:
        run_command("scancel", wait_until(read_queue).split()[0])
        output = job.communicate(timeout=90)[0]
    assert (job.returncode, "left no result" in output, "9 of 10 scans pass" in output) == (1, True, True)


def test_the_default_resources_are_those_of_the_job(reference):
    command = build_command("bids-cad", reference.bids, reference.out, "participant")
    assert "Using 1 cores and up to 1.8 GB" in run_command("srun", "-c1", "--mem=2G", *command).stderr


def test_job_arrays_from_the_sif(reference, local_study_hashes, copy_without, world_writable_directory):
    """Submit as an unprivileged user. The job of one damaged scan fails, and later stages must still run."""
    if not os.path.isfile(os.environ.get("SIF", "")):  # noqa: PTH113
        pytest.skip("There is no SIF. `make container` builds it.")
    bids = shutil.copytree(reference.bids, world_writable_directory / 'des "données", brutes')
    study = Study(
        bids, shutil.move(copy_without("001", "002").out, world_writable_directory / "mes résultats")
    )
    (bids / "sub-011/anat").mkdir(parents=True)
    (bids / "sub-011/anat/sub-011_T1w.nii.gz").write_text("truncated")
    environment = {"SCAN_JOBS": "3", "PARTS": "2", "GROUP_SBATCH": "--cpus-per-task=1 --mem=4G"}
    environment |= {
        "CONTAINER_OPTIONS": "--unsquash",
        "HOME": str(world_writable_directory),
        "PATH": os.environ["PATH"],
    }
    environment["SLURM_CONF"] = os.environ["SLURM_CONF"]
    submit_script = shutil.copytree(ROOT / "cluster", world_writable_directory / "cluster") / "submit.sh"
    sif = shutil.copy(os.environ["SIF"], world_writable_directory)
    run_command("chmod", "-R", "a+rwX", world_writable_directory)
    run_command(
        *AS_NOBODY,
        submit_script,
        sif,
        bids,
        study.out,
        *SMALL_STUDY,
        env=environment,
        cwd=world_writable_directory,
    )
    wait_until(lambda: not read_queue(), 1200)
    logs = {path.name: path.read_text() for path in sorted(study.out.glob("logs/slurm/*"))}
    assert sorted(job["JobState"] for job in list_jobs("bids-cad-scans")) == ["COMPLETED"] * 2 + ["FAILED"], (
        logs
    )
    assert all("Using 1 cores and up to 3.6 GB" in text for text in logs.values()), logs
    assert ["Analysing" in text for text in logs.values()] == [False, True, True, False, False, False], logs
    assert hash_files(study.out / "group/paper")["trainings.tsv"] == local_study_hashes["trainings.tsv"]
    assert hash_files(study.out / "sub-001") == hash_files(reference.out / "sub-001")
