"""Errors that a user can correct. Their exit codes follow the BIDS execution draft (BEP027)."""

import errno
from collections.abc import Iterator

DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT)


class BidsCadError(Exception):
    """An error whose message is self-contained, and is printed without a traceback."""

    exit_code = 1


class UnsupportedPlatformError(BidsCadError):
    """The package does not run on this operating system."""


class InvalidDatasetError(BidsCadError):
    """The input directory is not a valid BIDS dataset."""

    exit_code = 16


class UnknownLevelError(BidsCadError):
    """The analysis level is neither `participant` nor `group`."""

    exit_code = 17


class NothingMatchedError(BidsCadError):
    """The participant labels or filters select no scan."""

    exit_code = 18


class UsageError(BidsCadError, ValueError):
    """An option or argument, or a combination of them, is invalid."""

    exit_code = 64


class BadDataError(BidsCadError, ValueError):
    """The content of an input is malformed, or unsuitable for the requested analysis."""

    exit_code = 65


class BadScanError(BadDataError):
    """The scan itself is unusable, so a retry would fail too."""


class MissingInputError(BidsCadError):
    """An input file or directory does not exist, or cannot be read."""

    exit_code = 66


class CannotWriteError(BidsCadError):
    """An output cannot be written."""

    exit_code = 73


class DiskFullError(CannotWriteError):
    """A file system is full, or a disk quota is exceeded."""


def to_user_error(error: BaseException) -> BidsCadError | None:
    """Return the error to print for `error`, or None if it is unexpected and needs a traceback.

    Libraries wrap a full disk in exception types of their own, so the whole exception chain is searched for
    its `errno`. Pickling drops that chain: call this in the process that raised `error`.
    """
    write_error = None
    for cause in _iterate_exception_chain(error):
        if isinstance(cause, DiskFullError):
            return cause
        if isinstance(cause, CannotWriteError):
            write_error = cause
        elif isinstance(cause, OSError) and cause.errno in DISK_FULL_ERRNOS:
            description = (
                write_error or f"Cannot write to the output or the work directory: {cause.strerror}."
            )
            return DiskFullError(
                f"{description} Finished outputs are kept: free some space, and run the command again."
            )
    return error if isinstance(error, BidsCadError) else None


def _iterate_exception_chain(error: BaseException | None) -> Iterator[BaseException]:
    """Yield `error` and its causes, outermost first. `raise error from error` makes the chain cyclic."""
    visited_ids = set()
    while error is not None and id(error) not in visited_ids:
        visited_ids.add(id(error))
        yield error
        error = error.__cause__ if error.__suppress_context__ else error.__context__
