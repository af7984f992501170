"""Which trial a worker takes next. The ledger only saves calls; the claim decides."""

import os
from collections import deque
from collections.abc import Callable, Iterator

from ...core.slurm import QueuedJob
from ...core.sweep.folder import BEFORE, SweepDir
from ...core.sweep.journal import mark_replaced
from ...core.sweep.ledger import AGAIN, NEW, RUNNING, SUCCEEDED, Ledger
from ...core.wire import Json


def in_its_folder(create: Callable[[str], object], path: str) -> None:
    """The folder of a thousand trials is made by whoever first misses it."""
    try:
        create(path)
    except FileNotFoundError:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        create(path)


class Claims:
    def __init__(self, sweep: SweepDir, orders: Json, worker: str, lane: int) -> None:
        self._sweep, self._worker = sweep, worker
        self._lanes = orders["workers"]
        self._lane = lane % self._lanes
        self.ledger = Ledger(sweep, orders)
        self.ledger.refresh()
        self.first: deque[int] = deque()  # trials that have had an attempt
        self._new = self._in_order()
        self.catch_up()

    def catch_up(self) -> None:
        self.ledger.refresh(but=self._worker)
        self.first = deque(sorted(record["trial"] for record in self.ledger.records_in(AGAIN)))

    def _in_order(self) -> Iterator[int]:
        """Its own lane; then its share of the others', from the end, where their workers come last; then any."""
        total, lanes, lane = self._sweep.total, self._lanes, self._lane
        yield from range(lane, total, lanes)
        self.catch_up()
        for is_choosy in (True, False):
            trial = total
            while (trial := self.ledger.states.rfind(NEW, 0, trial)) >= 0:
                if not is_choosy or trial // lanes % lanes == lane:
                    yield trial

    @property
    def awaits_before(self) -> bool:
        return bool(self._sweep.settings["has_before"]) and self.ledger.states[BEFORE] != SUCCEEDED

    def take(self) -> Json | None:
        """The first record of an attempt that is now this worker's."""
        states = self.ledger.states
        if self.awaits_before:
            return self._claim(BEFORE) if states[BEFORE] in (NEW, AGAIN) else None
        while (trial := self.first.popleft() if self.first else next(self._new, None)) is not None:
            if states[trial] in (NEW, AGAIN) and (record := self._claim(trial)):
                return record
        return None

    def _claim(self, trial: int) -> Json | None:
        ledger = self.ledger
        earlier = ledger.latest.get(trial, {})
        record = {"trial": trial, "attempt": ledger.attempts[trial] + 1, "state": "running", "round": ledger.round}
        record |= {key: earlier[key] for key in ("failures", "losses") if earlier.get(key)}
        path = self._sweep.claim(trial, record["attempt"])
        try:
            in_its_folder(lambda path: os.symlink(self._worker, path), path)
        except FileExistsError:
            if (owner := os.readlink(path)) != self._worker:  # NFS may answer so to a call that it has repeated
                # Noted by its claim, as a worker may die before its journal has the attempt.
                ledger.note(owner, [record])
                self.catch_up()
                return None
        return record

    def others(self) -> set[str]:
        return {record["worker"] for record in self.ledger.records_in(RUNNING)} - {self._worker}

    def rescue(self, ask_slurm: Callable[[], list[QueuedJob]]) -> list[QueuedJob]:
        """Open the trials of workers that are gone. Only those that were known before Slurm was asked are judged."""
        owners = self.others()
        jobs = ask_slurm()
        self.ledger.refresh(but=self._worker)
        gone = owners - self.ledger.at_work(owners, jobs)
        for record in self.ledger.records_in(RUNNING):
            if record["worker"] in gone:
                mark_replaced(self._sweep, record["worker"])
                record["losses"] = record.get("losses", 0) + 1
                self.ledger.states[record["trial"]] = AGAIN
        self.first = deque(sorted(record["trial"] for record in self.ledger.records_in(AGAIN)))
        return jobs
