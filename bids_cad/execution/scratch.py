"""The private directory of one run inside the work directory, which concurrent jobs may share."""

import platform
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from bids_cad.derivatives.locks import hold_lock, is_abandoned


@contextmanager
def create_scratch_directory(work_directory: Path) -> Iterator[Path]:
    """Yield a new directory in `work_directory`, and remove it on exit.

    The directories of killed runs are removed first. That covers only this host's runs, since a lock may not
    be visible from another host.
    """
    prefix = f"run-{uuid.uuid5(uuid.NAMESPACE_DNS, platform.node()).hex[:8]}-"
    for lock_path in work_directory.glob(f"{prefix}*/lock"):
        if is_abandoned(lock_path):
            shutil.rmtree(lock_path.parent, ignore_errors=True)
    directory = work_directory / f"{prefix}{uuid.uuid4().hex[:12]}"
    try:
        # The file is named `lock` only once it is locked, so that no other run finds it abandoned.
        with hold_lock(directory / "new"):
            (directory / "new").rename(directory / "lock")
            yield directory
    finally:
        shutil.rmtree(directory, ignore_errors=True)
