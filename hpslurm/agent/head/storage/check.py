"""Look at a folder from the head node, and from each compute node with a small job of its own."""

import json
import os
import re
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ...core import slurm
from ...core.errors import HpslurmError, InputError
from ...core.storage.mounts import nearly_full
from ...core.wire import Json
from ...main import Request
from ..probe import python_for_nodes
from . import measure

_AT_ONCE = 16


def _from_node(scratch: Path, name: str, options: list[str], size: int) -> Json:
    own = ["--job-name=hpslurm-storage", "--immediate=10", "--nodes=1", "--ntasks=1", "--time=2", "--chdir=/"]
    program = [python_for_nodes(), "-I", "-S", "-c", Path(measure.__file__).read_text(), str(scratch), name, str(size)]
    try:
        answer = re.search(r"^measured (.*)", slurm.ask("srun", *own, f"--nodelist={name}", *options, *program), re.M)
    except HpslurmError as error:
        last = str(error).splitlines()[-1]
        if "Unable to allocate" in str(error):
            return {"node": name, "skipped": last.rpartition("resources: ")[2]}
        return {"node": name, "error": f"the check failed, or its file system hangs: {last}"}
    found = json.loads(answer[1]) if answer else {"error": "the check printed nothing"}
    if found.get("shared") and "error" not in found:  # a copy, or an overlay, shows the head's file and hides its own
        found["shared"] = f"from-{name}" in os.listdir(scratch)
    return {"node": name, **found}


def check_storage(request: Request, path: str | None, nodes: dict[str, list[str]], size: int) -> Json:
    """`nodes` has srun's options for each."""
    if path is None:
        request.root.create()
    folder = Path(os.path.expanduser(path)) if path else request.root.path
    if not folder.is_absolute() or not folder.is_dir():
        raise InputError(
            f"{folder} is not a folder on the head node. Give the whole path of one that you may write to."
        )
    scratch = Path(tempfile.mkdtemp(prefix=".hpslurm-check-", dir=folder))
    pool = ThreadPoolExecutor(_AT_ONCE)
    try:
        (scratch / "head").touch()
        results = [{"node": "head node", **measure.measure(scratch, "head", size)}]
        results += pool.map(lambda name: _from_node(scratch, name, nodes[name], size), nodes)
    finally:
        pool.shutdown(cancel_futures=True)
        shutil.rmtree(scratch, ignore_errors=True)
    return {"path": str(folder), "nodes": results, "nearly_full": nearly_full(folder)}
