"""What the head node tells a sweep: to go on, to try its failures again, to grow or shrink, to stop."""

import time

from ..batch import successor as handover
from ..core import slurm
from ..core.errors import HpslurmError, InputError
from ..core.history import History, Queue, describe
from ..core.slurm import WAITING_STATES
from ..core.store import RunDir
from ..core.sweep import array
from ..core.sweep.folder import SweepDir
from ..core.sweep.journal import WorkerName
from ..core.sweep.ledger import FAILED
from ..core.sweep.schedule import workers_for
from ..core.wire import Json
from ..main import Request
from .lookup import Candidates

_PATIENCE_WITH_WORKERS_SECONDS = 10


def check_work_is_left(history: History, retries: bool) -> None:
    ledger, run = history.ledger, history.run.id
    if retries and not ledger.count(FAILED):
        raise HpslurmError(
            f"No trial of {run} has failed."
            + " 'hpslurm resume' runs the rest." * bool(ledger.unfinished and not history.live_jobs)
        )
    if not retries and not ledger.unfinished:
        raise HpslurmError(
            f"Every trial of {run} has ended."
            + f" To run the failed ones again: hpslurm sweep retry {run}" * bool(ledger.count(FAILED))
        )


def _orders_for(sweep: SweepDir, parallel: int, left: int) -> Json:
    workers = workers_for(min(parallel, left), sweep.settings)
    return {
        "parallel": min(parallel, workers_for(parallel, sweep.settings) * sweep.settings["slots"]),
        "workers": workers,
    }


def begin_round(history: History, retries: bool, parallel: int | None, secrets: Json) -> int | None:
    """The job of the workers that had to be added, if any."""
    sweep, ledger = SweepDir(RunDir(history.run.path)), history.ledger
    earlier = sweep.orders()
    number = earlier["round"] + 1
    orders = earlier | {"round": number} | ({"retry_round": number} if retries else {})
    left = ledger.unfinished + ledger.count(FAILED) * retries
    return _carry_out(sweep, earlier, orders | _orders_for(sweep, parallel or earlier["parallel"], left), secrets)


def _carry_out(sweep: SweepDir, earlier: Json, orders: Json, secrets: Json) -> int | None:
    sweep.give_orders(**orders)
    history = History(sweep.run, Queue.load())  # after the orders, which a worker reads once more before it leaves
    present, wanted = array.lanes_of(history.live_jobs), set(range(orders["workers"]))
    for job in history.live_jobs:
        if job.state in WAITING_STATES and (spare := array.lanes_of([job]) - wanted):
            slurm.ask("scancel", "--state=PENDING", f"{job.job_id}_[{','.join(map(str, sorted(spare)))}]")
    if not (missing := sorted(wanted - present)):
        return None
    try:
        job_id, _ = array.start(sweep, missing, [], secrets)
    except HpslurmError:
        if not present:
            sweep.give_orders(**earlier)
        raise
    for old in {job.job_id for job in history.live_jobs}:
        handover.move_dependents(old, job_id, keeps_old=True)
    return job_id


def steer(request: Request, run: str, parallel: int | None, retries: bool, secrets: Json) -> Json:
    """For a sweep that is alive."""
    candidates = Candidates(request)
    sweep = SweepDir.of(candidates.exactly(run, prefer_alive=True))
    history = History(sweep.run, candidates.queue)
    if not history.live_jobs or history.event("cancelled", history.job_id):
        raise HpslurmError(f"Run {run} has ended, or is ending. Use: hpslurm resume {run} --set sweep.parallel=N")
    if retries:
        check_work_is_left(history, retries=True)
        job_id = begin_round(history, True, None, secrets)
    else:
        if not parallel or parallel < 1:
            raise InputError("A sweep runs at least one trial at a time. To pause it, cancel it and resume it later.")
        earlier = sweep.orders()
        job_id = _carry_out(
            sweep, earlier, earlier | _orders_for(sweep, parallel, max(1, history.ledger.unfinished)), secrets
        )
    if job_id:
        sweep.run.add_event("submitted", job_id)
    return describe(RunDir(sweep.run.path), Queue.load())


def heeding(history: History) -> set[int]:
    """After a cancel has been recorded: the arrays whose workers have all seen it. Waiting ones are cancelled here."""
    array.cancel_waiting(history.live_jobs)
    deadline = time.monotonic() + _PATIENCE_WITH_WORKERS_SECONDS
    ledger, running = history.ledger, [job for job in history.live_jobs if job.state not in WAITING_STATES]
    while True:
        ledger.refresh()
        told = {
            WorkerName.parse(name).own_id
            for name, each in ledger.workers.items()
            if "cancelled" in (each.get("stopping"), each.get("closed"))
        }
        deaf = {job.job_id for job in running if job.own_id not in told and job.own_id not in ledger.finished_jobs()}
        if not deaf or time.monotonic() > deadline:
            return {job.job_id for job in history.live_jobs} - deaf
        time.sleep(0.1)
