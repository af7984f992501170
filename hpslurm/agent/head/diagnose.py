"""Diagnose a run where its log lies."""

import io
import os
from typing import IO

from ..core.diagnosis import verdict
from ..core.diagnosis.advice import fitted
from ..core.diagnosis.causes import Known
from ..core.errors import InputError
from ..core.history import History, describe
from ..core.store import RunDir
from ..core.wire import Json
from ..main import Request
from .lookup import Candidates


def known_of(run: RunDir, attempt: Json) -> Known:
    record = run.record
    return Known(
        state=attempt.get("state"),
        stop=attempt.get("stop"),
        exit_code=attempt.get("exit_code"),
        rank=attempt.get("failed_rank"),
        node=attempt.get("failed_node"),
        failed_ranks=tuple(attempt.get("failed_ranks", ())),
        ranks=record["ranks"] if record["launcher"] != "none" else None,
        nodes=record["nodes"],
        has_efa=record.get("efa"),
    )


def _log(run: RunDir, number: int | None) -> IO[bytes]:
    try:
        return (run.attempt(number).log if number else run.batch_log).open("rb")
    except FileNotFoundError:
        return io.BytesIO()


def explain(request: Request, run: str | None, attempt: int | None, ranks: int | None, trial: int | None) -> Json:
    """Of the newest attempt, by default: a fault that the run got over is history."""
    candidates = Candidates(request)
    found = candidates.for_reading(run)
    if found.is_sweep or trial is not None:
        from ..core.sweep.folder import SweepDir
        from ..core.sweep.state import explain_sweep

        return explain_sweep(History(SweepDir.of(found).run, candidates.queue), trial)
    status = describe(found, candidates.queue)
    attempts = {each["number"]: each for each in status["attempts"]}
    if attempt is not None and attempt not in attempts:
        raise InputError(f"Run {found.id} has no attempt {attempt}. It has made {len(attempts)}.")
    failed = [number for number, each in attempts.items() if each["state"] == status["state"] == "failed"]
    record = attempts.get(attempt or max(failed or attempts, default=0), {"state": status["state"]})
    known = known_of(found, record)
    if record["state"] == "interrupted" and not record.get("exit_code") and record["stop"] in (None, "requeued"):
        known = known._replace(state="unknown")
    if attempt is None and status["state"] == "cancelled":
        known = known._replace(state="cancelled")
    with _log(found, record.get("number")) as log:
        result = verdict.diagnose(log, known._replace(ranks=ranks or known.ranks))
    if result["cause"] and not result["cause"]["evidence"]:
        result["cause"]["evidence"] = record.get("reason") or status["reason"] or ""
    if result["cause"] and result["cause"]["kind"] == record.get("cause", {}).get("kind") == "unknown":
        result["cause"]["evidence"] = record["cause"]["evidence"]  # the job knew which line mattered
    result["cause"] = result["cause"] and fitted(result["cause"], found, attempt=record.get("number"))
    return result | {"run": found.id, "attempt": record.get("number")}


def cause_of(run: RunDir, attempt: Json) -> Json:
    """Of one that has just failed, from the end of its log: a restart must not wait for gigabytes to be read."""
    with run.attempt(attempt["number"]).log.open("rb") as log:
        log.seek(max(0, log.seek(0, os.SEEK_END) - (8 << 20)))
        cause: Json = verdict.diagnose(log, known_of(run, attempt))["cause"]
    return fitted(cause, run, attempt=attempt["number"]) | {"evidence": cause["evidence"] or attempt["reason"]}
