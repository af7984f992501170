"""Join this process's standard streams to a paramiko session, as ssh does for a login."""

import contextlib
import os
import shutil
import signal
import sys
import termios
import threading
import tty
from collections.abc import Callable, Iterator
from typing import IO

import paramiko

from .base import ConnectionLostError


def request(session: paramiko.Channel) -> None:
    session.get_pty(os.environ.get("TERM", "xterm"), *shutil.get_terminal_size())


def attach(session: paramiko.Channel, has_terminal: bool) -> int:
    errors = threading.Thread(target=_show, args=(session.recv_stderr, sys.stderr.buffer), daemon=True)
    with contextlib.closing(session), _raw(session) if has_terminal else contextlib.nullcontext():
        threading.Thread(target=_type, args=(session,), daemon=True).start()
        errors.start()
        _show(session.recv, sys.stdout.buffer)
        errors.join()
        status = session.recv_exit_status()
    if status < 0:
        raise ConnectionLostError("The connection was lost, or the shell was killed.")
    return status


@contextlib.contextmanager
def _raw(session: paramiko.Channel) -> Iterator[None]:
    def resize() -> None:
        session.resize_pty(*os.get_terminal_size(0))

    modes = termios.tcgetattr(0)
    # In a thread, as the signal may come while this one holds the session's lock.
    handler = signal.signal(signal.SIGWINCH, lambda *_: threading.Thread(target=resize, daemon=True).start())
    tty.setraw(0, termios.TCSADRAIN)
    try:
        yield
    finally:
        termios.tcsetattr(0, termios.TCSADRAIN, modes)
        signal.signal(signal.SIGWINCH, handler)


def _show(receive: Callable[[int], bytes], stream: IO[bytes]) -> None:
    while chunk := receive(1 << 16):
        stream.write(chunk)
        stream.flush()


def _type(session: paramiko.Channel) -> None:
    with contextlib.suppress(OSError, EOFError):
        while chunk := os.read(0, 1 << 16):
            session.sendall(chunk)
        session.shutdown_write()
