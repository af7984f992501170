"""Small things about processes and their descriptors."""

import contextlib
import os


def shell_status(returncode: int) -> int:
    """As a shell gives it: 128 and the signal for a process that was killed."""
    return returncode if returncode >= 0 else 128 - returncode


def write_all(descriptor: int, data: bytes) -> None:
    while data:
        data = data[os.write(descriptor, data) :]


def signal_marked(mark: str, number: int, but_group: int | None = None) -> None:
    """Reaches processes that have left their group, as torchrun's ranks do. `mark` is NAME=value."""
    for name in filter(str.isdecimal, os.listdir("/proc")):
        with contextlib.suppress(OSError), open(f"/proc/{name}/environ", "rb") as file:
            if f"\0{mark}\0".encode() in b"\0" + file.read() and os.getpgid(int(name)) != but_group:
                os.kill(int(name), number)
