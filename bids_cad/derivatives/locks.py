"""File locks between jobs that share a directory. The kernel releases a lock when its holder exits."""

import fcntl
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from bids_cad.derivatives.writing import translate_write_errors
from bids_cad.errors import CannotWriteError

log = logging.getLogger(__name__)


@contextmanager
def hold_lock(path: Path, shared: bool = False, wait_message: str = "") -> Iterator[None]:
    """Hold a lock on the file `path` during the block, and create the file if necessary.

    Args:
        shared: take a shared lock instead of an exclusive one.
        wait_message: logged before blocking, if another job holds a conflicting lock.

    Raises:
        CannotWriteError: if the file cannot be created, or its file system refuses the lock.
    """
    with translate_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        file = path.open("a+b")
    with file:
        try:
            _acquire_lock(file, fcntl.LOCK_SH if shared else fcntl.LOCK_EX, wait_message)
        except OSError as error:
            raise CannotWriteError(
                f"Cannot lock {path}: {error.strerror}. Without locks, concurrent jobs could overwrite each "
                "other's results. Put OUTPUT_DIR and --work-dir on a file system that supports flock, "
                "such as a local disk, Lustre mounted with the flock option, or NFS with its lock service."
            ) from error
        yield


def _acquire_lock(file: BinaryIO, operation: int, wait_message: str) -> None:
    try:
        fcntl.flock(file, operation | fcntl.LOCK_NB)
    except BlockingIOError:
        if wait_message:
            log.info("%s", wait_message)
        fcntl.flock(file, operation)


def is_abandoned(path: Path) -> bool:
    """Return whether the lock file `path` exists and can be locked, which shows that no job holds it."""
    with suppress(OSError), path.open("r+b") as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False
