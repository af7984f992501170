"""Small things about processes and their descriptors."""

import atexit
import contextlib
import gc
import os
import signal
from collections.abc import Iterator

from .debug import ignoring


def collect_garbage_rarely() -> None:
    """A short command's objects mostly come from imports, and looking through them takes a seventh of its time."""
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)


def shell_status(returncode: int) -> int:
    """As a shell gives it: 128 and the signal for a process that was killed."""
    return returncode if returncode >= 0 else 128 - returncode


def continue_if_stopped(child: int) -> None:
    with contextlib.suppress(ChildProcessError):
        if os.waitid(os.P_PID, child, os.WSTOPPED | os.WNOHANG):
            os.kill(child, signal.SIGCONT)


def write_all(descriptor: int, data: bytes) -> None:
    while data:
        data = data[os.write(descriptor, data) :]


def marked(mark: str) -> Iterator[int]:
    """The processes that have NAME=value in their environment."""
    for name in filter(str.isdecimal, os.listdir("/proc")):
        with contextlib.suppress(OSError), open(f"/proc/{name}/environ", "rb") as file:
            if f"\0{mark}\0".encode() in b"\0" + file.read():
                yield int(name)


def signal_marked(mark: str, number: int, but_group: int | None = None) -> None:
    """Reaches processes that have left their group, as torchrun's ranks do. It passes over the caller."""
    for process in set(marked(mark)) - {os.getpid()}:
        with ignoring(f"signal process {process}", OSError), contextlib.suppress(ProcessLookupError):
            if os.getpgid(process) != but_group:
                os.kill(process, number)
