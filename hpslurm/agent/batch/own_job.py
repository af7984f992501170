"""The Slurm job that the supervisor runs in: what Slurm says of it, and when its time is up."""

import logging
import math
import os
import time
from signal import Signals

from ..core import slurm
from ..core.debug import ignoring
from ..core.errors import HpslurmError
from ..core.records import DEFAULT_GRACE_SECONDS
from ..core.states import Stop

logger = logging.getLogger(__name__)

_MARGIN_SECONDS = 2


class OwnJob:
    def __init__(self, grace: float | None) -> None:
        self.own_id = int(os.environ["SLURM_JOB_ID"])
        self.job_id = int(os.environ.get("SLURM_ARRAY_JOB_ID", self.own_id))
        self.is_array = "SLURM_ARRAY_TASK_ID" in os.environ
        self.task = int(os.environ.get("SLURM_ARRAY_TASK_ID", 0))
        self.name = f"{self.job_id}_{self.task}" if self.is_array else str(self.own_id)  # a bare id may mean the array
        self.requeues = int(os.environ.get("SLURM_RESTART_COUNT", 0))
        self.grace = DEFAULT_GRACE_SECONDS if grace is None else grace
        self.details: dict[str, str] = {}
        self._given_grace = grace
        self._ends = self._limit = math.inf
        self._asked = -math.inf

    def refresh(self) -> bool:
        """Whether Slurm answered."""
        self._asked = time.monotonic()
        details = slurm.job_details(self.own_id)
        if details:
            self.details = details
            start, end = details.get("StartTime", ""), details.get("EndTime", "")
            has_limit = start.isdecimal() and end.isdecimal() and details.get("TimeLimit") != "UNLIMITED"
            self._ends = int(end) if has_limit else math.inf
            self._limit = self._ends - int(start) if has_limit else math.inf
        return bool(details)

    def queued_at(self) -> int | None:
        """When it was submitted, or last requeued."""
        self.refresh()
        submitted = self.details.get("SubmitTime", "")
        return int(submitted) if submitted.isdecimal() else None

    @property
    def last_grace(self) -> float:
        """The grace at the time limit, which must leave a short job time to work."""
        return min(self.grace, self._limit / (10 if self._given_grace is None else 2))

    @property
    def lead(self) -> float:
        """How long the stop file comes before SIGTERM at the time limit."""
        return min(self.last_grace / 4, 15)

    def time_is_up(self) -> bool:
        """Slurm's own warning signal comes on a 30 s tick, so the time is kept here. A limit can be changed."""

        def is_due() -> bool:
            return self._ends < math.inf and time.time() >= self._ends - self.last_grace - self.lead - _MARGIN_SECONDS

        interval = min(max(self._limit / 100, 2), 120) if self.details else 10
        if is_due() or time.monotonic() - self._asked > interval:
            self.refresh()
        return is_due()

    def why_it_stops(self) -> Stop | None:
        """The job's state is COMPLETING whatever the cause, so the cause is read from other fields."""
        job = self.details if self.refresh() else {}
        state = job.get("JobState", "RUNNING")
        if int(job.get("Restarts", 0)) > self.requeues:
            return Stop.REQUEUED
        if job.get("Reason") == "TimeLimit" or state == "TIMEOUT":
            return Stop.TIME_LIMIT
        if job.get("PreemptTime", "None") != "None":
            return Stop.PREEMPTED
        if job.get("Reason") == "NodeDown" or state == "NODE_FAIL":
            return Stop.NODE_FAILURE
        return Stop.CANCELLED if state in ("COMPLETING", "CANCELLED") else None

    def step_is_running(self, step: str) -> bool:
        """False too if Slurm does not answer."""
        with ignoring(f"ask Slurm about step {step}", HpslurmError):
            listed = slurm.ask("squeue", "--noheader", "--all", f"--steps={self.name}.{step}", "--format=%i")
            return f"{self.name}.{step}" in listed.split() and self.refresh() and self.details["JobState"] == "RUNNING"
        return False

    def signal_step(self, step: str, number: Signals) -> bool:
        logger.info("sending %s to step %s", number.name, step)
        with ignoring(f"signal step {step}", HpslurmError):
            slurm.ask("scancel", f"--signal={number.name.removeprefix('SIG')}", f"{self.name}.{step}")
            return True
        return False
