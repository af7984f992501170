"""How trials at a time are shared among workers."""

from ..wire import Json


def workers_for(parallel: int, sweep: Json) -> int:
    """Trials that name no size are spread over the nodes. Others are packed."""
    packed = -(-parallel // sweep["slots"])
    return int(min(max(packed, min(parallel, sweep["spread"])), sweep["most_workers"]))


def share_of(lane: int, parallel: int, workers: int) -> int:
    """0 for a worker that is no longer wanted."""
    return (parallel + workers - 1 - lane) // workers if lane < workers else 0
