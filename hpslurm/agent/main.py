"""The agent's two jobs: `serve` answers one request, `supervise` looks after a job's srun."""

import importlib
import select
import sys
from collections.abc import Iterator

from . import wire
from .errors import HpslurmError
from .store import Root
from .wire import Json, Message

# Operation -> the module with a function of that name. Only that module is loaded.
OPERATIONS = {
    "probe": "probe",
    "submit": "submit",
    "rehearse": "submit",
    "status": "status",
    "list_runs": "status",
    "watch": "watch",
    "read_logs": "logs",
    "cancel": "control",
    "delete": "control",
    "execute": "execute",
    "list_results": "results",
    "fetch": "results",
}


class Request:
    """What an operation knows of its caller, and its way to stream messages in and out."""

    def __init__(self, header: Json, incoming: Iterator[Message]) -> None:
        self.root = Root(header["root"])
        self.user: str = header["user"]
        self.incoming = incoming

    def send(self, header: Json, payload: bytes = b"") -> None:
        _write(wire.encode(header, payload))

    def pause(self, seconds: float, readable: tuple[int, ...] = ()) -> list[int]:
        """Wait for time to pass or for input on these descriptors. Ends the request if the caller has left."""
        poll = select.poll()
        poll.register(sys.stdout, select.POLLERR)
        for descriptor in readable:
            poll.register(descriptor, select.POLLIN)
        ready = [descriptor for descriptor, _ in poll.poll(seconds * 1000)]
        if sys.stdout.fileno() in ready:
            raise BrokenPipeError
        return ready


def _write(data: bytes) -> None:
    sys.stdout.buffer.write(data)
    sys.stdout.buffer.flush()


def _answer(header: Json, incoming: Iterator[Message]) -> Json:
    module = importlib.import_module(f".{OPERATIONS[header['operation']]}", __package__)
    try:
        return {"result": getattr(module, header["operation"])(Request(header, incoming), **header["arguments"])}
    except HpslurmError as error:
        return {"error": str(error), "status": error.exit_status}
    except BrokenPipeError:
        raise
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        return {"error": f"On the cluster: {place}{error.strerror or error}.", "status": 1}


def serve() -> int:
    incoming = wire.decode(sys.stdin.buffer)
    try:
        _write(b"\n" + wire.GREETING + b" ready\n")
        if first := next(incoming, None):
            _write(wire.encode(_answer(first[0], incoming)))
    except BrokenPipeError:
        return 1
    return 0


def main(arguments: list[str]) -> int:
    if arguments[0] == "supervise":
        from .supervisor import supervise

        return supervise(arguments[1:])
    return serve()
