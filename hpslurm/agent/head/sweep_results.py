"""Parameters beside metrics, sorted and cut where they lie."""

import math

from ..core.errors import InputError
from ..core.history import Queue
from ..core.replies import Trial, TrialRows
from ..core.states import State
from ..core.sweep.causes import full_cause
from ..core.sweep.folder import SweepDir
from ..core.sweep.journal import BEFORE, read_metrics_lines
from ..core.sweep.ledger import Ledger, Phase
from ..core.sweep.metrics import flattened, read_metrics
from .lookup import RunFinder
from .requests import SweepResults
from .server import Caller

_ROWS_AT_ONCE = 2000
_OWN_COLUMNS = ("trial", "seconds", "attempts")
_STATES: dict[int, State] = {Phase.RUNNING: State.RUNNING, Phase.SUCCEEDED: State.SUCCEEDED, Phase.FAILED: State.FAILED}


class _Results:
    def __init__(self, sweep: SweepDir, queue: Queue) -> None:
        self.sweep, self.ledger = sweep, Ledger(sweep.total, sweep.schedule(), keeps_all=True)
        self.ledger.refresh(sweep.workers)
        self._at_work = self.ledger.at_work(self.ledger.workers, queue.jobs_of(sweep.run, self.ledger.job_ids()))
        self.metrics = {
            entry.trial: entry.metrics
            for name in self.ledger.workers
            for entry in read_metrics_lines(sweep.workers / name)
            if entry.attempt == self.ledger.attempts[entry.trial] and entry.trial != BEFORE
        }
        for line in self.ledger.lines_in(Phase.RUNNING):  # theirs so far
            if line.trial != BEFORE:
                self.metrics[line.trial] = read_metrics(sweep.output_dir(line.trial)) or {}

    def state(self, trial: int) -> State:
        state = _STATES.get(self.ledger.phases[trial], State.PENDING)
        is_lost = state == State.RUNNING and self.ledger.latest[trial].worker not in self._at_work
        return State.PENDING if is_lost else state

    def row(self, trial: int) -> Trial:
        line, state = self.ledger.latest.get(trial), self.state(trial)
        return Trial(
            trial=trial,
            state=state,
            params=self.sweep.trials[trial],
            metrics=self.metrics.get(trial, {}),
            attempts=self.ledger.attempts[trial],
            exit_code=line.exit_code if line and not state.is_alive else None,
            seconds=line.seconds if line else None,
            cause=full_cause(self.sweep.run, line) if line and state == State.FAILED else None,
            output_dir=self.sweep.output_dir(trial),
            checkpoint_dir=self.sweep.checkpoint_dir(trial),
        )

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
            values = {trial: getattr(self.row(trial), name) for trial in trials}
        else:
            choices = ", ".join([*known[:30], *self.sweep.trials.names, *_OWN_COLUMNS])
            nor_any = "" if known else ", or any metric yet"
            raise InputError(f"No trial has {name!r} to sort by{nor_any}. There are: {choices}.")
        numbers = {trial: number for trial, value in values.items() if (number := _number(value)) is not None}
        texts = {trial: value for trial, value in values.items() if isinstance(value, str) and trial not in numbers}
        order = sorted(numbers, key=numbers.__getitem__, reverse=is_descending)
        order += sorted(texts, key=texts.__getitem__, reverse=is_descending)
        if is_metric:
            order.sort(key=lambda trial: self.ledger.phases[trial] != Phase.SUCCEEDED)
        return order + [trial for trial in trials if trial not in numbers and trial not in texts]


def _number(value: object) -> float | None:
    try:
        number = float(value)  # type: ignore[arg-type]
    except (TypeError, ValueError, OverflowError):
        return None
    return None if math.isnan(number) else number


def sweep_results(caller: Caller, request: SweepResults) -> None:
    finder, states = RunFinder(caller), request.states
    results = _Results(SweepDir(finder.for_reading(request.run)), finder.queue)
    trials = [trial for trial in range(results.sweep.total) if not states or results.state(trial) in states]
    trials = (results.ordered(trials, request.sort) if request.sort else trials)[: request.top]
    for start in range(0, len(trials), _ROWS_AT_ONCE):
        caller.send(TrialRows(rows=[results.row(trial) for trial in trials[start : start + _ROWS_AT_ONCE]]))
