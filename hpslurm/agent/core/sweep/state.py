"""A sweep's state, from its journals and Slurm's queue."""

import re
from collections import defaultdict

from .. import states as reasons
from ..history import History, while_alive, without_a_record
from ..store import as_text
from ..wire import Json
from .causes import in_full
from .folder import BEFORE
from .ledger import FAILED, RUNNING, SUCCEEDED, Ledger, failure_kind

_MOST_KINDS, _MOST_EXAMPLES = 20, 10


def _failures(ledger: Ledger) -> list[Json]:
    """The commonest first."""
    kinds = defaultdict(list)
    for record in sorted(ledger.records_in(FAILED), key=lambda record: record["trial"]):
        if record["trial"] != BEFORE:
            kinds[failure_kind(record)].append(record)
    return [
        {
            "count": len(records),
            "trials": [record["trial"] for record in records[:_MOST_EXAMPLES]],
            "exit_code": records[0]["exit_code"],
            "cause": in_full(ledger.sweep.run, records[0]),
        }
        for records in sorted(kinds.values(), key=len, reverse=True)[:_MOST_KINDS]
    ]


def _rate(workers: list[Json], at_work: int) -> float | None:
    """Trials a second. Each worker's time is by its own clock."""
    fruitful = [each for each in workers if each["finished"]]
    seconds = sum(each["finished_at"] - each["started_at"] for each in fruitful)
    return sum(each["finished"] for each in fruitful) / seconds * (at_work or len(fruitful)) if seconds > 0 else None


def _after_the_end(history: History, ledger: Ledger, failures: list[Json]) -> Json:
    total, failed, left = ledger.sweep.total, ledger.count(FAILED), ledger.unfinished
    if not failed and not left:
        return {"state": "succeeded", "exit_code": 0}
    counts = f"{failed:,} of {total:,} trials failed" if failed else ""
    verdict = {"state": "failed", "reason": counts, "cause": failures[0]["cause"] if failures else None}
    verdict["exit_code"] = failures[0]["exit_code"] if failures else None
    if not left:
        return verdict
    own = [each for each in ledger.workers.values() if each.get("job_id") == history.job_id]
    stops = {each.get("stopping", "") for each in own} & reasons.STOPS.keys()
    halted = ledger.sweep.why_halted(ledger.round)
    ending = without_a_record(history, own[0] if own else None)
    if halted and not history.event("cancelled", history.job_id):
        ending = {"state": "failed", "reason": f"stopped, as {halted}"}
    elif ending["state"] != "cancelled" and stops:
        ending = dict(zip(("state", "reason"), reasons.STOPS[min(stops)], strict=True))
    if ending["state"] not in ("cancelled", "failed") and own:
        ending = {"state": "failed", "reason": "its workers have ended; 'hpslurm logs' may say why"}
    parts = [ending["reason"], counts, f"{left:,} of {total:,} trials are left"]
    return verdict | ending | {"reason": "; ".join(filter(None, parts))}


def describe_sweep(history: History) -> Json:
    """The fields of a status that differ for a sweep."""
    ledger = history.ledger
    orders, failures = ledger.sweep.orders(), _failures(ledger)
    at_work = ledger.at_work(set(ledger.workers), history.live_jobs)
    workers = [each for each in ledger.workers.values() if "started_at" in each]
    running = sum(record["worker"] in at_work and record["trial"] != BEFORE for record in ledger.records_in(RUNNING))
    rate = _rate(workers, len(at_work))
    if history.live_jobs:
        verdict = while_alive(history)
        if halted := ledger.sweep.why_halted(ledger.round):
            verdict["reason"] = f"stopping, as {halted}"
    else:
        verdict = _after_the_end(history, ledger, failures) | {
            "nodes": sorted({name for each in workers for name in each["nodes"]})
        }
    began = min((each["started_at"] for each in workers), default=None)
    ended = max(
        (each.get("closed_at") or each.get("finished_at") or each["started_at"] for each in workers), default=None
    )
    if not history.live_jobs and began and ended > began:
        rate = sum(each["finished"] for each in workers) / (ended - began)
    if orders["parallel"] != ledger.sweep.settings["parallel"]:
        request = history.run.record["request"]
        request = re.sub(r"[\d,]+(?= at a time)", f"{orders['parallel']:,}", request, count=1)
        count = f"{orders['workers']:,} worker" + "s" * (orders["workers"] != 1)
        verdict["request"] = re.sub(r"[\d,]+ workers?", count, request, count=1)
    if ledger.states[BEFORE] == RUNNING and verdict["state"] == "running":
        verdict["reason"] = verdict["reason"] or "its 'before' is at work"
    return verdict | {
        "started_at": began and as_text(began),
        "ended_at": as_text(ended) if ended and not history.live_jobs else None,
        "sweep": {
            "total": ledger.sweep.total,
            "pending": ledger.unfinished - running,
            "running": running,
            "succeeded": ledger.count(SUCCEEDED),
            "failed": ledger.count(FAILED),
            "parallel": orders["parallel"],
            "workers": len(at_work),
            "trials_per_second": rate,
            "seconds_left": ledger.unfinished / rate if rate and at_work else None,
            "failures": failures,
        },
    }


def explain_sweep(history: History, trial: int | None) -> Json:
    """The commonest cause, or one trial's. Each was diagnosed by its worker when it failed."""
    ledger = history.ledger
    if trial is None:
        status = describe_sweep(history)
        before = in_full(history.run, ledger.latest[BEFORE]) if ledger.states[BEFORE] == FAILED else None
        cause = next((each["cause"] for each in status["sweep"]["failures"]), before)
        is_well = status["sweep"]["succeeded"] and status["state"] != "failed"
    else:
        is_well = ledger.states[ledger.sweep.checked(trial)] == SUCCEEDED
        cause = in_full(history.run, ledger.latest[trial]) if ledger.states[trial] == FAILED else None
    return {
        "run": history.run.id,
        "verdict": "failed" if cause else "healthy" if is_well else "unknown",
        "cause": cause,
    }
