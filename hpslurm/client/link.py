"""Put a request to the agent on the head node, installing this version of it there first if need be."""

import hashlib
import json
import os
from collections.abc import Generator, Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from .. import agent
from ..agent import wire
from ..agent.errors import ERROR_OF_STATUS, UnreachableError
from ..agent.wire import Message
from ..transport.base import Channel, Transport

_ENTRY_POINT = "import sys\n\nfrom hpslurm_agent.main import main\n\nsys.exit(main(sys.argv[1:]))\n"

# Its arguments are the agent's folder and "serve" or "install". Unpacked, the agent starts from cached bytecode.
_BOOTSTRAP = f"""\
import os, sys
folder = os.path.expanduser(sys.argv[1])
if sys.version_info < (3, 10):
    sys.exit("hpslurm needs Python 3.10 or newer on the head node, which has " + sys.version.split()[0])
if sys.argv[2] == "install":
    import json, shutil, zlib
    draft = folder + "." + os.urandom(4).hex()
    for name, text in json.loads(zlib.decompress(sys.stdin.buffer.read())).items():
        os.makedirs(os.path.dirname(os.path.join(draft, name)), exist_ok=True)
        with open(os.path.join(draft, name), "w") as file:
            file.write(text)
    try:
        os.rename(draft, folder)
    except OSError:
        shutil.rmtree(draft)
    print("\\n{wire.GREETING.decode()} installed")
elif os.path.isdir(folder):
    sys.path.insert(0, folder)
    from hpslurm_agent.main import serve
    sys.exit(serve())
else:
    print("\\n{wire.GREETING.decode()} missing")
"""


@cache
def _archive() -> tuple[str, dict[str, str]]:
    """The agent's files, and the name that their content gives them."""
    folder = Path(agent.__file__).parent
    names = sorted(name for name in os.listdir(folder) if name.endswith((".py", ".sh")))
    files = {f"hpslurm_agent/{name}": (folder / name).read_text(encoding="utf-8") for name in names}
    files["__main__.py"] = _ENTRY_POINT
    return hashlib.sha256("\0".join([*files, *files.values()]).encode()).hexdigest()[:16], files


class Link:
    def __init__(self, transport: Transport, root: str | None, user: str) -> None:
        self._transport = transport
        self._caller = {"root": root, "user": user}

    def ask(self, operation: str, upload: Iterable[bytes] = (), **arguments: object) -> Any:
        return finish(self.stream(operation, upload, **arguments))

    def stream(
        self, operation: str, upload: Iterable[bytes] = (), **arguments: object
    ) -> Generator[Message, None, Any]:
        """Sends the request at once. What it returns yields the agent's messages, and returns its result."""
        request = wire.encode({"operation": operation, "arguments": arguments, **self._caller})
        return self._replies(self._send(request), request, upload)

    def _replies(self, channel: Channel, request: bytes, upload: Iterable[bytes]) -> Generator[Message, None, Any]:
        try:
            if not _is_installed(channel):
                channel.close()
                self._install()
                channel = self._send(request)
                if not _is_installed(channel):
                    raise _lost(channel.close())
            with suppress(BrokenPipeError):  # the agent has refused, and says why below
                for chunk in upload:
                    channel.stdin.write(wire.encode({}, chunk))
                channel.stdin.flush()
            for header, payload in wire.decode(channel.stdout):
                if "error" in header:
                    raise ERROR_OF_STATUS[header["status"]](header["error"])
                if "result" in header:
                    return header["result"]
                yield header, payload
        finally:
            complaints = channel.close()
        raise _lost(complaints)

    def _start(self, mode: str) -> Channel:
        folder = f"{self._transport.cache}/{_archive()[0]}"
        return self._transport.start([self._transport.python, "-I", "-S", "-X", "utf8", "-c", _BOOTSTRAP, folder, mode])

    def _send(self, request: bytes) -> Channel:
        """The request goes out before the greeting comes in, so that it all takes one round trip."""
        channel = self._start("serve")
        with suppress(BrokenPipeError):
            channel.stdin.write(request)
            channel.stdin.flush()
        return channel

    def _install(self) -> None:
        import zlib

        channel = self._start("install")
        with suppress(BrokenPipeError):
            channel.stdin.write(zlib.compress(json.dumps(_archive()[1]).encode()))
            channel.stdin.close()
        _is_installed(channel)
        channel.close()


def _is_installed(channel: Channel) -> bool:
    greeting = next((line for line in channel.stdout if line.startswith(wire.GREETING)), None)
    if greeting is None:
        raise _lost(channel.close())
    return not greeting.endswith(b"missing\n")


def finish(stream: Generator[Message, None, Any]) -> Any:
    """The result of a stream whose messages do not matter."""
    while True:
        try:
            next(stream)
        except StopIteration as end:
            return end.value


def _lost(complaints: str) -> UnreachableError:
    ending = "\n".join(complaints.strip().splitlines()[-12:])
    return UnreachableError(
        "hpslurm's agent on the head node ended without an answer." + (f"\n{ending}" if ending else "")
    )
