"""A port on this machine's loopback that leads to a port on a job's node."""

import contextlib
import errno
import itertools
import socket
import threading
from collections.abc import Callable, Iterator

from ..agent.core.errors import HpslurmError, InputError
from ..agent.head.requests import Tunnel
from ..agent.node.relay import Multiplexer
from .link import Link, Outbox


class Forwarder:
    def __init__(self, link: Link, port: int, local_port: int | None) -> None:
        for number in (port, local_port or 1):
            if not 0 < number < 65536:
                raise InputError(f"{number} is not a port. Give one from 1 to 65535.")
        self._link, self._port = link, port
        # Where the node is this machine, the job needs its port for itself.
        choices = [local_port] if local_port is not None else [port, 0] if link.transport.is_remote else [0]
        self._listener = _listen(choices)
        self.local_port: int = self._listener.getsockname()[1]
        self._far_end: Multiplexer | None = None
        self._listener.settimeout(0.5)  # closing a socket does not wake a thread that waits on it
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self) -> None:
        self._listener.close()

    def _accept(self) -> None:
        for number in itertools.count():
            try:
                connection, _ = self._listener.accept()
            except TimeoutError:
                continue
            except OSError:
                return
            with contextlib.suppress(OSError):
                if far_end := self._far_end:
                    far_end.add(number, connection, announce=True)
                    continue
            connection.close()

    def serve(self, run: str, node: str | None, on_ready: Callable[[str, int], None] | None) -> Iterator[None]:
        """Until the job's step ends. Yields once, when it is ready."""
        outbox = Outbox()
        multiplexer = Multiplexer(outbox.send)
        is_refused = False
        try:
            with contextlib.closing(self._link.stream(Tunnel(run=run, node=node, port=self._port), outbox)) as stream:
                for header, payload in stream:
                    if header.node:
                        self._far_end = multiplexer
                        yield
                        if on_ready:
                            on_ready(header.node, self.local_port)
                        continue
                    if header.refused and not is_refused:
                        self._link.note(f"Nothing listens on port {self._port} of the node yet.")
                    is_refused = header.refused or (is_refused and not payload)
                    multiplexer.deliver(header, payload)
        finally:
            self._far_end = None
            multiplexer.hang_up()


def _listen(ports: list[int]) -> socket.socket:
    for port in ports:
        try:
            return socket.create_server(("127.0.0.1", port))
        except OSError as error:
            if error.errno not in (errno.EADDRINUSE, errno.EACCES):
                raise
    raise HpslurmError(f"Port {ports[0]} of this machine is taken or not allowed. Give another --local-port.")
