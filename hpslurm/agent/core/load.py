"""Read a run's history from its directory."""

import contextlib
import os
import time

from .debug import ignoring
from .errors import HpslurmError
from .history import History, Queue
from .outcome import Outcome, outcome, program_succeeded
from .records import CopyTrouble, DeliveryResult, Event, EventKind
from .store import RunDir, names_in, read_record
from .sweep.folder import SweepDir
from .sweep.ledger import Ledger


def load_jobs(run: RunDir, queue: Queue) -> History:
    """Only the attempts, the events and the jobs, which is quick for a sweep of any size."""
    return History(run, run.attempt_records(), run.events(), queue)


def load_history(run: RunDir, queue: Queue, earlier: History | None = None) -> History:
    """With an `earlier` history of the same sweep, only the new lines of its journals are read."""
    history = load_jobs(run, queue)
    if run.record.sweep:
        sweep, ledger = SweepDir(run), earlier.ledger if earlier else None
        schedule = sweep.schedule()
        if not ledger or ledger.schedule.round != schedule.round:
            ledger = Ledger(sweep.total, schedule)
        ledger.schedule = schedule
        ledger.refresh(sweep.workers)
        history.ledger, history.halted = ledger, sweep.why_halted(schedule.round)
    if run.record.delivers:
        _load_deliveries(history)
    if not history.live_jobs and not history.has_started:
        history.failed_dependency = _failed_dependency(run)
    if not history.has_started or not all(attempt.is_final for attempt in history.last_attempts):
        history.has_batch_log = run.batch_log.exists()
    return history


def is_alive(run: RunDir, queue: Queue) -> bool:
    """A sweep's files are read only while Slurm has its jobs, so one that has ended may be huge, or damaged."""
    return bool(load_jobs(run, queue).live_jobs and load_history(run, queue).live_jobs)


def _load_deliveries(history: History) -> None:
    run = history.run
    names = set(names_in(run.delivery))  # a listing makes NFS look again
    for number in {history.delivery_number, *(attempt.number for attempt in history.latest.values())}:
        if (file := run.delivery_file(number)).name in names:
            history.deliveries[number] = read_record(file, DeliveryResult)
    for job in history.live_jobs:
        with contextlib.suppress(FileNotFoundError):
            history.copy_problems.append(read_record(run.copy_trouble_file(job.own_id), CopyTrouble).problem)


def current_outcome(history: History) -> Outcome:
    """Slurm forgets a job after some minutes, so a state that the verdict rests on is stored."""
    result = outcome(history, time.time())
    if result.slurm_state:
        with ignoring("store how the job ended", OSError):
            history.run.add_event(Event(kind=EventKind.ENDED, job_id=history.job_id, slurm_state=result.slurm_state))
    return result


def _failed_dependency(run: RunDir) -> str | None:
    """The first run in `after` that has not succeeded. One that has been deleted no longer counts."""
    for name in run.record.after:
        with ignoring(f"read run {name}", OSError, HpslurmError):
            earlier = load_history(RunDir(run.path.with_name(name)), Queue())
            result = current_outcome(earlier)
            if not program_succeeded(result.state, result.exit_code) and not earlier.event(EventKind.DELETED):
                return name
    return None


def obstacle_to_starting(run: RunDir) -> str | None:
    """A job asks this when it starts."""
    if missing := [name for name in run.record.secrets if name not in os.environ]:
        return f"the secret {missing[0]} is not in the job's environment; export it before calling sbatch"
    if earlier := _failed_dependency(run):
        return f"run {earlier}, which it comes after, has not succeeded"
    return None
