"""Refuse what would kill running jobs."""

from collections.abc import Collection

from ...agent.core.errors import HpslurmError
from ...agent.core.wire import Json
from ...spec.units import counted
from .. import on_nodes
from ..live import LiveCluster

_MOST_NAMED = 20


def spare_jobs(live: LiveCluster, doing: str, instances: Collection[str] | None = None) -> None:
    """Raises if a job runs on one of these instances, or on any, or if that cannot be known."""
    nodes = live.nodes()
    at_stake: list[Json] = [
        each
        for each in nodes
        if (instances is None or each["InstanceId"] in instances)
        and live.roles.get(each["InstanceGroupName"]) != "controller"
        and each["InstanceStatus"]["Status"] not in ("Pending", "ShuttingDown")
    ]
    if not at_stake:
        return
    try:
        queue = on_nodes.queue(live, nodes)
    except HpslurmError as error:
        raise type(error)(
            f"{error}\nSo it is not known whether {doing} would kill running jobs. Add --force to go on regardless."
        ) from None
    jobs = queue.jobs
    if instances is not None and jobs:
        # A job is safe only if each of its nodes is known to be another.
        is_at_stake = {live.address_of(each): each in at_stake for each in nodes}
        safe = {
            name
            for name, addresses in queue.addresses.items()
            if {is_at_stake[each] for each in addresses if each in is_at_stake} == {False}
        }
        jobs = [job for job in jobs if not safe.issuperset(job.nodes)]
    if jobs:
        lines = [
            f"  job {job.id} ({job.name}) of {job.user}, on {counted(len(job.nodes), 'node')} from {job.nodes[0]}"
            for job in jobs[:_MOST_NAMED]
        ]
        lines += [f"  and {len(jobs) - _MOST_NAMED} more"] * (len(jobs) > _MOST_NAMED)
        first = f"The cluster was not changed: {doing} could kill {counted(len(jobs), 'running job')}."
        raise HpslurmError("\n".join([first, *lines, "Wait for them or cancel them, or add --force."]))
