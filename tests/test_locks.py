"""File locks between jobs."""

import errno
import fcntl
import os
import shutil
from pathlib import Path

import pytest

from bids_cad.derivatives.locks import hold_lock, is_abandoned
from bids_cad.errors import CannotWriteError


def refuse_locks(monkeypatch, *error_numbers):
    """Make successive calls of `flock` fail with `error_numbers`."""
    errors = (OSError(number, os.strerror(number)) for number in error_numbers)

    def raise_error(file, operation):
        raise next(errors)

    monkeypatch.setattr(fcntl, "flock", raise_error)


@pytest.mark.parametrize(
    "error_numbers",
    [(errno.ENOSYS,), (errno.ENOLCK,), (errno.EWOULDBLOCK, errno.ENOLCK)],
    ids=["unsupported", "no-lock-service", "after-waiting"],
)
def test_refused_lock_raises_with_path_cause_and_remedy(tmp_path, monkeypatch, error_numbers):
    refuse_locks(monkeypatch, *error_numbers)
    with pytest.raises(CannotWriteError) as raised, hold_lock(tmp_path / "lock"):
        pytest.fail("The block ran without the lock.")
    assert f"Cannot lock {tmp_path / 'lock'}: {os.strerror(error_numbers[-1])}." in str(raised.value)
    assert "on a file system that supports flock" in str(raised.value)


@pytest.mark.slow
def test_group_level_writes_no_analysis_without_its_lock(tmp_path, monkeypatch, run):
    shutil.copytree(Path(__file__).parent / "data/training_sites", tmp_path / "bids")
    refuse_locks(monkeypatch, errno.ENOSYS)
    exit_code, output = run("group", "--features", "volumes.tsv")
    assert exit_code == 73
    assert f"Cannot lock {tmp_path / 'out/logs/locks/main'}" in output
    assert not (tmp_path / "out/group").exists()


def test_error_in_block_propagates_and_releases_lock(tmp_path):
    with pytest.raises(FileNotFoundError), hold_lock(tmp_path / "lock"):
        assert not is_abandoned(tmp_path / "lock")
        (tmp_path / "missing").read_bytes()
    assert is_abandoned(tmp_path / "lock")
