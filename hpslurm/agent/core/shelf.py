"""Values by number, of which there may be more than fit in memory."""

import io
import json
from array import array
from typing import IO, Any

_MOST_BYTES_IN_MEMORY = 8 << 20
_encode = json.JSONEncoder(separators=(",", ":"), default=vars).encode


class Shelf:
    """It keeps them as JSON, which is a tenth of their size as objects, and in a temporary file if they are many."""

    def __init__(self) -> None:
        self._file: IO[bytes] = io.BytesIO()
        self._starts, self._sizes, self._end = array("Q"), array("I"), 0

    def put(self, number: int, value: object) -> None:
        if (missing := number + 1 - len(self._sizes)) > 0:
            self._starts.extend([0] * missing)
            self._sizes.extend([0] * missing)
        if self._end > _MOST_BYTES_IN_MEMORY and isinstance(held := self._file, io.BytesIO):
            import tempfile  # here, as most sweeps are small, and it is slow to load

            self._file = tempfile.TemporaryFile()  # noqa: SIM115 (`close` does)
            self._file.write(held.getvalue())
        if self._file.tell() != self._end:
            self._file.seek(self._end)
        self._starts[number], self._sizes[number] = self._end, self._file.write(_encode(value).encode())
        self._end += self._sizes[number]

    def size(self, number: int) -> int:
        """In bytes, and 0 if nothing was put there."""
        return self._sizes[number] if number < len(self._sizes) else 0

    def get(self, number: int) -> Any:
        """None if nothing was put there. A record comes back as a dict."""
        if not (size := self.size(number)):
            return None
        self._file.seek(self._starts[number])
        return json.loads(self._file.read(size).decode())

    def close(self) -> None:
        self._file.close()
