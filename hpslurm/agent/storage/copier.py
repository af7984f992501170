"""Copy files to S3 with the AWS CLI, and remember which version of each has arrived.

`aws s3 sync` is not used: it goes by size and clock, and so misses a file that changed while it was being sent.
"""

import contextlib
import json
import os
import signal
import stat
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from ..checkpoints import is_unfinished
from ..errors import HpslurmError
from ..store import RunDir, names_in
from ..task_output import secret_hider

_BATCH_FILES, _BATCH_BYTES = 2000, 16 << 30


class Version(NamedTuple):
    key: str
    size: int
    written: int
    path: str


def destination(run: RunDir) -> str:
    return f"{run.record['storage']['sync_to'].rstrip('/')}/{run.id}/"


def versions(key: str, path: str, with_drafts: bool) -> Iterator[Version]:
    """Of a file, or of all in a folder. A link to a folder inside it is not followed: it may lead to a data set."""
    with contextlib.suppress(FileNotFoundError):
        info = os.stat(path)
        if stat.S_ISREG(info.st_mode):
            yield Version(key, info.st_size, info.st_mtime_ns, path)
        elif stat.S_ISDIR(info.st_mode):
            for entry in list(os.scandir(path)):
                is_wanted = entry.is_file() or entry.is_dir(follow_symlinks=False)
                if is_wanted and (with_drafts or not is_unfinished(entry.name)):
                    yield from versions(f"{key}/{entry.name}", entry.path, with_drafts)


def _is_current(version: Version) -> bool:
    return next(versions(version.key, version.path, True), None) == version


def _is_sendable(version: Version) -> bool:
    is_text = version.key.encode(errors="replace").decode() == version.key
    return is_text and (os.access(version.path, os.R_OK) or not os.path.exists(version.path))


class Copier:
    def __init__(self, run: RunDir, should_stop: Callable[[], bool]) -> None:
        self._run, self._should_stop, self._to = run, should_stop, destination(run)
        self._journal = run.delivery / f"copied-{os.urandom(4).hex()}.jsonl"
        self._arrived: set[tuple[object, ...]] = set()

    def recall(self) -> None:
        """What earlier jobs, and other workers, have copied."""
        for name in (name for name in names_in(self._run.delivery) if name.startswith("copied-")):
            for line in (self._run.delivery / name).read_bytes().splitlines():
                with contextlib.suppress(ValueError):  # a node that loses power may leave a torn line
                    batch = json.loads(line)
                    self._arrived.update(map(tuple, batch["files"] if batch["to"] == self._to else ()))

    def lacks(self, version: Version) -> bool:
        return version[:3] not in self._arrived

    def send(self, wanted: list[Version]) -> None:
        batch: list[Version] = []
        size = 0
        for version in filter(_is_sendable, wanted):
            batch.append(version)
            if len(batch) == _BATCH_FILES or (size := size + version.size) > _BATCH_BYTES:
                self._send_batch(batch)
                batch, size = [], 0
        self._send_batch(batch)
        if odd := next((each for each in wanted if not _is_sendable(each)), None):
            raise HpslurmError(f"{odd.path!a} cannot be read, or its name is not UTF-8")

    def _send_batch(self, batch: list[Version]) -> None:
        while batch := list(filter(_is_current, batch)):
            try:
                self._call_aws(batch)
                break
            except HpslurmError:
                if self._should_stop() or all(map(_is_current, batch)):  # else an old checkpoint went meanwhile
                    raise
        if arrived := [each[:3] for each in batch if _is_current(each)]:
            self._arrived.update(arrived)
            with contextlib.suppress(OSError), self._journal.open("a") as journal:  # a full disk is no reason to stop
                print(json.dumps({"to": self._to, "files": arrived}), file=journal)

    def _call_aws(self, batch: list[Version]) -> None:
        """A tree of links names just these files, with one call and no pattern to escape."""
        with tempfile.TemporaryDirectory(prefix="hpslurm-") as tree, tempfile.TemporaryFile() as output:
            for each in batch:
                Path(tree, each.key).parent.mkdir(parents=True, exist_ok=True)
                os.symlink(each.path, Path(tree, each.key))
            command = ["aws", "s3", "cp", "--recursive", "--follow-symlinks", "--only-show-errors", ".", self._to]
            streams = {"stdin": subprocess.DEVNULL, "stdout": output.fileno(), "stderr": subprocess.STDOUT}
            environment = os.environ | {"LC_ALL": "C.UTF-8", "PWD": tree}
            try:
                aws = subprocess.Popen(command, cwd=tree, env=environment, start_new_session=True, **streams)  # type: ignore[call-overload]
            except FileNotFoundError:
                raise HpslurmError(f"there is no aws program on {os.uname().nodename}") from None
            try:
                while aws.poll() is None:
                    if self._should_stop():
                        raise HpslurmError("the copy was stopped")
                    with contextlib.suppress(subprocess.TimeoutExpired):
                        aws.wait(0.2)
            finally:
                if aws.poll() is None:
                    os.killpg(aws.pid, signal.SIGKILL)
                    aws.wait()
            if aws.returncode:
                output.seek(0)
                said = secret_hider(self._run.record["secrets"])(output.read(4096)).decode(errors="replace").strip()
                raise HpslurmError(
                    said.partition("\n")[0][:400].rstrip(". ") or f"aws ended with status {aws.returncode}"
                )
