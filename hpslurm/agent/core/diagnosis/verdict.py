"""From a log, and what is known of its job, to a verdict and the cause that ranks highest."""

import os
import re
import signal
from typing import IO

from ..records import Cause
from ..states import State, Stop
from .causes import Diagnosis, Known, cause_of, likeness
from .clues import Clue, live_clues
from .degradation import bad_network, nan_loss, wrong_interface, wrong_world
from .log_lines import parse
from .scan import Scan, scan
from .signatures import BY_KIND, CAUSE, ECHO, OUTSIDE, SYMPTOM
from .tracebacks import odd_rank_out

_KIND_OF_STOP = {Stop.TIME_LIMIT: "time_limit", Stop.PREEMPTED: "preempted", Stop.NODE_FAILURE: "node_failure"}
_KIND_OF_SIGNAL: dict[int, str] = {
    signal.SIGKILL: "killed",
    signal.SIGSEGV: "crash",
    signal.SIGILL: "crash",
    signal.SIGBUS: "crash",
}
_ONLY_WARNS = re.compile(r"\bwarn(ing)?\b|^\[?W\d{3,4} ", re.I)
_VICTIMS_KINDS = ("collective_timeout", "rendezvous", "efa_peer")
# torchrun's summary has these on lines of their own, just before the exit code.
_SUMMARY = re.compile(rb"host +: (\S+)\s+(?:\S+ +)*?rank +: (\d+) \(local_rank[^\n]*\n[^\n]*exitcode +: -(?:9|11) ")


def diagnose(file: IO[bytes], known: Known, most_bytes: float = float("inf")) -> Diagnosis:
    """Reads from the file's present position."""
    found = scan(file, most_bytes)
    if known.state in (State.FAILED, State.INTERRUPTED):
        return Diagnosis(verdict="failed", cause=_why_it_failed(file, found, known))
    if known.state in (None, State.UNKNOWN):
        clues = live_clues(file, found, known)
        if any(not _ONLY_WARNS.search(clue.hit.line.text) for clue in clues):
            cause = _placed(_best(clues, found, known), file, found)
            return Diagnosis(verdict="unknown" if cause.kind == "unknown" else "failed", cause=cause)
    if degradation := nan_loss(found) or bad_network(found, known) or wrong_world(found, known):
        is_failure = degradation.kind == "nan_loss" and known.state is None
        return Diagnosis(verdict="failed" if is_failure else "degraded", cause=degradation)
    has_worked = known.state == State.SUCCEEDED or (known.state != State.UNKNOWN and (found.progress or found.worlds))
    return Diagnosis(verdict="healthy" if has_worked else "unknown", cause=None)


def cause_of_failure(log: IO[bytes], known: Known) -> Cause:
    """Only the end of the log is read, as a restart must not wait for gigabytes."""
    log.seek(max(0, log.seek(0, os.SEEK_END) - (8 << 20)))
    return _why_it_failed(log, scan(log), known)


def _why_it_failed(file: IO[bytes], found: Scan, known: Known) -> Cause:
    if known.stop == Stop.HANG:
        stray = odd_rank_out(file, found.stacks)
        return cause_of("hang", *stray) if stray else cause_of("hang")
    if known.stop and known.stop in _KIND_OF_STOP:
        return cause_of(_KIND_OF_STOP[known.stop])
    clues = live_clues(file, found, known)
    if kind := _KIND_OF_SIGNAL.get((known.exit_code or 0) - 128):
        # What the others raised when it died, and whatever it had survived, are beside the point.
        clues = [clue for clue in clues if clue.hit.signature.role == OUTSIDE or clue.kind == "shared_memory"]
        cause = _best(clues, found, known) if clues else cause_of(kind, evidence=f"exit status {known.exit_code}")
    else:
        beside_the_point = ["killed", "cancelled"]
        if known.exit_code not in (None, 1, 2, 126, 127):
            beside_the_point.append("missing_command")
        cause = _best([clue for clue in clues if clue.kind not in beside_the_point], found, known)
        # A process that left without a word, and did not merely follow another, is a better lead than its peers' words.
        is_peers = cause.rank not in (None, known.rank) and known.exit_code not in (1, 128 + signal.SIGABRT)
        if cause.kind == "unknown" or (is_peers and BY_KIND[cause.kind].role > CAUSE):
            kind = "missing_command" if known.exit_code in (126, 127) else "unknown"
            last_words = _last_words(file, found, known) if known.exit_code else ""
            cause = cause_of(kind, evidence=last_words or cause.evidence)
    if cause.rank is None:
        return cause.replace(rank=known.rank, node=cause.node or known.node)
    return cause


