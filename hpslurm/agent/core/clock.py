"""The clock of a job's timers. It stands still while Slurm suspends the job."""

import signal
import threading
import time


class RunningTime:
    """A suspended process sees nothing but the SIGCONT at the end. The clock then goes on from its last reading."""

    def __init__(self) -> None:
        self._reading, self._skipped = time.monotonic(), 0.0

    def __call__(self) -> float:
        reading = max(self._reading, time.monotonic() - self._skipped)
        if threading.current_thread() is threading.main_thread():  # another may wake before the signal is handled
            self._reading = reading
        return reading

    def skip_gap(self) -> None:
        self._skipped = time.monotonic() - self._reading


running_time = RunningTime()


def stand_still_while_suspended() -> None:
    signal.signal(signal.SIGCONT, lambda *_: running_time.skip_gap())
