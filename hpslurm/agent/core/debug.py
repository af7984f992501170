"""Logging: `--debug` shows the calls of a command, and each job keeps a log of its own decisions."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager

_logger = logging.getLogger(__name__)


@contextmanager
def timed(logger: logging.Logger, call: str) -> Iterator[None]:
    """Log a call to another program or service, with its duration. `call` must hold no secret."""
    began = time.monotonic()
    try:
        yield
    except BaseException as error:
        logger.debug("%s: %s after %.3f s", call, type(error).__name__, time.monotonic() - began)
        raise
    logger.debug("%s: %.3f s", call, time.monotonic() - began)


@contextmanager
def ignoring(what: str, *kinds: type[Exception]) -> Iterator[None]:
    """Like contextlib.suppress, for errors that should leave a trace. `what` completes "could not ..."."""
    try:
        yield
    except kinds as error:
        _logger.info("could not %s: %s", what, error)
