"""The head node is this machine."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path


class LocalChannel:
    def __init__(self, command: list[str], environment: dict[str, str]) -> None:
        pipe = subprocess.PIPE
        # In a session of its own, so that Ctrl-C cannot stop it between sbatch and the record of it.
        self._process = subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=pipe, env=environment, start_new_session=True
        )
        assert self._process.stdin and self._process.stdout
        self.stdin, self.stdout = self._process.stdin, self._process.stdout

    def close(self) -> str:
        for stream in (self.stdin, self.stdout):
            with contextlib.suppress(OSError):
                stream.close()
        assert self._process.stderr
        if self._process.stderr.closed:
            return ""
        with self._process.stderr as stderr:
            complaints = stderr.read()
        self._process.wait()
        return complaints.decode(errors="replace")


class LocalTransport:
    python = sys.executable

    def __init__(self, cache: Path, variables: dict[str, str] | None = None) -> None:
        self.cache = str(cache)
        self._variables = variables or {}

    def start(self, command: list[str]) -> LocalChannel:
        return LocalChannel(command, os.environ | self._variables)
