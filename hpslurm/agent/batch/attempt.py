"""One attempt, as its supervisor sees it: who joined, how each process ended, and the log."""

import contextlib
import os
import shlex
import shutil
import sys
import time

from ..core import checkpoints, slurm
from ..core import states as reasons
from ..core.errors import HpslurmError
from ..core.history import History, Queue
from ..core.processes import write_all
from ..core.store import AttemptDir, RunDir, as_text, now, write_json, write_text
from ..core.wire import Json
from .exits import Exits, Task
from .own_job import OwnJob


class Attempt(Exits):
    def __init__(
        self, run: RunDir, job: OwnJob, predecessor: int | None = None, queued_at: float | None = None
    ) -> None:
        """Take the next number, unless another job of this run is at work."""
        super().__init__(run)
        self.record = {
            "job_id": job.job_id,
            "own_id": job.own_id,
            "array_size": int(os.environ.get("SLURM_ARRAY_TASK_COUNT", 1)),
            "state": "running",
            "started_at": now(),
            "nodes": [],
            "queued_at": queued_at and as_text(queued_at),
            "checkpoints": checkpoints.look(run),
            "warnings": {},
            **dict.fromkeys(("ended_at", "exit_code", "reason", "stop", "master", "first_output_at", "then")),
        }
        self._began = time.monotonic()
        self._predecessor = predecessor
        self.folder = self._claim()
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
                # The job that a person started, whose restarts and successors are counted together.
                kin = (each for each in earlier if each["job_id"] in (self.record["job_id"], self._predecessor))
                self.record["chain"] = next(kin, {}).get("chain", self.record["job_id"])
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
        others = {
            each["job_id"]
            for each in earlier
            if not each["ended_at"] or each["state"] == "interrupted" or each.get("then")
        }
        others |= {event["job_id"] for event in self.run.events() if event.get("predecessor")}
        others -= {self.record["job_id"], self._predecessor}
        for job in History(self.run, Queue.load()).live_jobs if others else ():
            if job.job_id in others:
                raise HpslurmError(f"Job {job.job_id} of this run is still alive, so this job leaves.")

    def write(self, lines: bytes) -> None:
        """A full disk costs log lines, not the training."""
        try:
            write_all(self._log, lines)
            self._log_is_failing = False
        except OSError as error:
            if not self._log_is_failing:
                self._log_is_failing = True
                os.write(sys.stderr.fileno(), f"hpslurm: log lines are being lost: {error}\n".encode())

    def update(self, **fields: object) -> None:
        self.record.update(fields)
        write_json(self.folder.record_file, self.record)

    def note(self, **fields: object) -> None:
        """An update that is not worth the training, should the disk be full."""
        with contextlib.suppress(OSError):
            self.update(**fields)

    def warn(self, kind: str, text: str | None) -> None:
        """For `status` to show, until it is taken back with None."""
        if text:
            self.say(f"warning: the job {text}")
        self.note(warnings={name: each for name, each in (self.record["warnings"] | {kind: text}).items() if each})

    def admit(self, step: str, number: int, count: int, task: Task) -> None:
        """Once all tasks have joined, tell them who the master is."""
        super().admit(step, number, count, task)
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
        self.note(stop=why)
        with contextlib.suppress(OSError):
            self.folder.stop_file.touch()

    def has_stopped_early(self) -> bool:
        return self.folder.stopped_early.exists()

    def on_output(self) -> None:
        if not self.record["first_output_at"]:
            self.note(first_output_at=now())

    def name_culprit(self, rank: int | None) -> None:
        """The log may show that the rank which failed first only followed another."""
        if culprit := next((end for end in self._exits() if end.code and rank is not None and end.rank == rank), None):
            self.record.update(failed_rank=rank, failed_node=culprit.node, exit_code=culprit.code, reason=str(culprit))

    def outcome(self, srun_status: int) -> tuple[str, int | None, str | None]:
        """State, exit code and reason."""
        if self.record["stop"]:
            state, reason = reasons.STOPS[self.record["stop"]]
            return state, None, reason + ", and killed when its resume.grace ran out" * ("grace_ran_out" in self.record)
        return self.verdict(srun_status)

    def conclude(self, state: str, exit_code: int | None, reason: str | None) -> None:
        """Kept back until `end`, so that nobody sees a failure without what follows it."""
        self.record.update(state=state, exit_code=exit_code, reason=reason, seconds=time.monotonic() - self._began)
        self.record["checkpoints_at_end"] = None if state == "succeeded" else checkpoints.look(self.run)

    def end(self, then: str | None = None, decision: str = "") -> None:
        state, reason = self.record["state"], self.record["reason"]
        self.say(f"attempt {self.folder.number} {state}" + (f": {reason}" if reason not in (None, state) else ""))
        if decision:
            self.say(decision if then else f"the run ends: {decision}")
        os.close(self._log)  # first, so that whoever sees the verdict can read the whole log
        self.update(then=then, decision=decision or None, warnings={}, ended_at=now())
