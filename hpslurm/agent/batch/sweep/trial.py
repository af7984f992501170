"""One attempt at a trial, from its start to its record."""

import contextlib
import io
import math
import os
import re
import select
import signal
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from ...core import checkpoints
from ...core.diagnosis.causes import likeness
from ...core.processes import shell_status, signal_marked, write_all
from ...core.sweep.folder import BEFORE, SweepDir
from ...core.wire import Json
from ..exits import Exits, Task
from ..own_job import OwnJob
from ..task_output import TaskOutput
from .claims import in_its_folder
from .starter import Starter

_KEPT_BYTES = 1 << 17  # of the log's end, for the diagnosis
_LINGER_SECONDS = 1  # for what a program has left behind, such as a tee, to finish its output


class Surroundings(NamedTuple):
    sweep: SweepDir
    job: OwnJob
    starter: Starter
    poll: "select.poll"
    hide_secrets: Callable[[bytes], bytes]


class Trial(Exits):
    def __init__(self, around: Surroundings, record: Json, slot: int, tag: str, cpus: int) -> None:
        super().__init__(around.sweep.run)
        self.around, self.record, self.slot, self._tag = around, record, slot, tag
        self.number: int = record["trial"]
        self.stop: str | None = None
        self.status: int | None = None
        self.began = self._heard = time.monotonic()
        self._exited = self._signal_at = self._kill_at = math.inf
        self._output: TaskOutput[Trial] | None = None
        self._log: int | None = None
        self._end_of_log = b""
        self._heartbeat = 0
        sweep = around.sweep
        self._folders = sweep.output_dir(self.number), sweep.checkpoint_dir(self.number)
        for folder in self._folders:
            with contextlib.suppress(FileExistsError):
                in_its_folder(os.mkdir, folder)
        self._checkpoints = self._look() if record["attempt"] > 1 else None
        self._variables = around.starter.slot(slot) | {
            "HPSLURM_TAG": tag,
            "HPSLURM_TRIAL": str(self.number),
            "HPSLURM_ATTEMPT": str(record["attempt"]),
            "HPSLURM_OUTPUT_DIR": self._folders[0],
            "HPSLURM_CHECKPOINT_DIR": self._folders[1],
            "HPSLURM_CPUS": str(cpus),
        }
        self.parameters = dict.fromkeys(sweep.trials.names, "") if self.number == BEFORE else sweep.trials[self.number]
        self.pipe: int | None
        self.pipe, its_end = os.pipe()
        try:
            self.pid, self._has_script = around.starter.start(self.number, self.parameters | self._variables, its_end)
        finally:
            os.close(its_end)
        around.poll.register(self.pipe, select.POLLIN)

    def _look(self) -> Json:
        return checkpoints.look_in(self._folders[1])

    @property
    def has_saved(self) -> bool:
        now = self._look()
        return bool(now["mark"] != self._checkpoints["mark"] if self._checkpoints else now["saved_at"])

    def write(self, lines: bytes) -> None:
        """The log is made with its first line. A full disk costs lines, not the trial."""
        if lines:
            self._end_of_log = self._end_of_log[-_KEPT_BYTES:] + lines
            with contextlib.suppress(OSError):
                if self._log is None:
                    in_its_folder(self._open_log, self.around.sweep.log(self.number, self.record["attempt"]))
                assert self._log is not None
                write_all(self._log, lines)

    def _open_log(self, path: str) -> None:
        self._log = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)

    def read(self) -> None:
        assert self.pipe is not None
        if chunk := os.read(self.pipe, 1 << 16):
            self._heard = time.monotonic()
            if not self._output:
                starter = self.around.starter
                if not starter.uses_srun:
                    self.tasks[0] = Task(starter.hosts[0], "")
                hide = self.around.hide_secrets
                self._output = TaskOutput(self, lambda: self, hide, self._tag, is_labelled=starter.uses_srun)
            self._output.feed(chunk)
        else:
            self._close_pipe()

    def _close_pipe(self) -> None:
        if self.pipe is not None:
            self.around.poll.unregister(self.pipe)
            os.close(self.pipe)
            self.pipe = None
            if self._output:
                self._output.feed(b"")

    def is_over(self) -> bool:
        if self.status is None:
            pid, status = os.waitpid(self.pid, os.WNOHANG)
            if not pid:
                return False
            self.status, self._exited = shell_status(os.waitstatus_to_exitcode(status)), time.monotonic()
        return self.pipe is None or time.monotonic() > self._exited + _LINGER_SECONDS

    def send(self, number: int) -> None:
        if self.around.starter.uses_srun:
            # srun itself would answer a TERM by killing its tasks.
            if self.step_id and self.around.job.signal_step(self.step_id, signal.Signals(number).name[3:]):
                return
        else:
            signal_marked(f"HPSLURM_TAG={self._tag}", number, but_group=self.pid)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, number)

    def ask_to_stop(self, why: str, lead: float, grace: float) -> None:
        """The stop file comes at once, SIGTERM after `lead`, and SIGKILL `grace` later."""
        if self.stop or self.status is not None:
            return
        self.stop, self._signal_at = why, time.monotonic() + lead
        self._kill_at = time.monotonic() + grace + (lead if lead < math.inf else 0)
        self.say(f"asking the program to save and stop ({why.replace('_', ' ')})")
        with contextlib.suppress(OSError):
            Path(self._variables["HPSLURM_STOP_FILE"]).touch()

    def keep_time(self) -> None:
        now, settings = time.monotonic(), self.run.record["resume"]
        timeout, silence = self.around.sweep.settings["timeout"], settings.get("hang_timeout")
        if timeout and now > self.began + timeout and self.number != BEFORE:
            self.ask_to_stop("timeout", 0, self.around.job.grace)
        if silence and not self.stop and now > self._heard + silence / 4 and self._is_silent(now, silence):
            self.stop, self._kill_at = "hang", now + 10
            self.say("no output or heartbeat for its hang_timeout; taking its stacks, and killing it")
            self.send(signal.SIGABRT)
        if now >= self._signal_at:
            self._signal_at = math.inf
            self.send(signal.SIGTERM)
        if now >= self._kill_at:
            self._kill_at = now + 10
            self.send(signal.SIGKILL)
            self.step = None  # so that srun itself is next

    def _is_silent(self, now: float, limit: float) -> bool:
        with contextlib.suppress(OSError), open(f"{self._variables['HPSLURM_STEPS']}/heartbeat", "rb") as file:
            if (beat := os.fstat(file.fileno()).st_mtime_ns) != self._heartbeat:
                self._heartbeat, self._heard = beat, now
        return now > self._heard + limit

    def clean_up(self) -> None:
        """The next trial gets this one's GPUs."""
        if (self.status or self.pipe is not None) and not self.around.starter.uses_srun:
            self.send(signal.SIGKILL)
        else:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)
        self._close_pipe()
        if self.stop or self._has_script:
            for path in Path(self._variables["HPSLURM_STEPS"]).iterdir():
                path.unlink()

    def result(self) -> Json:
        """With no `cause` if it has succeeded."""
        assert self.status is not None
        if self.stop or self.was_signalled:
            exit_code, reason = None, None
        elif self._has_script and self.number != BEFORE:
            _, exit_code, reason = self.verdict(self.status)
        else:
            exit_code, reason = self.status, f"it exited with status {self.status}"
        ending = {"exit_code": exit_code, "seconds": round(self._exited - self.began, 3), "at": round(time.time(), 3)}
        return ending if exit_code == 0 else ending | {"cause": self._cause(exit_code, reason)}

    def _cause(self, exit_code: int | None, reason: str | None) -> Json:
        from ...core.diagnosis.verdict import diagnose
        from ...head.diagnose import known_of

        stop = self.stop or ("signal" if self.was_signalled else None)
        if stop in (None, "hang"):
            known = known_of(self.run, self.record | {"state": "failed", "exit_code": exit_code, "stop": stop})
            cause = diagnose(io.BytesIO(self._end_of_log), known)["cause"]
        else:
            cause = {"kind": stop, "evidence": ""}
        evidence = (cause["evidence"] or reason or "")[:300]
        node = cause.get("node") or self.around.starter.hosts[0]
        found = {"kind": cause["kind"], "evidence": evidence, "node": node}
        # The same mistake often quotes each trial's own parameters.
        values = sorted(filter(None, self.parameters.values()), key=len, reverse=True)
        pattern = rf"(?<![^\W_])({'|'.join(map(re.escape, values))})(?![^\W_])"
        general = re.sub(pattern, "0", evidence) if values else evidence
        return found | ({"general": general} if likeness(general) != likeness(evidence) else {})

    def close_log(self, last_words: str | None) -> None:
        if last_words:
            self.say(last_words)
        if self._log is not None:
            os.close(self._log)
