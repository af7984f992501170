"""One look at the nodes, the queue, the newest runs and one run's metrics, for `hpslurm watch`."""

import contextlib
import json
import math
import os
from pathlib import Path

from ..core import hyperpod, slurm
from ..core.record import Json
from ..core.replies import Curve, Overview, QueueEntry, Status
from . import probe
from .lookup import RunFinder
from .requests import GetOverview, ListRuns
from .server import Caller
from .status import describe, list_runs

_RUNS, _POINTS, _WHOLE_BYTES = 30, 400, 1 << 20
_NOT_METRICS = ("time", "step")


def _rows(file: Path) -> list[Json]:
    """Of a long file, lines at even distances, and the last."""
    rows, lines = [], []
    with contextlib.suppress(OSError), file.open("rb") as stream:
        if (size := stream.seek(0, os.SEEK_END)) <= _WHOLE_BYTES:
            stream.seek(0)
            lines = stream.readlines()
        else:
            for at in range(_POINTS):
                stream.seek(size * at // _POINTS)
                lines.append([stream.readline(1 << 16) for _ in range(2 if at else 1)][-1])
            stream.seek(size - 2048)
            lines += stream.readlines()[1:]
    for line in lines:
        with contextlib.suppress(ValueError, TypeError):
            rows.append(dict(json.loads(line)))
    return rows


def _curve(run: Status, metric: str | None) -> Curve | None:
    rows = _rows(Path(run.output_dir, "metrics.jsonl"))
    numbers = [
        {name: each for name, each in row.items() if type(each) in (int, float) and math.isfinite(each)} for row in rows
    ]
    names = list(dict.fromkeys(name for row in numbers for name in row if name not in _NOT_METRICS))
    if not names:
        return None
    name = metric or next((each for each in ("reward", "loss") if each in names), names[0])
    points = [(row.get("step", at), row[name]) for at, row in enumerate(numbers) if name in row]
    thinned = points[:: max(1, len(points) // _POINTS)]
    return Curve(run=run.run, metric=name, metrics=names, points=thinned[:-1] + points[-1:])


def overview(caller: Caller, request: GetOverview) -> Overview:
    layout = "--format=" + "\x1f".join(["%i", "%u", "%T", "%M", "%D", "%r", "%j"])
    keys = ("id", "user", "state", "time", "nodes", "reason", "name")
    queue = slurm.ask("squeue", "--noheader", "--all", "--sort=-t,i", layout)
    rows = (line.split("\x1f") for line in queue.split("\n"))
    runs = sorted(list_runs(caller, ListRuns(limit=_RUNS)), key=lambda each: not each.state.is_alive)
    if request.run:
        finder = RunFinder(caller)
        chosen = [describe(finder.for_reading(request.run), finder.queue)]
        runs = chosen + [each for each in runs if each.run != chosen[0].run]
    else:
        chosen = [each for each in runs if each.submitted_by == caller.user][:5]
    return Overview(
        nodes=probe.nodes_in(slurm.ask(*probe.SHOW_NODES), hyperpod.instances()),
        jobs=[QueueEntry(**dict(zip(keys, row, strict=True))) for row in rows if len(row) == len(keys)],
        runs=runs,
        curve=next(filter(None, (_curve(each, request.metric) for each in chosen)), None),
    )
