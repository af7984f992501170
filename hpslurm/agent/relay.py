"""Many TCP connections over one stream of messages, between `hpslurm forward` and a port on a job's node.

The node's end runs there as a further step, so it reaches programs that listen on localhost only.
"""

import contextlib
import os
import socket
import sys
import threading
from collections.abc import Callable

from . import wire
from .wire import Json


class Switchboard:
    """Either end. A message names its `line`, and carries bytes, or says `open`, `end` (one way) or `reset`."""

    def __init__(self, send: Callable[[Json, bytes], None]) -> None:
        self._send = send
        self._lines: dict[int, tuple[socket.socket, threading.Event]] = {}

    def add(self, line: int, connection: socket.socket, announce: bool = False) -> None:
        connection.settimeout(None)
        entry = self._lines[line] = connection, threading.Event()
        if announce:
            self._send({"line": line, "open": True}, b"")
        threading.Thread(target=self._carry, args=(line, *entry), daemon=True).start()

    def _carry(self, line: int, connection: socket.socket, far_end_is_done: threading.Event) -> None:
        with connection:
            with contextlib.suppress(OSError):
                while chunk := connection.recv(1 << 16):
                    self._send({"line": line}, chunk)
            with contextlib.suppress(OSError):
                self._send({"line": line, "end": True}, b"")
            far_end_is_done.wait()
            del self._lines[line]

    def deliver(self, header: Json, payload: bytes) -> None:
        if not (found := self._lines.get(header["line"])):
            return
        connection, far_end_is_done = found
        if "end" in header or "reset" in header:
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_WR if "end" in header else socket.SHUT_RDWR)
            far_end_is_done.set()
            return
        try:
            connection.sendall(payload)
        except OSError:
            self._send({"line": header["line"], "reset": True}, b"")

    def hang_up(self) -> None:
        for line in list(self._lines):
            self.deliver({"line": line, "reset": True}, b"")


def _dial(port: int) -> socket.socket | None:
    for host in ("localhost", os.uname().nodename):
        with contextlib.suppress(OSError):
            return socket.create_connection((host, port), timeout=10)
    return None


def serve_port(port: int) -> int:
    lock = threading.Lock()

    def write(data: bytes) -> None:
        with lock:
            while data:
                data = data[os.write(1, data) :]

    def send(header: Json, payload: bytes) -> None:
        write(wire.encode(header, payload))

    switchboard = Switchboard(send)
    write(wire.greeting("ready"))
    for header, payload in wire.decode(sys.stdin.buffer):
        if "open" not in header:
            switchboard.deliver(header, payload)
        elif connection := _dial(port):
            switchboard.add(header["line"], connection)
        else:
            send({"line": header["line"], "reset": True, "refused": True}, b"")
    return 0
