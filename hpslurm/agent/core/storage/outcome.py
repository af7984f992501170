"""What the copies to S3 and the snapshot mean for a run's status."""

import contextlib
from pathlib import Path
from typing import TYPE_CHECKING

from ..store import Root, RunDir, names_in, read_json
from ..wire import Json

if TYPE_CHECKING:
    from ..history import History


def destination(run: RunDir) -> str:
    return f"{run.record['storage']['sync_to'].rstrip('/')}/{run.id}/"


def trouble_file(run: RunDir, own_id: int) -> Path:
    return run.delivery / f"trouble-{own_id}.json"


def ending_file(run: RunDir, mark: int) -> Path:
    return run.delivery / f"ended-{mark}.json"


def has_ended(run: RunDir, mark: int) -> bool:
    return ending_file(run, mark).name in names_in(run.delivery)  # a listing makes NFS look again


def endings_of_snapshot(root: Root, name: str) -> dict[Path, Json]:
    """The record of the run that took this snapshot, by its file. The name has the end of the run's id."""
    runs = (root.run(run_id) for run_id in root.run_ids() if run_id[-18:] in name)
    endings = {file: read_json(file) for run in runs for file in run.delivery.glob("ended-*.json")}
    return {file: ending for file, ending in endings.items() if ending["snapshot"] == name}


def mark_of(history: "History") -> int:
    return int(history.ledger.round) if history.run.is_sweep else len(history.attempts)


def with_delivery(history: "History", status: Json) -> Json:
    """A run whose program has succeeded is `failed`, with exit code 0, until what it owes is done."""
    run, settings = history.run, history.run.record["storage"]
    to = destination(run) if settings.get("sync_to") else None
    storage: Json = {"copied_to": to, "is_copied": False, "snapshot": None}
    warnings = status.get("warnings", [])
    if history.live_jobs:
        problems = set()
        for job in history.live_jobs:
            with contextlib.suppress(FileNotFoundError):
                problems.add(read_json(trouble_file(run, job.own_id))["problem"])
        warnings += [f"cannot copy to S3, and keeps trying: {each}" for each in sorted(problems)[:1]]
        is_finishing = status["state"] == "running" and status["attempts"] and status["attempts"][-1]["ended_at"]
        reason = "the program has ended; " + ("copying to S3" if to else "taking a snapshot")
        return status | {"storage": storage, "warnings": warnings} | ({"reason": reason} if is_finishing else {})
    if has_ended(run, mark := mark_of(history)):
        ending = read_json(ending_file(run, mark))
        storage |= {key: ending[key] for key in ("is_copied", "snapshot")}
        owed = ending["problems"]
    else:
        owed = ["the job ended before all files were in S3"] * bool(to and status["started_at"])
        owed += ["no snapshot was taken"] * bool(settings.get("snapshot") and status["state"] == "succeeded")
    text = f"{'; '.join(owed)}. To make up for it: hpslurm storage sync {run.id}"
    if owed and status["state"] == "succeeded":
        return status | {"storage": storage, "state": "failed", "reason": f"the program succeeded, but {text}"}
    return status | {"storage": storage, "warnings": warnings + [f"has ended, but {text}"] * bool(owed)}
