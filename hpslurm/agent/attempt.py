"""One attempt, as its supervisor sees it: who joined, how each process ended, and the log."""

import os
import shlex
import shutil
import signal
import sys
from typing import NamedTuple

from . import reasons, slurm
from .errors import HpslurmError
from .state import History, Queue
from .store import AttemptDir, RunDir, now, write_json, write_text
from .wire import Json

# How a process typically ends because a peer has: an exception, or NCCL's abort.
_ECHO_CODES = (1, 128 + signal.SIGABRT)


class Task(NamedTuple):
    node: str
    free_port: str


class Exit(NamedTuple):
    who: str
    code: int
    was_signalled: bool
    rank: int | None = None


class Attempt:
    def __init__(self, run: RunDir) -> None:
        """Take the next number, unless another job of this run is at work."""
        self.run = run
        own_id = int(os.environ["SLURM_JOB_ID"])
        self.record: Json = {
            "job_id": int(os.environ.get("SLURM_ARRAY_JOB_ID", own_id)),
            "own_id": own_id,
            "array_size": int(os.environ.get("SLURM_ARRAY_TASK_COUNT", 1)),
            "state": "running",
            "started_at": now(),
            "nodes": [],
            **dict.fromkeys(("ended_at", "exit_code", "reason", "stop", "master")),
        }
        self.folder = self._claim()
        self.step: str | None = None
        self.tasks: dict[int, Task] = {}
        self.task_count = 0
        self.task_exits: dict[int, Exit] = {}
        self.rank_exits: dict[int, Exit] = {}
        self._log = os.open(self.folder.log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        self._log_is_failing = False

    def _claim(self) -> AttemptDir:
        draft = AttemptDir(self.run.attempts_folder / f".{os.urandom(4).hex()}")
        draft.path.mkdir()
        try:
            while True:
                earlier = self.run.attempt_records()
                self._give_way(earlier)
                self.record["number"] = earlier[-1]["number"] + 1 if earlier else 1
                write_json(draft.record_file, self.record)
                folder = self.run.attempt(self.record["number"])
                try:
                    draft.path.rename(folder.path)  # fails if another job took the number
                    return folder
                except OSError:
                    if not folder.path.is_dir():
                        raise
        finally:
            shutil.rmtree(draft.path, ignore_errors=True)

    def _give_way(self, earlier: list[Json]) -> None:
        others = {each["job_id"] for each in earlier if not each["ended_at"] or each["state"] == "interrupted"}
        others.discard(self.record["job_id"])
        for job in History(self.run, Queue.load()).live_jobs if others else ():
            if job.job_id in others:
                raise HpslurmError(f"Job {job.job_id} of this run is still alive, so this job leaves.")

    def write(self, lines: bytes) -> None:
        """A full disk costs log lines, not the training."""
        try:
            while lines:
                lines = lines[os.write(self._log, lines) :]
            self._log_is_failing = False
        except OSError as error:
            if not self._log_is_failing:
                self._log_is_failing = True
                os.write(sys.stderr.fileno(), f"hpslurm: log lines are being lost: {error}\n".encode())

    def say(self, text: str) -> None:
        self.write(f"[hpslurm] {text}\n".encode(errors="replace"))

    def update(self, **fields: object) -> None:
        self.record.update(fields)
        write_json(self.folder.record_file, self.record)

    def admit(self, step: str, number: int, count: int, task: Task) -> None:
        """Once all tasks have joined, tell them who the master is."""
        self.step, self.task_count = step, count
        self.tasks[number] = task
        if len(self.tasks) < count:
            return
        tasks = [self.tasks[number] for number in range(count)]
        names = list(dict.fromkeys(task.node for task in tasks))
        addresses = slurm.node_addresses(names)
        if self.run.record["launcher"] == "torchrun":
            names.sort(key=addresses.__getitem__)  # as c10d does, so that the master is the node of rank 0
        node_ranks = {name: rank for rank, name in enumerate(names)}
        master = next(task for task in tasks if task.node == names[0])
        variables = {
            "MASTER_ADDR": addresses[master.node],
            "MASTER_PORT": master.free_port,
            "HPSLURM_HOSTS": ",".join(names),
            "HPSLURM_ATTEMPT": str(self.folder.number),
            "HPSLURM_STOP_FILE": str(self.folder.stop_file),
        }
        answer = "".join(f"export {name}={shlex.quote(value)}\n" for name, value in variables.items())
        answer += f"hpslurm_node_ranks=({' '.join(str(node_ranks[task.node]) for task in tasks)})\n"
        answer += f"hpslurm_addresses=({' '.join(shlex.quote(addresses[name]) for name in names)})\n"

        each = self.run.record["ranks"] // self.run.record["nodes"]
        nodes = [{"name": name, "ranks": list(range(at * each, (at + 1) * each))} for name, at in node_ranks.items()]
        self.update(nodes=nodes, master=f"{addresses[master.node]}:{master.free_port}")
        self.say(
            f"attempt {self.folder.number}, job {self.record['job_id']}, on {', '.join(names)}; "
            f"master {self.record['master']}"
        )
        write_text(self.run.steps / f"{step}.joined", answer)

    def ask_to_stop(self, why: str) -> None:
        self.folder.stop_file.touch()
        self.update(stop=why)

    def _exits(self) -> list[Exit]:
        return [*self.rank_exits.values(), *self.task_exits.values()]

    @property
    def was_signalled(self) -> bool:
        """srun and torchrun signal the other processes when one fails, which is no request from outside."""
        failed = any(end.code and not end.was_signalled for end in self._exits())
        return not failed and any(end.was_signalled for end in self._exits())

    def outcome(self, srun_status: int) -> tuple[str, int | None, str | None]:
        """State, exit code and reason. Success needs a reported 0 from every task and every rank."""
        if self.record["stop"]:
            state, reason = reasons.STOPS[self.record["stop"]]
            return state, None, reason
        if failures := [end for end in self._exits() if end.code]:
            cause = min(failures, key=lambda end: (end.was_signalled, end.rank is None, end.code in _ECHO_CODES))
            self.record["failed_rank"] = cause.rank
            return "failed", cause.code, f"{cause.who} {_how_it_ended(cause.code)}"
        has_ranks = self.run.record["launcher"] in ("torchrun", "accelerate")
        if self.task_count and len(self.task_exits) == self.task_count:
            if has_ranks and len(self.rank_exits) < self.run.record["ranks"]:
                return (
                    "failed",
                    None,
                    f"only {len(self.rank_exits)} of {self.run.record['ranks']} ranks ran to their end",
                )
            return "succeeded", 0, None
        what = "a task ended without finishing the program" if self.tasks else "srun could not start the tasks"
        return "failed", srun_status or None, what

    def end(self, state: str, exit_code: int | None, reason: str | None) -> None:
        self.say(f"attempt {self.folder.number} {state}" + (f": {reason}" if reason not in (None, state) else ""))
        os.close(self._log)  # first, so that whoever sees the verdict can read the whole log
        self.update(state=state, exit_code=exit_code, reason=reason, ended_at=now())


def _how_it_ended(code: int) -> str:
    names = {128 + each.value: each.name for each in signal.Signals if each.value < 32}
    return f"exited with status {code}" + (f" ({names[code]})" if code in names else "")
