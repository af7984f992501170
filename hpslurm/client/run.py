"""One run: ask about it, read its log, wait for it, stop it, fetch its results."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from typing import IO

import msgspec

from ..agent.errors import InputError
from ..agent.wire import Json
from .link import Link
from .values import Deleted, Executed, LogLine, Pulled, Status

_LOG_LINE = re.compile(r"\[([^ \]]+)(?: rank (\d+))?\] (.*)", re.DOTALL)


class Run:
    """Get one from `Cluster.submit`, `Cluster.run` or `Cluster.runs`. `last_status` is the newest that was seen."""

    def __init__(self, link: Link, status: Json) -> None:
        self._link = link
        self.id = self._seen(status).run

    def __repr__(self) -> str:
        return f"<Run {self.id}>"

    def _seen(self, status: Json) -> Status:
        self.last_status = msgspec.convert(status, Status)
        return self.last_status

    def status(self) -> Status:
        return self._seen(self._link.ask("status", run=self.id))

    def wait(self, timeout: float | None = None, *, on_change: Callable[[Status], None] | None = None) -> Status:
        """Return when the run has ended, however it ended. Raises TimeoutError after `timeout` seconds."""
        for _ in self._watch(None, timeout, on_change):
            pass
        if self.last_status.is_alive:
            raise TimeoutError(f"Run {self.id} is still {self.last_status.state} after {timeout:g} s.")
        return self.last_status

    def logs(
        self,
        *,
        follow: bool = False,
        tail: int | None = None,
        rank: int | None = None,
        node: str | None = None,
        attempt: int | None = None,
        on_change: Callable[[Status], None] | None = None,
    ) -> Iterator[LogLine]:
        """The lines of all attempts, in order. With `follow`, until the run ends."""
        if tail is not None and tail < 0:
            raise InputError(f"tail is {tail}. Give the number of lines to show, 0 or more.")
        logs: Json = {"tail": tail, "rank": rank, "node": node, "attempt": attempt, "offsets": {}}
        blocks = (
            self._watch(logs, None, on_change) if follow else self._link.stream("read_logs", run=self.id, logs=logs)
        )
        for header, lines in blocks:
            for line in lines.decode(errors="replace").split("\n")[:-1]:
                if header["attempt"] and (parts := _LOG_LINE.fullmatch(line)):
                    yield LogLine(header["attempt"], parts[1], int(parts[2]) if parts[2] else None, parts[3])
                else:
                    yield LogLine(header["attempt"], "slurm", None, line)

    def _watch(
        self, logs: Json | None, timeout: float | None, on_change: Callable[[Status], None] | None
    ) -> Iterator[tuple[Json, bytes]]:
        with closing(self._link.stream("watch", run=self.id, logs=logs, timeout=timeout)) as messages:
            for header, payload in messages:
                if "status" not in header:
                    yield header, payload
                    continue
                status = self._seen(header["status"])
                if on_change:
                    on_change(status)

    def exec(
        self,
        command: Sequence[str],
        *,
        node: str | None = None,
        all_nodes: bool = False,
        stdout: IO[bytes] | None = None,
        stderr: IO[bytes] | None = None,
    ) -> Executed:
        """Run a command on the run's first node, another, or all. Output is collected unless given a file to go to."""
        if isinstance(command, str) or not command or command[0].startswith("-"):
            raise InputError("exec needs a program and its arguments, such as: nvidia-smi -L")
        if node and all_nodes:
            raise InputError("exec takes one node or all nodes. Give only one of the two.")
        collected = {"stdout": bytearray(), "stderr": bytearray()}
        messages = self._link.stream("execute", run=self.id, command=list(command), node=node, all_nodes=all_nodes)
        with closing(messages):
            while True:
                try:
                    header, payload = next(messages)
                except StopIteration as end:
                    return Executed(end.value, *(text.decode(errors="replace") for text in collected.values()))
                if file := stdout if header["stream"] == "stdout" else stderr:
                    file.write(payload)
                    file.flush()
                else:
                    collected[header["stream"]] += payload

    def cancel(self, *, wait: bool = True) -> Status:
        """The program gets SIGTERM, and Slurm's KillWait to save. A run that has ended stays as it is."""
        status = self._seen(self._link.ask("cancel", run=self.id))
        return self.wait() if wait and status.is_alive else status

    def pull(
        self, to: str | os.PathLike[str] | None = None, *, paths: Sequence[str] = (), checkpoints: bool = False
    ) -> Pulled:
        """Copy outputs, logs and what the program wrote beside its code into `to` (default: ./RUN), or only `paths`."""
        from .pull import pull

        return pull(self._link, self.id, self.id if to is None else to, list(paths), checkpoints)

    def delete(self, *, checkpoints: bool = False) -> Deleted:
        """Remove an ended run's files. Its checkpoints stay unless `checkpoints` is set."""
        return Deleted(self.id, self._link.ask("delete", run=self.id, checkpoints=checkpoints)["kept"])
