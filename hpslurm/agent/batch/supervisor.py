"""Runs on the batch host: starts the job's srun, gives each attempt its verdict, and decides what follows.

Nothing is restarted inside the step, so that HyperPod sees every failure first.
"""

import contextlib
import os
import select
import signal
import sys

from ..core import states as reasons
from ..core.errors import HpslurmError
from ..core.history import obstacle_to_starting
from ..core.secrets import secret_hider
from ..core.storage import environment as needs
from ..core.storage import outcome
from ..core.storage.build_once import Waiter
from ..core.storage.delivery import Delivery
from ..core.store import RunDir
from ..core.wire import Json
from . import successor as handover
from .attempt import Attempt
from .notify import Notifier
from .own_job import OwnJob
from .step import Step
from .task_output import TaskOutput


def _story(record: Json) -> str:
    cause = record.get("cause")
    has_news = cause and cause["kind"] != "unknown" and record["stop"] in (None, "hang")
    return str(record["reason"]) + (f". {cause['summary']}: {cause['evidence']}" if cause and has_news else "")


class Supervisor:
    def __init__(self, run: RunDir) -> None:
        self._run = run
        self._settings = run.record["resume"]
        self._job = OwnJob(self._settings.get("grace"))
        self._hide_secrets = secret_hider(run.record["secrets"])
        self._notifier = Notifier(run, self._hide_secrets)
        self._delivery = Delivery(run, self._say) if run.delivers else None
        self._signals, alarm = os.pipe()
        os.set_blocking(alarm, False)
        signal.set_wakeup_fd(alarm)
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
            signal.signal(number, lambda *_: None)

    def supervise(self, command: list[str]) -> int:
        if why := handover.why_to_leave(self._run, self._job.job_id):
            raise HpslurmError(f"Job {self._job.job_id} leaves, as {why}.")
        if ended := self._ended_but_undelivered():
            self._log = self._run.attempt(ended["number"]).log
            self._say("Slurm requeued the job after the program had ended, so only its copy is finished")
            status = self._close(ended)
            self._notifier.finish()
            return status
        self._begin(handover.predecessor(), self._job.queued_at())
        try:
            return self._attempts(command)
        finally:
            if self._delivery:
                self._delivery.stop_watching(at_once=True)  # the next job goes on with it
            self._notifier.finish()

    def _begin(self, predecessor: int | None = None, queued_at: float | None = None) -> None:
        self._attempt = Attempt(self._run, self._job, predecessor, queued_at)
        self._log = self._attempt.folder.log

    def _ended_but_undelivered(self) -> Json | None:
        """This job's last attempt, if Slurm requeued the job during the copy that followed it."""
        if not (self._delivery and self._job.requeues):
            return None
        own = [each for each in self._run.attempt_records() if each["own_id"] == self._job.own_id]
        is_over = own and own[-1]["state"] in ("succeeded", "failed") and not own[-1]["then"]
        return own[-1] if is_over and not outcome.has_ended(self._run, own[-1]["number"]) else None

    def _attempts(self, command: list[str]) -> int:
        if obstacle := obstacle_to_starting(self._run):
            self._attempt.conclude("failed", None, obstacle)
            return self._end_run("")
        if not self._meet_needs():
            return self._end_run("")
        self._tell_if_requeued()
        if self._delivery:
            self._delivery.watch_run()
        while True:
            output = TaskOutput(self._attempt, self._on_rerun, self._hide_secrets)
            self._conclude(Step(self._job, output, self._signals, self._tell).run(command))
            action, why = self._what_follows()
            if action is None:
                return self._end_run(why)
            self._attempt.end(action, why)
            self._tell(
                "restarted",
                f"goes on after attempt {self._attempt.folder.number}: {_story(self._attempt.record)}; {why}",
            )
            if action == "successor":
                return 1  # not 0, or a job of another user that waits for this one to succeed would start
            self._begin()

    def _tell(self, event: str, text: str) -> None:
        self._notifier.tell(event, text, self._attempt.record)

    def _say(self, text: str) -> None:
        """From any thread, and after the attempt has ended too."""
        lines = "".join(f"[hpslurm] {line}\n" for line in text.splitlines())
        with contextlib.suppress(OSError), self._log.open("ab") as log:
            log.write(self._hide_secrets(lines.encode(errors="replace")))

    def _is_signalled(self, seconds: float = 0) -> bool:
        return bool(select.select([self._signals], [], [], seconds)[0])

    def _pause(self, seconds: float) -> None:
        if self._is_signalled(seconds) or self._run.is_cancelled(self._job.job_id):
            raise InterruptedError

    def _meet_needs(self) -> bool:
        """If not, the attempt has its verdict."""
        attempt = self._attempt
        try:
            needs.meet(self._run, self._job.job_id, Waiter(self._say, self._pause))
        except InterruptedError:
            is_cancelled = self._run.is_cancelled(self._job.job_id)
            attempt.note(stop="cancelled" if is_cancelled else self._job.why_it_stops() or "signal")
            attempt.conclude(*attempt.outcome(0))
        except (HpslurmError, OSError) as error:
            self._say(str(error))
            attempt.conclude("failed", None, str(error).partition("\n")[0])
        return bool(attempt.record["state"] == "running")

    def _deliver(self, delivery: Delivery, record: Json) -> list[str]:
        """After the verdict, which must be safe whenever Slurm ends this job."""
        while self._is_signalled():
            os.read(self._signals, 64)
        delivery.should_stop = self._is_signalled
        return delivery.finish(record["number"], record["state"] == "succeeded")

    def _tell_if_requeued(self) -> None:
        """By the new supervisor, as the old one may have died with its node."""
        if self._job.requeues:
            self._tell("restarted", f"goes on as attempt {self._attempt.folder.number}: Slurm requeued it")

    def _on_rerun(self) -> Attempt:
        stop = self._attempt.record["stop"]
        self._attempt.conclude("interrupted", None, "its step was run again, as HyperPod does after a hardware fault")
        self._attempt.end()
        self._begin()
        if stop in ("cancelled", "time_limit"):
            self._attempt.ask_to_stop(stop)
        self._tell("restarted", f"goes on as attempt {self._attempt.folder.number}: HyperPod ran its step again")
        return self._attempt

    def _conclude(self, srun_status: int) -> None:
        """Tasks that save and exit 0 when told to stop make srun return 0, so Slurm is always asked."""
        attempt = self._attempt
        why = self._job.why_it_stops()
        if attempt.record["stop"] == "cancelled":
            why = "cancelled"  # whatever else befell it while it saved
        attempt.record["stop"] = why or attempt.record["stop"] or ("signal" if attempt.was_signalled else None)
        state, exit_code, reason = attempt.outcome(srun_status)
        if state == "failed" and not why:
            # A restart needs the controller, and it may know a better reason for the failure.
            while not self._job.refresh() and not self._is_signalled(5):
                pass
            if why := "cancelled" if self._run.is_cancelled(self._job.job_id) else self._job.why_it_stops():
                attempt.record["stop"] = why
                state, exit_code, reason = attempt.outcome(srun_status)
        attempt.conclude(state, exit_code, reason)
        if state == "failed":
            self._diagnose()

    def _diagnose(self) -> None:
        from ..head import diagnose as explain
        from . import policy

        attempt, record = self._attempt, self._attempt.record
        cause = record["cause"] = explain.cause_of(self._run, record)
        if not record["stop"] and not cause.get("is_victim"):
            attempt.name_culprit(cause["rank"])
        record["blamed"] = policy.blame(cause, attempt.failures(), self._run.record["nodes"])

    def _chain(self) -> list[Json]:
        """The attempts since a person last started the run, each with whether it made progress."""
        own = self._attempt.record
        earlier = [
            each
            for each in self._run.attempt_records()
            if each.get("chain") == own["chain"] and each["number"] < own["number"]
            if not self._job.is_array or each["own_id"] == own["own_id"]
        ]
        chain = [*earlier, own]
        # From the next attempt's first look, as one whose node died recorded no end.
        marks = [each["checkpoints"]["mark"] for each in chain] + [own["checkpoints_at_end"]["mark"]]
        return [each | {"progress": marks[at] != marks[at + 1]} for at, each in enumerate(chain)]

    def _what_follows(self) -> tuple[str | None, str]:
        record = self._attempt.record
        if record["state"] != "failed":
            return None, ""
        from . import policy

        obstacle = ""
        for action, why, bad_node in policy.decide(self._chain(), self._settings):
            if action != "successor":
                return action, obstacle + why
            if self._job.is_array:
                continue
            try:
                successor = handover.hand_over(self._run, record, self._job.details, bad_node)
            except HpslurmError as error:
                what = f"node {bad_node} seems at fault, but there is no substitute" if bad_node else "no new job"
                obstacle = f"{what} ({str(error).splitlines()[-1]}); "
                continue
            if record["stop"] in ("time_limit", "preempted"):
                record["state"] = "interrupted"
            return action, f"{why} (job {successor})"
        return None, obstacle

    def _end_run(self, why: str) -> int:
        self._attempt.end(None, why.removesuffix("; "))
        return self._close(self._attempt.record)

    def _close(self, record: Json) -> int:
        if record["state"] != reasons.STOPS["requeued"][0]:
            state, story = record["state"], f": {_story(record)}" if record["state"] == "failed" else ""
            story += f" ({record['decision']})" if record["decision"] else ""
            if problems := "; ".join(self._deliver(self._delivery, record) if self._delivery else ()):
                story += f": the program succeeded, but {problems}" if state == "succeeded" else f"; also {problems}"
                state = "failed" if state == "succeeded" else state
            self._notifier.tell("ended", state + story, record | {"state": state})
        return 0 if record["state"] == "succeeded" else record["exit_code"] or 1


def supervise(command: list[str]) -> int:
    try:
        return Supervisor(RunDir.of_this_job()).supervise(command)
    except (HpslurmError, OSError) as error:
        print(f"hpslurm: {error}", file=sys.stderr)
        return 1
