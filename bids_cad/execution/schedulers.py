"""The command lines of the supported cluster schedulers."""

import math
import re
import shlex
from dataclasses import dataclass
from pathlib import Path

# These break a Python string literal, or have a meaning in the log path of Slurm or SGE.
SPECIAL_PATH_CHARACTERS = r"['\\\n%$,:]"


@dataclass(frozen=True)
class Scheduler:
    """How to submit and cancel the jobs of one scheduler.

    Attributes:
        arguments_key: the key of `plugin_args` that holds the user's arguments for `submit_program`.
        script_arguments: the end of the submit command, as a format string of `job_name` and `script`.
        job_id_pattern: its first group matches the job ID in the output of `submit_program`.
        job_id_type: the type of job ID that Nipype's plugin for this scheduler expects.
        unsafe_path_pattern: matches a character that the work directory's path must not contain.
        max_job_name_length: the default of the key `max_jobname_len` of `plugin_args`.
    """

    submit_program: str
    cancel_program: str
    arguments_key: str
    script_arguments: str
    job_id_pattern: str
    job_id_type: type[int] | type[str] = int
    unsafe_path_pattern: str = r"[^\w@+=./-]"
    max_job_name_length: int | None = None


# The keys name Nipype's plugins. Its Graph plugins are excluded: they return before their jobs have run.
SCHEDULERS = {
    "SLURM": Scheduler(
        submit_program="sbatch",
        cancel_program="scancel",
        arguments_key="sbatch_args",
        script_arguments="-J {job_name} {script}",
        job_id_pattern=r"^Submitted batch job (\d+)",
        unsafe_path_pattern=SPECIAL_PATH_CHARACTERS,
    ),
    "SGE": Scheduler(
        submit_program="qsub",
        cancel_program="qdel",
        arguments_key="qsub_args",
        script_arguments="-N {job_name} {script}",
        job_id_pattern=r"^Your job (\d+) .* has been submitted",
        unsafe_path_pattern=SPECIAL_PATH_CHARACTERS,
    ),
    "PBS": Scheduler(
        submit_program="qsub",
        cancel_program="qdel",
        arguments_key="qsub_args",
        script_arguments="-N {job_name} {script}",
        job_id_pattern=r"\A([^.\s]+)",
        job_id_type=str,
        max_job_name_length=15,
    ),
    "LSF": Scheduler(
        submit_program="bsub",
        cancel_program="bkill",
        arguments_key="bsub_args",
        script_arguments="-J {job_name} sh {script}",
        job_id_pattern=r"\A[^<]*<(\d+)>",
    ),
    "Condor": Scheduler(
        submit_program="condor_qsub",
        cancel_program="condor_rm",
        arguments_key="qsub_args",
        script_arguments="-N {job_name} {script}",
        job_id_pattern=r"\A\S+ \S+ (\d+)",
    ),
    "OAR": Scheduler(
        submit_program="oarsub",
        cancel_program="oardel",
        arguments_key="oarsub_args",
        script_arguments="-n {job_name} -S {script}",
        job_id_pattern=r'"job_id"\s*:\s*"?(\d+)',
        job_id_type=str,
        max_job_name_length=15,
    ),
}


@dataclass(frozen=True)
class JobRequest:
    """One job to submit. Its logs are written to the directory of `script`."""

    name: str
    script: Path
    memory_gb: float
    cpu_count: int


def build_submit_command(scheduler_name: str, job: JobRequest, user_arguments: str) -> str:
    """Return the shell command that submits `job`. `user_arguments` is shell syntax, and is not quoted."""
    scheduler = SCHEDULERS[scheduler_name]
    script_arguments = scheduler.script_arguments.format(
        job_name=shlex.quote(job.name), script=shlex.quote(str(job.script))
    )
    default_arguments = build_default_arguments(scheduler_name, job, user_arguments)
    return f"{scheduler.submit_program} {user_arguments.strip()} {default_arguments} {script_arguments}"


def build_default_arguments(scheduler_name: str, job: JobRequest, user_arguments: str) -> str:
    """Return the options for the resources and logs of `job`, except those that `user_arguments` sets."""
    memory_mb = math.ceil(1024 * job.memory_gb)
    directory = shlex.quote(str(job.script.parent))
    # Each key is a pattern that matches the start of the user's own option for the same setting.
    match scheduler_name:
        case "SLURM":
            options = {
                r"--mem\b": f"--mem={memory_mb}M",
                r"-c|--cpus": f"-c {job.cpu_count}",
                r"-o|--output": f"-o {directory}/slurm-%j.out",
                r"-e|--error": f"-e {directory}/slurm-%j.out",
            }
        case "SGE":
            # h_vmem would limit the address space, of which PyTorch reserves far more than it uses.
            options = {r"\S*(mem|rss)\w*=": f"-l mem_free={memory_mb}M"}
            if job.cpu_count > 1:
                options[r"-pe\b"] = f"-pe smp {job.cpu_count}"
            options |= {r"-o\b": f"-o {directory}", r"-e\b": f"-e {directory}"}
        case "LSF":
            log_path = shlex.quote(f"{job.script}.log")
            options = {"-o": f"-o {log_path}", "-e": f"-e {log_path}"}
        case "OAR":
            prefix = shlex.quote(str(job.script.with_name(job.name)))
            # -J selects JSON output, which has the job ID.
            options = {"-O": f"-O {prefix}.stdout", "-E": f"-E {prefix}.stderr", "-J": "-J"}
        case _:
            options = {"-o": f"-o {directory}", "-e": f"-e {directory}"}
    return " ".join(
        option for pattern, option in options.items() if not re.search(rf"(^|\s)({pattern})", user_arguments)
    )
