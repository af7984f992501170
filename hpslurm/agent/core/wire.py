"""Messages between client and agent: one line of JSON, then as many raw bytes as its `bytes` field says.

Over a network, a message may travel compressed, as the bytes of one that says `packed`.
"""

import io
import json
import zlib
from collections.abc import Iterator
from typing import IO

from .record import Json as Json
from .record import Record

Message = tuple[Json, bytes]

# Starts every reply, so that whatever a shell start-up file prints can be skipped.
GREETING = b"hpslurm-agent"


class Packet(Record):
    """The header of a message of `hpslurm forward`, which carries many TCP connections. Most only have bytes."""

    connection: int = 0
    node: str | None = None  # the first message: the relay has started on this node
    open: bool = False
    end: bool = False  # of one direction
    reset: bool = False
    refused: bool = False
    taken: int = 0  # the other end may send this much more, so a reader that stalls holds up no other connection


def encode(header: Record, payload: bytes = b"", pack: bool = False) -> bytes:
    message = _framed(vars(header), payload)
    return _framed({"packed": True}, zlib.compress(message, 4)) if pack and _is_worth_packing(message) else message


def _framed(header: dict[str, object], payload: bytes) -> bytes:
    if payload:
        header = {**header, "bytes": len(payload)}
    return json.dumps(header, separators=(",", ":"), default=vars).encode() + b"\n" + payload


def _is_worth_packing(message: bytes) -> bool:
    """Judged from samples: model weights hardly shrink, and zlib is slower than a good network."""
    if len(message) < 400:
        return False
    sample = b"".join(message[at : at + 2048] for at in range(0, len(message), max(2048, len(message) // 8)))
    return len(zlib.compress(sample, 1)) < 0.9 * len(sample)


def decode(stream: IO[bytes]) -> Iterator[Message]:
    """Yield whole messages, and stop at the end of the stream or at one that was cut short."""
    while (line := stream.readline()).endswith(b"\n"):
        header = json.loads(line)
        size = header.pop("bytes", 0)
        payload = stream.read(size)
        if len(payload) < size:
            return
        if "packed" in header:
            yield from decode(io.BytesIO(zlib.decompress(payload)))
        else:
            yield header, payload


def greeting(state: str) -> bytes:
    return b"\n" + GREETING + b" " + state.encode() + b"\n"


def await_greeting(stream: IO[bytes]) -> str | None:
    """The state that the greeting gives, or None if the stream ends first."""
    line = next((line for line in stream if line.startswith(GREETING)), b"")
    return line[len(GREETING) :].strip().decode() if line.endswith(b"\n") else None
