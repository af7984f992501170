"""Read a log or a journal while another process appends to it."""

import contextlib
from collections.abc import Iterator
from pathlib import Path


def whole_lines(path: Path, offset: int) -> Iterator[bytes]:
    """In blocks, from `offset` on. A line that is still being written is left for the next time."""
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        file.seek(offset)
        while block := file.read(1 << 20):
            if not block.endswith(b"\n"):
                block += file.readline()
            if whole := block[: block.rfind(b"\n") + 1]:
                yield whole
            if len(whole) < len(block):
                return
