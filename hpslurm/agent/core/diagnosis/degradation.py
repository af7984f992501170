"""Faults with which a job goes on running: a slow network, nodes that train alone, a loss that is no number."""

import re

from ..records import Cause
from .causes import Known, cause_of
from .scan import Scan

_TCP = re.compile(r"using network socket|via net/socket|selected provider is (?!efa)", re.I)
_NO_PLUGIN = re.compile(r"no plugin found|using internal network plugin", re.I)
_NO_DEVICE = re.compile(r"no eligible providers|any optimal provider|initialization failed|provider is (?!efa)", re.I)
_BAD_INTERFACE = re.compile(r"bootstrap ?: using (\[\d\])?(veth|docker|lo:)", re.I)


def nan_loss(found: Scan) -> Cause | None:
    """A loss that stays so. Mixed precision skips such a step now and then."""
    lines = [line for offset, line in found.nans if offset > max(found.restarted_at, found.last_good_loss)]
    return cause_of("nan_loss", lines[0], repeats=len(lines)) if len(lines) >= 3 else None


def _spans_nodes(found: Scan, known: Known) -> bool:
    if known.nodes:
        return known.nodes > 1
    texts = " ".join(line.text for line in found.network.values())
    if len({line.node for line in found.network.values()} - {None}) > 1 or re.search(r"via NET/|nNodes (?!1\b)", texts):
        return True
    return not found.worlds or max(size for *_, size in found.worlds) > 8


def wrong_interface(found: Scan, known: Known) -> Cause | None:
    line = next((line for line in found.network.values() if _BAD_INTERFACE.search(line.text)), None)
    summary = "NCCL chose a network interface that reaches no other node"
    return cause_of("interface", line).replace(summary=summary) if line and _spans_nodes(found, known) else None


def bad_network(found: Scan, known: Known) -> Cause | None:
    lines = list(found.network.values())
    has_chosen = any("using network" in line.text.lower() for line in lines)
    proof = [line for line in lines if _TCP.search(line.text)]
    proof = proof or [
        line for line in lines if not has_chosen and (_NO_DEVICE.search(line.text) or _NO_PLUGIN.search(line.text))
    ]
    if not proof or known.has_efa is False or not _spans_nodes(found, known):
        return None
    kind = "no_efa_device" if any(_NO_DEVICE.search(line.text) for line in lines) else "tcp_fallback"
    return cause_of(kind, proof[0])


def wrong_world(found: Scan, known: Known) -> Cause | None:
    largest = max((size for *_, size in found.worlds), default=0)
    hosts = {host for host, *_ in found.worlds}
    leaders = {host for host, is_first, size in found.worlds if is_first and size == largest}
    if known.ranks and 0 < largest < known.ranks:
        return cause_of("wrong_world", evidence=f"the largest nranks is {largest}, and the job has {known.ranks} ranks")
    if not known.ranks and len(hosts) > 1 and leaders == hosts:
        return cause_of(
            "wrong_world", evidence=f"each of {len(hosts)} nodes has a rank 0 of its own, with nranks {largest}"
        )
    return None
