"""Which node this is. Slurm may not be up yet, so only HyperPod's list of instances can tell."""

import json
import os
import socket
from pathlib import Path
from typing import Any, NamedTuple

from .system import StepError, patiently

_CONFIG = Path(os.environ.get("SAGEMAKER_RESOURCE_CONFIG_PATH", "/opt/ml/config/resource_config.json"))


class Node(NamedTuple):
    group: str
    role: str
    address: str
    instance_type: str
    controllers: list[str]  # their addresses
    settings: dict[str, Any]


def _is_own(address: str) -> bool:
    """The way to one's own address starts at that address. Nothing is sent."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        return probe.connect_ex((address, 9)) == 0 and probe.getsockname()[0] == address


def _groups_by_address() -> dict[str, dict[str, Any]]:
    try:
        groups = json.loads(_CONFIG.read_bytes())["InstanceGroups"]
    except ValueError:
        raise StepError(f"{_CONFIG} is not whole") from None
    return {
        instance["CustomerIpAddress"]: group
        for group in groups
        for instance in group.get("Instances") or ()
        if instance.get("CustomerIpAddress")
    }


def instance_types() -> dict[str, str]:
    return {address: group.get("InstanceType", "") for address, group in _groups_by_address().items()}


def _look(settings: dict[str, Any]) -> Node:
    group_at = {address: group["Name"] for address, group in _groups_by_address().items()}
    roles = settings["roles"]
    own = next(filter(_is_own, group_at), None)
    if own is None:
        raise StepError(f"{_CONFIG} lists none of this node's addresses")
    controllers = [address for address, group in group_at.items() if roles.get(group) == "controller"]
    if not controllers and settings["mode"] == "full":
        raise StepError(f"{_CONFIG} lists no controller")
    return Node(group_at[own], roles.get(group_at[own], "compute"), own, instance_types()[own], controllers, settings)


def identify(settings: dict[str, Any]) -> Node:
    return patiently(lambda: _look(settings))
