"""A sweep's logs: its workers' accounts of their trials, and each trial's own."""

from pathlib import Path
from typing import Any

from ..core.errors import InputError
from ..core.history import History
from ..core.store import RunDir, names_in
from ..core.sweep.folder import BEFORE, SweepDir
from ..core.sweep.ledger import FAILED, SUCCEEDED
from .logs import LogReader


class WorkerLogs(LogReader):
    """With the log of `before`, which belongs to no trial."""

    def _check(self, rank: int | None, node: str | None) -> None:
        if rank is not None or self.attempt is not None:
            raise InputError(f"Run {self.run.id} is a sweep, whose ranks and attempts are its trials'. Add --trial N.")

    def _files(self, final: bool) -> list[tuple[int, Path]]:
        sweep = SweepDir(self.run)
        jobs = sorted(int(name[:-4]) for name in names_in(sweep.worker_logs) if name[:-4].isdecimal())
        before = [(-attempt, path) for attempt, path in sweep.logs_of(BEFORE).items()]
        return before + [(job, sweep.worker_logs / f"{job}.log") for job in jobs if job > self._after]

    def _attempt_of(self, number: int) -> int:
        return 1


class TrialLogs(LogReader):
    def __init__(self, run: RunDir, trial: int, **selection: Any) -> None:
        self._sweep = SweepDir.of(run)
        self._trial = self._sweep.checked(trial)
        super().__init__(run, **selection)

    def _check_place(self, node: str | None) -> None:
        if self.attempt is not None and not Path(self._sweep.claim(self._trial, self.attempt)).is_symlink():
            raise InputError(f"Trial {self._trial} of {self.run.id} has no attempt {self.attempt}.")

    def _files(self, final: bool) -> list[tuple[int, Path]]:
        return [
            (number, path)
            for number, path in self._sweep.logs_of(self._trial).items()
            if self.attempt in (None, number)
        ]

    def is_complete(self, history: History) -> bool:
        return history.ledger.states[self._trial] in (SUCCEEDED, FAILED)
