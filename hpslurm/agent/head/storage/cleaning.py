"""How much room runs take, and what could go."""

import contextlib
import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ...core import files
from ...core.errors import HpslurmError
from ...core.history import ALIVE, describe
from ...core.storage import build_once as once
from ...core.store import as_text, names_in
from ...core.wire import Json
from ...main import Request
from ..lookup import Candidates

_AT_ONCE = 8  # Lustre answers slowly, but many at a time


def size_of(path: Path) -> int:
    """What deleting it would free: not a file that is also linked from elsewhere, such as an image."""
    total, links = 0, dict[int, int]()
    for parent, _, names in os.walk(path):
        for name in names:
            with contextlib.suppress(OSError):
                info = os.lstat(os.path.join(parent, name))
                if info.st_nlink > 1:
                    links[info.st_ino] = links.get(info.st_ino, 0) + 1
                total += info.st_size * (links.get(info.st_ino, 1) == info.st_nlink)
    return total


def with_sizes(statuses: list[Json]) -> list[Json]:
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        sizes = pool.map(size_of, (Path(each["run_dir"]) for each in statuses))
        return [each | {"bytes": size} for each, size in zip(statuses, sizes, strict=True)]


def old_runs(request: Request, seconds: float, everyone: bool, with_deleted: bool) -> Json:
    """Those that ended so long ago, but for any that a living run names, or whose files are not yet in S3."""
    candidates, limit = Candidates(request), as_text(max(0, time.time() - seconds))
    statuses, living = [], ""
    for run in candidates.newest_first():
        with contextlib.suppress(HpslurmError, OSError):  # one that cannot be read is never deleted in passing
            statuses.append(status := describe(run, candidates.queue))
            if status["state"] in ALIVE:
                living += run.job_file.read_text() + run.record_file.read_text()
    old, spared = [], {}
    for each in statuses:
        times = [
            each["submitted_at"],
            each["resumed_at"],
            each["ended_at"],
            *(one["ended_at"] for one in each["attempts"]),
        ]
        is_old = each["state"] not in ALIVE and max(filter(None, times)) < limit
        if is_old and (everyone or each["submitted_by"] == request.user) and (with_deleted or not each["deleted"]):
            storage = each.get("storage") or {}
            if each["run"] in living:
                spared[each["run"]] = "a living run uses it"
            elif storage.get("copied_to") and each["started_at"] and not storage["is_copied"] and not each["deleted"]:
                spared[each["run"]] = "not all its files are in S3"
            else:
                old.append(each)
    gone = {each["run"] for each in old}
    for other in statuses:
        for host in gone.intersection(Path(other["checkpoint_dir"]).parts) if other["run"] not in gone else ():
            spared[host] = f"{other['run']} keeps its checkpoints in it"
    old = [each for each in old if each["run"] not in spared]
    return {"runs": with_sizes(old), "spared": spared}


def clear_cache(request: Request, seconds: float) -> list[str]:
    """Delete the venvs and images that are so old and that no run holds. They are made again when one asks."""
    root, cleared = request.root, []
    pins = [root.run(run).pinned / name for run in names_in(root.runs) for name in names_in(root.run(run).pinned)]
    held = {Path(os.path.realpath(pin)).parents[1].name for pin in pins if pin.is_symlink()}
    for name in sorted(names_in(root.cache)):
        folder = root.cache / name
        if name.startswith(("venv-", "image-")) and name not in held and (last := once.tries(folder)[-1:]):
            is_linked = any(image.stat().st_nlink > 1 for image in folder.glob("*/*.sqsh"))
            least_age = seconds if once.finished(folder) == last[0] else max(seconds, 3600)  # a builder may be at work
            if not is_linked and time.time() - last[0].stat().st_mtime > least_age:
                files.remove(folder.rename(folder.with_name(f".{name}.{os.urandom(4).hex()}")))
                cleared.append(name)
    return cleared
