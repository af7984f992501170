"""Stay with a run until it ends, sending each change of its status and, if asked, its log."""

import time

from ..core.errors import UnreachableError
from ..core.history import ALIVE, History, Queue, status_of
from ..core.store import RunDir
from ..core.wire import Json
from ..main import Request
from .logs import reader_for
from .lookup import Candidates

_PATIENCE_WITH_SLURM_SECONDS = 3600  # jobs outlive their controller, and so should the wait for them
_PATIENCE_WITH_STORAGE_SECONDS = 5  # a result written on another node may show up late


def watch(request: Request, run: str | None, logs: Json | None, timeout: float | None) -> Json:
    candidates = Candidates(request)
    found = candidates.for_reading(run)
    reader = reader_for(found, **logs) if logs else None
    began = changed = asked = answered = time.monotonic()
    progress = _progress(found)
    queue = candidates.queue
    history = History(found, queue)
    status = status_of(history)
    request.send({"status": status, "offsets": reader.offsets if reader else {}})
    was_alive = status["state"] in ALIVE

    def goes_on() -> bool:
        if timeout is not None and time.monotonic() - began >= timeout:
            return False
        if reader and reader.is_complete(history):
            return False
        if status["state"] == "unknown" and was_alive:
            return time.monotonic() - changed < _PATIENCE_WITH_STORAGE_SECONDS
        return status["state"] in ALIVE

    while goes_on():
        if reader:
            reader.send_new(request, final=False)
        # Quick just after a change, then ever slower: the controller and the file system serve everyone.
        quiet = time.monotonic() - changed
        request.pause(min(0.05 + quiet / 50, 0.5 if reader else 2))
        earlier, progress = progress, _progress(found)
        latest = status
        if found.is_sweep:  # its counts change all the time, and need no word from Slurm
            history = History(found, queue, history.ledger)
            latest = status_of(history)
        is_news = _outline(latest) != _outline(status)
        if progress != earlier or is_news or time.monotonic() - asked >= min(0.5 + quiet / 10, 30):
            asked = time.monotonic()
            try:
                queue = Queue.load()
                history = History(found, queue, history.ledger if found.is_sweep else None)
                latest, answered = status_of(history), asked
            except UnreachableError as error:
                if asked - answered > _PATIENCE_WITH_SLURM_SECONDS:
                    raise
                latest = status | {"reason": f"{error} Still trying."}
        if _outline(latest) != _outline(status):
            changed = time.monotonic()
        if latest != status:
            status = latest
            request.send({"status": status})
    if reader:
        reader.send_new(request, final=True)
    return status


def _progress(run: RunDir) -> list[object]:
    """Changes when an attempt begins or ends, which is worth asking Slurm about at once."""
    return [(each.number, each.record_file.read_bytes()) for each in run.attempts()[-1:]]


def _outline(status: Json) -> Json:
    """Without a sweep's counts."""
    return status | {"sweep": status["sweep"]["workers"]} if status.get("sweep") else status
