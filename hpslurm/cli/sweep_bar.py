"""A sweep's progress while it is waited for: a bar at a terminal, and a line now and then elsewhere."""

import atexit
import math
import sys
import time
from typing import TYPE_CHECKING

from . import output

if TYPE_CHECKING:
    from rich.progress import Progress

_SECONDS_BETWEEN_LINES = 30


class SweepBar:
    def __init__(self) -> None:
        self._bar: Progress | None = None
        self._said = -math.inf

    def show(self, done: int, total: int, words: str) -> None:
        if not sys.stderr.isatty():
            if done and time.monotonic() - self._said > _SECONDS_BETWEEN_LINES:
                self._said = time.monotonic()
                output.note(words)
            return
        if not self._bar:
            from rich import console, progress

            columns = progress.BarColumn(20), progress.TaskProgressColumn(), "{task.description}"
            screen = console.Console(stderr=True)
            self._bar = progress.Progress(*columns, console=screen, transient=True, redirect_stdout=sys.stdout.isatty())
            self._bar.add_task("", total=total)
            self._bar.start()
            atexit.register(self.close)  # it has hidden the cursor
        self._bar.update(self._bar.task_ids[0], completed=done, description=words, refresh=True)

    def close(self) -> None:
        if self._bar:
            self._bar.stop()
            self._bar = None
