"""Find and end the sandbox's processes, and no others."""

import contextlib
import ctypes
import os
import signal
from collections.abc import Iterator
from pathlib import Path

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36


def adopt_orphans() -> None:
    """slurmstepd leaves its parent and jobs leave theirs. This makes them children of this process instead."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def die_with_parent() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)


def _read_all(name: str) -> Iterator[tuple[int, bytes]]:
    for entry in filter(str.isdecimal, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            yield int(entry), Path("/proc", entry, name).read_bytes()


def on_node(slurm_conf: str, name: str) -> list[int]:
    marks = {os.fsencode(f"SLURM_CONF={slurm_conf}"), os.fsencode(f"SLURMD_NODENAME={name}")}
    return [pid for pid, environment in _read_all("environ") if marks <= set(environment.split(b"\0"))]


def send(pids: list[int], number: int) -> None:
    for pid in pids:
        with contextlib.suppress(OSError):
            os.kill(pid, number)


def end_descendants() -> None:
    """Each round's orphans are the next round's children."""
    with contextlib.suppress(ChildProcessError):
        while True:
            for pid, stat in _read_all("stat"):
                if int(stat.rpartition(b")")[2].split()[1]) == os.getpid():
                    send([pid], signal.SIGKILL)
            os.wait()


def end_leftovers(folder: Path) -> None:
    """After the keeper was killed: the jobs of that Slurm, and its step daemons, which work in its log folder."""
    conf = os.fsencode(f"SLURM_CONF={folder}/slurm.conf")
    for pid, environment in _read_all("environ"):
        variables = environment.split(b"\0")
        if conf in variables and any(each.startswith(b"SLURMD_NODENAME=") for each in variables):
            send([pid], signal.SIGKILL)
    for pid, name in _read_all("comm"):
        with contextlib.suppress(OSError):
            if name == b"slurmstepd\n" and Path(os.readlink(f"/proc/{pid}/cwd")).is_relative_to(folder):
                send([pid], signal.SIGKILL)
