"""From a trial's number to its parameters. The product is never spelt out, so a large one costs nothing."""

import json
import math
from functools import cached_property
from typing import Any

from ..record import Record

Parameters = dict[str, str]
Distribution = dict[str, list[Any]]  # one kind: `choice` with its values, or another with its two ends


class RandomSamples(Record):
    count: int
    seed: int
    params: dict[str, Distribution]


class TrialsDefinition(Record):
    """sweep/trials.json. The trials are the product of a list, random samples and a grid, which varies fastest."""

    names: list[str]  # the list's columns
    rows: int
    random: RandomSamples | None
    grid: dict[str, list[str]]


class Trials:
    def __init__(self, definition: TrialsDefinition, rows: bytes = b"") -> None:
        """`rows` has a line of JSON for each entry of the list."""
        self.definition, self.rows, self._grid = definition, rows, definition.grid
        self._random = definition.random or RandomSamples(count=1, seed=0, params={})
        self.names = [*definition.names, *self._random.params, *self._grid]
        self.total = (definition.rows or 1) * self._random.count * math.prod(map(len, self._grid.values()))

    @cached_property
    def _lines(self) -> list[bytes]:
        return self.rows.splitlines()

    def __getitem__(self, number: int) -> Parameters:
        found = {}
        for name, values in reversed(self._grid.items()):
            number, place = divmod(number, len(values))
            found[name] = values[place]
        row, sample = divmod(number, self._random.count)
        for name, distribution in self._random.params.items():
            found[name] = _draw(distribution, f"{self._random.seed} {name} {sample}")
        if self.definition.rows:
            found.update(zip(self.definition.names, json.loads(self._lines[row]), strict=True))
        return {name: found[name] for name in self.names}


def _draw(distribution: Distribution, seed: str) -> str:
    """From a hash, so that every Python gives the same, and a further sample or name changes no other."""
    import hashlib  # here, as it loads OpenSSL, and every command imports this module

    share = int.from_bytes(hashlib.sha256(seed.encode()).digest()[:6], "big") / (1 << 48)
    ((kind, values),) = distribution.items()
    if kind == "choice":
        return str(values[int(share * len(values))])
    low, high = values
    if kind == "int":
        return str(low + int(share * (high - low + 1)))
    if kind == "log_uniform":
        return f"{math.exp(math.log(low) + share * (math.log(high) - math.log(low))):.6g}"
    return f"{low + share * (high - low):.6g}"
