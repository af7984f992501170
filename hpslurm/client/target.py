"""Which cluster a name means, and the way to it."""

import os
import shutil
import sys
from pathlib import Path
from typing import NamedTuple

from ..agent.errors import InputError, UnreachableError
from ..agent.store import login_name
from ..sandbox.control import Sandbox
from ..sandbox.home import own_folder
from ..transport.local import LocalChannel, LocalTransport

_SLURM_CONFIGURATIONS = (
    "/etc/slurm/slurm.conf",
    "/etc/slurm-llnl/slurm.conf",
    "/opt/slurm/etc/slurm.conf",
    "/run/slurm/conf/slurm.conf",
    "/var/spool/slurmd/conf-cache/slurm.conf",
)


class Target(NamedTuple):
    name: str
    transport: LocalTransport
    root: str | None
    is_fallback: bool = False


class _SandboxTransport(LocalTransport):
    def __init__(self, sandbox: Sandbox) -> None:
        super().__init__(sandbox.home / "agents")
        self._sandbox = sandbox

    def start(self, command: list[str]) -> LocalChannel:
        # Jobs find the torchrun that was installed beside hpslurm, even if that environment is not active.
        path = os.environ.get("PATH", os.defpath) + os.pathsep + os.path.dirname(sys.executable)
        return LocalChannel(command, os.environ | self._sandbox.variables() | {"PATH": path})


def has_local_slurm() -> bool:
    """A distribution's package is configured by a file. A build in another place was put there for a cluster."""
    if os.environ.get("SLURM_CONF") or os.environ.get("SLURM_CONF_SERVER"):
        return True
    sbatch = shutil.which("sbatch")
    is_own_build = sbatch is not None and os.path.dirname(os.path.realpath(sbatch)) != "/usr/bin"
    return is_own_build or any(Path(path).exists() for path in _SLURM_CONFIGURATIONS)


def resolve(name: str | None, root: str | None) -> Target:
    name = name or os.environ.get("HPSLURM_CLUSTER")
    root = root or os.environ.get("HPSLURM_ROOT") or None
    if name == "sandbox" or (not name and not has_local_slurm()):
        sandbox = Sandbox()
        return Target("sandbox", _SandboxTransport(sandbox), root or str(sandbox.folder), is_fallback=not name)
    if name and name != "local":
        raise InputError(f"There is no cluster {name!r}. Use 'local' on a head node, or 'sandbox'.")
    if not has_local_slurm():
        raise UnreachableError(
            "No Slurm controller is configured on this machine. Use a head node, or '--cluster sandbox'."
        )
    return Target("local", LocalTransport(own_folder() / "agents"), root)


def submitter() -> str:
    """Teams often share one login, so a run records more than the login's name."""
    return os.environ.get("HPSLURM_USER") or f"{login_name()}@{os.uname().nodename.partition('.')[0]}"
