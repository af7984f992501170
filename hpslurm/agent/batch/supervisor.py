"""Runs on the batch host: starts the job's srun, gives each attempt its verdict, and decides what follows.

Nothing is restarted inside the step, so that HyperPod sees every failure first.
"""

import logging
import os
import select
import signal

from ..core.debug import ignoring
from ..core.errors import HpslurmError
from ..core.load import obstacle_to_starting
from ..core.outcome import state_after_delivery
from ..core.records import AttemptRecord
from ..core.secrets import secret_hider
from ..core.states import Action, State, Stop
from ..core.storage.build_once import Waiter
from ..core.storage.delivery import Delivery
from ..core.storage.environment import build_environment
from ..core.store import RunDir, names_in
from . import policy
from .attempt import Attempt
from .exits import Verdict
from .notify import Notice, Notifier
from .own_job import OwnJob
from .policy import Decision
from .step import Step
from .successor import predecessor, submit_successor, why_to_leave
from .task_output import TaskOutput

logger = logging.getLogger(__name__)


def _what_happened(record: AttemptRecord) -> str:
    if (cause := record.cause) and cause.kind != "unknown" and record.stop in (None, Stop.HANG):
        return f"{record.reason}. {cause.summary}: {cause.evidence}"
    return str(record.reason)


