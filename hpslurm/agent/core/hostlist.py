"""Slurm's compact node lists, such as `gpu-[01-03,7],login`."""

import re

LIMIT = 100_000
_LONGEST_NAME = 255
_ITEM = re.compile(r"(?:[^,\[\]\s]|\[[^\[\]]*\])+")


def expand(text: str) -> list[str]:
    """Raises ValueError for a list that is malformed, or names more than LIMIT nodes."""
    if _ITEM.sub("", text).strip(", "):
        raise ValueError("its brackets do not match")
    names: list[str] = []
    for item in _ITEM.findall(text):
        names += _expand_item(item, LIMIT - len(names))
    return names


def _expand_item(item: str, most: int) -> list[str]:
    names = [""]
    for index, part in enumerate(re.split(r"[\[\]]", item)):
        endings = _numbers(part) if index % 2 else [part]
        if len(names) * len(endings) > most:
            raise ValueError(f"it names more than {LIMIT:,} nodes")
        if len(names[-1] + endings[-1]) > _LONGEST_NAME:
            raise ValueError(f"a name is longer than {_LONGEST_NAME} characters")
        names = [name + ending for name in names for ending in endings]
    return names


def _numbers(ranges: str) -> list[str]:
    numbers: list[str] = []
    for span in ranges.split(","):
        first, _, last = span.partition("-")
        last = last or first
        if not (first.isdecimal() and last.isdecimal() and 0 <= int(last) - int(first) < LIMIT - len(numbers)):
            raise ValueError(f"[{ranges}] is not a range of at most {LIMIT:,} numbers")
        if len(span) > _LONGEST_NAME:
            raise ValueError(f"a name is longer than {_LONGEST_NAME} characters")
        numbers += [str(number).zfill(len(first)) for number in range(int(first), int(last) + 1)]
    return numbers
