"""One srun from its start to its end, and the watch that is kept meanwhile: on the clock, on silence, on a cancel."""

import contextlib
import math
import os
import select
import signal
import subprocess
import time
import zlib
from collections.abc import Callable
from functools import partial

from ..core.processes import shell_status
from ..core.store import names_in
from .attempt import Attempt
from .own_job import OwnJob
from .task_output import TaskOutput

_TICK_SECONDS = 0.5
_NETWORK_CHECKS = (2, 5, 10, 20, 40, 80, 160, 320, 640, 1280)  # seconds after the tasks have met
_NETWORK_CHECK_BYTES = 8 << 20


class Step:
    def __init__(
        self, job: OwnJob, output: TaskOutput[Attempt], signals: int, tell: Callable[[str, str], None]
    ) -> None:
        """`signals` is a pipe that gets the number of each signal. `tell` sends a notice."""
        self._job, self._output, self._signals, self._tell = job, output, signals, tell
        self._settings = output.attempt.run.record["resume"]
        self._agenda: list[tuple[float, Callable[[], object]]] = []
        self._heard = time.monotonic()
        self._heartbeat = 0
        self._watched: Attempt | None = None
        self._is_abandoned = False

    @property
    def _attempt(self) -> Attempt:
        return self._output.attempt

    def run(self, command: list[str]) -> int:
        variables = {"HPSLURM_TAG": self._output.tag, "HPSLURM_FIRST_PORT": str(self._first_port())}
        self._srun = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=os.environ | variables,
            start_new_session=True,  # srun answers a TERM by killing its tasks, with no time to save
        )
        assert self._srun.stdout
        with self._srun.stdout as pipe:
            chunk, ticked = b"-", 0.0
            while chunk and not self._is_abandoned:
                ready = select.select([pipe.fileno(), self._signals], [], [], _TICK_SECONDS)[0]
                if self._signals in ready:
                    self._on_signals(os.read(self._signals, 64))
                if pipe.fileno() in ready:
                    chunk = os.read(pipe.fileno(), 1 << 16)
                    self._heard = time.monotonic()
                    self._output.feed(chunk)
                if chunk and time.monotonic() - ticked >= _TICK_SECONDS:
                    ticked = time.monotonic()
                    with contextlib.suppress(OSError):  # storage that falters must not end the training
                        self._tick()
        return shell_status(self._srun.wait())

    def _first_port(self) -> int:
        """Differs between jobs and between clusters on one machine, and is below the ports that Linux hands out."""
        cluster = zlib.crc32(os.fsencode(os.environ.get("SLURM_CONF", "")))
        return 20000 + (self._job.own_id + cluster) % 9000

    def _on_signals(self, numbers: bytes) -> None:
        if signal.SIGTERM not in numbers and self._attempt.record["stop"]:
            return
        if why := self._job.why_it_stops():
            self._attempt.ask_to_stop(why)  # Slurm signals the tasks itself
        elif not self._attempt.record["stop"]:
            self._stop("time_limit" if signal.SIGUSR1 in numbers else "signal", self._job.lead, self._job.grace)

    def _tick(self) -> None:
        while self._agenda and self._agenda[0][0] <= time.monotonic():
            self._agenda.pop(0)[1]()
        attempt, stop = self._attempt, self._attempt.record["stop"]
        if stop != "cancelled" and attempt.run.is_cancelled(self._job.job_id):
            self._stop("cancelled", 1, self._job.grace)
        if attempt.record["stop"]:
            return
        if self._job.time_is_up():
            self._stop(self._job.why_it_stops() or "time_limit", self._job.lead, self._job.last_grace)
        elif attempt.step:
            if self._watched is not attempt:
                self._watched = attempt
                self._later(10, self._give_way_if_replaced)
                for seconds in _NETWORK_CHECKS:
                    self._later(seconds, partial(self._check_network, attempt))
            self._watch_silence()

    def _later(self, seconds: float, action: Callable[[], object]) -> None:
        self._agenda.append((time.monotonic() + seconds, action))
        self._agenda.sort(key=lambda entry: entry[0])

    def _signal(self, name: str) -> None:
        """Where there is no step, as while HyperPod replaces a node, there is only srun to stop."""
        if not ((step := self._attempt.step_id) and self._job.signal_step(step, name)):
            self._srun.terminate()

    def _stop(self, why: str, lead: float, grace: float) -> None:
        attempt = self._attempt
        attempt.ask_to_stop(why)
        attempt.say(f"asking the program to save and stop ({why.replace('_', ' ')}); it has {lead + grace:.0f} s")
        self._later(lead, lambda: self._signal("TERM"))
        self._later(lead + grace, lambda: self._end_grace(grace))
        self._later(lead + grace + 10, self._srun.terminate)
        self._later(lead + grace + 45, self._abandon)

    def _end_grace(self, grace: float) -> None:
        self._attempt.say(f"the program's {grace:.0f} s to save are over, so it is killed; resume.grace sets them")
        self._attempt.note(grace_ran_out=True)
        self._signal("KILL")

    def _abandon(self) -> None:
        self._srun.kill()
        self._is_abandoned = True

    def _watch_silence(self) -> None:
        attempt = self._attempt
        limit = self._settings.get("hang_timeout", math.inf)
        warning = self._settings["warn_after"]
        if time.monotonic() - self._heard > min(limit, warning) / 4:
            with contextlib.suppress(FileNotFoundError), attempt.folder.heartbeat.open("rb") as file:
                beat = os.fstat(file.fileno()).st_mtime_ns  # opened, as NFS answers a bare stat from its cache
                if beat != self._heartbeat:
                    self._heartbeat, self._heard = beat, time.monotonic()
        silence = time.monotonic() - self._heard
        is_hang, is_stall = silence > limit, silence > warning
        if not is_stall and "stalled" in attempt.record["warnings"]:
            attempt.warn("stalled", None)
        if not is_hang and (not is_stall or "stalled" in attempt.record["warnings"]):
            return
        # The timer is the step's. While HyperPod replaces a node, or Slurm suspends the job, none runs.
        if not self._job.step_is_running(attempt.step_id or ""):
            self._heard = time.monotonic()
        elif is_hang:
            self._end_hang(attempt, limit)
        else:
            text = f"has printed nothing for {_span(silence)}, and may hang; resume.hang_timeout would restart it"
            attempt.warn("stalled", text)
            self._tell("stalled", text)

    def _end_hang(self, attempt: Attempt, limit: float) -> None:
        """Python prints its stacks on SIGABRT. The tasks then fail by themselves, so HyperPod looks at the nodes."""
        attempt.note(stop="hang")
        attempt.say(f"no output or heartbeat for {_span(limit)}; taking each rank's stack, and killing it")
        self._tell("stalled", f"has hung: no output or heartbeat for {_span(limit)}")
        for seconds, name in ((0, "CONT"), (0, "ABRT"), (10, "KILL")):
            self._later(seconds, partial(self._job.signal_step, attempt.step_id or "", name))

    def _give_way_if_replaced(self) -> None:
        """A node that Slurm has lost may live on, and must not write checkpoints beside the requeued job."""
        self._later(10, self._give_way_if_replaced)
        attempt = self._attempt
        numbers = [int(name) for name in names_in(attempt.run.attempts_folder) if name.isdecimal()]
        if not self._job.is_array and max(numbers, default=0) > attempt.folder.number:
            attempt.ask_to_stop("requeued")
            self._srun.terminate()

    def _check_network(self, attempt: Attempt) -> None:
        if attempt is not self._attempt or "degraded" in attempt.record["warnings"] or attempt.run.record["nodes"] < 2:
            return
        from ..core.diagnosis.verdict import diagnose
        from ..head.diagnose import known_of

        with attempt.folder.log.open("rb") as log:
            if b"NCCL" not in log.read(1 << 20):
                return
            log.seek(0)
            cause = diagnose(log, known_of(attempt.run, attempt.record), _NETWORK_CHECK_BYTES)["cause"]
        if cause and cause["kind"] in ("tcp_fallback", "no_efa_device"):
            text = f"is degraded: {cause['summary']}. {cause['fix']}"
            attempt.warn("degraded", text)
            self._tell("degraded", text)


def _span(seconds: float) -> str:
    return f"{seconds / 60:.0f} min" if seconds >= 120 else f"{seconds:.0f} s"
