"""Parameters beside metrics, sorted and cut where they lie."""

import math

from ..core.errors import InputError
from ..core.history import Queue
from ..core.sweep.causes import in_full
from ..core.sweep.folder import SweepDir
from ..core.sweep.journal import read_from
from ..core.sweep.ledger import FAILED, RUNNING, SUCCEEDED, Ledger
from ..core.sweep.metrics import flattened, read_metrics
from ..core.wire import Json
from ..main import Request
from .lookup import Candidates

_ROWS_AT_ONCE = 2000
_OWN_COLUMNS = ("trial", "seconds", "attempts")


class _Results:
    def __init__(self, sweep: SweepDir, queue: Queue) -> None:
        self.sweep, self.ledger = sweep, Ledger(sweep, sweep.orders(), keeps_all=True)
        self.ledger.refresh()
        ids = {each["job_id"] for each in self.ledger.workers.values() if "job_id" in each}
        self._at_work = self.ledger.at_work(set(self.ledger.workers), queue.jobs_of(sweep.run, ids))
        self.metrics: dict[int, Json] = {
            entry["trial"]: entry["metrics"]
            for name in self.ledger.workers
            for _, entries in read_from(sweep.workers / name / "metrics", 0)
            for entry in entries
            if entry["attempt"] == self.ledger.attempts[entry["trial"]] and entry["trial"] >= 0
        }
        for record in self.ledger.records_in(RUNNING):  # theirs so far
            if record["trial"] >= 0:
                self.metrics[record["trial"]] = read_metrics(sweep.output_dir(record["trial"])) or {}

    def state(self, trial: int) -> str:
        state = self.ledger.states[trial]
        if state == RUNNING and self.ledger.latest[trial]["worker"] in self._at_work:
            return "running"
        return {SUCCEEDED: "succeeded", FAILED: "failed"}.get(state, "pending")

    def row(self, trial: int) -> Json:
        record, state = self.ledger.latest.get(trial, {}), self.state(trial)
        return {
            "trial": trial,
            "state": state,
            "params": self.sweep.trials[trial],
            "metrics": self.metrics.get(trial, {}),
            "attempts": self.ledger.attempts[trial],
            "exit_code": record.get("exit_code") if state in ("succeeded", "failed") else None,
            "seconds": record.get("seconds"),
            "cause": in_full(self.sweep.run, record) if state == "failed" else None,
            "output_dir": self.sweep.output_dir(trial),
            "checkpoint_dir": self.sweep.checkpoint_dir(trial),
        }

    def ordered(self, trials: list[int], sort: str) -> list[int]:
        """Those without the value come last either way, so that they never pass for the best. So do unfinished ones."""
        name, is_descending = sort.removeprefix("-"), sort.startswith("-")
        flat = {trial: flattened(metrics) for trial, metrics in self.metrics.items()}
        known = list(dict.fromkeys(each for metrics in flat.values() for each in metrics))
        if is_metric := name in known:
            values = {trial: flat.get(trial, {}).get(name) for trial in trials}
        elif name.removeprefix("params.") in self.sweep.trials.names:
            values = {trial: self.sweep.trials[trial][name.removeprefix("params.")] for trial in trials}
        elif name in _OWN_COLUMNS:
            values = {trial: self.row(trial)[name] for trial in trials}
        else:
            choices = ", ".join([*known[:30], *self.sweep.trials.names, *_OWN_COLUMNS])
            raise InputError(
                f"No trial has {name!r} to sort by{'' if known else ', or any metric yet'}. There are: {choices}."
            )
        numbers = {trial: number for trial, value in values.items() if (number := _number(value)) is not None}
        texts = {trial: value for trial, value in values.items() if isinstance(value, str) and trial not in numbers}
        order = sorted(numbers, key=numbers.__getitem__, reverse=is_descending)
        order += sorted(texts, key=texts.__getitem__, reverse=is_descending)
        if is_metric:
            order.sort(key=lambda trial: self.ledger.states[trial] != SUCCEEDED)
        return order + [trial for trial in trials if trial not in numbers and trial not in texts]


def _number(value: object) -> float | None:
    try:
        number = float(value)  # type: ignore[arg-type]
    except (TypeError, ValueError, OverflowError):
        return None
    return None if math.isnan(number) else number


def sweep_results(request: Request, run: str | None, sort: str | None, top: int | None, states: list[str]) -> None:
    candidates = Candidates(request)
    results = _Results(SweepDir.of(candidates.for_reading(run)), candidates.queue)
    trials = [trial for trial in range(results.sweep.total) if not states or results.state(trial) in states]
    trials = (results.ordered(trials, sort) if sort else trials)[:top]
    for start in range(0, len(trials), _ROWS_AT_ONCE):
        request.send({"rows": [results.row(trial) for trial in trials[start : start + _ROWS_AT_ONCE]]})
