"""A rule is a function that yields what is wrong."""

from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

from ..survey import Survey

Problem = tuple[Literal["error", "warning"], str, str, str]  # the level, the file's key, the message, the fix
Problems = Iterator[Problem]


class Rule(NamedTuple):
    name: str
    ok_message: str
    problems: Callable[[Survey], Problems]


def rule(ok_message: str) -> Callable[[Callable[[Survey], Problems]], Rule]:
    return lambda function: Rule(function.__name__.replace("_", "-"), ok_message, function)
