"""One line of anybody's training log: who wrote it, and what it says without its labels."""

import re
from typing import NamedTuple

_COLOUR = re.compile(r"\x1b\[[\d;?]*[a-zA-Z]")
_LABEL = re.compile(
    r"\[(?P<node>[^ \]]+) rank (?P<rank>\d+)\] "  # hpslurm's
    r"|\[rank ?(?P<torch_rank>\d+)\]:? ?"
    r"| *(?P<task>\d+): "  # srun --label
    r"|\[default(?P<local>\d+)\]:"  # torchrun --tee
    r"|\[\d+,(?P<mpi_rank>\d+)\]<std\w+>:"
    r"|\[?\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d[\d.,:+Z-]*\]? "
    r"|\[(?P<source>slurm|hpslurm|task-\d+|[\d.]+\.\d+|[a-z][\w.-]*\d)\] "
)
_HOST = re.compile(r"^([\w.-]+):\d+:\d+ \[\d+\] |^srun: error: ([\w.-]+): task|node failure on ([\w.-]+)", re.I)
_RANK = re.compile(r"\brank (\d+)\]", re.I)
LONGEST_TEXT = 2000


class Line(NamedTuple):
    writer: tuple[str, ...]  # its labels, which are the same on all lines of one process
    rank: int | None
    node: str | None
    text: str


def parse(raw: bytes) -> Line:
    text = _COLOUR.sub("", raw[: 2 * LONGEST_TEXT].decode(errors="replace")).rstrip()
    labels: dict[str, str] = {}
    while label := _LABEL.match(text):
        labels = {name: value for name, value in label.groupdict().items() if value} | labels
        text = text[label.end() :]
    rank = labels.get("rank") or labels.get("torch_rank") or labels.get("mpi_rank")
    if rank is None and (named := _RANK.search(text)):
        rank = named[1]
    node = labels.get("node") or labels.get("source")
    if node in (None, "slurm", "hpslurm"):
        host = _HOST.search(text)
        node = host and host[host.lastindex or 0].rstrip(".")
    writer = ("rank", labels["rank"]) if "rank" in labels else tuple(labels.values())
    return Line(writer, None if rank is None else int(rank), node, text[:LONGEST_TEXT])
