"""Other operating systems are imitated, so these tests check the package's branches and not the systems."""

import os
import subprocess
import sys

import pytest

import bids_cad
from bids_cad.errors import UnsupportedPlatformError
from bids_cad.workflows import participant

# psutil selects its backend by the platform, so it is imported before that changes.
WINDOWS_SCRIPT = """
import importlib, select, signal, sys
import psutil
sys.modules.update(dict.fromkeys(["resource", "fcntl"]))
del signal.SIGPIPE, signal.SIGKILL, select.poll
main = importlib.import_module(sys.argv[1]).main
sys.platform = "win32"
sys.exit(main(sys.argv[2:]))
"""


@pytest.mark.parametrize(
    "arguments", [["bids_cad.cli.main", "bids", "out", "group"], ["bids_cad.simulate.main", "out"]]
)
def test_a_command_on_windows_points_to_docker_and_wsl(arguments):
    result = subprocess.run(
        [sys.executable, "-c", WINDOWS_SCRIPT, *arguments], capture_output=True, text=True
    )
    assert result.returncode == 1
    (message,) = result.stderr.splitlines()
    assert "error: Windows is not supported. Run bids-cad in Docker, or install it in WSL 2" in message


@pytest.mark.parametrize("name", ["evaluate", "load_model"])
def test_the_python_interface_on_windows_points_to_docker_and_wsl(monkeypatch, name):
    monkeypatch.setattr(sys, "platform", "win32")
    with pytest.raises(UnsupportedPlatformError, match=r"Docker.*WSL"):
        getattr(bids_cad, name)


@pytest.mark.parametrize(("platform", "expected_count"), [("darwin", 1), ("linux", 2)])
def test_openmp_has_one_thread_on_macos(tmp_path, monkeypatch, run, platform, expected_count):
    (tmp_path / "bids").mkdir()
    thread_counts = []

    def record_thread_counts(settings):
        thread_counts.extend([settings.resources.threads, int(os.environ["OMP_NUM_THREADS"])])

    monkeypatch.setattr(participant, "run_participant_level", record_thread_counts)
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    monkeypatch.setattr(sys, "platform", platform)
    exit_code, output = run("participant", "--nprocs", 2, "--omp-nthreads", 2, "--device", "cpu")
    assert (exit_code, thread_counts) == (0, [expected_count] * 2), output
    assert ("--omp-nthreads is set to 1" in output) == (platform == "darwin")
