"""A run's state, from its own records and Slurm's queue. Slurm's COMPLETED alone is never a success."""

import contextlib
import os
import time
from collections import defaultdict
from functools import cached_property
from itertools import zip_longest
from typing import TYPE_CHECKING

from . import hostlist, slurm
from . import states as reasons
from .errors import HpslurmError
from .slurm import WAITING_STATES, QueuedJob
from .storage import outcome
from .store import RunDir, as_text
from .wire import Json

if TYPE_CHECKING:
    from .sweep.ledger import Ledger

ALIVE = ("pending", "running")
_VERDICTS = ("succeeded", "failed", "cancelled")


class Queue:
    """One answer of squeue. Load it before reading records, so that a job it lacks has left its record."""

    def __init__(self, jobs: list[QueuedJob]) -> None:
        self._by_comment = defaultdict(list)
        self._by_folder = defaultdict(list)
        for job in jobs:
            self._by_comment[job.comment].append(job)
            self._by_folder[os.path.basename(job.folder)].append(job)

    @classmethod
    def load(cls) -> "Queue":
        return cls(slurm.queue())

    def jobs_of(self, run: RunDir, recorded_ids: set[int]) -> list[QueuedJob]:
        """An id alone proves nothing: Slurm counts from 1 again when its state is wiped."""
        relabelled = [job for job in self._by_folder.get(run.id, ()) if job.job_id in recorded_ids]
        return sorted({*self._by_comment.get(run.token, ()), *relabelled})


def _is_final(attempt: Json) -> bool:
    return attempt.get("state") in _VERDICTS and not attempt.get("then")


class History:
    """What is known of one run at one moment."""

    def __init__(self, run: RunDir, queue: Queue, ledger: "Ledger | None" = None) -> None:
        """With a sweep's `ledger` of an earlier moment, only what is new is read."""
        self.run, self._earlier_ledger = run, ledger
        self.attempts = run.attempt_records()
        self.events = run.events()
        self.job_ids = {each["job_id"] for each in self.attempts + self.events if each["job_id"]}
        self.jobs = queue.jobs_of(run, self.job_ids)
        self.job_ids |= {job.job_id for job in self.jobs}
        self.latest = {attempt["own_id"]: attempt for attempt in self.attempts}

    @cached_property
    def ledger(self) -> "Ledger":
        from .sweep.folder import SweepDir
        from .sweep.ledger import Ledger

        sweep, ledger = SweepDir(self.run), self._earlier_ledger
        orders = sweep.orders()
        ledger = ledger if ledger and ledger.round == orders["round"] else Ledger(sweep, orders)
        ledger.refresh()
        return ledger

    @cached_property
    def live_jobs(self) -> list[QueuedJob]:
        live = [job for job in self.jobs if self._is_live(job)]
        finished = self.ledger.finished_jobs() if live and self.run.is_sweep else ()
        return [job for job in live if job.state in WAITING_STATES or job.own_id not in finished]

    def _is_live(self, job: QueuedJob) -> bool:
        if job.state in WAITING_STATES:
            return True
        # A job that has given its verdict is only being cleaned up.
        attempt = self.latest.get(job.own_id, {})
        return job.state not in slurm.ENDED_STATES and (
            not _is_final(attempt) or (self.run.delivers and not outcome.has_ended(self.run, attempt["number"]))
        )

    def event(self, kind: str, job_id: int | None = None) -> Json | None:
        matches = (each for each in self.events if each["kind"] == kind and job_id in (None, each["job_id"]))
        return next(matches, None)

    @property
    def job_id(self) -> int | None:
        """The newest job that counts. One that gave way to a living job made no attempt, and does not."""
        if self.run.is_sweep:
            submitted = [each for each in self.events if each["kind"] == "submitted"]
            return (
                max(submitted, key=lambda event: event["time"])["job_id"]
                if submitted
                else min(self.job_ids, default=None)
            )
        # A successor, or a job from `resume`, that has made no attempt yet.
        waiting = [each for each in self.events if self.attempts and each.get("after_attempt") == len(self.attempts)]
        newest = max(waiting, key=lambda event: event["time"], default=None)
        if self.live_jobs and not (newest and newest.get("predecessor") == self.live_jobs[0].job_id):
            return self.live_jobs[0].job_id
        if self.attempts:
            return int((newest or self.attempts[-1])["job_id"])
        return max((each["job_id"] for each in self.events if each["kind"] == "submitted"), default=None) or min(
            self.job_ids, default=None
        )

    def running_attempts(self) -> list[Json]:
        started = [self.latest.get(job.own_id) for job in self.live_jobs if job.state not in WAITING_STATES]
        return [attempt for attempt in started if attempt and attempt["state"] == "running"]


