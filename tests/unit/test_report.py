"""Where a run's time went."""

from datetime import datetime, timedelta, timezone

from hpslurm import Attempt, Status
from hpslurm.client import timeline


def test_the_shares_of_a_known_history():
    def at(minutes):
        return None if minutes is None else datetime(2026, 1, 1, tzinfo=timezone.utc) + timedelta(minutes=minutes)

    def attempt(number, state, chain, *times):
        names = ("queued_at", "started_at", "first_output_at", "saved_at", "ended_at")
        return Attempt(
            number=number, job_id=chain, chain=chain, state=state, **dict(zip(names, map(at, times), strict=True))
        )

    attempts = [
        attempt(1, "failed", 1, 0, 10, 11, 40, 45),  # 10 queued, 5 lost
        attempt(2, "failed", 1, None, 46, 48, None, 50),  # 3 starting, 2 lost
        attempt(3, "succeeded", 2, 500, 505, 507, None, 550),  # a pause, 5 queued, 2 starting
    ]
    report = timeline.report(
        Status(run="r", name="r", run_dir="", state="succeeded", submitted_at=at(0), attempts=attempts)
    )
    assert (report.wall_seconds, report.queued_share, report.restart_share) == (6000, 0.15, 0.12)
