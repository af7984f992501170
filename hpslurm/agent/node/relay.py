"""Many TCP connections over one stream of messages, between `hpslurm forward` and a port on a job's node.

The node's end runs there as a further step, so it reaches programs that listen on localhost only.
"""

import contextlib
import os
import queue
import socket
import sys
import threading
from collections.abc import Callable

from ..core import wire
from ..core.processes import write_all
from ..core.wire import Json

_WINDOW_BYTES = 1 << 20


class _Line:
    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        self.arrived: queue.SimpleQueue[bytes] = queue.SimpleQueue()  # an empty piece is the end
        self.credit: queue.SimpleQueue[int] = queue.SimpleQueue()


class Switchboard:
    """Either end. A message names its `line`, and carries bytes, or says `open`, `end` (one way) or `reset`.

    `taken` lets the other end send that much more, so a reader that stalls holds up no other line.
    """

    def __init__(self, send: Callable[[Json, bytes], None]) -> None:
        self._send = send
        self._lines: dict[int, _Line] = {}

    def add(self, number: int, connection: socket.socket, announce: bool = False) -> None:
        connection.settimeout(None)
        line = self._lines[number] = _Line(connection)
        if announce:
            self._send({"line": number, "open": True}, b"")
        threading.Thread(target=self._serve, args=(number, line), daemon=True).start()

    def _serve(self, number: int, line: _Line) -> None:
        writer = threading.Thread(target=self._write, args=(number, line), daemon=True)
        writer.start()
        with line.connection:
            window = _WINDOW_BYTES
            with contextlib.suppress(OSError):
                while chunk := line.connection.recv(1 << 16):
                    self._send({"line": number}, chunk)
                    window -= len(chunk)
                    while window <= 0:
                        window += line.credit.get()
            with contextlib.suppress(OSError):
                self._send({"line": number, "end": True}, b"")
            writer.join()
            del self._lines[number]

    def _write(self, number: int, line: _Line) -> None:
        try:
            while piece := line.arrived.get():
                line.connection.sendall(piece)
                self._send({"line": number, "taken": len(piece)}, b"")
            line.connection.shutdown(socket.SHUT_WR)
        except OSError:
            self.deliver({"line": number, "reset": True}, b"")
            with contextlib.suppress(OSError):
                self._send({"line": number, "reset": True}, b"")

    def deliver(self, header: Json, payload: bytes) -> None:
        if not (line := self._lines.get(header["line"])):
            return
        if "taken" in header:
            line.credit.put(header["taken"])
            return
        line.arrived.put(payload)
        if "reset" in header:
            line.credit.put(sys.maxsize)
            with contextlib.suppress(OSError):
                line.connection.shutdown(socket.SHUT_RD)

    def hang_up(self) -> None:
        for number in list(self._lines):
            self.deliver({"line": number, "reset": True}, b"")


def _dial(port: int) -> socket.socket | None:
    for host in ("localhost", os.uname().nodename):
        with contextlib.suppress(OSError):
            return socket.create_connection((host, port), timeout=10)
    return None


def serve_port(port: int) -> int:
    lock = threading.Lock()

    def write(data: bytes) -> None:
        with lock:
            write_all(1, data)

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
