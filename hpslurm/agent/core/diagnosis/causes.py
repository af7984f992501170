"""What a diagnosis starts from, and what it gives."""

import re
from typing import NamedTuple

from ..wire import Json
from .log_lines import Line
from .signatures import BY_KIND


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


def cause_of(kind: str, line: Line | None = None, evidence: str | None = None, **details: object) -> Json:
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


def likeness(text: str) -> str:
    """The same for two messages that differ only in their numbers."""
    return re.sub(r"0x[\da-f]+|\d+(\.\d+)?([eE][+-]?\d+)?", "", text)[:300]
