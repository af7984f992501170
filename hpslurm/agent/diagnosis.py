"""From a log, and what is known of its job, to a verdict and the cause that ranks highest."""

import re
import signal
from typing import IO, NamedTuple

from .log_lines import Line, parse
from .scan import Hit, Scan, scan, signature_of
from .signatures import BY_KIND, CAUSE, ECHO, OUTSIDE
from .tracebacks import Traceback, odd_rank_out, read_traceback
from .wire import Json

_KIND_OF_STOP = {"time_limit": "time_limit", "preempted": "preempted", "node_failure": "node_failure", "hang": "hang"}
_KIND_OF_SIGNAL = {signal.SIGKILL: "killed", signal.SIGSEGV: "crash", signal.SIGILL: "crash", signal.SIGBUS: "crash"}
_ONLY_WARNS = re.compile(r"\bwarn(ing)?\b|^\[?W\d{3,4} ", re.I)
_TCP = re.compile(r"using network socket|via net/socket|selected provider is (?!efa)", re.I)
_NO_PLUGIN = re.compile(r"no plugin found|using internal network plugin", re.I)
_NO_DEVICE = re.compile(r"no eligible providers|any optimal provider|initialization failed|provider is (?!efa)", re.I)
_BAD_INTERFACE = re.compile(r"bootstrap ?: using (\[\d\])?(veth|docker|lo:)", re.I)


class Known(NamedTuple):
    """What hpslurm knows of its own runs. For any other log, nothing."""

    state: str | None = None
    stop: str | None = None
    exit_code: int | None = None
    rank: int | None = None  # of the process that seems to have failed first
    node: str | None = None
    failed_ranks: tuple[int, ...] = ()
    ranks: int | None = None
    nodes: int | None = None
    has_efa: bool | None = None


def _cause(kind: str, line: Line | None = None, evidence: str | None = None, **details: object) -> Json:
    signature = BY_KIND[kind]
    words = {"kind": kind, "summary": signature.summary, "fix": signature.fix, "retry": signature.retry}
    where = {"rank": line and line.rank, "node": line and line.node}
    return {
        **words,
        "evidence": evidence or (line.text.strip()[:600] if line else ""),
        **where,
        "repeats": 1,
        **details,
    }


def diagnose(file: IO[bytes], known: Known, most_bytes: float = float("inf")) -> Json:
    """Reads from the file's present position."""
    found = scan(file, most_bytes)
    if known.state in ("failed", "interrupted"):
        return {"verdict": "failed", "cause": _why_it_failed(file, found, known)}
    if known.state in (None, "unknown"):
        live = _candidates(file, found, known)
        if any(not _ONLY_WARNS.search(hit.line.text) for hit, _ in live):
            cause = _best(live, found)
            return {"verdict": "unknown" if cause["kind"] == "unknown" else "failed", "cause": cause}
    if degradation := _nan(found) or _bad_network(found, known) or _wrong_world(found, known):
        is_failure = degradation["kind"] == "nan_loss" and known.state is None
        return {"verdict": "failed" if is_failure else "degraded", "cause": degradation}
    has_worked = known.state == "succeeded" or (known.state != "unknown" and (found.progress or found.worlds))
    return {"verdict": "healthy" if has_worked else "unknown", "cause": None}


def _why_it_failed(file: IO[bytes], found: Scan, known: Known) -> Json:
    if known.stop == "hang":
        stray = odd_rank_out(file, found.stacks)
        return _cause("hang", *stray) if stray else _cause("hang")
    if known.stop in _KIND_OF_STOP:
        return _cause(_KIND_OF_STOP[known.stop])
    live = _candidates(file, found, known)
    where = {"rank": known.rank, "node": known.node}
    if kind := _KIND_OF_SIGNAL.get((known.exit_code or 0) - 128):  # type: ignore[call-overload]
        # What the others raised when it died, and whatever it had survived, are beside the point.
        live = [each for each in live if each[0].signature.role == OUTSIDE or each[0].signature.kind == "shared_memory"]
        cause = _best(live, found) if live else _cause(kind, evidence=f"exit status {known.exit_code}")
    else:
        live = [each for each in live if each[0].signature.kind not in ("killed", "cancelled")]
        if known.exit_code not in (None, 1, 2, 126, 127):
            live = [each for each in live if each[0].signature.kind != "missing_command"]
        cause = _best(live, found)
        # A process that left without a word, and did not merely follow another, is a better lead than its peers' words.
        is_peers = cause["rank"] not in (None, known.rank) and known.exit_code not in (1, 128 + signal.SIGABRT)
        if cause["kind"] == "unknown" or (is_peers and BY_KIND[cause["kind"]].role > CAUSE):
            kind = "missing_command" if known.exit_code in (126, 127) else "unknown"
            cause = _cause(kind, evidence=_last_words(file, found, known) or cause["evidence"])
    return cause if cause["rank"] is not None else cause | {key: cause[key] or value for key, value in where.items()}


