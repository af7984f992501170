"""What follows a worker's death: the next one in its job tidies up, or a peer replaces the job that was killed."""

from collections.abc import Iterator

from ...core.full_disk import persistently
from ...core.slurm import QueuedJob
from ...core.states import Stop
from ...core.store import names_in
from ...core.sweep import array
from ...core.sweep.causes import MAX_LOSSES
from ...core.sweep.folder import SweepDir
from ...core.sweep.journal import Journal, WorkerName
from ...core.sweep.ledger import Ledger, Phase
from ..own_job import OwnJob

_KILLED = (None, Stop.CANCELLED, Stop.DIED, Stop.SIGNAL)  # how its journal ends; any other worker has seen to itself


def killed_workers(ledger: Ledger, jobs: list[QueuedJob]) -> Iterator[tuple[int, str]]:
    """The index and the last worker of each place that is empty, while there are trials for it."""
    if not (ledger.count(Phase.NEW) or ledger.count(Phase.AGAIN)):
        return
    alive = {job.own_id for job in jobs if not job.has_ended}  # one that is completing may be requeued
    for index in set(range(ledger.schedule.workers)) - array.worker_indexes(jobs):
        names = [name for name, worker in ledger.workers.items() if worker.started_at and worker.lane == index]
        killed_jobs = {WorkerName.parse(name).own_id for name in names if ledger.workers[name].closed in _KILLED}
        last = max(names, key=lambda name: (WorkerName.parse(name)[:2], ledger.workers[name].started_at), default=None)
        is_gone = last and ledger.workers[last].closed in _KILLED and WorkerName.parse(last).own_id not in alive
        if last and is_gone and len(killed_jobs) <= 2 * MAX_LOSSES:
            yield index, last


def may_replace(sweep: SweepDir, worker: str) -> bool:
    """True for only one of those who ask."""
    try:
        persistently((sweep.workers / worker / "followed").mkdir)
    except FileExistsError:
        return False
    return True


def close_dead_workers(sweep: SweepDir, job: OwnJob) -> bool:
    """That frees the trials of this job's earlier workers. Returns whether one of them had left for good."""
    ledger = Ledger(sweep.total, sweep.schedule())
    ledger.refresh(sweep.workers)
    endings = set()
    for name in names_in(sweep.workers):
        if WorkerName.parse(name)[:2] == (job.own_id, job.requeues):
            endings.add(ending := ledger.workers[name].closed if name in ledger.workers else None)
            if not ending:
                Journal(sweep.workers / name).close(Stop.DIED)
    return bool(endings - {None, Stop.DIED, Stop.SIGNAL})
