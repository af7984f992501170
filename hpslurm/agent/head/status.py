"""The status of one run, or of many with a single squeue."""

from itertools import islice

from ..core.errors import HpslurmError
from ..core.history import Queue, describe
from ..core.storage.mounts import nearly_full
from ..core.store import RunDir
from ..core.wire import Json
from ..main import Request
from .lookup import Candidates


def status(request: Request, run: str | None, exact: bool = False, prefer_alive: bool = False) -> Json:
    candidates = Candidates(request)
    found = candidates.exactly(run or "", prefer_alive) if exact else candidates.for_reading(run)
    described = describe(found, candidates.queue)
    places = dict.fromkeys(filter(None, (str(request.root.path), found.record["checkpoint_dir"])))
    full = [f"writes to {place}, which {words}" for place in places if (words := nearly_full(place))]
    advice = "; see 'hpslurm list --size' and 'hpslurm delete --older-than'"
    return described | {"warnings": described.get("warnings", []) + [each + advice for each in full[:1]]}


def list_runs(request: Request, limit: int | None, states: list[str], mine: bool, sizes: bool) -> list[Json]:
    candidates = Candidates(request)
    queue = candidates.queue
    statuses = (_describe_or_explain(run, queue) for run in candidates.newest_first())
    wanted = (
        each
        for each in statuses
        if (sizes or not each.get("deleted"))  # the checkpoints that a deleted run has kept take room too
        and (not states or each["state"] in states)
        and (not mine or each.get("submitted_by") == request.user)
    )
    listed = list(islice(wanted, limit))
    if sizes:
        from .storage.cleaning import with_sizes

        return with_sizes(listed)
    return listed


def _describe_or_explain(run: RunDir, queue: Queue) -> Json:
    try:
        return describe(run, queue)
    except (HpslurmError, OSError) as error:
        return {"run": run.id, "name": run.id, "run_dir": str(run.path), "state": "unknown", "reason": str(error)}


def run_ids(request: Request) -> list[str]:
    return request.root.run_ids()
