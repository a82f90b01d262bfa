"""Job submission, with shell scripts in place of a scheduler. tests/system/test_slurm.py uses a real one."""

import os
from functools import partial
from pathlib import Path

import pytest
from nipype import Merge, Node, Workflow
from nipype.pipeline import plugins

from bids_cad.config import Resources
from bids_cad.errors import BadScanError, BidsCadError, UsageError
from bids_cad.execution import cluster
from bids_cad.execution.interfaces import CallableInterface
from bids_cad.execution.plugins import Plugin
from bids_cad.execution.runner import run_workflow
from bids_cad.execution.schedulers import SCHEDULERS, JobRequest, build_default_arguments

EMPTY_QSTAT = "echo '<job_info/>'"
SUBMIT_OUTPUTS = {
    "SLURM": "Submitted batch job 71",
    "SGE": 'Your job 71 ("job") has been submitted',
    "PBS": "71.server",
    "LSF": "Job <71> is submitted to queue <normal>.",
    "Condor": 'Your job 71 ("job") has been submitted',
    "OAR": '{\n"job_id" : "71"\n}',
}
SBATCH = f"echo {SUBMIT_OUTPUTS['SLURM']}"
SQUEUE_UNKNOWN_JOB = "echo Invalid job id specified >&2; exit 1"
RUN_JOB = "sh single/batch/*.sh >/dev/null"


@pytest.fixture
def install_programs(tmp_path, monkeypatch):
    """Return a function that puts shell scripts on the PATH by name. They run in `tmp_path`."""
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setattr(cluster, "RESULT_TIMEOUT_SECONDS", 0.1)

    def install_scripts(**scripts):
        for name, script in scripts.items():
            (tmp_path / name).write_text(f"#!/bin/sh\ncd {tmp_path}\n{script}\n")
            (tmp_path / name).chmod(0o755)

    return install_scripts


def run_single_job(directory, scheduler_name, interface=None, max_tries=0):
    """Return the names of the nodes that succeeded."""
    plugin_path = directory / "plugin.yml"
    plugin_path.write_text(
        f"plugin: {scheduler_name}\nplugin_args: {{max_tries: {max_tries}, retry_timeout: 0}}"
    )
    workflow = Workflow("single", str(directory))
    workflow.config["execution"]["poll_sleep_duration"] = 0.01
    workflow.add_nodes([Node(interface or Merge(1), "job")])
    finished_nodes = []
    run_workflow(workflow, Resources(use_plugin=plugin_path), directory, finished_nodes.append)
    return [node.name for node in finished_nodes]


@pytest.mark.parametrize(
    ("scheduler_name", "user_arguments", "expected"),
    [
        ("SLURM", "--time=5", "--mem=2560M -c 2 -o '/a b'/slurm-%j.out -e '/a b'/slurm-%j.out"),
        ("SLURM", "--mem-per-cpu=9G --cpus-per-task=4 -o x -e y", ""),
        ("SGE", "-q short", "-l mem_free=2560M -pe smp 2 -o '/a b' -e '/a b'"),
        ("SGE", "-l h_rt=9,h_vmem=9G -pe omp 2 -o x -e y", ""),
    ],
)
def test_a_job_requests_the_resources_that_the_user_did_not_set(scheduler_name, user_arguments, expected):
    job = JobRequest("step", Path("/a b/script.sh"), memory_gb=2.5, cpu_count=2)
    assert build_default_arguments(scheduler_name, job, user_arguments) == expected


