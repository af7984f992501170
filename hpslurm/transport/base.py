"""What every transport offers."""

from typing import IO, Protocol


class Channel(Protocol):
    """A running command."""

    @property
    def stdin(self) -> IO[bytes]: ...

    @property
    def stdout(self) -> IO[bytes]: ...

    def close(self) -> str:
        """Let go of the command, and return what it wrote to its standard error."""


class Transport(Protocol):
    @property
    def python(self) -> str:
        """A Python 3.10 or newer on the head node."""

    @property
    def cache(self) -> str:
        """Where the agent is installed on the head node. It may start with ~."""

    def start(self, command: list[str]) -> Channel: ...