def describe(run: RunDir, queue: Queue) -> Json:
    return status_of(History(run, queue))


def status_of(history: History) -> Json:
    run, record = history.run, history.run.record
    if run.is_sweep:
        from .sweep.state import describe_sweep

        verdict = describe_sweep(history)
    else:
        verdict = while_alive(history) if history.live_jobs else _after_the_end(history)
    attempts: list[Json] = [
        _settled(attempt, history, verdict["state"])
        | {"queued_at": _queued_at(attempt, history), "saved_at": _saved_at(attempt, following)}
        for attempt, following in zip_longest(history.attempts, history.attempts[1:])
    ]
    status = {
        "run": run.id,
        "name": record["name"],
        "job_id": history.job_id,
        "run_dir": str(run.path),
        "exit_code": None,
        "nodes": [node["name"] for node in attempts[-1]["nodes"]] if attempts else [],
        "attempts": attempts,
        "request": record["request"],
        "submitted_by": record["submitted_by"],
        "submitted_at": record["submitted_at"],
        "resumed_at": max(
            (each["time"] for each in history.events if each["kind"] == "submitted" and "by" in each), default=None
        ),
        "started_at": attempts[0]["started_at"] if attempts else None,
        "ended_at": attempts[-1]["ended_at"] if attempts and not history.live_jobs else None,
        "commit": record["commit"],
        "output_dir": str(run.outputs),
        "checkpoint_dir": run.checkpoint_dir,
        "deleted": history.event("deleted") is not None,
        **verdict,
    }
    return outcome.with_delivery(history, status) if run.delivers else status


def has_done_its_work(status: Json) -> bool:
    """Its program has succeeded, whatever became of its copy to S3."""
    return (status["state"], status["exit_code"]) in (("succeeded", 0), ("failed", 0))


def while_alive(history: History) -> Json:
    started = [job for job in history.live_jobs if job.state not in WAITING_STATES]
    if not started:
        job = history.live_jobs[0]
        reason = reasons.why_pending(job.reason)
        if job.expected_start.isdecimal() and (minutes := (int(job.expected_start) - time.time()) / 60) >= 1:
            reason += f"; Slurm expects it to start in {minutes:.0f} min" if minutes < 30 * 24 * 60 else ""
        return {"state": "pending", "reason": reason, "nodes": []}
    stops = [attempt["stop"] for attempt in history.running_attempts() if attempt["stop"]]
    if stops or history.event("cancelled", history.job_id) or started[0].state == "COMPLETING":
        reason = "stopping" + (f": {reasons.STOPS[stops[0]][1]}" if stops else "")
    else:
        reason = "suspended by Slurm" if started[0].state in ("SUSPENDED", "STOPPED") else ""
    nodes = [name for job in started for name in hostlist.expand(job.nodes)]
    warnings = [text for attempt in history.running_attempts() for text in attempt.get("warnings", {}).values()]
    return {"state": "running", "reason": reason or None, "nodes": nodes, "warnings": warnings}


def _after_the_end(history: History) -> Json:
    """The worst result among the job's tasks, of which only a job array has more than one."""
    attempts = [attempt for attempt in history.latest.values() if attempt["job_id"] == history.job_id]
    verdicts = [_verdict_of(attempt, history) for attempt in attempts]
    if not attempts or len(attempts) < attempts[0]["array_size"]:
        verdicts.append(without_a_record(history, None))
    return min(verdicts, key=lambda verdict: ("failed", "cancelled", "unknown", "succeeded").index(verdict["state"]))


