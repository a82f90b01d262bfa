"""The CPU and memory limits of this process. In a container or a batch job, they are below the host's."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

# Slurm, SGE, PBS and LSF report a job's CPU count in these, and do not always enforce it.
SCHEDULER_CPU_VARIABLES = ("SLURM_CPUS_PER_TASK", "SLURM_CPUS_ON_NODE", "NSLOTS", "NCPUS", "LSB_DJOB_NUMPROC")
# The remainder is reserved for the main process and the operating system.
USABLE_MEMORY_FRACTION = 0.9
BYTES_PER_MB = 2**20


def get_cpu_limit(root: Path = Path("/")) -> int:
    """Return the lowest CPU count that the affinity mask, a cgroup or the scheduler allows.

    `root` is the directory that contains `proc` and `sys`.
    """
    limits = [os.process_cpu_count() or 1, *map(_read_scheduler_limit, SCHEDULER_CPU_VARIABLES)]
    for filenames in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        limits += [quota / period for quota, period in _read_cgroup_limits(root, "cpu", filenames)]
    return math.ceil(min(limits))


def get_memory_limit_mb(root: Path = Path("/")) -> int:
    """Return `USABLE_MEMORY_FRACTION` of the lowest limit of the host, a cgroup, Slurm and `RLIMIT_RSS`.

    `root` is the directory that contains `proc` and `sys`.
    """
    # Windows lacks this module, and the commands must import far enough to say that it is not supported.
    import resource

    limits_mb = [
        psutil.virtual_memory().total / BYTES_PER_MB,
        _read_scheduler_limit("SLURM_MEM_PER_NODE"),
        _read_scheduler_limit("SLURM_MEM_PER_CPU") * _read_scheduler_limit("SLURM_CPUS_ON_NODE"),
        _read_scheduler_limit("SLURM_MEM_PER_GPU") * _read_scheduler_limit("SLURM_GPUS_ON_NODE"),
    ]
    # A job that `srun` starts has this limit, and may have no SLURM_MEM variable.
    if (resident_bytes := resource.getrlimit(resource.RLIMIT_RSS)[0]) > 0:
        limits_mb.append(resident_bytes / BYTES_PER_MB)
    for filename in ("memory.max", "memory.limit_in_bytes"):
        limits_mb += [size / BYTES_PER_MB for (size,) in _read_cgroup_limits(root, "memory", [filename])]
    return math.ceil(USABLE_MEMORY_FRACTION * min(limits_mb))


def _read_scheduler_limit(variable: str) -> float:
    """Return infinity if the environment `variable` is unset or, as after `--mem=0`, zero."""
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() and int(text) > 0 else math.inf


def _read_cgroup_limits(root: Path, controller: str, filenames: list[str]) -> Iterator[list[int]]:
    """Yield the integers in `filenames`, for this process's cgroup and each ancestor that sets a limit."""
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, cgroup_name = line.split(":", 2)
            # cgroup v2 has a single hierarchy, whose list of controllers is empty.
            if controllers and controller not in controllers.split(","):
                continue
            cgroup = Path(cgroup_name.lstrip("/"))
            for directory in (cgroup, *cgroup.parents):
                paths = [root / "sys/fs/cgroup" / controllers / directory / name for name in filenames]
                tokens = [token for path in paths if path.is_file() for token in path.read_text().split()]
                if tokens and all(map(str.isdecimal, tokens)):
                    yield list(map(int, tokens))
