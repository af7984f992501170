"""From a HyperPod cluster's name to the nodes that a user logs in to."""

import re
from typing import NamedTuple

from ..agent.errors import InputError, UnreachableError
from ..agent.wire import Json
from .account import Account, AwsError

# In order of preference: SlurmConfig's word for the role, and how older clusters usually name such a group.
_ROLES = (("Login", "login"), ("Controller", "controller|head|master"))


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
    described = _describe(account, cluster)
    groups = _groups_to_try(cluster, described["InstanceGroups"], group)
    states = []
    for name in groups:
        # The filter takes any group whose name holds this one's.
        request = {"ClusterName": cluster, "InstanceGroupNameContains": name, "MaxResults": 100}
        listed = account.items("sagemaker", "list_cluster_nodes", "ClusterNodeSummaries", **request)
        nodes = {
            each["InstanceId"]: each["InstanceStatus"]["Status"] for each in listed if each["InstanceGroupName"] == name
        }
        if running := sorted(instance for instance, state in nodes.items() if state == "Running"):
            return [HeadNode(described["ClusterArn"].rpartition("/")[2], name, instance) for instance in running]
        states += [f"{instance} is {state}" for instance, state in nodes.items()]
    raise UnreachableError(
        f"{cluster} is {described['ClusterStatus']}, and has no running node in group {' or '.join(groups)}"
        f" ({', '.join(states) or 'it is empty'}). Try again when it has one."
    )


def _describe(account: Account, cluster: str) -> Json:
    try:
        described = account.call("sagemaker", "describe_cluster", ClusterName=cluster)
    except AwsError as error:
        if error.code != "ResourceNotFound":
            raise
        raise InputError(
            f"There is no HyperPod cluster {cluster!r} in {account.region}{_others(account)}. "
            "Check the name, --region and --profile."
        ) from None
    if "Eks" in described.get("Orchestrator", ()):
        raise InputError(f"{cluster} runs EKS, and hpslurm is for Slurm. Use AWS's 'hyp' with it.")
    return described


def _others(account: Account) -> str:
    try:
        names = [each["ClusterName"] for each in account.items("sagemaker", "list_clusters", "ClusterSummaries")]
    except AwsError:
        return ""
    return f", which has {', '.join(sorted(names)[:10]) or 'none'}"


def _groups_to_try(cluster: str, groups: list[Json], wanted: str | None) -> list[str]:
    roles = {each["InstanceGroupName"]: each.get("SlurmConfig", {}).get("NodeType") for each in groups}
    if wanted:
        found = [wanted] if wanted in roles else []
    else:
        found = [
            name
            for role, usual in _ROLES
            for name in roles
            if roles[name] == role or (not roles[name] and re.search(usual, name, re.IGNORECASE))
        ] or (list(roles) if len(roles) == 1 else [])
    if not found:
        problem = f"has no group {wanted!r}" if wanted else "does not say which group is for logging in"
        raise InputError(f"{cluster} {problem}. Give 'hpslurm connect' one of these as --group: {', '.join(roles)}.")
    return found
