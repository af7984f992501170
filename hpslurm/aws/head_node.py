"""From a HyperPod cluster's name to the nodes that a user logs in to."""

from typing import NamedTuple

from ..agent.core.errors import InputError, UnreachableError
from .account import Account
from .live import LiveCluster


class HeadNode(NamedTuple):
    cluster_id: str
    group: str
    instance_id: str

    @property
    def target(self) -> str:
        return f"sagemaker-cluster:{self.cluster_id}_{self.group}-{self.instance_id}"

    def __str__(self) -> str:
        return f"{self.instance_id} of group {self.group}"


def find(account: Account, cluster: str, group: str | None) -> list[HeadNode]:
    """The running login nodes, else the controllers. Asked afresh each time, as a replaced node has a new id."""
    live = LiveCluster.named(account, cluster)
    groups = _groups_to_try(live, group)
    states = []
    for name in groups:
        nodes = {each["InstanceId"]: each["InstanceStatus"]["Status"] for each in live.nodes(name)}
        if running := sorted(instance for instance, state in nodes.items() if state == "Running"):
            return [HeadNode(live.id, name, instance) for instance in running]
        states += [f"{instance} is {state}" for instance, state in nodes.items()]
    raise UnreachableError(
        f"{cluster} is {live.status}, and has no running node in group {' or '.join(groups)}"
        f" ({', '.join(states) or 'it is empty'}). Try again when it has one."
    )


def _groups_to_try(live: LiveCluster, wanted: str | None) -> list[str]:
    cluster, roles = live.name, live.roles
    if wanted:
        found = [wanted] if wanted in roles else []
    else:
        found = [name for role in ("login", "controller") for name in roles if roles[name] == role]
    if not found:
        problem = f"has no group {wanted!r}" if wanted else "does not say which group is for logging in"
        raise InputError(f"{cluster} {problem}. Give 'hpslurm connect' one of these as --group: {', '.join(roles)}.")
    return found
