"""A worker's folder. Only that worker appends to its journal and its metrics, or its keeper once it has died."""

import json
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ..processes import write_all
from ..store import names_in, whole_lines
from ..wire import Json
from .folder import SweepDir

_encode = json.JSONEncoder(separators=(",", ":")).encode


class WorkerName(NamedTuple):
    """It says which start of which Slurm job the worker is, so that a claim alone is enough to ask Slurm."""

    own_id: int
    restarts: int
    mark: str

    @classmethod
    def parse(cls, text: str) -> "WorkerName":
        own_id, restarts, mark = text.split("-")
        return cls(int(own_id), int(restarts), mark)

    def __str__(self) -> str:
        return f"{self.own_id}-{self.restarts}-{self.mark}"


class Journal:
    def __init__(self, sweep: SweepDir, name: str) -> None:
        self.name, self.folder = name, sweep.workers / name
        self.folder.mkdir(exist_ok=True)
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
        self._metrics, self._journal = (os.open(self.folder / each, flags, 0o666) for each in ("metrics", "journal"))
        self._unsynced: set[int] = set()

    def _append(self, file: int, data: bytes) -> None:
        self._unsynced.add(file)
        write_all(file, data)

    def add(self, record: Json) -> None:
        self._append(self._journal, f"{_encode(record)}\n".encode())

    def add_metrics(self, trial: int, attempt: int, metrics: Json) -> None:
        self._append(self._metrics, f"{_encode({'trial': trial, 'attempt': attempt, 'metrics': metrics})}\n".encode())

    def sync(self) -> None:
        """A line outlives its worker at once, and its node only after this."""
        for file in sorted(self._unsynced):
            os.fdatasync(file)
        self._unsynced.clear()

    def close(self, why: str) -> None:
        self._append(self._journal, b"\n")  # a worker may have died within a line
        self.add({"closed": why, "closed_at": time.time()})
        self.sync()

    @property
    def is_replaced(self) -> bool:
        return "replaced" in names_in(self.folder)  # a listing makes NFS look again


def mark_replaced(sweep: SweepDir, name: str) -> None:
    """A node that Slurm has lost may live on. This tells its worker to give way."""
    (sweep.workers / name / "replaced").touch()


def read_from(path: Path, offset: int) -> Iterator[tuple[int, list[Json]]]:
    """Records, a block at a time, with the offset at which to go on."""
    for lines in whole_lines(path, offset):
        offset += len(lines)
        yield offset, _records([line for line in lines.split(b"\n") if line])


def _records(lines: list[bytes]) -> list[Json]:
    try:
        return list(json.loads(b"[%s]" % b",".join(lines)))
    except ValueError:  # a node that loses power may leave a torn line
        half = len(lines) // 2
        return _records(lines[:half]) + _records(lines[half:]) if half else []