class Supervisor:
    def __init__(self, run: RunDir) -> None:
        self._run = run
        self._job = OwnJob(run.record.resume.grace)
        self._hide_secrets = secret_hider(run.record.secrets)
        self._notifier = Notifier(run)
        self._delivery = Delivery(run, self._say) if run.record.delivers else None
        self._signals, alarm = os.pipe()
        os.set_blocking(alarm, False)
        signal.set_wakeup_fd(alarm)
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
            signal.signal(number, lambda *_: None)

    def supervise(self, command: list[str]) -> int:
        if why := why_to_leave(self._run, self._job.job_id):
            raise HpslurmError(f"Job {self._job.job_id} leaves, as {why}.")
        try:
            if ended := self._ended_but_undelivered():
                self._log = self._run.attempt(ended.number).log
                self._say("Slurm requeued the job after the program had ended, so only its copy is finished")
                return self._close(ended)
            self._begin(predecessor(), self._job.queued_at())
            return self._run_attempts(command)
        finally:
            if self._delivery:
                self._delivery.stop_watching(at_once=True)  # the next job goes on with it
            self._notifier.finish()

    def _begin(self, predecessor: int | None = None, queued_at: int | None = None) -> None:
        self._attempt = Attempt(self._run, self._job, predecessor, queued_at)
        self._log = self._attempt.folder.log

    def _ended_but_undelivered(self) -> AttemptRecord | None:
        """This job's last attempt, if Slurm requeued the job during the copy that followed it."""
        if not (self._delivery and self._job.requeues):
            return None
        own = [each for each in self._run.attempt_records() if each.own_id == self._job.own_id]
        if not own or not own[-1].is_final or own[-1].state == State.CANCELLED:
            return None
        return None if self._run.delivery_file(own[-1].number).name in names_in(self._run.delivery) else own[-1]

    def _run_attempts(self, command: list[str]) -> int:
        if verdict := self._prepare():
            self._attempt.conclude(verdict)
            return self._end_run("")
        if self._job.requeues:  # the new supervisor tells of it, as the old one may have died with its node
            self._notify(Notice.RESTARTED, f"goes on as attempt {self._attempt.record.number}: Slurm requeued it")
        if self._delivery:
            self._delivery.watch_run()
        while True:
            output = TaskOutput(self._attempt, self._on_rerun, self._hide_secrets)
            self._conclude(Step(self._job, output, self._signals, self._notify).run(command))
            action, why, _ = self._decide()
            if action is None:
                return self._end_run(why)
            self._attempt.end(action, why)
            record = self._attempt.record
            self._notify(Notice.RESTARTED, f"goes on after attempt {record.number}: {_what_happened(record)}; {why}")
            if action == Action.SUCCESSOR:
                return 1  # not 0, or a job of another user that waits for this one to succeed would start
            self._begin()

    def _notify(self, kind: Notice, text: str) -> None:
        self._notifier.send(kind, text, State.RUNNING, self._job.job_id, self._attempt.record.number)

    def _say(self, text: str) -> None:
        """Any thread may call this, also after the attempt has ended."""
        logger.info("%s", text)
        lines = "".join(f"[hpslurm] {line}\n" for line in text.splitlines())
        with ignoring("write the log", OSError), self._log.open("ab") as log:
            log.write(self._hide_secrets(lines.encode(errors="replace")))

    def _is_signalled(self, seconds: float = 0) -> bool:
        return bool(select.select([self._signals], [], [], seconds)[0])

    def _pause(self, seconds: float) -> None:
        if self._is_signalled(seconds) or self._run.is_cancelled(self._job.job_id):
            raise InterruptedError

    def _why_it_stops(self) -> Stop | None:
        return Stop.CANCELLED if self._run.is_cancelled(self._job.job_id) else self._job.why_it_stops()

    def _prepare(self) -> Verdict | None:
        """Returns the attempt's verdict if the program cannot start."""
        if obstacle := obstacle_to_starting(self._run):
            return Verdict(State.FAILED, None, obstacle)
        try:
            build_environment(self._run, self._job.job_id, Waiter(self._say, self._pause))
        except InterruptedError:
            self._attempt.record.stop = self._why_it_stops() or Stop.SIGNAL
            self._attempt.try_to_save()
            return self._attempt.verdict(0)
        except (HpslurmError, OSError) as error:
            self._say(str(error))
            return Verdict(State.FAILED, None, str(error).partition("\n")[0])
        return None

    def _on_rerun(self) -> Attempt:
        stop = self._attempt.record.stop
        reason = "its step was run again, as HyperPod does after a hardware fault"
        self._attempt.conclude(Verdict(State.INTERRUPTED, None, reason))
        self._attempt.end()
        self._begin()
        if stop and stop in (Stop.CANCELLED, Stop.TIME_LIMIT):
            self._attempt.ask_to_stop(stop)
        self._notify(Notice.RESTARTED, f"goes on as attempt {self._attempt.record.number}: HyperPod ran its step again")
        return self._attempt

    def _conclude(self, srun_status: int) -> None:
        """Tasks that save and exit 0 when told to stop make srun return 0, so Slurm is always asked."""
        attempt, record = self._attempt, self._attempt.record
        why = self._job.why_it_stops()
        if record.stop == Stop.CANCELLED:
            why = Stop.CANCELLED  # whatever else befell it while it saved
        record.stop = why or record.stop or (Stop.SIGNAL if attempt.was_signalled else None)
        verdict = attempt.verdict(srun_status)
        if verdict.state == State.FAILED and not why:
            # A restart needs the controller, and it may know a better reason for the failure.
            while not self._job.refresh() and not self._is_signalled(5):
                pass
            if why := self._why_it_stops():
                record.stop = why
                verdict = attempt.verdict(srun_status)
        attempt.conclude(verdict)
        if verdict.state == State.FAILED:
            cause = attempt.diagnose()
            if not record.stop and not cause.is_victim and cause.rank is not None:
                attempt.name_culprit(cause.rank)
            record.blamed = policy.blame(cause, attempt.failures(), self._run.record.nodes)
            logger.info("the node to blame: %s", record.blamed)

    def _chain(self) -> list[AttemptRecord]:
        """The attempts since a person last started the run."""
        own = self._attempt.record
        earlier = [each for each in self._run.attempt_records() if each.chain == own.chain and each.number < own.number]
        return [*(each for each in earlier if not self._job.is_array or each.own_id == own.own_id), own]

    def _decide(self) -> Decision:
        """Take the first of the policy's choices that works. A successor is submitted here."""
        record, notes = self._attempt.record, list[str]()
        if record.state != State.FAILED:
            return Decision(None)
        for action, why, bad_node in policy.decide(self._chain(), self._run.record.resume):
            logger.info("the policy says %s: %s", action or "end", why)
            if action != Action.SUCCESSOR:
                return Decision(action, "; ".join(filter(None, [*notes, why])))
            if self._job.is_array:
                continue
            try:
                successor = submit_successor(self._run, self._job, record.number, bad_node)
            except HpslurmError as error:
                logger.info("could not submit a successor: %s", error)
                what = f"node {bad_node} seems at fault, but there is no substitute" if bad_node else "no new job"
                notes.append(f"{what} ({str(error).splitlines()[-1]})")
                continue
            if record.stop in (Stop.TIME_LIMIT, Stop.PREEMPTED):
                record.state = State.INTERRUPTED
            return Decision(action, f"{why} (job {successor})")
        raise AssertionError("the policy's last choice is to end the run")

    def _end_run(self, why: str) -> int:
        self._attempt.end(None, why)
        return self._close(self._attempt.record)

    def _close(self, record: AttemptRecord) -> int:
        """Make the last copy, and tell of the end. The verdict is already saved, as Slurm may end this job any time."""
        if record.state != State.INTERRUPTED:
            text = f": {_what_happened(record)}" if record.state == State.FAILED else ""
            if record.decision:
                text += f" ({record.decision})"
            if problems := self._deliver(record):
                text += ": the program succeeded, but " if record.state == State.SUCCEEDED else "; also "
                text += "; ".join(problems)
            state = state_after_delivery(record.state, problems)
            self._notifier.send(Notice.ENDED, f"{state}{text}", state, record.job_id, record.number)
        return 0 if record.state == State.SUCCEEDED else record.exit_code or 1

    def _deliver(self, record: AttemptRecord) -> list[str]:
        if not self._delivery:
            return []
        while self._is_signalled():
            os.read(self._signals, 64)
        self._delivery.should_stop = self._is_signalled
        return self._delivery.finish(record.number, record.state == State.SUCCEEDED)


def supervise(run: RunDir, command: list[str]) -> int:
    return Supervisor(run).supervise(command)
