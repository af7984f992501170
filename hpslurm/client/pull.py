"""Copy a run's files to this machine, skipping those that are here and continuing one that was cut short."""

import itertools
import os
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from ..agent import files
from ..agent.errors import HpslurmError
from ..agent.wire import Json
from .link import Link
from .values import OnProgress, Pulled

_PATIENCE_SECONDS = 300  # with a connection that has dropped


def pull(
    link: Link,
    run: str,
    to: str | os.PathLike[str],
    paths: list[str],
    checkpoints: bool,
    on_progress: OnProgress | None,
) -> Pulled:
    listing = link.ask("list_results", run=run, paths=paths, checkpoints=checkpoints)
    folder = Path(to).expanduser()
    try:
        if not folder.is_dir():
            folder.mkdir(parents=True)
            (folder / ".hpslurmignore").write_text("*\n")  # results must not travel back with the next submit
        destination = files.Destination(folder)
        wanted = _lacking(listing["entries"], destination)
        replaced = [*wanted, *(entry for entry in listing["entries"] if "link" in entry)]
        kept = [name for entry in replaced if (name := _keep_if_edited(destination.place(entry["name"])))]
        size, arrived = sum(entry["size"] - entry["start"] for entry in wanted), 0
        for count in link.persist(
            lambda: _fetch(link, run, _lacking(wanted, destination), destination), _PATIENCE_SECONDS
        ):
            arrived += count
            if on_progress:
                on_progress(arrived, size)
        for entry in listing["entries"]:
            if "size" not in entry:
                destination.add_without_content(entry)
    except OSError as error:
        raise HpslurmError(
            f"{error.filename or folder}: {error.strerror}. Pull into another folder with --to."
        ) from None
    return Pulled(run, str(folder), len(wanted), size, listing["checkpoints_left"], kept)


def _lacking(entries: list[Json], destination: files.Destination) -> list[Json]:
    """The files that are not here, each with the byte at which to `start`."""
    wanted = []
    for entry in (each for each in entries if "size" in each):
        path = destination.place(entry["name"])
        here = files.describe(path, entry["name"]) if os.path.lexists(path) else None
        if not here or any(here.get(key) != entry[key] for key in ("size", "mtime")):
            draft = _draft(path, entry)
            if draft.is_symlink():
                draft.unlink()
            wanted.append(entry | {"start": draft.stat().st_size if draft.exists() else 0})
    return wanted


def _keep_if_edited(path: Path) -> str | None:
    """A pulled file's time is a whole second. Any other was written here, and is moved out of the way."""
    if path.is_symlink() or not path.is_file() or path.stat().st_mtime_ns % 10**9 == 0:
        return None
    names = (f"{path}.~{number}~" for number in itertools.count(1))
    return str(path.rename(next(name for name in names if not os.path.lexists(name))))


def _draft(path: Path, entry: Json) -> Path:
    """Named for one version of the file, so that only that version is continued."""
    return path.with_name(f".{path.name[:50]}.{entry['size']}-{entry['mtime']}.part")


def _fetch(link: Link, run: str, wanted: list[Json], destination: files.Destination) -> Iterator[int]:
    with closing(link.stream("fetch", run=run, wanted=wanted)) as messages:
        for entry in wanted:
            path = destination.place(entry["name"])
            with _draft(path, entry).open("ab") as file:
                yield from map(file.write, files.take_chunks(messages, entry["size"] - entry["start"]))
            next(messages)  # the agent's word that the file did not change meanwhile
            files.stamp(_draft(path, entry), entry)
            _draft(path, entry).replace(path)
