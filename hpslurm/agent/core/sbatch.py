"""Hand a run's script to sbatch, once."""

import re
import time

from . import slurm
from .errors import HpslurmError, UnreachableError
from .history import History, Queue
from .store import RunDir


def sbatch_once(run: RunDir, options: list[str], variables: dict[str, str]) -> int:
    """sbatch can fail and still have queued the job. So it is never repeated; the queue is searched instead."""
    earlier = History(run, Queue([])).job_ids
    try:
        sbatch = slurm.start("sbatch", "--parsable", *options, str(run.script), variables=variables)
        answer, messages = slurm.finish(sbatch)
        if ids := re.findall(r"^(\d+)(?:;\S+)?$", answer, re.MULTILINE):
            return int(ids[-1])
        trouble = f"sbatch gave no job id: {(answer + messages).strip()!r}."
    except UnreachableError as error:
        trouble = str(error)
    try:
        for delay in (0, 1, 2):
            time.sleep(delay)
            if found := [job for job in Queue.load().jobs_of(run, set()) if job.job_id not in earlier]:
                return found[-1].job_id
    except HpslurmError:
        raise UnreachableError(
            f"{trouble} The job may have been queued. "
            f"Before you submit again, see 'hpslurm status {run.id}' once Slurm answers."
        ) from None
    raise NotQueuedError(f"{trouble} No job was queued, so it is safe to submit again.")


class NotQueuedError(UnreachableError):
    """Slurm did not answer sbatch, and does not have the job."""