def _verdict_of(attempt: Json, history: History) -> Json:
    if _is_final(attempt):
        return {key: attempt.get(key) for key in ("state", "reason", "exit_code", "cause", "decision")}
    if attempt["stop"] not in (None, "requeued") and not attempt.get(
        "then"
    ):  # killed before it could finish its record
        state, reason = reasons.STOPS[attempt["stop"]]
        return {"state": state, "reason": reason}
    return without_a_record(history, attempt)


def without_a_record(history: History, attempt: Json | None) -> Json:
    job_id = history.job_id
    if job_id is None:
        return {"state": "unknown", "reason": "no Slurm job is known for it; it can be submitted again"}
    if cancelled := history.event("cancelled", job_id):
        return {"state": "cancelled", "reason": f"cancelled by {cancelled['by']}"}
    if attempt is None and (earlier := _unmet_dependency(history.run)):
        return {"state": "cancelled", "reason": f"never started, because run {earlier} did not succeed"}
    ending = _slurm_ending(history)
    if ending not in reasons.ENDINGS:
        seen = f"Slurm says {ending}" if ending else "Slurm has forgotten the job"
        return {"state": "unknown", "reason": f"{seen}, and it left no result"}
    state, reason = reasons.ENDINGS[ending]
    if ending == "FAILED" and not history.run.batch_log.exists() and not history.run.is_sweep:
        reason = f"Slurm could not start it. Can the compute nodes write to {history.run.path}?"
    return {"state": state, "reason": reason}


def _slurm_ending(history: History) -> str | None:
    """Slurm forgets a job after some minutes, so what it said is kept."""
    if kept := history.event("ended", history.job_id):
        return str(kept["slurm_state"])
    states = {job.state for job in history.jobs if job.job_id == history.job_id}
    ending = min(states & reasons.ENDINGS.keys() or states, default=None)
    if ending in reasons.ENDINGS:
        with contextlib.suppress(OSError):  # a full disk must not break `status`
            history.run.add_event("ended", history.job_id, slurm_state=ending)
    return ending


def _unmet_dependency(run: RunDir) -> str | None:
    """The first run in `after` that has not succeeded. One that has been deleted no longer counts."""
    for name in run.record["after"]:
        earlier = RunDir(run.path.with_name(name))
        with contextlib.suppress(OSError, HpslurmError):
            status = describe(earlier, Queue([]))
            if not has_done_its_work(status) and not status["deleted"]:
                return str(name)
    return None


def obstacle_to_starting(run: RunDir) -> str | None:
    """Asked in the job."""
    if missing := [name for name in run.record["secrets"] if name not in os.environ]:
        return f"the secret {missing[0]} is not in the job's environment; export it before calling sbatch"
    if earlier := _unmet_dependency(run):
        return f"run {earlier}, which it comes after, has not succeeded"
    return None


def _queued_at(attempt: Json, history: History) -> str | None:
    """Slurm rounds down to a second, which can lie before the last attempt's end. Only it knows of a requeue."""
    by_slurm: str | None = attempt.get("queued_at")
    if by_slurm and (submitted := history.event("submitted", attempt["job_id"])):
        return max(by_slurm, str(min(submitted["time"], attempt["started_at"])))
    return by_slurm


def _settled(attempt: Json, history: History, run_state: str) -> Json:
    """An attempt whose supervisor died still says `running` in its record."""
    if attempt["state"] != "running" or attempt in history.running_attempts():
        return attempt
    is_last = history.latest[attempt["own_id"]] is attempt and attempt["job_id"] == history.job_id
    lost: Json = {"state": run_state if is_last and run_state not in ALIVE else "interrupted"}
    with contextlib.suppress(OSError):
        lost["ended_at"] = as_text(history.run.attempt(attempt["number"]).log.stat().st_mtime)
    return attempt | lost | {"reason": "it left no result, as when its first node is lost"}


def _saved_at(attempt: Json, following: Json | None) -> str | None:
    after = attempt.get("checkpoints_at_end") or (following or {}).get("checkpoints")
    return after["saved_at"] if after and after["mark"] != attempt.get("checkpoints", {}).get("mark") else None
