"""Where a run's time went: to work that was kept, to the queue, or to restarts."""

from collections.abc import Iterator
from datetime import datetime, timezone
from itertools import zip_longest
from typing import Literal

from msgspec import Struct

from .values import Attempt, Status

Kind = Literal["queued", "starting", "working", "lost", "paused"]


class Span(Struct):
    """`starting` is from an attempt's end to the next one's first output, less the queue.

    `lost` is work after an attempt's last checkpoint, which the next one must repeat. `paused` is before a `resume`.
    """

    kind: Kind
    attempt: int
    start: datetime
    end: datetime

    @property
    def seconds(self) -> float:
        return (self.end - self.start).total_seconds()


class Report(Struct, kw_only=True):
    """The shares are of `wall_seconds`, which leaves out the pauses."""

    run: str
    state: str
    attempts: list[Attempt]
    timeline: list[Span]
    wall_seconds: float
    queued_seconds: float
    restart_seconds: float
    queued_share: float
    restart_share: float


def _marks(status: Status, now: datetime) -> Iterator[tuple[Kind, int, datetime | None]]:
    """Each span's kind, attempt and end."""
    for attempt, following in zip_longest(status.attempts, status.attempts[1:]):
        number = attempt.number
        if number > 1:
            was_resumed = attempt.chain != status.attempts[number - 2].chain
            yield "paused" if was_resumed else "starting", number, attempt.queued_at
        yield "queued" if attempt.queued_at or number == 1 else "starting", number, attempt.started_at
        if number > 1 and attempt.first_output_at:
            yield "starting", number, attempt.first_output_at
        goes_on = following or status.is_alive
        is_cut_short = attempt.state == "failed" or (goes_on and attempt.state not in ("succeeded", "running"))
        if is_cut_short:
            yield "working", number, attempt.saved_at and attempt.ended_at and min(attempt.saved_at, attempt.ended_at)
        end = attempt.ended_at or (now if attempt.state == "running" else None)
        yield "lost" if is_cut_short else "working", number, end
    if status.state == "pending":
        last = status.attempts[-1] if status.attempts else None
        if last and status.resumed_at:
            yield "paused", last.number + 1, status.resumed_at
        yield "queued", len(status.attempts) + 1, now


def report(status: Status) -> Report:
    now = datetime.now(timezone.utc)
    spans: list[Span] = []
    at = status.submitted_at or now
    for kind, number, end in _marks(status, now):
        if end and end > at:  # two nodes' clocks may disagree
            spans.append(Span(kind, number, at, end))
            at = end

    def total(*kinds: Kind) -> float:
        return round(sum(span.seconds for span in spans if span.kind in kinds), 3)

    wall, queued, restarts = total("queued", "starting", "working", "lost"), total("queued"), total("starting", "lost")
    return Report(
        run=status.run,
        state=status.state,
        attempts=status.attempts,
        timeline=spans,
        wall_seconds=wall,
        queued_seconds=queued,
        restart_seconds=restarts,
        queued_share=round(queued / wall, 4) if wall else 0,
        restart_share=round(restarts / wall, 4) if wall else 0,
    )
