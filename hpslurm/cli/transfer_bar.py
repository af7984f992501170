"""A bar for bytes on their way. It appears only for a transfer that takes a while, so a quick one loads no rich."""

import sys
import time
from typing import TYPE_CHECKING

from . import output

if TYPE_CHECKING:
    from rich.progress import Progress

_QUICK_SECONDS = 0.3


class TransferBar:
    def __init__(self, title: str) -> None:
        self._title = title
        self._began: float | None = None
        self._bar: Progress | None = None
        self._is_shown = False

    def __call__(self, done: int, total: int) -> None:
        self._began = self._began or time.monotonic()
        if not self._is_shown and done < total and time.monotonic() - self._began > _QUICK_SECONDS:
            self._is_shown = True
            self._start(done, total)
        if self._bar:
            self._bar.update(self._bar.task_ids[0], completed=done)
        if done >= total:
            self.close()

    def _start(self, done: int, total: int) -> None:
        if not sys.stderr.isatty():
            from ..spec.units import size_in_words

            output.note(f"{self._title} {size_in_words(total)}.")
            return
        from rich import console, progress

        size, speed = progress.DownloadColumn(binary_units=True), progress.TransferSpeedColumn()
        columns = self._title, progress.BarColumn(), size, speed, progress.TimeRemainingColumn()
        self._bar = progress.Progress(*columns, console=console.Console(stderr=True), redirect_stdout=False)
        self._bar.add_task("", total=total, completed=done)
        self._bar.start()

    def close(self) -> None:
        if self._bar:
            self._bar.stop()
            self._bar = None
