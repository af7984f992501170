"""Submit a run: send the files that the cluster lacks, and know the outcome even if the connection drops."""

import contextlib
import hashlib
import threading
from collections.abc import Iterator
from typing import NamedTuple

from ...agent.core import files
from ...agent.core.errors import HpslurmError, UnreachableError
from ...agent.core.wire import Json
from ...transport.base import ConnectionLostError
from ..link import Link, Outbox, relay
from ..values import OnProgress
from .snapshot import Snapshot

_HASH_DIGITS = 32  # 128 bits: the list of hashes is most of what a small change costs
_PATIENCE_SECONDS = 60


class Submission(NamedTuple):
    operation: str  # submit or resume
    run: str
    draft: str  # the folder that is uploaded into
    earlier_job: int | None


def submit(link: Link, what: Submission, code: Snapshot, on_progress: OnProgress | None, **request: object) -> Json:
    entries = [_hashed(code, entry) for entry in code.entries] if link.transport.is_remote else code.entries
    upload = _Upload(code._replace(entries=entries), on_progress)
    try:
        return dict(
            relay(link.stream(what.operation, upload.outbox, run=what.run, code=entries, **request), upload.on_message)
        )
    except ConnectionLostError:
        if upload.withdraw() or not (status := _settle(link, what)):
            raise UnreachableError(
                "The connection was lost, and no job was submitted. Try again; no file that arrived is sent twice."
            ) from None
        link.note("The connection was lost, but the job was submitted.")
        return {"status": status}
    finally:
        upload.withdraw()


def _hashed(code: Snapshot, entry: Json) -> Json:
    if "size" not in entry:
        return entry
    digest = hashlib.sha256()
    for chunk in code.content(entry):
        digest.update(chunk)
    return entry | {"hash": digest.hexdigest()[:_HASH_DIGITS]}


def _settle(link: Link, what: Submission) -> Json | None:
    try:
        (status,) = link.persist(
            lambda: iter([link.ask("settle", run=what.run, draft=what.draft, earlier_job=what.earlier_job)]),
            _PATIENCE_SECONDS,
        )
    except HpslurmError as error:
        raise UnreachableError(
            f"{error}\nThe job may have been submitted. Before you submit again, see 'hpslurm status {what.run}'."
        ) from None
    return status and dict(status)


class _Upload:
    """Sends from a thread, so that the bar can follow what has arrived and not what fills the buffers."""

    def __init__(self, code: Snapshot, on_progress: OnProgress | None) -> None:
        self.outbox = Outbox()
        self._code, self._on_progress = code, on_progress
        self._received = self._total = 0
        self._last_word: str | None = None
        self._lock = threading.Lock()

    def on_message(self, header: Json, _: bytes) -> None:
        if "wanted" in header:
            wanted = [self._code.entries[index] for index in header["wanted"]]
            self._total = sum(entry["size"] for entry in wanted)
            threading.Thread(target=self._send, args=(wanted,), daemon=True).start()
        self._received += header.get("received", 0)
        if self._on_progress:
            self._on_progress(self._received, self._total)

    def withdraw(self) -> bool:
        """Whether the agent is sure never to hear `go`."""
        return self._decide("no") == "no"

    def _decide(self, word: str) -> str:
        with self._lock:
            self._last_word = self._last_word or word
            return self._last_word

    def _send(self, wanted: list[Json]) -> None:
        with contextlib.suppress(OSError):  # the agent has gone, which the reading thread reports
            try:
                for block in self._blocks(wanted):
                    self.outbox.send({}, block)
            except HpslurmError as error:
                self.outbox.send({"abort": str(error)})
            else:
                if self._decide("go") == "go":
                    self.outbox.send({"go": True})

    def _blocks(self, wanted: list[Json]) -> Iterator[bytes]:
        block = bytearray()
        for entry in wanted:
            for chunk in self._code.content(entry):
                block += chunk
                if len(block) >= files.CHUNK_BYTES:
                    yield bytes(block)
                    block.clear()
        if block:
            yield bytes(block)
