"""Whether a run goes on after an attempt, and where. Recovery must not burn money.

Everything is read from the attempts' records, so it holds across requeues and successor jobs.
"""

import re
from collections.abc import Iterator
from itertools import takewhile
from typing import NamedTuple

from ..core.diagnosis.causes import likeness
from ..core.wire import Json

LOOP_CRASHES, LOOP_SECONDS = 8, 600
_OF_THE_PROGRAM = re.compile(
    "(Key|Index|Value|Type|Attribute|Name|UnboundLocal|Assertion|ZeroDivision|NotImplemented)Error"
)


class Decision(NamedTuple):
    action: str | None  # "restart" in this allocation, a "successor" job, or None to end the run
    why: str
    bad_node: str | None = None


def decide(attempts: list[Json], settings: Json) -> Iterator[Decision]:
    """What to do, best first: Slurm may refuse a successor. `attempts` ends with the one that has just ended."""
    last = attempts[-1]
    if last["stop"] in ("time_limit", "preempted"):
        if last["stop"] == "preempted" or settings["on_time_limit"] == "continue":
            if last["stop"] == "time_limit" and _allocations_without_progress(attempts) >= 2:
                yield Decision(None, "two allocations in a row wrote no checkpoint")
            yield Decision("successor", "a new job continues")
        yield Decision(None, "")
    elif last["state"] == "failed" and last["stop"] in (None, "hang", "signal"):
        yield from _after_a_crash(attempts, settings["max_restarts"])
    else:
        yield Decision(None, "")


def _after_a_crash(attempts: list[Json], most: int) -> Iterator[Decision]:
    last, cause = attempts[-1], attempts[-1]["cause"]
    crashes = [each for each in attempts if each["state"] == "failed"]
    barren = list(takewhile(lambda each: not each["progress"], reversed(attempts)))
    # The attempt that made the last progress needed a restart too, if it crashed.
    restarts = sum(each["state"] == "failed" for each in attempts[-len(barren) - 1 : -1])
    if not most:
        yield Decision(None, "")
    elif cause["retry"] == "no":
        yield Decision(None, "a restart would not help")
    elif restarts >= most:
        yield Decision(None, f"resume.max_restarts ({most}) is used up, with no new checkpoint")
    elif _is_looping(attempts, max(LOOP_CRASHES, most + 1)):
        yield Decision(None, f"it crashed again and again, each time within {LOOP_SECONDS // 60} minutes")
    else:
        earlier = next(
            (each for each in reversed(crashes[:-1]) if each["number"] >= last["number"] - len(barren)), None
        )
        is_repeat = earlier and not last["progress"] and _signature(earlier) == _signature(last)
        if (node := _bad_node(crashes)) and _allocations_without_progress(attempts) < 2:
            yield Decision("successor", f"node {node} is at fault, so a new job continues with a substitute", node)
        if is_repeat:
            yield Decision(None, "it failed twice in the same way, with no new checkpoint")
        yield Decision("restart", f"restart {restarts + 1} of {most} since the last checkpoint")


def _signature(attempt: Json) -> tuple[object, ...]:
    cause = attempt.get("cause") or {}
    evidence = "" if cause.get("kind") == "hang" else likeness(cause.get("evidence", ""))
    return cause.get("kind"), attempt["exit_code"], evidence


def _is_looping(attempts: list[Json], count: int) -> bool:
    latest = attempts[-count:]
    return len(latest) == count and all(
        each["state"] == "failed" and each.get("seconds", 0) < LOOP_SECONDS for each in latest
    )


def _bad_node(crashes: list[Json]) -> str | None:
    """One whose hardware has failed, or that alone was to blame for the last crashes.

    A substitute may mean hours in the queue, so a run that still makes progress needs more proof.
    """
    last = crashes[-1]
    if last["cause"]["retry"] == "elsewhere":
        return last["cause"]["node"] or None
    node, count = last["blamed"], 3 if last["progress"] else 2
    follows_the_job = any(
        each.get("blamed") not in (None, node)
        and _signature(each) == _signature(last)
        and each["job_id"] != last["job_id"]
        for each in crashes
    )
    is_again = [each.get("blamed") for each in crashes[-count:]] == [node] * count
    return node if is_again and not follows_the_job else None


def blame(cause: Json, failures: list[tuple[str, int | None, int]], nodes: int) -> str | None:
    """The node where a crash began, if the program is not the likelier culprit. `failures` are (node, rank, status)."""
    node = cause["node"]
    if nodes == 1 or cause.get("is_victim") or len(cause.get("nodes_alike", ())) > 1:
        return None
    if cause["kind"] in ("exception", "hang") and cause["rank"] == 0:
        return None  # rank 0 alone saves, logs and evaluates
    if cause["kind"] == "exception" and _OF_THE_PROGRAM.match(cause["evidence"]):
        return None
    own = {status for place, _, status in failures if place == node}
    elsewhere = {status for place, _, status in failures if place != node}
    is_everywhere = cause["kind"] not in ("exception", "hang") and not cause.get("nodes_alike") and own & elsewhere
    return None if is_everywhere else node


def _allocations_without_progress(attempts: list[Json]) -> int:
    """Of the latest jobs in a row. One that was preempted may have had no chance."""
    jobs = list(dict.fromkeys(each["job_id"] for each in reversed(attempts) if each["stop"] != "preempted"))
    fruitful = {each["job_id"] for each in attempts if each["progress"]}
    return len(list(takewhile(lambda job: job not in fruitful, jobs)))
