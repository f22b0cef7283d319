"""Mutes what torch logs about failures that are expected."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager


@contextmanager
def muting(name: str, is_unwanted: Callable[[logging.LogRecord], bool]) -> Iterator[None]:
    """Drops those records of the logger called `name`."""
    logger, is_wanted = logging.getLogger(name), lambda record: not is_unwanted(record)
    logger.addFilter(is_wanted)
    try:
        yield
    finally:
        logger.removeFilter(is_wanted)


def without_fake_errors() -> AbstractContextManager[None]:
    """For operators that the program may never run so. torch logs a failure as an error."""
    return muting("torch._subclasses.fake_tensor", lambda log: log.levelno >= logging.ERROR)
