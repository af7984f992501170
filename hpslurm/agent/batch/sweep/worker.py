"""A worker: it fills its slots with trials until none is left, it is told to stop, or its time is up."""

import contextlib
import math
import os
import select
import signal
import time

from ...core import slurm
from ...core.errors import HpslurmError
from ...core.history import Queue, obstacle_to_starting
from ...core.secrets import secret_hider
from ...core.storage import environment as needs
from ...core.storage.build_once import Waiter
from ...core.storage.delivery import Delivery, places_of_trials
from ...core.sweep import array
from ...core.sweep.causes import MOST_LOSSES, retry_of
from ...core.sweep.folder import BEFORE, SweepDir
from ...core.sweep.journal import Journal, WorkerName
from ...core.sweep.ledger import AGAIN, FAILED, SUCCEEDED
from ...core.sweep.metrics import read_metrics
from ...core.sweep.schedule import share_of
from ...core.wire import Json
from .. import successor as handover
from ..notify import Notifier
from ..own_job import OwnJob
from . import ending as halting
from .claims import Claims
from .starter import Starter
from .trial import Surroundings, Trial

FROM_KEEPER = signal.SIGUSR2  # the keeper has had a SIGTERM
_TICK_SECONDS = 0.5
_RESCUE_SECONDS = 30  # and one more for each worker, as all of them ask the same controller
_PATIENCE_WITH_LEAVERS_SECONDS = 120
_OF_THE_TRIAL = ("timeout", "hang")  # any other stop is the worker's, and no fault of the trial
_WITH_SUCCESSOR = ("time_limit", "preempted", "bad_node")


