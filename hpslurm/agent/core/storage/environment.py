"""What a run needs before its first step: its venv, its image and its data.

The head node makes the first two before the job is submitted, so that no GPU waits for them. The job looks again, and
makes what is missing or does not suit its nodes. The script finds them under the run's `pinned`.
"""

import hashlib
import json
import os
import re
import shutil
import subprocess
from pathlib import Path
from urllib.parse import unquote

from ...head.path_checks import MistakeError, check_paths
from ...head.storage.sharing import check_root
from ...main import Request
from ..errors import HpslurmError
from ..store import Root, RunDir
from ..wire import Json
from . import build_once as once
from .build_once import Waiter
from .builder import PRODUCTS

_FILE = re.compile(r"(?:[^@/]+@ ?)?(?:file:(?://)?)?(/.*?\.(?:whl|zip|tar\.gz))(?![\w./])")
_IDENTIFY = "import os, sys; print(os.path.realpath(sys._base_executable)); print(*sys.version_info[:2], sys.abiflags)"


def _order(root: Root, need: Json) -> tuple[Path, Json]:
    """Its folder is named by all that the product depends on."""
    order = {key: value for key, value in need.items() if key not in ("pin", "fresh")}
    order["machine"] = os.uname().machine
    if need["kind"] == "venv":
        try:
            found = subprocess.run([need["interpreter"], "-I", "-c", _IDENTIFY], capture_output=True, check=True)
        except (OSError, subprocess.CalledProcessError):
            raise HpslurmError(
                f"python.interpreter: {need['interpreter']} does not run on {os.uname().nodename}"
            ) from None
        order["interpreter"], order["version"] = os.fsdecode(found.stdout).splitlines()[-2:]
        paths = [unquote(file[1]) for line in need["lines"] if (file := _FILE.match(line))]
        wheels = [os.stat(path) for path in paths if os.path.isfile(path)]
        order["wheels"] = [(each.st_size, each.st_mtime_ns) for each in wheels]
    key = hashlib.sha256(json.dumps(order, sort_keys=True).encode()).hexdigest()[:16]
    return root.cache / f"{need['kind']}-{key}", order


def _pin_of(run: RunDir, need: Json) -> Path:
    return run.pinned / (f"{need['pin']}-{os.uname().machine}.sqsh" if need["kind"] == "image" else need["pin"])


def _is_kept(run: RunDir, need: Json) -> bool:
    """A run keeps the image that it began with."""
    return need["kind"] == "image" and _pin_of(run, need).exists()


def _pin(run: RunDir, need: Json, made: Path) -> None:
    pin, product = _pin_of(run, need), made / PRODUCTS[need["kind"]]
    run.pinned.mkdir(exist_ok=True)
    if need["kind"] == "image":
        try:
            os.link(product, pin)
        except FileExistsError:
            return  # another worker of the sweep was quicker
        except FileNotFoundError:  # a newer one has just replaced it
            if (newer := once.finished(made.parent)) in (None, made):
                raise
            _pin(run, need, newer or made)
    elif os.path.realpath(pin) != os.path.realpath(product):
        draft = pin.with_name(f".{os.urandom(4).hex()}")
        draft.symlink_to(product)
        draft.rename(pin)


def _can_make_here(need: Json) -> bool:
    return bool(shutil.which("enroot" if need["kind"] == "image" else need["interpreter"]))


def make_ahead(request: Request, record: Json, secrets: Json, run: str, look: Json | None) -> Json:
    """On the head node. What would refuse the job anyway is looked for first, as a build takes minutes."""
    root, warnings = request.root, []
    root.create()
    for need in record["needs"]:
        if not _can_make_here(need):
            key, lacks = ("container", "enroot") if need["kind"] == "image" else ("python", need["interpreter"])
            warnings.append((key, f"the head node has no {lacks}, so the job makes {need['what']} if need be.", ""))
            continue
        folder, order = _order(root, need)
        if _is_kept(root.run(run), need) or (once.finished(folder) and not need["fresh"]):
            continue
        if look:
            check_root(request, **look)
        try:
            check_paths(record, root)
            once.obtain(
                folder, order, Waiter(lambda text: request.send({"note": text}), request.pause), secrets, need["fresh"]
            )
        except MistakeError as mistake:
            return {"mistake": mistake.args}
        except HpslurmError as error:
            raise HpslurmError(f"Nothing was submitted, as {error}") from None
    return {"warnings": warnings}


def pin_what_is_made(run: RunDir, root: Root, needs: list[Json]) -> None:
    for need in needs:
        if _can_make_here(need) and not _is_kept(run, need) and (made := once.finished(_order(root, need)[0])):
            _pin(run, need, made)


def meet(run: RunDir, job_id: int, waiter: Waiter) -> None:
    """In the job. Raises HpslurmError, whose first line is the reason."""
    root = Root(str(run.path.parents[1]))
    secrets = {name: os.environ[name] for name in run.record["secrets"]}
    for need in run.record.get("needs", ()):
        if not _is_kept(run, need):
            _pin(run, need, once.obtain(*_order(root, need), waiter, secrets, need["fresh"]))
    if paths := run.record.get("storage", {}).get("prefetch"):
        order = {"kind": "prefetch", "what": "a warm copy of the data", "paths": paths}
        try:
            log = once.obtain(run.steps / f"prefetch-{job_id}", order, waiter, {}) / once.LOG
            lines = log.read_text(errors="replace").splitlines()[-len(paths) :]
        except HpslurmError as error:
            lines = [f"warning: the data is fetched as it is read, since {error}"]
        for line in lines:
            waiter.say(line)
