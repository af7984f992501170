"""The agent's ways in. `serve` answers one request; the others run in a job or at the user's terminal."""

import binascii
import importlib
import io
import os
import select
import sys
from collections.abc import Iterator

from .core import wire
from .core.errors import HpslurmError
from .core.processes import collect_garbage_rarely
from .core.store import Root
from .core.wire import Json, Message
from .head import login

_OF_WEKA = ("tier", "snapshot", "list_snapshots", "restore", "rebuild")
# Operation -> the module with a function of that name. Only that module is loaded.
OPERATIONS = {
    operation: module
    for module, operations in {
        "head.probe": ("probe",),
        "head.submit": ("submit", "settle", "rehearse"),
        "head.resume": ("stored_job", "resume"),
        "head.status": ("status", "list_runs", "run_ids"),
        "head.overview": ("overview",),
        "head.watch": ("watch",),
        "head.logs": ("read_logs",),
        "head.control": ("cancel", "delete"),
        "head.execute": ("execute",),
        "head.pull": ("list_results", "fetch"),
        "head.shells": ("plan_shell",),
        "head.tunnel": ("tunnel",),
        "head.diagnose": ("explain",),
        "head.storage.sharing": ("check_root",),
        "head.storage.check": ("check_storage",),
        "core.storage.environment": ("make_ahead",),
        "core.storage.prefetch": ("prefetch",),
        "core.storage.delivery": ("sync",),
        "head.storage.cleaning": ("old_runs", "clear_cache"),
        "head.storage.snapshots": ("weka_file_system", "living_jobs", *_OF_WEKA),
        "head.sweep_control": ("steer",),
        "head.sweep_results": ("sweep_results",),
    }.items()
    for operation in operations
}
# These hand the agent's environment on to the user's programs, or need programs that a profile may set up.
_LOGGED_IN = ("submit", "resume", "rehearse", "execute", "steer", "make_ahead", "prefetch", "sync", *_OF_WEKA)


class Request:
    """What an operation knows of its caller, and its way to stream messages in and out."""

    def __init__(self, header: Json, incoming: Iterator[Message]) -> None:
        self.root = Root(header["root"])
        self.user: str = header["user"]
        self.is_remote: bool = header["remote"]
        self.incoming = incoming

    def send(self, header: Json, payload: bytes = b"") -> None:
        _write(wire.encode(header, payload, pack=self.is_remote))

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


def _answer(request: Request, operation: str, arguments: Json) -> Json:
    module = importlib.import_module(f".{OPERATIONS[operation]}", __package__)
    try:
        if request.is_remote and (operation in _LOGGED_IN or not login.finds_slurm()):
            login.adopt_environment()
        return {"result": getattr(module, operation)(request, **arguments)}
    except HpslurmError as error:
        return {"error": str(error), "status": error.exit_status}
    except BrokenPipeError:
        raise
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        return {"error": f"On the cluster: {place}{error.strerror or error}.", "status": 1}


def serve(given: list[str]) -> int:
    """The request is the argument, if there is one, else the first message."""
    collect_garbage_rarely()
    # A reader of its own: Python cannot exit while a thread waits on sys.stdin's.
    incoming = wire.decode(io.BytesIO(binascii.a2b_base64(given[0])) if given else os.fdopen(os.dup(0), "rb"))
    try:
        _write(wire.greeting("ready"))
        if first := next(incoming, None):
            request = Request(first[0], incoming)
            request.send(_answer(request, first[0]["operation"], first[0]["arguments"]))
    except BrokenPipeError:
        return 1
    return 0


def main(arguments: list[str]) -> int:
    if arguments[0] == "supervise":
        from .batch.supervisor import supervise

        return supervise(arguments[1:])
    if arguments[0] == "work":
        from .batch.sweep.supervisor import keep

        return keep(arguments[1:])
    if arguments[0] == "run-script":
        from .batch.batch_script import run_script

        return run_script(arguments[1])
    if arguments[0] == "build":
        from .core.storage.builder import build

        return build(arguments[1])
    if arguments[0] == "relay":
        from .node.relay import serve_port

        return serve_port(int(arguments[1]))
    if arguments[0] == "become":
        from .head.shells import become

        return become(arguments[1])
    return serve(arguments[1:])
