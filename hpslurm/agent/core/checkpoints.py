"""Progress is a change in the checkpoint directory."""

import contextlib
import logging
import os
import zlib
from collections.abc import Iterator
from itertools import islice

from .debug import ignoring
from .records import Checkpoints
from .store import as_text

logger = logging.getLogger(__name__)

_MAX_FILES = 20_000  # Lustre takes about a millisecond for each
_UNFINISHED = (".tmp", ".draft", ".part", ".partial", ".lock")


def is_unfinished(name: str) -> bool:
    return name.startswith((".", "tmp-")) or name.endswith(_UNFINISHED)


def _files(folder: str) -> Iterator[tuple[str, os.stat_result]]:
    """The last names first, as checkpoints are numbered. A save that never ends is no progress."""
    with ignoring("list the checkpoints", OSError), contextlib.suppress(FileNotFoundError):
        for entry in sorted(os.scandir(folder), key=lambda entry: (len(entry.name), entry.name), reverse=True):
            if not is_unfinished(entry.name):
                try:
                    if entry.is_dir(follow_symlinks=False):
                        yield from _files(entry.path)
                    else:
                        yield entry.path, entry.stat(follow_symlinks=False)
                except OSError as error:
                    logger.info("could not look at a checkpoint: %s", error)


def scan_checkpoints(folder: str) -> Checkpoints:
    found = [(path, info.st_size, info.st_mtime_ns) for path, info in islice(_files(folder), _MAX_FILES)]
    newest = max((written for *_, written in found), default=None)
    return Checkpoints(mark=zlib.crc32(ascii(found).encode()), saved_at=as_text(newest / 1e9) if newest else None)
