"""Turn the output of `srun --label` back into each task's own lines."""

import re
from collections.abc import Iterator

_LABEL = re.compile(rb" *(\d{1,9}): ")
# Slurm forwards a longer line in pieces of this size, and labels each as if it were a line.
_PIECE_BYTES = 1024
_LONGEST_LINE_BYTES = 1 << 20


class Unlabeller:
    def __init__(self) -> None:
        self._unfinished = b""
        self._pieces: dict[int, bytes] = {}

    def feed(self, chunk: bytes) -> Iterator[tuple[int | None, bytes]]:
        """Yield (task, line), with no task for srun's own messages. An empty chunk ends the stream."""
        *lines, self._unfinished = (self._unfinished + chunk).split(b"\n")
        if self._unfinished and (not chunk or len(self._unfinished) >= _LONGEST_LINE_BYTES):
            lines, self._unfinished = [*lines, self._unfinished], b""
        for line in lines:
            label = _LABEL.match(line)
            if not label:
                yield None, line
                continue
            task, piece = int(label[1]), line[label.end() :]
            text = self._pieces.pop(task, b"") + piece
            if len(piece) != _PIECE_BYTES or len(text) >= _LONGEST_LINE_BYTES:
                yield task, text
            elif (redraw := text.rfind(b"\r")) > 0:
                # A progress bar ends no line until it is full, so show it as it stands.
                yield task, text[:redraw]
                self._pieces[task] = text[redraw:]
            else:
                self._pieces[task] = text
        if not chunk:
            yield from self._pieces.items()


class OneTask:
    """The same for output that has not passed through srun."""

    def __init__(self) -> None:
        self._unfinished = b""

    def feed(self, chunk: bytes) -> Iterator[tuple[int | None, bytes]]:
        *lines, rest = (self._unfinished + chunk).split(b"\n")
        if rest and (not chunk or len(rest) >= _LONGEST_LINE_BYTES):
            lines, rest = [*lines, rest], b""
        elif len(rest) > _PIECE_BYTES and (redraw := rest.rfind(b"\r")) > 0:
            lines, rest = [*lines, rest[:redraw]], rest[redraw:]
        self._unfinished = rest
        return ((0, line) for line in lines)


def as_last_drawn(line: bytes) -> bytes:
    """Of a line that was redrawn with carriage returns, what a terminal would show."""
    return line.rstrip(b"\r").rpartition(b"\r")[2]
