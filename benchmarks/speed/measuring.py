"""Measure the CPU time, wall time and peak memory of a command or a call, in new processes."""

import ctypes
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout, suppress
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple

import psutil

PR_SET_CHILD_SUBREAPER = 36
# Reading the memory maps is slow, and would take time from a command that uses every core.
SAMPLE_SECONDS = 0.5
SAMPLING_SHARE = 0.02
KIB_PER_GB = 976_562


class Cost(NamedTuple):
    """The resources that one measured command or call used."""

    cpu_seconds: float
    wall_seconds: float
    peak_gb: float


def run_in_subprocess(function, *arguments):
    """Return `function(*arguments)` from a spawned process, whose peak memory excludes its parent's."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def measure_call(prepare, *arguments):
    """Return the `Cost` of the callable that `prepare(*arguments)` returns.

    The times exclude `prepare`. The peak memory includes its imports and the input that it creates.
    """
    return run_in_subprocess(_measure_call, prepare, arguments)


def _measure_call(prepare, arguments):
    with redirect_stdout(sys.stderr):
        work = prepare(*arguments)
        cpu_start = time.process_time()
        wall_start = time.perf_counter()
        work()
        cpu_seconds = time.process_time() - cpu_start
        wall_seconds = time.perf_counter() - wall_start
    (peak_kib,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return Cost(cpu_seconds, wall_seconds, int(peak_kib) / KIB_PER_GB)


def measure_command(*arguments, cwd=None, until=None):
    """Return the `Cost` of a command and its descendants. It is killed once it prints the text `until`."""
    return run_in_subprocess(_measure_command, list(map(str, arguments)), cwd, until)


def _measure_command(arguments, cwd, until):
    # The command does not wait for its fork server. As a subreaper, this process inherits it, and its usage.
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1)
    finished = threading.Event()
    memory_samples = [0]
    usages = []
    threading.Thread(target=_sample_memory, args=(finished, memory_samples), daemon=True).start()
    with tempfile.TemporaryFile("w+") as log:
        start = time.perf_counter()
        process = subprocess.Popen(
            arguments, cwd=cwd, stdout=subprocess.PIPE if until else log, stderr=log, start_new_session=True
        )
        if until and any(until.encode() in line for line in process.stdout):
            os.killpg(process.pid, signal.SIGKILL)
        with suppress(ChildProcessError):
            while True:
                pid, status, usage = os.wait4(-1, 0)
                usages.append(usage)
                if pid == process.pid:
                    wall_seconds = time.perf_counter() - start
                    exit_code = os.waitstatus_to_exitcode(status)
        finished.set()
        log.seek(0)
        if exit_code != (-signal.SIGKILL if until else 0):
            raise RuntimeError(f"{' '.join(arguments)} exited with code {exit_code}:\n{log.read()[-2000:]}")
    peak = max(*memory_samples, *(1024 * usage.ru_maxrss for usage in usages))
    return Cost(sum(usage.ru_utime + usage.ru_stime for usage in usages), wall_seconds, peak / 1e9)


def _sample_memory(finished, memory_samples):
    """Append the descendants' total PSS, which counts a shared page once, until `finished` is set."""
    start = 0.0
    while not finished.wait(max(SAMPLE_SECONDS, (time.thread_time() - start) / SAMPLING_SHARE)):
        start = time.thread_time()
        with suppress(psutil.Error):
            memory_samples.append(
                sum(child.memory_full_info().pss for child in psutil.Process().children(True))
            )