def _candidates(file: IO[bytes], found: Scan, known: Known) -> list[tuple[Hit, Traceback | None]]:
    """The markers and exceptions that training did not outlive, each with the traceback that it ends."""
    recent = [offset for offset in found.tracebacks if offset > found.restarted_at]
    offsets = {*[offset for offset in recent if offset > found.history_ends][:100], *recent[-20:]}
    tracebacks = [each for offset in sorted(offsets) if (each := read_traceback(file, offset))]
    # A rank that failed did so of its last exception, whatever the others printed afterwards.
    last = {each.error.rank: each for each in tracebacks if each.error.rank is not None and not each.follows_another}

    def is_live(offset: int, line: Line) -> bool:
        if line.rank in last and offset < last[line.rank].offset and not signature_of(last[line.rank].error.text):
            return False
        is_last_words = line.rank in known.failed_ranks and line.rank in last and offset >= last[line.rank].offset
        return offset > found.history_ends or (is_last_words and known.exit_code == 1)

    endings = {each.ends_at: each for each in tracebacks}
    live = [(hit, endings.get(hit.offset)) for hit in found.hits.values() if is_live(hit.offset, hit.line)]
    for each in tracebacks:
        if is_live(each.offset, each.error) and not signature_of(each.error.text):
            # NCCL's errors give their reason on the lines after this one, and usually follow another rank's.
            kind = "echo" if re.search(r"NCCL error|DistNetworkError|DistStoreError", each.error.text) else "exception"
            live.append((Hit(BY_KIND[kind], each.error, each.ends_at), each))
    return live


def _best(live: list[tuple[Hit, Traceback | None]], found: Scan) -> Json:
    def merit(candidate: tuple[Hit, Traceback | None]) -> tuple[object, ...]:
        hit, traceback = candidate
        role = hit.signature.role
        # A marker explains the bare exception that it came with; and a shared port is often just a warning.
        explained = hit.signature.kind == "exception" and any(
            other.signature.role <= CAUSE
            and other.signature.kind != "exception"
            and other.line.writer == hit.line.writer
            for other, _ in live
        )
        is_aside = hit.signature.kind == "port_taken" and _ONLY_WARNS.search(hit.line.text)
        return ECHO if is_aside else role, explained, role == ECHO and not traceback, hit.offset

    if not live:
        return _nan(found) or _cause("unknown")
    hit, traceback = min(live, key=merit)
    if hit.signature.role > CAUSE and (better := _nan(found) or _wrong_interface(found, Known())):
        return better
    evidence = hit.line.text.strip()[:600] + (f" (at {traceback.place})" if traceback and traceback.place else "")
    if hit.signature.role == ECHO:
        return _cause("unknown", evidence=evidence)
    alike = [
        each
        for each, _ in live
        if each.signature.kind == hit.signature.kind and likeness(each.line.text) == likeness(hit.line.text)
    ]
    cause = _cause(hit.signature.kind, hit.line, evidence, repeats=sum(each.repeats for each in alike))
    if hit.signature.role > CAUSE and hit.signature.kind in ("collective_timeout", "rendezvous", "efa_peer"):
        cause["is_victim"] = True
    if hit.signature.kind == "container" and re.search(r"\b(429|50\d)\b", evidence):
        cause["retry"] = "yes"
    return cause | {"nodes_alike": sorted({each.line.node for each in alike if each.line.node})}


def likeness(text: str) -> str:
    """The same for two messages that differ only in their numbers."""
    return re.sub(r"0x[\da-f]+|\d+", "", text)[:300]


def _last_words(file: IO[bytes], found: Scan, known: Known) -> str:
    file.seek(max(0, found.size - (1 << 18)))
    lines = [line for line in map(parse, file.read(1 << 18).split(b"\n")) if line.text]
    own = (
        line.text
        for line in reversed(lines)
        if (line.writer == ("rank", str(known.rank)) if known.rank is not None else line.writer != ("hpslurm",))
        and not line.text.startswith(("hpslurm: stopping", "srun: error", "srun: Term", "slurmstepd"))
    )
    return next(own, "").strip()[:600]


def _nan(found: Scan) -> Json | None:
    """A loss that stays so. Mixed precision skips such a step now and then."""
    since = max(found.restarted_at, *found.progress, -1)
    lines = [line for offset, line in found.nans if offset > since]
    return _cause("nan_loss", lines[0], repeats=len(lines)) if len(lines) >= 2 else None


def _spans_nodes(found: Scan, known: Known) -> bool:
    if known.nodes:
        return known.nodes > 1
    texts = " ".join(line.text for line in found.network.values())
    if len({line.node for line in found.network.values()} - {None}) > 1 or re.search(r"via NET/|nNodes (?!1\b)", texts):
        return True
    return not found.worlds or max(size for *_, size in found.worlds) > 8


def _wrong_interface(found: Scan, known: Known) -> Json | None:
    line = next((line for line in found.network.values() if _BAD_INTERFACE.search(line.text)), None)
    summary = "NCCL chose a network interface that reaches no other node"
    return _cause("interface", line, summary=summary) if line and _spans_nodes(found, known) else None


def _bad_network(found: Scan, known: Known) -> Json | None:
    lines = list(found.network.values())
    has_chosen = any("using network" in line.text.lower() for line in lines)
    proof = [line for line in lines if _TCP.search(line.text)]
    proof = proof or [
        line for line in lines if not has_chosen and (_NO_DEVICE.search(line.text) or _NO_PLUGIN.search(line.text))
    ]
    if not proof or known.has_efa is False or not _spans_nodes(found, known):
        return None
    kind = "no_efa_device" if any(_NO_DEVICE.search(line.text) for line in lines) else "tcp_fallback"
    return _cause(kind, proof[0])


def _wrong_world(found: Scan, known: Known) -> Json | None:
    largest = max((size for *_, size in found.worlds), default=0)
    hosts = {host for host, *_ in found.worlds}
    leaders = {host for host, is_first, size in found.worlds if is_first and size == largest}
    if known.ranks and 0 < largest < known.ranks:
        return _cause("wrong_world", evidence=f"the largest nranks is {largest}, and the job has {known.ranks} ranks")
    if not known.ranks and len(hosts) > 1 and leaders == hosts:
        return _cause(
            "wrong_world", evidence=f"each of {len(hosts)} nodes has a rank 0 of its own, with nranks {largest}"
        )
    return None
