"""Continue a run in a new Slurm job. That takes seconds, where a requeue waits for two minutes."""

import contextlib
import os
import re

from ..core import slurm
from ..core.errors import HpslurmError
from ..core.history import History, Queue
from ..core.sbatch import sbatch_once
from ..core.store import RunDir
from ..core.wire import Json

_PREDECESSOR = "HPSLURM_PREDECESSOR"


def predecessor() -> int | None:
    return int(os.environ[_PREDECESSOR]) if os.environ.get(_PREDECESSOR) else None


def hand_over(run: RunDir, attempt: Json, job: dict[str, str], bad_node: str | None) -> int:
    """Raises HpslurmError if Slurm does not take the successor. `job` is what scontrol says of this one."""
    own = attempt["job_id"]
    successor = sbatch_once(run, [f"--dependency=afterany:{own}", *keeping_off(job, bad_node)], marks(own))
    run.add_event("submitted", successor, after_attempt=attempt["number"], predecessor=own)
    move_dependents(own, successor)
    return successor


def keeping_off(job: dict[str, str], bad_node: str | None) -> list[str]:
    excluded = ",".join(name for name in (job.get("ExcNodeList"), bad_node) if name and name != "(null)")
    return [f"--exclude={excluded}"] * bool(excluded)


def marks(own: int) -> dict[str, str]:
    return {_PREDECESSOR: str(own)}


def move_dependents(old: int, new: int, keeps_old: bool = False) -> None:
    """What waits for this job to succeed, or to end, means the run. A sweep's old array may live on."""
    replacement = rf"\1:{old},\1:{new}" if keeps_old else rf"\1:{new}"
    with contextlib.suppress(HpslurmError):
        listed = slurm.ask(
            "squeue", "--noheader", "--all", "--states=pending", f"--user={os.getuid()}", "--format=%F %E"
        )
        for job_id, _, dependency in {line.partition(" ") for line in listed.splitlines()}:
            before = re.sub(r"\(\w+\)|_\*", "", dependency)
            after = re.sub(rf"(after(?:ok|any|notok)):{old}\b", replacement, before)
            if after != before and job_id != str(new):
                with contextlib.suppress(HpslurmError):
                    slurm.ask("scontrol", "update", f"jobid={job_id}", f"dependency={after}")


def why_to_leave(run: RunDir, job_id: int) -> str | None:
    """Slurm starts a successor however its predecessor ended, and may requeue a job that has had its say."""
    history = History(run, Queue([]))
    if history.event("cancelled", job_id):
        return "it was cancelled"
    if any(event.get("predecessor") == job_id for event in history.events):
        return "it has handed the run over to another job"
    if (earlier := predecessor()) and job_id not in {attempt["job_id"] for attempt in history.attempts}:
        if not history.event("submitted", job_id):
            return f"job {earlier} did not hand the run over to it"
        cancel = history.event("cancelled", earlier)
        if cancel or slurm.job_details(earlier).get("JobState") == "CANCELLED":
            run.add_event("cancelled", job_id, by=cancel["by"] if cancel else "scancel")
            return f"job {earlier}, which it continues, was cancelled"
    return None
