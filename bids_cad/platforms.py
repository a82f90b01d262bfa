"""What the package requires of the operating system."""

import os
import sys

from bids_cad.errors import UnsupportedPlatformError


def check_platform() -> None:
    """Raise UnsupportedPlatformError on Windows, which has no fork server, `flock` or resource limits."""
    if sys.platform == "win32":
        raise UnsupportedPlatformError(
            "Windows is not supported. Run bids-cad in Docker, or install it in WSL 2, the Windows Subsystem "
            "for Linux. The README has the commands."
        )


def has_openmp_conflict() -> bool:
    """Return whether a second OpenMP thread can crash the process.

    On macOS, PyTorch, scikit-learn and LightGBM each load their own libomp, and its worker threads then
    crash in either import order: https://github.com/pytorch/pytorch/issues/121101.
    """
    return sys.platform == "darwin"


def prepare_platform() -> None:
    """Check the platform, and configure OpenMP for it. Call this before a numerical library is imported."""
    check_platform()
    if has_openmp_conflict():
        os.environ["OMP_NUM_THREADS"] = "1"
