"""Cancel and delete. Both take a full run id, which the client has had confirmed."""

import os
import time
from pathlib import Path

from ..core import files, slurm
from ..core.errors import HpslurmError
from ..core.history import Queue
from ..core.load import is_alive, load_history
from ..core.records import Event, EventKind
from ..core.replies import Status
from ..core.states import Stop
from ..core.store import AttemptDir
from . import sweep_control
from .lookup import RunFinder
from .requests import Cancel, Delete
from .server import Caller
from .status import describe

_SUPERVISOR_TIMEOUT_SECONDS = 10


def cancel(caller: Caller, request: Cancel) -> Status:
    """The supervisor is asked first, as scancel would cap the time to save at Slurm's KillWait."""
    history = RunFinder(caller).history_exactly(request.run, prefer_alive=True)
    run, cancelled = history.run, set[int]()
    # Again, since a job may have handed the run over to another meanwhile.
    while jobs := {job.job_id for job in history.live_jobs} - cancelled:
        cancelled |= jobs
        for job_id in jobs:
            run.add_event(Event(kind=EventKind.CANCELLED, job_id=job_id, by=caller.user))
        if request.at_once or run.record.is_script:
            stopping = set()
        elif history.ledger:
            stopping = sweep_control.await_cancel(history, history.ledger)
        else:
            attempts = [each for each in history.running_attempts if each.array_size == 1]
            stopping = {each.job_id for each in attempts if _await_cancel(run.attempt(each.number))}
        if jobs - stopping:
            slurm.ask("scancel", *map(str, sorted(jobs - stopping)))
        history = load_history(run, Queue.load())
    return describe(run, Queue.load())


def _await_cancel(attempt: AttemptDir) -> bool:
    """Returns whether its supervisor has seen the cancel."""
    deadline = time.monotonic() + _SUPERVISOR_TIMEOUT_SECONDS
    while (record := attempt.record()).stop != Stop.CANCELLED:
        if record.ended_at or time.monotonic() > deadline:
            return False
        time.sleep(0.05)
    return True


def delete(caller: Caller, request: Delete) -> str | None:
    """Returns where its checkpoints still are."""
    finder = RunFinder(caller)
    run = finder.exactly(request.run, prefer_alive=False)
    if is_alive(run, finder.queue):
        raise HpslurmError(f"Run {run.id} is still alive. Stop it first with 'hpslurm cancel {run.id}'.")
    # A fixed checkpoint_dir may serve other runs, and one inside this run is as good as its own.
    own = Path(os.path.realpath(run.checkpoint_dir))
    inside = own.is_relative_to(os.path.realpath(run.path))
    if request.checkpoints or not (inside and any(names for _, _, names in os.walk(own))):
        hidden = run.path.with_name(f".{run.id}")
        run.path.rename(hidden)
        files.remove(hidden)
        return None if inside else run.record.checkpoint_dir
    run.add_event(Event(kind=EventKind.DELETED, job_id=None, by=caller.user))
    holder = run.path / own.relative_to(os.path.realpath(run.path)).parts[0]
    records = {run.record_file, run.events_folder, run.attempts_folder, run.delivery, run.path / "sweep"}
    for path in set(run.path.iterdir()) - {holder, *records}:
        files.remove(path)
    for attempt in run.attempts():
        attempt.log.unlink(missing_ok=True)
    return run.checkpoint_dir
