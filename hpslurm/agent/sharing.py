"""Whether the compute nodes see the root of runs. If they do not, a job dies without a log."""

import os
import re
from pathlib import Path

from . import slurm
from .main import Request
from .wire import Json

_NETWORK_FILE_SYSTEMS = re.compile("lustre|wekafs|nfs4?|gpfs|beegfs|ceph|panfs|cifs|fuse.(glusterfs|ceph.*|dfuse)")


def file_system_of(path: str | Path) -> str:
    """The kind of the innermost mount around it."""
    kinds = {}
    for line in Path("/proc/self/mounts").read_text(errors="surrogateescape").splitlines():
        _, place, kind, *_ = line.split(" ")
        kinds[Path(re.sub(r"\\(\d{3})", lambda escape: chr(int(escape[1], 8)), place))] = kind
    real = Path(os.path.realpath(path))
    return next((kinds[folder] for folder in (real, *real.parents) if folder in kinds), "unknown")


def check_root(request: Request, placement: list[str]) -> Json:
    """A local disk may be exported, so for one of those a node is asked. `shared` is None if all are busy."""
    request.root.create()
    kind = file_system_of(request.root.path)
    if _NETWORK_FILE_SYSTEMS.fullmatch(kind):
        return {"file_system": kind, "shared": True, "seen_by": None}
    marker = request.root.uploads / f".seen-{os.urandom(8).hex()}"
    marker.touch()
    options = ["--job-name=hpslurm-connect", "--immediate=10", "--nodes=1", "--ntasks=1", "--time=1", "--chdir=/"]
    look = 'if test -e "$0"; then echo "yes $SLURMD_NODENAME"; else echo "no $SLURMD_NODENAME"; fi'
    try:
        answer = slurm.ask("srun", *options, *placement, "sh", "-c", look, str(marker))
    except slurm.CommandFailedError:
        answer = ""
    finally:
        marker.unlink()
    seen = re.search(r"^(yes|no) (\S+)$", answer, re.MULTILINE)
    return {"file_system": kind, "shared": seen and seen[1] == "yes", "seen_by": seen and seen[2]}
