"""Control of the log, for steps that one command runs twice."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def suppress_log() -> Iterator[None]:
    """Discard the package's log records below the level ERROR while the context is active."""
    logger = logging.getLogger("bids_cad")
    previous_level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(previous_level)
