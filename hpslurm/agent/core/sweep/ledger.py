"""All journals, added up. Of a trial, only its highest attempt counts, so it has one result whoever wrote what."""

from array import array
from collections import Counter

from ..diagnosis.causes import likeness
from ..slurm import ENDED_STATES, WAITING_STATES, QueuedJob
from ..store import names_in
from ..wire import Json
from .folder import SweepDir
from .journal import WorkerName, read_from

NEW, AGAIN, RUNNING, SUCCEEDED, FAILED = range(5)
_STATES = {"running": RUNNING, "succeeded": SUCCEEDED, "failed": FAILED}  # any other is to be tried again
_FOR_GOOD = ("done", "cancelled")  # of the reasons for which a worker closes its journal


def failure_kind(record: Json) -> tuple[object, ...]:
    """The same for trials that failed alike."""
    cause = record["cause"]
    return cause["kind"], record["exit_code"], likeness(cause.get("general", cause["evidence"]))


class Ledger:
    def __init__(self, sweep: SweepDir, orders: Json, keeps_all: bool = False) -> None:
        self.sweep, self.round, self._retry_round = sweep, orders["round"], orders["retry_round"]
        # One more than the trials, for BEFORE, whose number is -1.
        self.states = bytearray(sweep.total + 1)
        self.attempts = array("I", bytes(4 * (sweep.total + 1)))
        self.latest: dict[int, Json] = {}  # without those that have succeeded, unless `keeps_all`
        self.workers: dict[str, Json] = {}
        self.successes = 0  # these two are of the present round
        self.failures: Counter[tuple[object, ...]] = Counter()
        self._keeps_all = keeps_all
        self._offsets: dict[str, int] = {}

    def refresh(self, but: str | None = None) -> None:
        for name in names_in(self.sweep.workers):
            if name != but and self.workers.get(name, {}).get("closed") is None:
                for offset, records in read_from(self.sweep.workers / name / "journal", self._offsets.get(name, 0)):
                    self._offsets[name] = offset
                    self.note(name, records)

    def note(self, name: str, records: list[Json]) -> None:
        worker = self.workers.setdefault(name, {"finished": 0})
        states, attempts, latest = self.states, self.attempts, self.latest
        for record in records:
            if (trial := record.get("trial")) is None:
                worker.update(record)
                continue
            if record["attempt"] < attempts[trial]:
                continue
            attempts[trial], state = record["attempt"], _STATES.get(record["state"], AGAIN)
            record["worker"] = name
            if state >= SUCCEEDED and trial >= 0:
                worker["finished"] += 1
                worker["finished_at"] = record["at"]
                if record["round"] == self.round and state == SUCCEEDED:
                    self.successes += 1
                elif record["round"] == self.round:
                    self.failures[failure_kind(record)] += 1
            # A `before` that has failed is tried again in every new round.
            if state == FAILED and record["round"] < (self._retry_round if trial >= 0 else self.round):
                state, record["failures"], record["losses"] = AGAIN, 0, 0
            states[trial] = state
            if state == SUCCEEDED and not self._keeps_all:
                latest.pop(trial, None)
            else:
                latest[trial] = record

    def count(self, state: int) -> int:
        return self.states.count(state, 0, self.sweep.total)

    @property
    def unfinished(self) -> int:
        return self.sweep.total - self.count(SUCCEEDED) - self.count(FAILED)

    def records_in(self, state: int) -> list[Json]:
        return [record for trial, record in self.latest.items() if self.states[trial] == state]

    def at_work(self, names: set[str], jobs: list[QueuedJob]) -> set[str]:
        """Those of the workers that Slurm still runs, and that have not closed. Read the journals after `jobs`."""
        running = {job.own_id for job in jobs if job.state not in (*ENDED_STATES, *WAITING_STATES)}
        starts: dict[int, int] = {}
        for each in map(WorkerName.parse, self.workers):
            starts[each.own_id] = max(each.restarts, starts.get(each.own_id, 0))
        return {
            name
            for name in names
            if (each := WorkerName.parse(name)).own_id in running
            and each.restarts >= starts.get(each.own_id, 0)
            and not self.workers.get(name, {}).get("closed")
        }

    def finished_jobs(self) -> set[int]:
        """Those whose worker has closed for good, and that Slurm is only cleaning up."""
        return {WorkerName.parse(name).own_id for name, each in self.workers.items() if each.get("closed") in _FOR_GOOD}
