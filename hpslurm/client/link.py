"""Put a request to the agent on the head node, installing this version of it there first if need be."""

import json
import os
import threading
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, suppress
from functools import partial
from typing import Any, TypeVar

import msgspec

from ..agent.core import wire
from ..agent.core.errors import ERROR_OF_STATUS, InputError, UnreachableError
from ..agent.core.wire import Json, Message
from ..render.facts import Facts
from ..transport.base import Channel, ConnectionLostError, NoConnectionError, Prompts, Transport
from . import bootstrap

T = TypeVar("T")

_HARMLESS_TO_REPEAT = (
    "probe",
    "status",
    "list_runs",
    "overview",
    "list_results",
    "rehearse",
    "cancel",
    "plan_shell",
    "stored_job",
    "explain",
)
# sshd takes no input until the command has started, so these short requests, which hold no secret, go with it.
_SENT_WITH_THE_COMMAND = ("probe", "status", "list_runs")
_SMALLEST_PIPE_BYTES = 4096


class Outbox:
    """Messages to the agent after the request. Any thread may send, once the agent has sent something."""

    def __init__(self) -> None:
        self._channel: Channel | None = None
        self._packs = False
        self._lock = threading.Lock()

    def open(self, channel: Channel, packs: bool) -> None:
        self._channel, self._packs = channel, packs

    def send(self, header: Json, payload: bytes = b"") -> None:
        """Raises OSError once the agent no longer listens."""
        assert self._channel
        data = wire.encode(header, payload, self._packs)
        with self._lock:
            self._channel.write(data)


class Link:
    def __init__(self, transport: Transport, root: str | None, user: str, prompts: Prompts) -> None:
        self.transport = transport
        self.note = prompts.note
        self._caller = {"root": root, "user": user, "remote": transport.is_remote}

    def ask(self, operation: str, **arguments: object) -> Any:
        return self.begin(operation, **arguments)()

    def facts(self) -> Facts:
        return msgspec.convert(self.ask("probe"), Facts)

    def ask_aloud(self, operation: str, **arguments: object) -> Any:
        """For what takes long, and says how far it has come."""
        return relay(self.stream(operation, **arguments), lambda header, _: self.note(header["note"]))

    def begin(self, operation: str, **arguments: object) -> Callable[[], Any]:
        """Sends the request at once. What it returns waits for the result."""
        stream = self.stream(operation, **arguments)

        def result() -> Any:
            try:
                return _finish(stream)
            except ConnectionLostError:
                # A kept connection may have died while the laptop slept.
                if operation not in _HARMLESS_TO_REPEAT:
                    raise
                return _finish(self.stream(operation, **arguments))

        return result

    def stream(
        self, operation: str, outbox: Outbox | None = None, /, **arguments: object
    ) -> Generator[Message, None, Any]:
        """Sends the request at once. What it returns yields the agent's messages, and returns its result."""
        header = {"operation": operation, "arguments": arguments, **self._caller}
        request = wire.encode(header, pack=self.transport.is_remote)
        if operation in _SENT_WITH_THE_COMMAND and len(request) < _SMALLEST_PIPE_BYTES:
            send = partial(self._send, b"", "serve", bootstrap.as_word(request))
        else:
            send = partial(self._send, request, "serve")
        return self._replies(send(), send, outbox)

    def shell(self, command: Sequence[str], **place: object) -> int:
        if isinstance(command, str) or (command and command[0].startswith("-")):
            raise InputError("shell takes a program and its arguments, such as: squeue --me")
        has_terminal = os.isatty(0) and os.isatty(1)
        plan = json.dumps(self.ask("plan_shell", command=list(command), has_terminal=has_terminal, **place))
        become = bootstrap.command(self.transport, "become", bootstrap.as_word(plan.encode()))
        return self.transport.attach(become, has_terminal)

    def persist(self, attempt: Callable[[], Iterator[T]], seconds: float) -> Iterator[T]:
        """Begin `attempt` again when the connection fails, until it has stayed away for `seconds`."""
        lost_at, said = None, set()
        while True:
            try:
                for item in attempt():
                    if lost_at is not None:
                        self.note("Connected again.")
                        lost_at, said = None, set()
                    yield item
                return
            except NoConnectionError as error:
                lost_at = lost_at or time.monotonic()
                away = time.monotonic() - lost_at
                if away >= seconds:
                    raise
                if str(error) not in said:
                    said.add(str(error))
                    self.note(f"{error}\nTrying again.")
                time.sleep(min(0.2 + away / 2, 20, seconds - away))

    def _replies(
        self, channel: Channel, send_again: Callable[[], Channel], outbox: Outbox | None
    ) -> Generator[Message, None, Any]:
        try:
            if not self._is_installed(channel):
                channel.close()
                self._install()
                channel = send_again()
                if not self._is_installed(channel):
                    raise self._trouble(channel)
            if outbox:
                outbox.open(channel, self.transport.is_remote)
            for header, payload in _messages(channel):
                if "error" in header:
                    raise ERROR_OF_STATUS[header["status"]](header["error"])
                if "result" in header:
                    return header["result"]
                yield header, payload
            raise self._trouble(channel)
        finally:
            channel.close()

    def _send(self, data: bytes, *arguments: str) -> Channel:
        """The request goes out before the greeting comes in, so that it all takes one round trip."""
        channel = self.transport.start(bootstrap.command(self.transport, *arguments))

        def write() -> None:
            with suppress(OSError):  # the agent has ended, and its output says why
                channel.write(data)

        if len(data) <= _SMALLEST_PIPE_BYTES:
            write()
        else:  # a start-up file may be stuck on output that nobody reads yet
            threading.Thread(target=write, daemon=True).start()
        return channel

    def _install(self) -> None:
        archive = bootstrap.packed_agent()
        with closing(self._send(archive, "install", str(len(archive)))) as channel:
            self._is_installed(channel)

    def _is_installed(self, channel: Channel) -> bool:
        if not (state := wire.await_greeting(channel.stdout)):
            raise self._trouble(channel)
        return state != "missing"

    def _trouble(self, channel: Channel) -> UnreachableError:
        status, complaints = channel.ending()
        # 128 and more: a shell reports that the agent was killed, as login nodes do to what runs long.
        if self.transport.is_remote and (status is None or status > 128):
            return ConnectionLostError("The connection to the head node was lost.")
        ending = "\n".join(line[-300:] for line in complaints.strip().splitlines()[-12:])
        if (status == 127 and self.transport.python in ending) or "needs Python 3.10" in ending:
            ending += "\nName a Python 3.10 or newer there with 'hpslurm connect NAME --python PATH'."
        return UnreachableError(f"hpslurm's agent on the head node ended without an answer.\n{ending}".strip())


def _messages(channel: Channel) -> Iterator[Message]:
    try:
        yield from wire.decode(channel.stdout)
    except ValueError:
        raise UnreachableError(
            "Something on the head node writes into hpslurm's answers. "
            "Send the output of what your shell's start-up files leave running to /dev/null."
        ) from None


def _finish(stream: Generator[Message, None, Any]) -> Any:
    return relay(stream, lambda header, payload: None)


def relay(stream: Generator[Message, None, Any], on_message: Callable[[Json, bytes], None]) -> Any:
    """Hand each message of a stream to `on_message`, and return its result."""
    with closing(stream):
        while True:
            try:
                message = next(stream)
            except StopIteration as end:
                return end.value
            on_message(*message)
