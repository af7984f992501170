"""Continue a run in a new Slurm job. That takes seconds, where a requeue waits for two minutes."""

import logging
import os

from ..core import slurm
from ..core.debug import ignoring
from ..core.errors import HpslurmError
from ..core.full_disk import persistently
from ..core.history import Queue
from ..core.load import load_jobs
from ..core.records import Event, EventKind
from ..core.sbatch import move_dependents, sbatch_once
from ..core.store import RunDir
from ..core.sweep.array import submit_workers
from .own_job import OwnJob

logger = logging.getLogger(__name__)

_PREDECESSOR = "HPSLURM_PREDECESSOR"


def predecessor() -> int | None:
    return int(os.environ[_PREDECESSOR]) if os.environ.get(_PREDECESSOR) else None


def _exclusions(job: OwnJob, bad_node: str | None) -> list[str]:
    excluded = ",".join(name for name in (job.details.get("ExcNodeList"), bad_node) if name and name != "(null)")
    return [f"--exclude={excluded}"] if excluded else []


def submit_successor(run: RunDir, job: OwnJob, attempt: int, bad_node: str | None) -> int:
    """Raises HpslurmError if Slurm does not take it."""
    options = [f"--dependency=afterany:{job.job_id}", *_exclusions(job, bad_node)]
    successor = sbatch_once(run, options, {_PREDECESSOR: str(job.job_id)})
    event = Event(kind=EventKind.SUBMITTED, job_id=successor, after_attempt=attempt, predecessor=job.job_id)
    persistently(lambda: run.add_event(event))
    move_dependents(job.job_id, successor)
    return successor


def replace_worker(run: RunDir, job: OwnJob, index: int, bad_node: str | None = None) -> str:
    """Says what was done. A requeue is slower than a new job, but no limit on submitted jobs forbids it."""
    try:
        successor, _ = submit_workers(run, [index], _exclusions(job, bad_node), {_PREDECESSOR: str(job.job_id)})
    except HpslurmError as error:
        logger.info("could not submit a successor: %s", error)
        refusal = f"worker {index} gets no successor ({str(error).splitlines()[-1]})"
        if index == job.task and not bad_node:
            with ignoring("requeue the worker", HpslurmError):
                slurm.ask("scontrol", "requeue", job.name)
                return f"{refusal}, so it is requeued"
        return refusal
    persistently(lambda: run.add_event(Event(kind=EventKind.SUBMITTED, job_id=successor, follows=job.job_id)))
    move_dependents(job.job_id, successor, keeps_old=True)
    return f"worker {index} goes on as job {successor}" + (f", without node {bad_node}" if bad_node else "")


def _was_cancelled(job_id: int) -> bool:
    with ignoring(f"ask Slurm about job {job_id}", HpslurmError):
        return slurm.job_details(job_id).get("JobState") == "CANCELLED"
    return False


def why_to_leave(run: RunDir, job_id: int) -> str | None:
    """Slurm starts a successor however its predecessor ended, and may requeue a job that has had its say."""
    history = load_jobs(run, Queue())
    if history.event(EventKind.CANCELLED, job_id):
        return "it was cancelled"
    if any(event.predecessor == job_id for event in history.events):
        return "it has handed the run over to another job"
    if (earlier := predecessor()) and job_id not in {attempt.job_id for attempt in history.attempts}:
        if not history.event(EventKind.SUBMITTED, job_id):
            return f"job {earlier} did not hand the run over to it"
        cancel = history.event(EventKind.CANCELLED, earlier)
        if cancel or _was_cancelled(earlier):
            with ignoring("record the cancel", OSError):
                run.add_event(Event(kind=EventKind.CANCELLED, job_id=job_id, by=cancel.by if cancel else "scancel"))
            return f"job {earlier}, which it continues, was cancelled"
    return None
