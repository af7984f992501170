"""Rules on WEKA's backends, which are the user's own and must be running."""

import itertools

from ...spec.weka import is_address
from .. import shapes
from ..survey import Survey
from .rule import Problems, rule
from .storage import closed_ports, node_subnets

_KEY = "storage.weka.backends"
_TO_BACKENDS, _TO_CLIENTS = [(14000, 14100), (15000, 15100)], [(14000, 14100)]


def _in_own_vpc(survey: Survey, address: str) -> shapes.Interface | None:
    """Several VPCs may have the same address."""
    vpc = node_subnets(survey)[0]["VpcId"]
    return next((each for each in survey.interfaces(private_ip_address=address) if each["VpcId"] == vpc), None)


@rule("WEKA's backends are beside the nodes.")
def weka(survey: Survey) -> Problems:
    for backend in survey.cluster.storage.weka.backends if survey.cluster.storage.weka else ():
        if not is_address(backend):
            yield "warning", _KEY, f"{backend} is a name, so it was not checked.", "Give addresses to have that done."
        elif found := _in_own_vpc(survey, backend):
            if far := [name for name in survey.cluster.groups if survey.subnet_id(name) != found["SubnetId"]]:
                message = f"Backend {backend} is in {found['SubnetId']}, and group {far[0]} is not."
                yield "error", _KEY, message, "WEKA wants its clients in the backends' subnet. Put the nodes there."
        elif elsewhere := survey.interfaces(private_ip_address=backend):
            message = f"Backend {backend} is in {elsewhere[0]['VpcId']}, and the nodes would be in another VPC."
            yield "error", _KEY, message, f"Give network its subnet, {elsewhere[0]['SubnetId']}."
        else:
            message = f"Nothing in {survey.account.region} of this account has the address {backend}."
            yield "error", _KEY, message, "Start the backends, and give their private addresses."


@rule("WEKA's ports are open both ways.")
def weka_ports(survey: Survey) -> Problems:
    backends = filter(is_address, survey.cluster.storage.weka.backends if survey.cluster.storage.weka else ())
    found = filter(None, (_in_own_vpc(survey, each) for each in backends))
    own = survey.security_group_ids
    places = {(tuple(group["GroupId"] for group in each["Groups"]), each["SubnetId"]) for each in found}
    for theirs, their_subnet in ((list(groups), subnet) for groups, subnet in sorted(places)):
        for subnet, protocol in itertools.product(node_subnets(survey), ("tcp", "udp")):
            for ports, fix in closed_ports(survey, theirs, protocol, _TO_BACKENDS, own, subnet):
                yield "error", _KEY, f"{ports} of the backends is closed to the nodes.", fix
        for protocol in ("tcp", "udp") if survey.cluster.network.security_groups else ():  # else the stack opens them
            for ports, fix in closed_ports(survey, own, protocol, _TO_CLIENTS, theirs, survey.subnet(their_subnet)):
                yield "error", _KEY, f"{ports} of the nodes is closed to the backends.", fix
