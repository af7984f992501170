"""Cancel and delete. Both take a full run id, which the client has had confirmed."""

import os
import time
from pathlib import Path

from ..core import files, slurm
from ..core.errors import HpslurmError
from ..core.history import History, Queue, describe
from ..core.store import AttemptDir, read_json
from ..core.wire import Json
from ..main import Request
from . import sweep_control as steering
from .lookup import Candidates

_PATIENCE_WITH_SUPERVISOR_SECONDS = 10


def cancel(request: Request, run: str, at_once: bool) -> Json:
    """The supervisor is asked first, as scancel would cap the time to save at Slurm's KillWait."""
    candidates = Candidates(request)
    found = candidates.exactly(run, prefer_alive=True)
    history = History(found, candidates.queue)
    told: set[int] = set()
    listens = not at_once and found.record["launcher"] != "sbatch"
    # Again, since a job may have handed the run over to another meanwhile.
    while jobs := {job.job_id for job in history.live_jobs} - told:
        told |= jobs
        for job_id in jobs:
            found.add_event("cancelled", job_id, by=request.user)
        working = [each for each in history.running_attempts() if each["array_size"] == 1 and listens]
        heeded = {each["job_id"] for each in working if _heeds(found.attempt(each["number"]))}
        if found.is_sweep and not at_once:
            heeded = steering.heeding(history)
        if jobs - heeded:
            slurm.ask("scancel", *map(str, sorted(jobs - heeded)))
        history = History(found, Queue.load())
    return describe(found, Queue.load())


def _heeds(attempt: AttemptDir) -> bool:
    deadline = time.monotonic() + _PATIENCE_WITH_SUPERVISOR_SECONDS
    while (record := read_json(attempt.record_file))["stop"] != "cancelled":
        if record["ended_at"] or time.monotonic() > deadline:
            return False
        time.sleep(0.05)
    return True


def delete(request: Request, run: str, checkpoints: bool) -> Json:
    candidates = Candidates(request)
    found = candidates.exactly(run, prefer_alive=False)
    if History(found, candidates.queue).live_jobs:
        raise HpslurmError(f"Run {found.id} is still alive. Stop it first with 'hpslurm cancel {found.id}'.")
    fixed = found.record["checkpoint_dir"]
    # A fixed checkpoint_dir may serve other runs, and one inside this run is as good as its own.
    own = Path(os.path.realpath(found.checkpoint_dir))
    inside = own.is_relative_to(os.path.realpath(found.path))
    if checkpoints or not (inside and any(names for _, _, names in os.walk(own))):
        hidden = found.path.with_name(f".{found.id}")
        found.path.rename(hidden)
        files.remove(hidden)
        return {"kept": None if inside else fixed}
    found.add_event("deleted", None, by=request.user)
    holder = found.path / own.relative_to(os.path.realpath(found.path)).parts[0]
    records = {found.record_file, found.events_folder, found.attempts_folder, found.delivery, found.path / "sweep"}
    for path in set(found.path.iterdir()) - {holder, *records}:
        files.remove(path)
    for attempt in found.attempts():
        attempt.log.unlink(missing_ok=True)
    return {"kept": found.checkpoint_dir}
