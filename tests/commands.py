"""Run the installed commands, as a user does."""

import hashlib
import re
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[1]
NOBODY = 65534
AS_NOBODY = ["setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"]
PARTICIPANT_COUNT = 10
SIMULATE = ["--participants", PARTICIPANT_COUNT, "--sites", 2]
SIMULATE += ["--site-prevalence", 0.2, "--disease-atrophy", 0.3]
# With so few participants, the default anatomical variation would hide the disease from a voxel-wise test.
SIMULATE += ["--anatomy", 0.4]
GROUP = ["group", "--confounds", "eTIV"]
SMALL_STUDY = ["--study", "t-masking", "--analysis", "paper", "--match", "age", "--study-permutations", 1]
SMALL_STUDY += ["--study-thresholds", 2, 99, "--study-voxel-size", 7]


def read_demo_options():
    """Return the simulator options of `make demo`."""
    return re.search(r"(?m)^DEMO_STUDY := (.*)", (ROOT / "Makefile").read_text())[1].split()


def build_command(name, *arguments):
    """Return the argument list for the program `name`, from this Python environment or else from PATH."""
    installed_path = Path(sys.executable).parent / name
    return list(map(str, [installed_path if installed_path.exists() else name, *arguments]))


def run_command(*arguments, code=0, **options):
    """Run a program, and assert that its exit code is `code`. None accepts any exit code."""
    result = subprocess.run(build_command(*arguments), capture_output=True, text=True, **options)
    assert code in (None, result.returncode), result.stdout + result.stderr
    return result


def wait_until(condition, seconds=300):
    """Poll `condition` until it returns a true value, and return that value. `seconds` is the timeout."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"Timed out after {seconds} seconds."
        time.sleep(0.005)
    return result


def hash_files(root):
    """Return the SHA-256 of each file under `root` by relative path, except lock files and Slurm logs."""
    paths = {path.relative_to(root).as_posix(): path for path in root.rglob("*") if path.is_file()}
    return {
        name: hashlib.sha256(path.read_bytes()).hexdigest()
        for name, path in paths.items()
        if not re.search(r"^logs/(locks|slurm)/|/\.lock$", name)
    }


@dataclass(frozen=True)
class Study:
    """The BIDS directory and the output directory of a study."""

    bids: Path
    out: Path

    def run(self, *arguments, **options):
        """Run bids-cad on this study. `options` are those of `run_command`."""
        return run_command("bids-cad", self.bids, self.out, *arguments, **options)

    def start(self, *arguments):
        """Start bids-cad on this study in a new session, as a terminal does, and return the process."""
        return subprocess.Popen(
            build_command("bids-cad", self.bids, self.out, *arguments),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
            # A shell's background jobs ignore Ctrl-C, and their children inherit that.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
