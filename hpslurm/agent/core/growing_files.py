"""Read a log or a journal while another process appends to it."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

LONGEST_LINE_BYTES = 2 << 20  # more than any line that hpslurm writes


def whole_lines(path: Path, offset: int) -> Iterator[bytes]:
    """In blocks, from `offset` on. A line that is still being written is left for the next time.

    A line over the limit comes in pieces. Only a block that ends with such a piece lacks the last newline.
    """
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        file.seek(offset)
        while block := file.read(1 << 20):
            if begun := _unfinished_bytes(block):
                block += file.readline(LONGEST_LINE_BYTES - begun)
            if 0 < (left := _unfinished_bytes(block)) < LONGEST_LINE_BYTES:
                if left < len(block):
                    yield block[:-left]
                return
            yield block


def _unfinished_bytes(block: bytes) -> int:
    return len(block) - block.rfind(b"\n") - 1
