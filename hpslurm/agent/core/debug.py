"""Log a call to another program or service, with its duration. `--debug` shows these lines."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def timed(logger: logging.Logger, call: str) -> Iterator[None]:
    """`call` must hold no secret."""
    began = time.monotonic()
    try:
        yield
    except BaseException as error:
        logger.debug("%s: %s after %.3f s", call, type(error).__name__, time.monotonic() - began)
        raise
    logger.debug("%s: %.3f s", call, time.monotonic() - began)
