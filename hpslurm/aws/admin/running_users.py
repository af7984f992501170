"""Set users up on the nodes that are running."""

from concurrent.futures import ThreadPoolExecutor

from ...agent.core.errors import HpslurmError
from ...agent.core.wire import Json
from ...spec.units import counted
from .. import on_nodes
from ..head_node import HeadNode
from ..live import LiveCluster
from .nodes import host_name
from .steps import Context
from .values import NodeOutcome

_AT_ONCE = 6  # an account may start three sessions a second, and each lasts a few


def controller(live: LiveCluster, nodes: list[Json]) -> HeadNode:
    if not (controllers := on_nodes.reachable(live, nodes, "controller")):
        raise HpslurmError(f"{live.name} has no running controller. See: {live.command('nodes')}")
    return controllers[0]


def add(context: Context, live: LiveCluster, settings: Json, users: list[Json]) -> list[NodeOutcome]:
    """The controller comes first, as it makes the homes. If it fails, no other node is touched."""
    nodes = [each for each in live.nodes() if each["InstanceStatus"]["Status"] != "ShuttingDown"]
    first = controller(live, nodes)
    context.note(f"Setting up {', '.join(user['name'] for user in users)} on {counted(len(nodes), 'node')}.")

    def set_up(node: Json) -> NodeOutcome:
        outcome = NodeOutcome(node["InstanceId"], host_name(node))
        if (status := node["InstanceStatus"]["Status"]) not in ("Running", "DeepHealthCheckInProgress"):
            outcome.error = f"It is {status}."
        elif node["InstanceId"] != first.instance_id:
            try:
                on_nodes.add_users(
                    live, HeadNode(live.id, node["InstanceGroupName"], node["InstanceId"]), settings, users
                )
            except HpslurmError as error:
                outcome.error = str(error)
        return outcome

    try:
        on_nodes.add_users(live, first, settings, users)
    except HpslurmError as error:
        raise type(error)(f"On the controller: {error}\nNo other node was touched.") from None
    pool = ThreadPoolExecutor(_AT_ONCE)
    try:
        return list(pool.map(set_up, nodes))
    finally:
        pool.shutdown(cancel_futures=True)
