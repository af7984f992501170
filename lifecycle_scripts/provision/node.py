"""Which node this is. Slurm may not be up yet, so only HyperPod's list of instances can tell."""

import json
import os
import socket
from pathlib import Path
from typing import Any, NamedTuple

from .system import StepError, patiently


class Node(NamedTuple):
    group: str
    role: str
    controllers: list[str]  # their addresses
    settings: dict[str, Any]


def _is_own(address: str) -> bool:
    """The way to one's own address starts at that address. Nothing is sent."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        return probe.connect_ex((address, 9)) == 0 and probe.getsockname()[0] == address


def _look(settings: dict[str, Any]) -> Node:
    path = Path(os.environ.get("SAGEMAKER_RESOURCE_CONFIG_PATH", "/opt/ml/config/resource_config.json"))
    try:
        groups = json.loads(path.read_bytes())["InstanceGroups"]
    except ValueError:
        raise StepError(f"{path} is not whole") from None
    group_at = {
        instance["CustomerIpAddress"]: group["Name"]
        for group in groups
        for instance in group.get("Instances") or ()
        if instance.get("CustomerIpAddress")
    }
    roles = settings["roles"]
    own = next((group for address, group in group_at.items() if _is_own(address)), None)
    if own is None:
        raise StepError(f"{path} lists none of this node's addresses")
    controllers = [address for address, group in group_at.items() if roles.get(group) == "controller"]
    if not controllers and settings["mode"] == "full":
        raise StepError(f"{path} lists no controller")
    return Node(own, roles.get(own, "compute"), controllers, settings)


def identify(settings: dict[str, Any]) -> Node:
    return patiently(lambda: _look(settings))
