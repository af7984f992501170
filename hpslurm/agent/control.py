"""Cancel and delete. Both take a full run id, which the client has had confirmed."""

import os
import shutil
from pathlib import Path

from . import slurm
from .errors import HpslurmError
from .lookup import Candidates
from .main import Request
from .state import History, Queue, describe
from .wire import Json


def cancel(request: Request, run: str) -> Json:
    candidates = Candidates(request)
    found = candidates.exactly(run, prefer_alive=True)
    history = History(found, candidates.queue)
    job_ids = sorted({job.job_id for job in history.live_jobs})
    if job_ids:
        slurm.ask("scancel", *map(str, job_ids))
    # After scancel, so that a cancel that failed cannot be taken for one that worked.
    for job_id in job_ids:
        found.add_event("cancelled", job_id, by=request.user)
    return describe(found, Queue.load())


def delete(request: Request, run: str, checkpoints: bool) -> Json:
    candidates = Candidates(request)
    found = candidates.exactly(run, prefer_alive=False)
    if History(found, candidates.queue).live_jobs:
        raise HpslurmError(f"Run {found.id} is still alive. Stop it first with 'hpslurm cancel {found.id}'.")
    fixed = found.record["checkpoint_dir"]
    # A fixed checkpoint_dir may serve other runs, and one inside this run is as good as its own.
    own = Path(os.path.realpath(fixed or found.checkpoints))
    inside = own.is_relative_to(os.path.realpath(found.path))
    if checkpoints or not (inside and own.is_dir() and any(own.iterdir())):
        hidden = found.path.with_name(f".{found.id}")
        found.path.rename(hidden)
        _remove(hidden)
        return {"kept": None if inside else fixed}
    found.add_event("deleted", None, by=request.user)
    holder = found.path / own.relative_to(os.path.realpath(found.path)).parts[0]
    for path in set(found.path.iterdir()) - {holder, found.record_file, found.events_folder, found.attempts_folder}:
        _remove(path)
    for attempt in found.attempts():
        attempt.log.unlink(missing_ok=True)
    return {"kept": fixed or str(found.checkpoints)}


def _remove(path: Path) -> None:
    if path.is_symlink() or not path.is_dir():
        path.unlink()
        return
    try:
        shutil.rmtree(path)
    except PermissionError:  # programs leave read-only folders behind
        for parent, folders, _ in os.walk(path):
            for folder in (Path(parent, name) for name in folders):
                if not folder.is_symlink():
                    folder.chmod(0o700)
        shutil.rmtree(path)
