"""The job arrays of a sweep. A worker's index in its array is its lane."""

import contextlib
import re

from ...batch import successor as handover
from ...batch.own_job import OwnJob
from .. import hostlist, slurm
from ..errors import HpslurmError
from ..sbatch import sbatch_once
from ..slurm import ENDED_STATES, WAITING_STATES, QueuedJob
from .folder import SweepDir

_SUBMIT_LIMIT = re.compile(r"MaxSubmit|job submit limit")


def lanes_of(jobs: list[QueuedJob]) -> set[int]:
    """Slurm lists the waiting tasks of an array as one, such as 3-9,12."""
    living = [job.tasks.partition("%")[0] for job in jobs if job.state not in (*ENDED_STATES, "COMPLETING")]
    lanes: set[int] = set()
    for tasks in filter(re.compile(r"\d").match, living):
        for part in tasks.split(","):
            span, _, step = part.partition(":")
            lanes.update(map(int, hostlist.expand(f"[{span}]")[:: int(step or 1)]))
    return lanes


def _option(lanes: list[int]) -> str:
    present = set(lanes)
    firsts, lasts = ([lane for lane in lanes if lane + step not in present] for step in (-1, 1))
    return "--array=" + ",".join(f"{first}-{last}" for first, last in zip(firsts, lasts, strict=True))


def start(sweep: SweepDir, lanes: list[int], options: list[str], variables: dict[str, str]) -> tuple[int, int]:
    """The job, and how many workers it has: fewer than asked for where a limit on submitted jobs says so."""
    while True:
        try:
            return sbatch_once(sweep.run, [_option(lanes), *options], variables), len(lanes)
        except slurm.CommandFailedError as refusal:
            if len(lanes) == 1 or not _SUBMIT_LIMIT.search(str(refusal)):
                raise
            lanes = lanes[: len(lanes) * 3 // 4]


def cancel_waiting(jobs: list[QueuedJob]) -> None:
    if waiting := {job.job_id for job in jobs if job.state in WAITING_STATES}:
        slurm.ask("scancel", "--state=PENDING", *map(str, sorted(waiting)))


def succeed(sweep: SweepDir, job: OwnJob, lane: int, bad_node: str | None) -> str:
    """Says what was done. A requeue is slower than a new job, but no limit on submitted jobs forbids it."""
    try:
        successor, _ = start(sweep, [lane], handover.keeping_off(job.details, bad_node), handover.marks(job.job_id))
    except HpslurmError as error:
        refusal = f"worker {lane} gets no successor ({str(error).splitlines()[-1]})"
        with contextlib.suppress(HpslurmError):
            if not bad_node:
                slurm.ask("scontrol", "requeue", job.name)
                return f"{refusal}, so it is requeued"
        return refusal
    sweep.run.add_event("submitted", successor, follows=job.job_id)
    handover.move_dependents(job.job_id, successor, keeps_old=True)
    return f"worker {lane} goes on as job {successor}" + (f", without node {bad_node}" if bad_node else "")