class Worker:
    def __init__(self, sweep: SweepDir, name: str, command: list[str]) -> None:
        self._sweep, self._run, self._keeper = sweep, sweep.run, os.getppid()
        self._job = OwnJob(self._run.record["resume"].get("grace"))
        self._lane = self._job.task
        self._poll, self._signals = select.poll(), set[int]()
        self._listen()
        self._journal = Journal(sweep, name)
        starter = Starter(sweep, command, self._journal.folder)
        self._around = Surroundings(sweep, self._job, starter, self._poll, secret_hider(self._run.record["secrets"]))
        self._orders = sweep.orders()
        self._claims = Claims(sweep, self._orders, name, self._lane)
        self._trials: dict[int, Trial] = {}  # by slot
        self._stop: str | None = None
        self._bad_node: str | None = None
        self._is_halted = self._stands_in = False
        self._started = 0
        self._began = time.monotonic()
        self._ticked = self._doubt_until = -math.inf
        self._rescued = -math.inf if self._claims.others() else self._began
        self._idle_since: float | None = None
        self._delivery = Delivery(self._run, self._say) if self._run.delivers else None

    def _listen(self) -> None:
        self._wake, alarm = os.pipe()
        os.set_blocking(alarm, False)
        signal.set_wakeup_fd(alarm, warn_on_full_buffer=False)
        self._poll.register(self._wake, select.POLLIN)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        for number in (signal.SIGTERM, signal.SIGCONT, signal.SIGUSR1, FROM_KEEPER):
            signal.signal(number, lambda number, _: self._signals.add(number))

    def _record(self, record: Json) -> None:
        self._journal.add(record)
        self._claims.ledger.note(self._journal.name, [record])

    def _say(self, text: str) -> None:
        """In the job's own log, which 'hpslurm logs' shows."""
        with contextlib.suppress(OSError):
            os.write(1, f"[{self._around.starter.hosts[0]}] {' '.join(text.splitlines())}\n".encode(errors="replace"))

    def work(self) -> str:
        """Returns why it has left."""
        job, hosts = self._job, self._around.starter.hosts
        self._record({"job_id": job.job_id, "lane": self._lane, "nodes": hosts, "started_at": time.time()})
        self._journal.sync()
        self._check_start()
        while self._trials or not self._may_leave() or self._has_flushed():
            if time.monotonic() - self._ticked >= _TICK_SECONDS:
                self._tick()
            self._fill()
            if self._trials or self._idle_since:
                self._wait()
        return self._leave()

    def _check_start(self) -> None:
        if (earlier := handover.predecessor()) and self._run.is_cancelled(earlier):
            self._stop_all("cancelled", 0, 0)
        elif obstacle := obstacle_to_starting(self._run):
            self._halt(obstacle)
        else:
            self._meet_needs()

    def _is_told_to_stop(self) -> bool:
        return bool(self._signals - {signal.SIGCONT})

    def _pause(self, seconds: float) -> None:
        time.sleep(seconds)
        if self._is_told_to_stop() or self._run.is_cancelled(self._job.job_id):
            raise InterruptedError

    def _meet_needs(self) -> None:
        try:
            needs.meet(self._run, self._job.job_id, Waiter(self._say, self._pause))
        except InterruptedError:
            pass  # the first tick, or the signal, stops this worker
        except (HpslurmError, OSError) as error:
            for line in str(error).splitlines():
                self._say(line)
            self._halt(str(error).partition("\n")[0])

    def _has_flushed(self) -> bool:
        """That takes a while, so the worker then looks for trials again. One with a successor has no time for it."""
        if not self._delivery or self._stop not in (None, "cancelled"):
            return False
        self._delivery.should_stop = self._is_told_to_stop
        return self._delivery.flush()

    def _watch_files(self, trial: int, is_closed: bool) -> None:
        if self._delivery:
            self._delivery.watch(places_of_trials(self._sweep, [trial]), is_closed)

    def _halt(self, why: str) -> None:
        self._is_halted = True
        self._sweep.halt(self._orders["round"], why)

    @property
    def _slots(self) -> int:
        share = share_of(self._lane, self._orders["parallel"], self._orders["workers"])
        return int(min(share or self._stands_in, self._sweep.settings["slots"]))

    def _fill(self) -> bool:
        """Whether it has started any."""
        slots, started = self._slots, self._started
        while len(self._trials) < slots and not (self._stop or self._is_halted or self._signals):
            if not (record := self._claims.take()):
                break
            if record.get("losses", 0) >= MOST_LOSSES:
                cause = {"kind": "lost", "evidence": "", "node": None}
                self._record(record | {"state": "failed", "exit_code": None, "cause": cause, "at": time.time()})
                self._on_failure(record["trial"])
                continue
            record = record | {"first": True} if self._started < slots else record
            self._record(record)
            if record["attempt"] > 1:
                self._journal.sync()  # from now on the earlier attempt must never count
            self._started += record["trial"] != BEFORE
            slot = next(number for number in range(slots) if number not in self._trials)
            cpus = self._sweep.settings["cpus"] or max(1, int(os.environ.get("SLURM_CPUS_ON_NODE", 1)) // slots)
            tag = f"{self._journal.name}-{record['trial']}-{record['attempt']}"
            self._trials[slot] = Trial(self._around, record, slot, tag, cpus)
            self._watch_files(record["trial"], is_closed=False)
        return self._started > started

    def _wait(self) -> None:
        ready = {descriptor for descriptor, _ in self._poll.poll(_TICK_SECONDS * 1000 / 2)}
        if self._wake in ready:
            os.read(self._wake, 4096)
        over = []
        for trial in self._trials.values():
            if trial.pipe in ready:
                trial.read()
            if (trial.pipe is None or not ready or trial.status is not None) and trial.is_over():
                over.append(trial)
        # Only now, so that a trial which has left at Slurm's signal is never taken for one that has finished.
        if self._signals:
            self._on_signals()
        if time.monotonic() > self._doubt_until:
            for trial in over:
                self._finish(trial)

    def _on_signals(self) -> None:
        if self._signals == {signal.SIGCONT}:  # Slurm sends it to every process just before SIGTERM
            self._doubt_until = time.monotonic() + 0.5
            self._ticked = -math.inf  # or this worker was frozen, and has been replaced
        elif signal.SIGUSR1 in self._signals:
            self._stop_all("time_limit", self._job.lead, self._job.grace)
        else:
            why = self._job.why_it_stops()
            time.sleep(0.1)
            # With proctrack/cgroup, Slurm signals only the keeper and the tasks of steps.
            have_had_it = {signal.SIGTERM, FROM_KEEPER} <= self._signals or (why and self._around.starter.uses_srun)
            for trial in self._trials.values():
                trial.stop = trial.stop or (why or "signal" if trial.status is not None else None)
            self._stop_all(why or "signal", math.inf if have_had_it else 0, self._job.grace)
            self._doubt_until = -math.inf
        self._signals.clear()

    def _stop_all(self, why: str, lead: float, grace: float) -> None:
        if self._stop != why and self._stop != "cancelled":
            self._stop = why
            self._record({"stopping": why})
            self._journal.sync()
            self._say(f"worker {self._lane} stops: {why.replace('_', ' ')}")
        for trial in self._trials.values():
            trial.ask_to_stop(why, lead, grace)

    def _tick(self) -> None:
        self._ticked = time.monotonic()
        self._journal.sync()
        if self._journal.is_replaced or os.getppid() != self._keeper:
            self._give_way()
        if self._run.is_cancelled(self._job.job_id):
            self._stop_all("cancelled", 1, self._job.grace)
        elif not self._stop and self._job.time_is_up():
            self._stop_all(self._job.why_it_stops() or "time_limit", self._job.lead, self._job.last_grace)
        self._take_orders()
        for trial in self._trials.values():
            trial.is_over()  # one may have ended and left something that holds its output
            trial.keep_time()
        if self._ticked - self._rescued > _RESCUE_SECONDS + self._orders["workers"] and not self._stop:
            self._claims.catch_up()
            self._rescued = self._ticked
            with contextlib.suppress(HpslurmError):
                if self._claims.others():
                    self._claims.rescue(self._jobs)

    def _give_way(self) -> None:
        """Its trials are, or soon will be, another worker's. Nothing more of them is recorded."""
        for trial in self._trials.values():
            trial.send(signal.SIGKILL)
            trial.close_log("this attempt gives way, as Slurm has given up its worker")
        self._trials.clear()
        self._stop = "replaced"

    def _take_orders(self) -> bool:
        """Whether there were new ones."""
        earlier, self._orders = self._orders, self._sweep.orders()
        if any(self._orders[key] != earlier[key] for key in ("round", "workers")):
            self._claims = Claims(self._sweep, self._orders, self._journal.name, self._lane)
        if self._orders["parallel"] != earlier["parallel"]:
            self._say(f"worker {self._lane} now has {self._slots} of the sweep's {self._orders['parallel']} slots")
        self._is_halted = bool(self._sweep.why_halted(self._orders["round"]))
        return self._orders != earlier

    def _jobs(self) -> list[slurm.QueuedJob]:
        ids = {worker["job_id"] for worker in self._claims.ledger.workers.values() if "job_id" in worker}
        return Queue.load().jobs_of(self._run, ids)

    def _finish(self, trial: Trial) -> None:
        del self._trials[trial.slot]
        trial.clean_up()
        self._watch_files(trial.number, is_closed=True)
        record: Json = {
            key: trial.record[key] for key in ("trial", "attempt", "failures", "losses") if key in trial.record
        }
        record |= {"round": self._orders["round"]} | trial.result()
        record["state"] = self._judge(trial, record) if "cause" in record else "succeeded"
        if record["state"] in ("succeeded", "failed") and (
            metrics := read_metrics(self._sweep.output_dir(trial.number), trial.say)
        ):
            self._journal.add_metrics(trial.number, record["attempt"], metrics)
        story = f"{record['state']} after {record['seconds']:.1f} s".replace("retrying", "failed, and is tried again,")
        story += f": {record['cause']['evidence'] or record['cause']['kind']}" if "cause" in record else ""
        trial.close_log(f"attempt {record['attempt']} {story}" if "cause" in record else None)
        self._record(record)
        given = " ".join([f"{name}={value[:40]}" for name, value in trial.parameters.items()])[:300]
        self._say(f"before {story}" if trial.number == BEFORE else f"trial {trial.number} ({given}) {story}")
        state = self._claims.ledger.states[trial.number]
        if state == AGAIN:
            self._claims.first.appendleft(trial.number)
        elif state == FAILED:
            self._on_failure(trial.number)
        if state != SUCCEEDED or trial.number == BEFORE:
            self._journal.sync()

    def _judge(self, trial: Trial, record: Json) -> str:
        """The state of an attempt that has not succeeded. It counts failures and losses in `record`."""
        # Slurm may signal a step before the worker, or take one of its nodes away.
        if self._around.starter.uses_srun and not trial.stop and (why := self._job.why_it_stops()):
            trial.stop = why
            self._stop_all(why, math.inf, self._job.grace)
        if trial.stop and trial.stop not in _OF_THE_TRIAL:
            is_early = trial.began - self._began < (time.monotonic() - self._began) / 4
            had_all_time = is_early and trial.record.get("first")
            if trial.stop != "time_limit" or not had_all_time or trial.has_saved:
                return "interrupted"
        elif retry_of(record["cause"]) == "elsewhere":
            self._bad_node = record["cause"]["node"]  # it would fail every trial that it is given
            self._stop_all("bad_node", self._job.lead, self._job.grace)
            record["losses"] = record.get("losses", 0) + 1
            if record["losses"] < MOST_LOSSES:
                return "interrupted"
            return "failed"
        record["failures"] = record.get("failures", 0) + 1
        return "failed" if record["failures"] > self._sweep.settings["retries"] else "retrying"

    def _on_failure(self, trial: int) -> None:
        if why := halting.why_to_halt(self._claims, trial):
            self._halt(why)

    def _may_leave(self) -> bool:
        """Asked with every slot empty. Nothing may be left that only this worker would take up."""
        if self._signals:
            self._on_signals()
        if self._stop:
            return True
        if not self._started and not self._idle_since:
            self._tick()
        if self._fill() or self._trials or self._take_orders():
            self._idle_since = None
            return False
        if self._stop or self._is_halted:
            return True
        self._idle_since = self._idle_since or time.monotonic()
        self._journal.sync()
        self._claims.catch_up()
        if self._claims.awaits_before and time.monotonic() - self._rescued < 10:
            return False
        return self._is_all_in_hand() and not self._fill() and not self._trials

    def _is_all_in_hand(self) -> bool:
        self._rescued = time.monotonic()
        if not self._claims.ledger.unfinished:
            return True
        try:
            jobs = self._claims.rescue(self._jobs)
        except HpslurmError:
            time.sleep(2)  # nor can the node go to anyone else while the controller is away
            return False
        # One that is no longer wanted stays if no wanted one is left.
        live = [job for job in jobs if job.own_id not in self._claims.ledger.finished_jobs()]
        self._stands_in = not set(range(self._orders["workers"])) & array.lanes_of(live)
        leavers = {job.own_id for job in jobs if job.state == "COMPLETING"}
        has_leavers = any(WorkerName.parse(name).own_id in leavers for name in self._claims.others())
        if has_leavers and time.monotonic() - (self._idle_since or 0) < _PATIENCE_WITH_LEAVERS_SECONDS:
            time.sleep(1)  # their trials are free once Slurm has ended them
            return False
        return not (self._claims.awaits_before and self._slots)

    def _leave(self) -> str:
        why = self._stop or "done"
        self._journal.sync()
        self._claims.catch_up()
        is_open = self._claims.ledger.unfinished and not self._sweep.why_halted(self._orders["round"])
        if why in _WITH_SUCCESSOR and self._run.is_cancelled(self._job.job_id):
            why = "cancelled"
        elif why in _WITH_SUCCESSOR and is_open:
            self._say(array.succeed(self._sweep, self._job, self._lane, self._bad_node))
        elif why in (*_WITH_SUCCESSOR, "done") and not is_open:
            why = "done"
            with contextlib.suppress(HpslurmError):
                array.cancel_waiting(self._jobs())
        notifier = Notifier(self._run, self._around.hide_secrets)
        if self._delivery:
            self._delivery.stop_watching(at_once=True)
        if why in ("done", "cancelled") and (self._run.record.get("notify") or self._delivery):
            halting.see_out(self._claims, self._delivery, notifier, self._job.job_id, was_cancelled=why == "cancelled")
        self._journal.close(why)
        notifier.finish()
        return why
