"""Fill a new run's code folder. What an earlier run has is copied from there; the client sends the rest."""

import contextlib
import hashlib
import os
import shutil
import time
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

from ..core import files
from ..core.errors import HpslurmError
from ..core.store import Root, RunDir, names_in, read_json, write_json
from ..core.wire import Json
from ..main import Request
from .lookup import Candidates

_RUNS_CONSIDERED, _RUNS_SEARCHED = 100, 4
_LEFT_OVER = ".left"
_ABANDONED_AFTER_SECONDS = 2 * 86400


def receive(request: Request, draft: RunDir, record: Json, code: list[Json]) -> None:
    """Returns only once the client has said `go`, so a client that never said it knows that there is no job."""
    write_json(draft.shipped_list, {"files": code})
    destination = files.Destination(draft.code)
    missing = {index: entry for index, entry in enumerate(code) if "size" in entry}
    if any("hash" in entry for entry in code):
        for earlier in _sources(request, draft, record):
            _copy_from(earlier, missing, destination)
            if not missing:
                break
    request.send({"wanted": list(missing)})
    incoming = _Incoming(request)
    for entry in missing.values():
        if not _write(destination, entry, incoming.take(entry["size"])):
            raise HpslurmError(f"{entry['name']} changed while it was being copied. Try again.")
    for entry in code:
        if "size" not in entry:
            destination.add_without_content(entry)
    incoming.next_message()
    _tidy(request.root)


class _Incoming:
    """The wanted files as one stream of bytes, so that small ones are compressed together."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self._rest = memoryview(b"")

    def next_message(self) -> bytes:
        header, payload = next(self._request.incoming, ({"abort": "The upload was cut short. Try again."}, b""))
        if "abort" in header:
            raise HpslurmError(header["abort"])
        return payload

    def take(self, size: int) -> Iterator[memoryview]:
        while size:
            if not self._rest:
                self._rest = memoryview(self.next_message())
                self._request.send({"received": len(self._rest)})
            piece, self._rest = self._rest[:size], self._rest[size:]
            size -= len(piece)
            yield piece


def _write(destination: files.Destination, entry: Json, chunks: Iterable[bytes | memoryview]) -> bool:
    """Whether the content is what the entry promised."""
    path, digest = destination.place(entry["name"]), hashlib.sha256()
    with path.open("wb") as file:
        for chunk in chunks:
            file.write(chunk)
            if "hash" in entry:
                digest.update(chunk)
    files.stamp(path, entry)
    return digest.hexdigest().startswith(entry.get("hash", ""))


def _sources(request: Request, draft: RunDir, record: Json) -> Iterator[RunDir]:
    """Uploads that did not become runs, then the recent runs that are most like this one."""

    def unlikeness(run: RunDir) -> list[bool]:
        try:
            return [run.is_deleted, *(run.record.get(key) != record[key] for key in ("source", "name"))]
        except (OSError, HpslurmError):
            return [True]

    uploads = request.root.uploads
    yield from (RunDir(uploads / name) for name in names_in(uploads) if name != draft.id)
    yield from sorted(islice(Candidates(request).newest_first(), _RUNS_CONSIDERED), key=unlikeness)[:_RUNS_SEARCHED]


def _copy_from(earlier: RunDir, missing: dict[int, Json], destination: files.Destination) -> None:
    """Copies, not links, and checked on the way: a job may write into its own code."""
    try:
        names = {each["hash"]: each["name"] for each in read_json(earlier.shipped_list)["files"] if "hash" in each}
    except (OSError, HpslurmError):
        return
    for index, entry in list(missing.items()):
        if name := names.get(entry.get("hash")):
            path = earlier.code / name
            with contextlib.suppress(OSError, HpslurmError):
                is_whole = (files.describe(path, name) or {}).get("size") == entry["size"]
                if is_whole and _write(destination, entry, files.read_chunks(path, 0, entry["size"])):
                    del missing[index]


def set_aside(request: Request, run: RunDir) -> bool:
    """At one stroke it can no longer become a job. What came over a network is kept for the next try, if True."""
    left = request.root.uploads / (run.id + _LEFT_OVER)
    with contextlib.suppress(FileNotFoundError):
        run.path.rename(left)
        if not request.is_remote:
            shutil.rmtree(left, ignore_errors=True)
    return left.exists()


def _tidy(root: Root) -> None:
    for name in names_in(root.uploads):
        path = Path(root.uploads, name)
        with contextlib.suppress(OSError):
            if name.endswith(_LEFT_OVER) or time.time() - os.stat(path).st_mtime > _ABANDONED_AFTER_SECONDS:
                shutil.rmtree(path)
