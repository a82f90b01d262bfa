"""What both commands share: usage errors, logging and exit codes."""

import argparse
import gc
import logging
import os
import select
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from bids_cad.errors import UsageError, to_user_error
from bids_cad.platforms import prepare_platform

# A shell reports 128 + N for a process that signal N terminated.
INTERRUPTED_EXIT_CODE = 128 + signal.SIGINT
# SIGPIPE is 13. The constant does not exist on Windows.
BROKEN_PIPE_EXIT_CODE = 128 + 13
OUTPUT_DESCRIPTORS = (1, 2)
# Allocations between two garbage collections. At the default of 2,000, collections slow the imports down.
GC_THRESHOLD = 200_000


class Parser(argparse.ArgumentParser):
    """An argument parser that raises `UsageError` instead of exiting."""

    def error(self, message: str) -> NoReturn:
        """Raise `UsageError` with `message` and a pointer to the help."""
        raise UsageError(f"{message}. See {self.prog} --help.")


def parse_absolute_path(text: str) -> Path:
    """Return `text` as an absolute path, with `~` expanded and symbolic links unresolved."""
    return Path(text).expanduser().absolute()


def configure_logging(verbose: bool) -> None:
    """Send the package's log to standard error, with debug messages if `verbose`."""
    log = logging.getLogger("bids_cad")
    log.handlers = [logging.StreamHandler()]
    log.setLevel(logging.DEBUG if verbose else logging.INFO)
    # With a read-only home, as in a container, importing matplotlib warns that its cache is temporary.
    logging.getLogger("matplotlib").setLevel(logging.WARNING if verbose else logging.ERROR)


def run_command(program: str, command: Callable[[], None]) -> int:
    """Call `command` and return its exit code. Errors are printed after the name `program`."""
    # A scheduler ends a job with SIGTERM. Like SIGINT, it must stop the workers and trigger cleanup.
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    previous_thresholds = gc.get_threshold()
    gc.set_threshold(GC_THRESHOLD)
    try:
        return _run_and_report_errors(program, command)
    except BrokenPipeError:
        if not (descriptors := _find_broken_outputs()):
            raise
        # The interpreter flushes both streams at exit, which would raise again.
        with Path(os.devnull).open("wb") as null_device:
            for descriptor in descriptors:
                os.dup2(null_device.fileno(), descriptor)
        return BROKEN_PIPE_EXIT_CODE
    finally:
        gc.set_threshold(*previous_thresholds)
        signal.signal(signal.SIGTERM, previous_handler)


def _run_and_report_errors(program: str, command: Callable[[], None]) -> int:
    try:
        prepare_platform()
        command()
    except Exception as error:
        if (user_error := to_user_error(error)) is None:
            raise
        print(f"{program}: error: {user_error}", file=sys.stderr)
        return user_error.exit_code
    except KeyboardInterrupt:
        print(f"{program}: interrupted. Finished outputs are kept.", file=sys.stderr)
        return INTERRUPTED_EXIT_CODE
    finally:
        # Buffered output would otherwise meet a closed pipe at exit, where the error cannot be handled.
        print(end="", flush=True)
    return 0


def _find_broken_outputs() -> list[int]:
    """Return which of standard output and error have lost their reader, as after `| head` exits.

    Any other broken pipe, such as that of a worker process, is a failure that must not be silenced.
    """
    poller = select.poll()
    for descriptor in OUTPUT_DESCRIPTORS:
        poller.register(descriptor, select.POLLOUT)
    return [descriptor for descriptor, events in poller.poll(0) if events & (select.POLLERR | select.POLLHUP)]
