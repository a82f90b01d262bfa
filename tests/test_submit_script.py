"""The options that cluster/submit.sh passes to a stub of sbatch. tests/system/test_slurm.py uses Slurm."""

import os
import re
import subprocess
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[1] / "cluster/submit.sh"


@pytest.mark.parametrize(("variable", "job_index"), [("SCAN_SBATCH", 0), ("GROUP_SBATCH", 1)])
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("", {"--mem", "--cpus-per-task"}),
        ("--mem-bind=local", {"--mem", "--cpus-per-task"}),
        ("--mem=64G --cpus-per-task=4", {"--mem", "--cpus-per-task"}),
        ("--mem-per-cpu=2G", {"--mem-per-cpu", "--cpus-per-task"}),
        ("--gpus=1 --mem-per-gpu 16G --cpus-per-gpu=4", {"--mem-per-gpu", "--cpus-per-gpu"}),
    ],
)
def test_memory_and_cores_are_each_requested_once(tmp_path, variable, job_index, options, expected):
    sbatch = tmp_path / "sbatch"
    sbatch.write_text('#!/bin/sh\necho "$@" >> "$0.log"\necho 7\n')
    sbatch.chmod(0o755)
    (tmp_path / "image.sif").touch()
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SCAN_JOBS": "2", variable: options}
    subprocess.run([SCRIPT, "image.sif", ".", "out"], cwd=tmp_path, env=environment, check=True)
    arguments = (tmp_path / "sbatch.log").read_text().splitlines()[job_index]
    assert sorted(re.findall(r"(--mem(?:-per-\w+)?|--cpus-per-\w+)[= ]", arguments)) == sorted(expected)
    assert options in arguments
