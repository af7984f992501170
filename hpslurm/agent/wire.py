"""Messages between client and agent: one line of JSON, then as many raw bytes as its `bytes` field says."""

import json
from collections.abc import Iterator
from typing import IO, Any

Json = dict[str, Any]
Message = tuple[Json, bytes]

# Starts every reply, so that whatever a shell start-up file prints can be skipped.
GREETING = b"hpslurm-agent"


def encode(header: Json, payload: bytes = b"") -> bytes:
    if payload:
        header = {**header, "bytes": len(payload)}
    return json.dumps(header, separators=(",", ":")).encode() + b"\n" + payload


def decode(stream: IO[bytes]) -> Iterator[Message]:
    """Yield whole messages, and stop at the end of the stream or at one that was cut short."""
    while (line := stream.readline()).endswith(b"\n"):
        header = json.loads(line)
        size = header.pop("bytes", 0)
        payload = stream.read(size)
        if len(payload) < size:
            return
        yield header, payload
