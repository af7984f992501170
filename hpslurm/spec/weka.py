"""The WEKA of a cluster file: the layouts that are known, and the mistakes that need no look at AWS."""

import ipaddress
import re
from collections.abc import Iterator

from . import instances
from .cluster import ClusterFile, Weka
from .findings import shown

# Those of WEKA's own guide for HyperPod. Of each group of NICs, the first that is spare is taken.
_KNOWN_LAYOUTS = {
    "ml.p5.48xlarge": {
        "cores": [40, 41, 42, 43],
        "nics": [[f"enp{index}s0" for index in range(first, first + 4)] for first in (72, 88, 105, 122)],
    }
}


def node_settings(weka: Weka) -> dict[str, object]:
    """For the lifecycle scripts. Layouts go by type, so that the controller knows those of later groups."""
    given = {
        instances.full_name(kind): {"cores": sorted(each.cores), "nics": [[nic] for nic in each.nics]}
        for kind, each in weka.dpdk.items()
    }
    place = {"backends": weka.backends, "filesystem": weka.filesystem, "path": weka.mount}
    return {**place, "memory_mib": weka.memory_gib * 1024, "dpdk": _KNOWN_LAYOUTS | given}


def is_address(text: str) -> bool:
    try:
        return bool(ipaddress.IPv4Address(text))
    except ValueError:
        return False


def mistakes(cluster: ClusterFile, weka: Weka) -> Iterator[tuple[str, str, str]]:
    key = "storage.weka"
    if not weka.backends:
        yield f"{key}.backends", "is missing.", "List the private addresses of WEKA's backends, such as [10.1.0.5]."
    for each in weka.backends:
        if not is_address(each) and not re.fullmatch(r"(?=.*[A-Za-z])[A-Za-z\d][A-Za-z\d.-]{0,252}", each, re.ASCII):
            problem = f"{shown(each)} is not an address or a host's name."
            yield f"{key}.backends", problem, "Give one each, with no port."
    if not re.fullmatch(r"\w[\w.-]{0,31}", weka.filesystem, re.ASCII):
        yield f"{key}.filesystem", f"{shown(weka.filesystem)} is not a valid name.", "Write it as 'weka fs' shows it."
    if not cluster.network.subnet:
        yield key, "its backends cannot be in a VPC that is yet to be made.", "Give their subnet as network.subnet."
    if cluster.lifecycle.directory:
        yield key, "is for hpslurm's own scripts, which lifecycle.directory replaces.", "Remove one of the two."
    for kind, layout in weka.dpdk.items():
        place, known = f"{key}.dpdk.{kind}", instances.find(kind)
        groups = [cluster.groups[name] for name in cluster.groups_of("compute")]
        if instances.full_name(kind) not in [group.instance_type for group in groups]:
            yield place, "no compute group has this type.", "Name an instance type, such as ml.p5e.48xlarge."
        if not len(layout.cores) == len(set(layout.cores)) == len(layout.nics) == len(set(layout.nics)):
            fix = "Give as many different nics as cores; for UDP, neither."
            yield place, "needs a NIC of its own for each core.", fix
        count = known.vcpus // instances.most_threads_per_core(known.name) if known else 0
        if known and max(layout.cores, default=0) >= count:
            yield f"{place}.cores", f"{known.name} has {count} cores.", f"Use numbers from 1 to {count - 1}."
        for nic in (nic for nic in layout.nics if not re.fullmatch(r"\w[\w.-]{0,14}", nic, re.ASCII)):
            yield f"{place}.nics", f"{shown(nic)} is not an interface's name.", "Write one such as enp72s0."
