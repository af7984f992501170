"""What jobs, and hpslurm itself, need of a node."""

import shutil
from pathlib import Path

from .node import Node
from .system import StepError, log, run, write

_PATH = 'case ":$PATH:" in *:/opt/slurm/bin:*) ;; *) PATH=$PATH:/opt/slurm/bin ;; esac\n'


def prepare(node: Node) -> None:
    # Else a user's last logout from a node deletes the shared memory of their data loaders there.
    if write(Path("/etc/systemd/logind.conf.d/hpslurm.conf"), "[Login]\nRemoveIPC=no\n"):
        run("systemctl", "try-restart", "systemd-logind")
    write(Path("/etc/profile.d/hpslurm.sh"), _PATH)
    if node.role != "compute" and not shutil.which("sshd"):
        raise StepError("sshd is missing, and users come in through it")
    try:
        run("/usr/bin/python3", "-c", "import ensurepip")
    except StepError:
        log("python3-venv is missing, so 'python3 -m venv' will not work. A hook can install it")
