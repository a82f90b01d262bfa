"""Run each node of a workflow as a job of a cluster's scheduler.

Nipype's plugins write the job scripts, poll the jobs and load the results. Submission is implemented here,
because theirs ignores the submit program's exit code and a node's resources, and quotes no path.
"""

import os
import re
import stat
import subprocess
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from nipype import Node, Workflow
from nipype.pipeline import plugins
from nipype.pipeline.plugins.sge import qsub_sanitize_job_name

from bids_cad.errors import BidsCadError
from bids_cad.execution.failures import FailureCaptureMixin, MissingResultError, UnexpectedError
from bids_cad.execution.schedulers import SCHEDULERS, JobRequest, build_submit_command

# On a shared file system, a finished job's result file can take this long to become visible.
RESULT_TIMEOUT_SECONDS = 30
# squeue exits with code 1 for every error, so only its standard error distinguishes these.
SLURM_TRANSIENT_ERRORS = ("Socket timed out", "not available at the moment")
SLURM_UNKNOWN_JOB_ERROR = "Invalid job id"


class _SubmissionMixin(FailureCaptureMixin):
    """Mixin for the Nipype plugin that `scheduler_name` names."""

    scheduler_name: str
    plugin_args: dict[str, Any]
    _max_tries: int
    _retry_timeout: float
    _pending: dict[int | str, str]

    def cancel_pending_jobs(self) -> None:
        """Cancel every submitted job whose result has not been collected."""
        if self._pending:
            command = [SCHEDULERS[self.scheduler_name].cancel_program, *map(str, self._pending)]
            # This runs during cleanup, where a new error would hide the one that ended the workflow.
            with suppress(OSError):
                subprocess.run(command, capture_output=True)

    def _submit_batchtask(self, scriptfile: str, node: Node) -> int | str:
        scheduler = SCHEDULERS[self.scheduler_name]
        job = JobRequest(self._build_job_name(node), Path(scriptfile), node.mem_gb, node.n_procs)
        # OAR executes the script itself.
        job.script.chmod(job.script.stat().st_mode | stat.S_IXUSR)
        user_arguments = self.plugin_args.get(scheduler.arguments_key) or ""
        command = build_submit_command(self.scheduler_name, job, user_arguments)
        output = self._submit_with_retries(command)
        # The job ID follows anything that a site's submit wrapper prints.
        matches = list(re.finditer(self.plugin_args.get("jobid_re", scheduler.job_id_pattern), output, re.M))
        if not matches:
            raise BidsCadError(
                f"The plugin {self.scheduler_name} failed. "
                f"{scheduler.submit_program} printed no job ID: {output.strip()!r}."
            )
        job_id = scheduler.job_id_type(matches[-1][1])
        self._register_job(job_id, node, command)
        return job_id

    def _build_job_name(self, node: Node) -> str:
        """Return Nipype's job name: the node, then its enclosing workflows, then the user."""
        # A batch job or a service may have no LOGNAME.
        name = ".".join([*reversed(node.fullname.split(".")), os.environ.get("LOGNAME", "bids-cad")])
        default_length = SCHEDULERS[self.scheduler_name].max_job_name_length
        return qsub_sanitize_job_name(name)[: self.plugin_args.get("max_jobname_len", default_length)]

    def _submit_with_retries(self, command: str) -> str:
        """Return the standard output of `command`. Nipype's `max_tries` does not count the first attempt."""
        for attempt in range(self._max_tries + 1):
            if attempt:
                time.sleep(self._retry_timeout)
            process = _run_shell_command(command)
            if process.returncode == 0:
                return process.stdout
        reason = process.stderr.strip() or (
            f"`{command}` exited with code {process.returncode}: {process.stdout.strip()!r}."
        )
        raise BidsCadError(f"The plugin {self.scheduler_name} failed. {reason}")

    def _register_job(self, job_id: int | str, node: Node, command: str) -> None:
        self._pending[job_id] = node.output_dir()

    def _get_result(self, taskid: int | str) -> dict[str, Any] | None:
        result = super()._get_result(taskid)  # type: ignore[misc]
        if result and result["traceback"]:
            if result["result"] is None:
                result["error"] = MissingResultError()
            else:
                default = UnexpectedError(f"The job {taskid} failed.")
                result["error"] = getattr(result["result"].runtime, "error", default)
        return result


class _SlurmPlugin(_SubmissionMixin, plugins.SLURMPlugin):
    scheduler_name = "SLURM"

    def _is_pending(self, taskid: int) -> bool:
        """Nipype's version ignores the exit code, and so treats a job as ended when squeue times out."""
        process = _run_shell_command(f"squeue -j {taskid}")
        if process.returncode == 0:
            return str(taskid) in process.stdout
        if any(message in process.stderr for message in SLURM_TRANSIENT_ERRORS):
            return True
        if SLURM_UNKNOWN_JOB_ERROR in process.stderr:
            return False
        raise BidsCadError(
            f"`{process.args}` exited with code {process.returncode}: {' '.join(process.stderr.split())}"
        )


class _SgePlugin(_SubmissionMixin, plugins.SGEPlugin):
    scheduler_name = "SGE"

    def _register_job(self, job_id: int | str, node: Node, command: str) -> None:
        super()._register_job(job_id, node, command)
        # The plugin caches the output of qstat, which does not list a new job immediately.
        self._refQstatSubstitute.add_startup_job(job_id, command)


class _PbsPlugin(_SubmissionMixin, plugins.PBSPlugin):
    scheduler_name = "PBS"


class _LsfPlugin(_SubmissionMixin, plugins.LSFPlugin):
    scheduler_name = "LSF"


class _CondorPlugin(_SubmissionMixin, plugins.CondorPlugin):
    scheduler_name = "Condor"


class _OarPlugin(_SubmissionMixin, plugins.OARPlugin):
    scheduler_name = "OAR"


PLUGIN_CLASSES = {
    plugin_class.scheduler_name: plugin_class
    for plugin_class in (_SlurmPlugin, _SgePlugin, _PbsPlugin, _LsfPlugin, _CondorPlugin, _OarPlugin)
}


def run_on_cluster(workflow: Workflow, scheduler_name: str, plugin_args: dict[str, Any]) -> None:
    """Run `workflow` with one job for each node, and cancel the remaining jobs if that is interrupted.

    Args:
        scheduler_name: a key of `SCHEDULERS`.
        plugin_args: Nipype's plugin arguments. Their `status_callback` must report failed nodes.
    """
    workflow.config["execution"]["job_finished_timeout"] = RESULT_TIMEOUT_SECONDS
    plugin = PLUGIN_CLASSES[scheduler_name](plugin_args=plugin_args)
    try:
        workflow.run(plugin)
    finally:
        # The caller is about to remove the jobs' scratch directory.
        plugin.cancel_pending_jobs()


def _run_shell_command(command: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(command, shell=True, capture_output=True, text=True, errors="replace")