def _is_doubtful(clue: Clue, known: Known) -> bool:
    """A warning, or the word of a rank that did not fail. Neither is reason enough to give a run up."""
    line = clue.hit.line
    is_warning = _ONLY_WARNS.search(line.text) and "NCCL WARN" not in line.text and not clue.traceback
    return bool(is_warning or (known.failed_ranks and line.rank not in (None, *known.failed_ranks)))


def _best(clues: list[Clue], found: Scan, known: Known) -> Cause:
    causes = [clue for clue in clues if clue.hit.signature.role == CAUSE and not _is_doubtful(clue, known)]

    def rank_of(clue: Clue) -> tuple[object, ...]:
        hit, role = clue.hit, clue.hit.signature.role
        if clue.kind == "time_limit" and any(cause.hit.offset < hit.offset for cause in causes):
            role = SYMPTOM  # the others waited for a dead rank until then
        if role == CAUSE and not clue.traceback and _is_doubtful(clue, known):
            role = SYMPTOM
        is_explained = clue.kind == "exception" and any(
            cause.kind != "exception" and cause.hit.line.writer == hit.line.writer for cause in causes
        )
        is_weak = _is_doubtful(clue, known) or (role == ECHO and not clue.traceback)
        return role, is_weak, is_explained, not hit.line.node and role == OUTSIDE, hit.offset

    if not clues:
        return nan_loss(found) or cause_of("unknown")
    best = min(clues, key=rank_of)
    line, role = best.hit.line, best.hit.signature.role
    if role > CAUSE and (better := nan_loss(found) or wrong_interface(found, known)):
        return better
    place = best.traceback and best.traceback.place
    evidence = line.text.strip()[:600] + (f" (at {place})" if place else "")
    if role == ECHO:
        return cause_of("unknown", evidence=evidence)
    alike = [
        clue.hit for clue in clues if clue.kind == best.kind and likeness(clue.hit.line.text) == likeness(line.text)
    ]
    cause = cause_of(best.kind, line, evidence, repeats=sum(hit.repeats for hit in alike))
    if (role == CAUSE and _is_doubtful(best, known)) or (
        best.kind == "container" and re.search(r"\b(429|50\d)\b", evidence)
    ):
        cause.retry = "yes"
    cause.is_victim = best.kind in _VICTIMS_KINDS
    cause.nodes_alike = sorted({hit.line.node for hit in alike if hit.line.node})
    return cause


def _end_of(file: IO[bytes], found: Scan) -> bytes:
    file.seek(max(0, found.size - (1 << 18)))
    return file.read(1 << 18)


def _placed(cause: Cause, file: IO[bytes], found: Scan) -> Cause:
    """A process that dies of a signal signs nothing."""
    if cause.kind in ("killed", "crash") and cause.rank is None and (summary := _SUMMARY.search(_end_of(file, found))):
        return cause.replace(node=summary[1].decode(errors="replace"), rank=int(summary[2]))
    return cause


def _last_words(file: IO[bytes], found: Scan, known: Known) -> str:
    lines = [line for line in map(parse, _end_of(file, found).split(b"\n")) if line.text]
    own = (
        line.text
        for line in reversed(lines)
        if (line.writer == ("rank", str(known.rank)) if known.rank is not None else line.writer != ("hpslurm",))
        and not line.text.startswith(("hpslurm: stopping", "srun: error", "srun: Term", "slurmstepd"))
    )
    return next(own, "").strip()[:600]
