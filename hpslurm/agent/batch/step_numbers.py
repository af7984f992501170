"""Read how far a training has come from the names of its checkpoints, and from the lines of its log."""

import re
from collections import defaultdict
from typing import NamedTuple

from ..core.checkpoints import SavedFile


class Position(NamedTuple):
    """A part that the program does not show is 0."""

    epoch: int
    step: int

    def __str__(self) -> str:
        parts = [f"epoch {self.epoch}"] if self.epoch else []
        return ", ".join([*parts, f"step {self.step}"] if self.step or not parts else parts)


class Checkpoint(NamedTuple):
    series: str  # its path as far as the number
    position: Position
    files: list[SavedFile]


# Neither a decimal, nor a shard such as 1-of-8, nor a size such as 7b.
_NUMBER = r"(\d{1,12})(?![\da-z]|\.\d|[-_]of[-_])"
_EPOCH = re.compile(rf"(?<![a-z])(?:epoch|ep)[-_=]?{_NUMBER}")
_STEP = re.compile(rf"(?<![a-z])(?:step|iter|iteration|update|ba)[-_=]?{_NUMBER}")
_CHECKPOINT = re.compile(rf"(?<![a-z])(?:checkpoint|ckpt|chkpt|snapshot)[-_=]?{_NUMBER}")
_MAYBE_A_STEP = re.compile(rf"(?:^|/)(?:(?:model|state|weights|save)[-_=]?)?{_NUMBER}(?=$|[./])")
_OF_ONE_START = re.compile(r"version_\d+|\d{4}[-_:.t\d]*")  # a folder that is named anew at each start
_MOST_SLOTS = 10

_IN_A_LINE = re.compile(
    rb"(?<![a-z])(?<!eval.)(?<!test.)(?<!val.)(?<!warmup.)(?<!skip.)(?:(epoch)|step|iter(?:ation)?)"
    rb"['\"]?[ :=#\[(]{1,12}(\d{1,3}(?:,\d{3})+(?!\d)|\d{1,12})(?![a-z\d])"
)
_LABEL = re.compile(rb"\[\S+( rank \d+)?\] ")
_SHAPE_WORDS = 8


def _number(found: re.Match[str] | None) -> int:
    return int(found[1]) if found else 0


def numbered_checkpoints(files: list[SavedFile], folder: str, ranks: int) -> list[Checkpoint]:
    found: dict[tuple[str, Position], Checkpoint] = {}
    positions: defaultdict[str, set[int]] = defaultdict(set)
    has_unit, has_name = set(), set()  # the series that say "step" or "epoch", and those that say "checkpoint"
    for file in files:
        name = file.path[len(folder) :].lstrip("/").lower()
        epoch, step, named = _EPOCH.search(name), _STEP.search(name), _CHECKPOINT.search(name)
        counter = step or named or (None if epoch else _MAYBE_A_STEP.search(name))
        if not (epoch or counter):
            continue
        start = name[: min(each.start(1) for each in (epoch, counter) if each)]
        series, position = _OF_ONE_START.sub("#", start), Position(_number(epoch), _number(counter))
        found.setdefault((start, position), Checkpoint(series, position, [])).files.append(file)
        positions[series].add(position.step)
        if epoch or step:
            has_unit.add(series)
        elif named:
            has_name.add(series)

    def counts_steps(series: str, numbers: set[int]) -> bool:
        """Small numbers may as well be those of ranks, or of slots that are written in turn. One may be a seed."""
        is_large = max(numbers) >= (max(ranks, _MOST_SLOTS) if 0 in numbers else 3)
        return series in has_unit or (is_large and (series in has_name or len(numbers) > 1))

    trusted = {series for series, numbers in positions.items() if counts_steps(series, numbers)}
    return [checkpoint for checkpoint in found.values() if checkpoint.series in trusted]


def logged_positions(lines: bytes) -> list[tuple[str, Position]]:
    """For each line that shows a step or an epoch, its series and that position.

    Lines of one series come from one rank, and have the same words before the number.
    """
    lower, found = lines.lower(), []
    if b"step" not in lower and b"epoch" not in lower and b"iter" not in lower:
        return []
    for line in lower.split(b"\n"):
        label = _LABEL.match(line)
        if not label or line.startswith((b"[hpslurm]", b"[slurm]")):
            continue
        text = line[label.end() : label.end() + 1000]
        if numbers := list(_IN_A_LINE.finditer(text)):
            by_kind = {bool(each[1]): int(each[2].replace(b",", b"")) for each in reversed(numbers)}
            words = re.findall(rb"[a-z]{4,}", text[: numbers[0].start(2)])[-_SHAPE_WORDS:]
            series = b" ".join([(label[1] or b"").strip(), *words]).decode()
            found.append((series, Position(by_kind.get(True, 0), by_kind.get(False, 0))))
    return found
