"""Start the one Slurm daemon that a node's role calls for."""

import re
from pathlib import Path

from .node import Node
from .system import UNITS, StepError, patiently, run, write

CONFIGURATION = Path("/opt/slurm/etc")


def controller_address(node: Node) -> str:
    """Waits for HyperPod, which writes slurm.conf while this runs."""

    def read() -> str:
        text = (CONFIGURATION / "slurm.conf").read_text()
        named = re.findall(r"[\d.]+", " ".join(re.findall(r"^SlurmctldHost=(.*)", text, re.MULTILINE)))
        for address in node.controllers:
            if address in named:
                return address
        raise StepError("slurm.conf does not name the controller's address")

    return patiently(read)


def _point_slurmd_at(controllers: list[str]) -> None:
    """Only the controller has slurm.conf. Login nodes too run slurmd, to fetch it."""
    unit = UNITS / "slurmd.service"
    option = f"--conf-server {','.join(controllers)}"
    text, count = re.subn(r"\$SLURMD_OPTIONS\b|\$\{SLURMD_OPTIONS\}|--conf-server[ =]\S+", option, unit.read_text())
    if not count:
        raise StepError(f"{unit} has no $SLURMD_OPTIONS to fill in")
    write(unit, text)


def start(node: Node) -> None:
    own, other = ("slurmctld", "slurmd") if node.role == "controller" else ("slurmd", "slurmctld")
    if node.role == "controller":
        controller_address(node)
    else:
        _point_slurmd_at(node.controllers)
    # systemd cannot mask a unit that lies in /etc.
    if (unit := UNITS / f"{other}.service").exists():
        unit.replace(unit.with_suffix(".service.unused"))
    run("systemctl", "daemon-reload")
    patiently(lambda: run("systemctl", "enable", "--now", own))
    if node.role == "controller":
        patiently(lambda: run("scontrol", "ping"))
