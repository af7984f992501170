"""When a sweep stops early, and telling of its end."""

from ...core.storage.delivery import Delivery
from ...core.sweep.folder import BEFORE
from ...core.sweep.ledger import FAILED, NEW, RUNNING, SUCCEEDED
from ..notify import Notifier
from .claims import Claims

FIRST_TRIALS = 10


def why_to_halt(claims: Claims, failed: int) -> str | None:
    """A sweep that is halted starts no further trial. Those that are running go on to their end."""
    ledger = claims.ledger
    most = ledger.sweep.settings["max_failures"]
    if failed == BEFORE:
        return f"its 'before' failed: {ledger.latest[BEFORE]['cause']['evidence']}"
    if not most and (ledger.successes or len(ledger.failures) > 1):
        return None
    claims.catch_up()
    count = sum(ledger.failures.values())
    if not ledger.count(NEW) and not claims.first:
        return None
    if most:
        return f"sweep.max_failures ({most}) was reached" if count >= most else None
    # Trials that fail at once say nothing of those that began with them and are still at work.
    is_undecided = any(record.get("first") for record in ledger.records_in(RUNNING))
    if count < FIRST_TRIALS or ledger.successes or len(ledger.failures) > 1 or is_undecided:
        return None
    return "its first trials all failed alike (sweep.max_failures overrides this)"


def see_out(claims: Claims, delivery: Delivery | None, notifier: Notifier, job_id: int, was_cancelled: bool) -> None:
    """Of the workers that see the end, the first copies what the others have left, and tells."""
    ledger, sweep = claims.ledger, claims.ledger.sweep
    halted = sweep.why_halted(ledger.round)
    if ledger.unfinished and (claims.others() or not (halted or was_cancelled)):
        return
    good, bad = ledger.count(SUCCEEDED), ledger.count(FAILED)
    state = "succeeded" if good == sweep.total else "cancelled" if was_cancelled and ledger.unfinished else "failed"
    try:
        (sweep.path / f"told-{ledger.round}").mkdir()
    except FileExistsError:
        return
    problems = delivery.finish(ledger.round, state == "succeeded") if delivery else []
    state = "failed" if problems and state == "succeeded" else state
    text = f"{state}: {good:,} of {sweep.total:,} trials succeeded, {bad:,} failed"
    told = {"state": state, "job_id": job_id, "number": ledger.round}
    notifier.tell("ended", "; ".join([text, *[f"stopped, as {halted}"] * bool(halted), *problems]), told)