@pytest.mark.parametrize("scheduler_name", SCHEDULERS)
def test_the_submit_command_and_job_id_match_those_of_nipype(
    tmp_path, monkeypatch, install_programs, scheduler_name
):
    scheduler = SCHEDULERS[scheduler_name]
    submit_script = f"echo \"$@\" >>commands; echo '{SUBMIT_OUTPUTS[scheduler_name]}'"
    install_programs(**{scheduler.submit_program: submit_script, "qstat": EMPTY_QSTAT})
    monkeypatch.setenv("LOGNAME", "user")
    # Nipype requests no resources, so both plugins are given them.
    user_arguments = {"SLURM": "--mem=1G -c 1", "SGE": "-l mem_free=1G"}.get(scheduler_name, "-q short")
    workflow = Workflow("a_long_workflow_name")
    workflow.add_nodes([node := Node(Merge(1), "job", base_dir=tmp_path)])
    script_path = tmp_path / "script.sh"
    script_path.touch()

    def submit_job(plugin_class):
        plugin = plugin_class(plugin_args={scheduler.arguments_key: user_arguments})
        return plugin._submit_batchtask(str(script_path), node), plugin._pending

    actual = submit_job(cluster.PLUGIN_CLASSES[scheduler_name])
    assert actual == submit_job(getattr(plugins, f"{scheduler_name}Plugin"))
    actual_command, expected_command = (tmp_path / "commands").read_text().splitlines()
    assert actual_command == expected_command


@pytest.mark.parametrize(("scheduler_name", "path"), [("SLURM", "it's"), ("SGE", "$HOME"), ("PBS", "a b")])
def test_a_work_directory_that_nipype_would_interpolate_into_code_is_rejected(scheduler_name, path):
    Plugin("MultiProc", {}).check_work_dir(Path(path))
    with pytest.raises(UsageError, match="--work-dir"):
        Plugin(scheduler_name, {}).check_work_dir(Path(path))


@pytest.mark.parametrize("scheduler_name", SCHEDULERS)
def test_a_rejected_submission_is_retried_and_then_quoted(tmp_path, install_programs, scheduler_name):
    submit_script = "echo attempt >>attempts; echo No such queue. >&2; exit 1"
    install_programs(**{SCHEDULERS[scheduler_name].submit_program: submit_script, "qstat": EMPTY_QSTAT})
    with pytest.raises(BidsCadError, match=f"^The plugin {scheduler_name} failed. No such queue.$"):
        run_single_job(tmp_path, scheduler_name, max_tries=2)
    assert (tmp_path / "attempts").read_text().split() == ["attempt"] * 3


def test_a_submission_without_a_job_id_is_reported(tmp_path, install_programs):
    install_programs(sbatch="echo Maintenance today.")
    with pytest.raises(BidsCadError, match="sbatch printed no job ID: 'Maintenance today"):
        run_single_job(tmp_path, "SLURM")


@pytest.mark.slow
def test_a_job_stays_pending_while_squeue_times_out(tmp_path, install_programs):
    squeue = f"""[ -e polled ] || {{ touch polled; echo Socket timed out >&2; exit 1; }}
        {RUN_JOB}; {SQUEUE_UNKNOWN_JOB}"""
    install_programs(sbatch=SBATCH, squeue=squeue)
    assert run_single_job(tmp_path, "SLURM") == ["job"]


@pytest.mark.slow
def test_a_job_without_a_result_file_is_reported(tmp_path, install_programs):
    install_programs(sbatch=SBATCH, squeue=SQUEUE_UNKNOWN_JOB, scancel="true")
    with pytest.raises(BidsCadError, match="The job of job left no result"):
        run_single_job(tmp_path, "SLURM")


@pytest.mark.slow
def test_the_error_of_a_job_keeps_its_type(tmp_path, install_programs):
    from bids_cad.anatomy.conform import conform_scan

    (tmp_path / "scan.nii").write_text("not an image")
    install_programs(sbatch=SBATCH, squeue=f"{RUN_JOB}; {SQUEUE_UNKNOWN_JOB}", scancel="true")
    with pytest.raises(BadScanError, match="damaged or incomplete"):
        run_single_job(
            tmp_path, "SLURM", CallableInterface(function=partial(conform_scan, tmp_path / "scan.nii"))
        )
