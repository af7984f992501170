"""A sweep's results as a table, and as CSV that a spreadsheet can open safely."""

import csv
import json
import re
from collections.abc import Sequence
from typing import TextIO

from ..agent.core.sweep.metrics import flattened
from .values import Trial

_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", re.ASCII)
_OWN = ("trial", "state", "seconds")


def as_table(trials: Sequence[Trial]) -> tuple[list[str], list[list[object]]]:
    """A name that is taken gets `params.` or `metrics.` before it."""
    flat = [flattened(each.metrics) for each in trials]
    params = list(trials[0].params) if trials else []
    metrics = list(dict.fromkeys(name for each in flat for name in each))
    header = ["trial", "state", *(f"params.{name}" if name in _OWN else name for name in params)]
    header += [*(f"metrics.{name}" if name in (*_OWN, *params) else name for name in metrics), "seconds"]
    rows: list[list[object]] = [
        [each.trial, each.state, *each.params.values(), *map(own.get, metrics), each.seconds]
        for each, own in zip(trials, flat, strict=True)
    ]
    return header, rows


def _cell(value: object) -> str:
    """A spreadsheet runs what begins with = + - or @, also after spaces, and may split a cell at a ; or a tab."""
    text = "" if value is None else value if isinstance(value, str) else json.dumps(value)
    if _NUMBER.fullmatch(text):
        return text
    return re.sub(r"(^|[;\t\r\n])(?=[\s\"]*[=+\-@\uff1d\uff0b\uff0d\uff20])", r"\1'", text)


def write_csv(trials: Sequence[Trial], file: TextIO) -> None:
    header, rows = as_table(trials)
    csv.writer(file).writerows([_cell(value) for value in row] for row in [list[object](header), *rows])
