"""What a checkpoint directory holds at one moment."""

import contextlib
import logging
import os
import zlib
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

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


class SavedFile(NamedTuple):
    path: str
    size: int
    written: int  # in nanoseconds


def list_checkpoints(folder: str) -> list[SavedFile]:
    return [SavedFile(path, info.st_size, info.st_mtime_ns) for path, info in islice(_files(folder), _MAX_FILES)]


def summary(files: list[SavedFile]) -> Checkpoints:
    newest = max((file.written for file in files), default=None)
    mark = zlib.crc32(ascii(list(map(tuple, files))).encode())
    return Checkpoints(mark=mark, saved_at=as_text(newest / 1e9) if newest else None)
