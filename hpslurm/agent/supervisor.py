"""Runs a job's srun on the batch host: keeps the log, introduces the tasks to each other, gives the verdict.

Tasks speak to it through their standard output, which works from inside any container. A message is a
line with this supervisor's random tag; step.sh and rank.py write them.
"""

import os
import re
import select
import signal
import subprocess
import sys
import zlib
from pathlib import Path

from . import slurm
from .attempt import Attempt, Exit, Task
from .errors import HpslurmError
from .state import unmet_dependency
from .step_output import Unlabeller, as_last_drawn
from .store import RunDir

_SHORTEST_SECRET = 4  # hiding every "1" would ruin a log and hide nothing
# Slurm writes these into a task's own output.
_FROM_SLURM = re.compile(rb"slurmstepd\S*: |(\[\S+\] )?error: \*\*\* STEP ")


class Supervisor:
    def __init__(self, run: RunDir) -> None:
        self.run = run
        self.attempt = Attempt(run)
        self._tag = os.urandom(6).hex()
        self._marker = b"\x1e" + self._tag.encode() + b" "
        self._secrets = _secret_pattern(run.record["secrets"])
        self._tasks_are_ranks = run.record["launcher"] in ("srun", "none")
        self._lines: list[bytes] = []

    def supervise(self, command: list[str]) -> int:
        wakeup, alarm = os.pipe()
        os.set_blocking(alarm, False)
        signal.set_wakeup_fd(alarm)
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
            signal.signal(number, lambda *_: None)
        if obstacle := self._obstacle():
            self.attempt.end("failed", None, obstacle)
            return 1
        srun = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=os.environ | {"HPSLURM_TAG": self._tag, "HPSLURM_FIRST_PORT": str(self._first_port())},
            start_new_session=True,  # srun answers a TERM by killing its tasks, with no time to save
        )
        assert srun.stdout
        output, pipe, chunk = Unlabeller(), srun.stdout.fileno(), b"-"
        while chunk:
            ready = select.select([pipe, wakeup], [], [])[0]
            if wakeup in ready:
                self._on_signals(os.read(wakeup, 64))
            if pipe in ready:
                chunk = os.read(pipe, 1 << 16)
                for task, line in output.feed(chunk):
                    self._on_line(task, line)
                self._flush()
        return self._conclude(srun.wait())

    def _obstacle(self) -> str | None:
        if missing := [name for name in self.run.record["secrets"] if name not in os.environ]:
            return f"the secret {missing[0]} is not in the job's environment; export it before calling sbatch"
        if earlier := unmet_dependency(self.run):
            return f"run {earlier}, which it comes after, has not succeeded"
        return None

    def _first_port(self) -> int:
        """Differs between jobs and between clusters on one machine, and is below the ports that Linux hands out."""
        cluster = zlib.crc32(os.fsencode(os.environ.get("SLURM_CONF", "")))
        return 20000 + (int(self.attempt.record["own_id"]) + cluster) % 9000

    def _on_signals(self, numbers: bytes) -> None:
        if signal.SIGTERM in numbers or not self.attempt.record["stop"]:
            self.attempt.ask_to_stop(self._why_slurm_stops() or self.attempt.record["stop"] or "signal")

    def _why_slurm_stops(self) -> str | None:
        """The job's state is COMPLETING whatever the cause, so the cause is read from other fields."""
        job = slurm.job_details(self.attempt.record["own_id"])
        state = job.get("JobState", "RUNNING")
        if int(job.get("Restarts", 0)) > int(os.environ.get("SLURM_RESTART_COUNT", 0)):
            return "requeued"
        if job.get("Reason") == "TimeLimit" or state == "TIMEOUT":
            return "time_limit"
        if job.get("PreemptTime", "None") != "None":
            return "preempted"
        if job.get("Reason") == "NodeDown" or state == "NODE_FAIL":
            return "node_failure"
        return "cancelled" if state in ("COMPLETING", "CANCELLED") else None

    def _on_line(self, task: int | None, line: bytes) -> None:
        text, marker, message = line.partition(self._marker)
        if text or not marker:
            self._log(task, task if self._tasks_are_ranks else None, text)
        if not marker:
            return
        kind, _, rest = message.partition(b" ")
        if kind == b"line":
            rank, _, text = rest.partition(b" ")
            self._log(task, int(rank), text)
            return
        self._flush()
        try:
            self._on_message(kind.decode(), *rest.decode().split(" "))
        except (TypeError, ValueError):  # another process wrote into the middle of it
            self._log(task, None, message)

    def _on_message(self, kind: str, task_number: str, *details: str) -> None:
        number = int(task_number)
        if kind == "join":
            step, count, node, port = details
            if self.attempt.step not in (None, step):
                self.attempt.end("interrupted", None, "its step was run again, as HyperPod does after a hardware fault")
                self.attempt = Attempt(self.run)
            self.attempt.admit(step, number, int(count), Task(node, port))
            return
        node = self.attempt.tasks[number].node
        if kind == "rank":
            rank, code, signalled = map(int, details)
            self.attempt.rank_exits[rank] = Exit(f"rank {rank} on {node}", code, bool(signalled), rank)
        else:
            code, signalled = map(int, details)
            program = f"rank {number}" if self._tasks_are_ranks else self.run.record["launcher"]
            if kind == "task":
                own_rank = number if self._tasks_are_ranks else None
                self.attempt.task_exits[number] = Exit(f"{program} on {node}", code, bool(signalled), own_rank)
            elif number not in self.attempt.task_exits:  # the node's script left before the program
                who = f"{kind} on {node}" + ("" if code else " left before the program began, which counts as having")
                self.attempt.task_exits[number] = Exit(who, code or 1, bool(signalled))

    def _log(self, task: int | None, rank: int | None, text: bytes) -> None:
        if task is None or _FROM_SLURM.match(text):
            source = "slurm"
        elif known := self.attempt.tasks.get(task):
            source = known.node if rank is None else f"{known.node} rank {rank}"
        else:
            source = f"task-{task}"
        if self._secrets:
            text = self._secrets.sub(b"***", text)
        self._lines.append(b"[%s] %s\n" % (source.encode(), as_last_drawn(text)))

    def _flush(self) -> None:
        self.attempt.write(b"".join(self._lines))
        self._lines.clear()

    def _conclude(self, srun_status: int) -> int:
        """Tasks that save and exit 0 when told to stop make srun return 0, so Slurm is always asked."""
        why = self._why_slurm_stops() or self.attempt.record["stop"]
        self.attempt.record["stop"] = why or ("signal" if self.attempt.was_signalled else None)
        state, exit_code, reason = self.attempt.outcome(srun_status if srun_status >= 0 else 128 - srun_status)
        self.attempt.end(state, exit_code, reason)
        return 0 if state == "succeeded" else exit_code or 1


def _secret_pattern(names: list[str]) -> re.Pattern[bytes] | None:
    lines = {line.strip() for name in names for line in os.fsencode(os.environ.get(name, "")).splitlines()}
    hidden = sorted((line for line in lines if len(line) >= _SHORTEST_SECRET), key=len, reverse=True)
    return re.compile(b"|".join(map(re.escape, hidden))) if hidden else None


def supervise(command: list[str]) -> int:
    try:
        return Supervisor(RunDir(Path(os.environ["HPSLURM_RUN_DIR"]))).supervise(command)
    except (HpslurmError, OSError) as error:
        print(f"hpslurm: {error}", file=sys.stderr)
        return 1
