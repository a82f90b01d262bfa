"""How errors reach the user: from a worker process, through a library's wrapper, and on a closed pipe."""

import errno
import os
import signal
import subprocess
from functools import partial
from pathlib import Path

import pytest
from commands import build_command
from factories import write_bids_dataset
from nipype import Node, Workflow

from bids_cad.cli.running import run_command
from bids_cad.config import Resources
from bids_cad.derivatives.writing import translate_write_errors
from bids_cad.errors import BidsCadError, CannotWriteError, DiskFullError, to_user_error
from bids_cad.execution import failures
from bids_cad.execution.interfaces import CallableInterface
from bids_cad.execution.runner import run_workflow


def raise_os_error(error_number):
    raise OSError(error_number, os.strerror(error_number))


@pytest.mark.parametrize("error_number", [errno.ENOSPC, errno.EDQUOT])
def test_a_wrapped_disk_full_error_names_its_path(capsys, error_number):
    def write_through_library():
        try:
            with translate_write_errors(Path("scores.tsv")):
                raise_os_error(error_number)
        except CannotWriteError as error:
            raise RuntimeError("The library failed.") from error

    assert run_command("program", write_through_library) == 73
    assert f"Cannot write scores.tsv: {os.strerror(error_number)}. Finished" in capsys.readouterr().err


def test_only_the_errno_identifies_a_full_disk():
    assert to_user_error(ValueError(os.strerror(errno.ENOSPC))) is None
    assert to_user_error(OSError(errno.EACCES, os.strerror(errno.ENOSPC))) is None
    cleanup_error = FileNotFoundError()
    cleanup_error.__context__ = OSError(errno.ENOSPC, "any text")
    assert isinstance(to_user_error(cleanup_error), DiskFullError)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "exit_code", "message"),
    [
        (partial(signal.raise_signal, signal.SIGKILL), 1, "worker was killed"),
        (partial(os.stat, ""), 1, r"^FileNotFoundError: .* \(details in .*crash-step"),
        (partial(raise_os_error, errno.ENOSPC), 73, "No space left on device"),
    ],
)
def test_a_failure_in_a_worker_ends_the_run_with_a_message(tmp_path, function, exit_code, message):
    workflow = Workflow("test", str(tmp_path))
    workflow.add_nodes([Node(CallableInterface(function=function), "step")])
    with pytest.raises(BidsCadError, match=message) as raised:
        run_workflow(workflow, Resources(nprocs=1), tmp_path, on_finished=print)
    assert raised.value.exit_code == exit_code


def test_a_full_disk_is_detected_when_nipype_cannot_write_its_own_files(tmp_path, monkeypatch):
    monkeypatch.setattr("nipype.pipeline.engine.nodes.savepkl", lambda *_: raise_os_error(errno.ENOSPC))
    node = Node(CallableInterface(function=print), "step", base_dir=tmp_path)
    assert isinstance(failures.run_node(node, updatehash=False, task_id=1)["error"], DiskFullError)


@pytest.mark.slow
@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_a_dry_run_exits_silently_when_its_reader_has_exited(tmp_path, unbuffered):
    bids_directory = write_bids_dataset(tmp_path / "bids", ["sub-01"])
    command = build_command("bids-cad", bids_directory, tmp_path / "out", "participant", "--dry-run")
    read_descriptor, write_descriptor = os.pipe()
    os.close(read_descriptor)
    with os.fdopen(write_descriptor, "wb") as pipe:
        environment = os.environ | {"PYTHONUNBUFFERED": unbuffered}
        process = subprocess.run(command, stdout=pipe, stderr=subprocess.PIPE, text=True, env=environment)
    assert (process.returncode, process.stderr) == (141, "")


def test_a_broken_pipe_other_than_the_output_is_raised():
    with pytest.raises(BrokenPipeError):
        run_command("program", partial(raise_os_error, errno.EPIPE))
