"""What every transport offers."""

from collections.abc import Callable
from typing import IO, NamedTuple, Protocol

from ..agent.core.errors import UnreachableError


class NoConnectionError(UnreachableError):
    """The way to the head node failed, and may work later. A refused key is a plain UnreachableError."""


class ConnectionLostError(NoConnectionError):
    """It failed after a request was sent, which may have been carried out."""


class Prompts(NamedTuple):
    """How a connection speaks to its user. With the defaults it is silent and asks nothing."""

    note: Callable[[str], None] = lambda text: None
    confirm: Callable[[str], bool] | None = None
    secret: Callable[[str], str] | None = None


class Ending(NamedTuple):
    status: int | None  # None if the command was cut off or killed
    complaints: str  # the end of its standard error


KEPT_COMPLAINT_BYTES = 1 << 16


class Channel(Protocol):
    """A running command. One thread may write while another reads."""

    @property
    def stdout(self) -> IO[bytes]: ...

    def write(self, data: bytes) -> None:
        """Raises OSError once the command no longer listens."""

    def ending(self) -> Ending:
        """Wait for a command whose output has ended."""

    def close(self) -> None:
        """Let go of the command."""


class Transport(Protocol):
    @property
    def is_remote(self) -> bool: ...

    @property
    def python(self) -> str:
        """A Python on the head node."""

    @property
    def cache(self) -> str:
        """Where the agent is installed on the head node. It may start with ~."""

    def start(self, command: list[str]) -> Channel: ...

    def attach(self, command: list[str], has_terminal: bool) -> int:
        """Run a command on this process's own standard streams, and return its status."""

    def close(self) -> None:
        """End a connection that this process holds."""
