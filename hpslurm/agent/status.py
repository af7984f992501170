"""The status of one run, or of many with a single squeue."""

from itertools import islice

from .errors import HpslurmError
from .lookup import Candidates
from .main import Request
from .state import Queue, describe
from .store import RunDir
from .wire import Json


def status(request: Request, run: str | None, exact: bool = False, prefer_alive: bool = False) -> Json:
    candidates = Candidates(request)
    found = candidates.exactly(run or "", prefer_alive) if exact else candidates.for_reading(run)
    return describe(found, candidates.queue)


def list_runs(request: Request, limit: int | None, states: list[str], mine: bool) -> list[Json]:
    candidates = Candidates(request)
    queue = candidates.queue
    statuses = (_describe_or_explain(run, queue) for run in candidates.newest_first())
    wanted = (
        each
        for each in statuses
        if not each.get("deleted")
        and (not states or each["state"] in states)
        and (not mine or each.get("submitted_by") == request.user)
    )
    return list(islice(wanted, limit))


def _describe_or_explain(run: RunDir, queue: Queue) -> Json:
    try:
        return describe(run, queue)
    except (HpslurmError, OSError) as error:
        return {"run": run.id, "name": run.id, "run_dir": str(run.path), "state": "unknown", "reason": str(error)}
