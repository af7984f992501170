"""The head node is this machine."""

import os
import sys
from collections.abc import Callable
from pathlib import Path

from .process import ProcessChannel, call


class LocalTransport:
    is_remote = False
    python = sys.executable

    def __init__(self, cache: Path, variables: Callable[[], dict[str, str]] = dict) -> None:
        self.cache = str(cache)
        self._variables = variables

    def start(self, command: list[str]) -> ProcessChannel:
        return ProcessChannel(command, os.environ | self._variables())

    def attach(self, command: list[str], has_terminal: bool) -> int:
        return call(command, os.environ | self._variables())

    def close(self) -> None:
        pass
