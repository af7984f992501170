"""The bytes under a paramiko connection: a socket, a ProxyCommand, or a channel of a jump host."""

import contextlib
import os
import signal
import socket
import subprocess
import time

import paramiko

from .process import Drain


class Line:
    """Like a socket, but it skips what a proxy prints before the banner, and notices a far end gone silent."""

    def __init__(self, connection: socket.socket | paramiko.Channel, proxy: subprocess.Popen[bytes] | None = None):
        self._connection, self._proxy = connection, proxy
        self._complaints = Drain.of_pipe(proxy.stderr) if proxy else None
        self._held, self._heard = b"", time.monotonic()
        self._closed = False  # paramiko reads this
        self.longest_silence = float("inf")
        self.send, self.settimeout = connection.send, connection.settimeout

    @classmethod
    def through(cls, command: str) -> "Line":
        """paramiko's own ProxyCommand uses no shell, drops the errors and never ends the process."""
        ours, theirs = socket.socketpair()
        with theirs:
            shell = ["/bin/sh", "-c", f'trap "" INT; exec {command}']
            return cls(
                ours, subprocess.Popen(shell, stdin=theirs.fileno(), stdout=theirs.fileno(), stderr=subprocess.PIPE)
            )

    def await_banner(self, seconds: float) -> None:
        """paramiko gives each line after the first only 2 s, and SSM's plugin prints two before it connects."""
        deadline = time.monotonic() + seconds
        while not self._held.startswith(b"SSH-"):
            if b"\n" in self._held:
                self._held = self._held.partition(b"\n")[2]
                continue
            self._connection.settimeout(max(0.01, deadline - time.monotonic()))
            if not (chunk := self._connection.recv(4096)):
                raise ConnectionError("the connection was closed")
            self._held += chunk

    def recv(self, size: int) -> bytes:
        if self._held:
            chunk, self._held = self._held[:size], self._held[size:]
            return chunk
        try:
            chunk = self._connection.recv(size)
        except TimeoutError:
            if time.monotonic() - self._heard > self.longest_silence:
                return b""
            raise
        self._heard = time.monotonic()
        return chunk

    def close(self) -> None:
        self._closed = True
        with contextlib.suppress(OSError, EOFError):
            self._connection.close()

    def finish(self) -> str:
        """Close it, and return what its proxy complained of. That gets time to end its SSM session."""
        self.close()
        if not self._proxy or not self._complaints:
            return ""
        for number, seconds in ((None, 0.2), (signal.SIGHUP, 15), (signal.SIGKILL, None)):
            if number and self._proxy.poll() is None:
                os.kill(self._proxy.pid, number)
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._proxy.wait(seconds)
        return self._complaints.text()
