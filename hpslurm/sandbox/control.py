"""Start, ask about and stop the sandbox."""

import os
import re
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from msgspec import Struct

from ..agent.core.errors import HpslurmError, InputError, UnreachableError
from ..agent.core.store import FORMAT, read_json, read_versioned, write_json
from ..agent.core.wire import Json
from .home import own_folder

_DEFAULT_SHAPE: Json = {"nodes": 4, "cpus": 8, "gpus": 0, "instance_type": None, "idle_seconds": 1800, "slurm_conf": []}
_LIMITS = {"nodes": (1, 32), "cpus": (1, 256), "gpus": (0, 16), "idle_seconds": (1, 10**7)}


class SandboxStatus(Struct):
    running: bool
    nodes: int
    cpus: int
    gpus: int
    instance_type: str | None
    idle_seconds: int
    root: str
    logs: str
    slurm_conf: str | None  # export it as SLURM_CONF to use Slurm's own commands


class Sandbox:
    def __init__(self, home: str | os.PathLike[str] | None = None) -> None:
        self.home = Path(os.path.abspath(home)) if home else own_folder()
        self.folder = self.home / "sandbox"
        self.logs = self.folder / "logs"
        self.shape_file = self.folder / "shape.json"
        self.running_file = self.folder / "running.json"
        self.used_file = self.folder / "last-used"
        self.next_job_file = self.folder / "next-job"
        self.keeper_lock = self.folder / "keeper.lock"

    def shape(self) -> Json:
        saved = read_versioned(self.shape_file) if self.shape_file.exists() else {}
        return {key: saved.get(key, default) for key, default in _DEFAULT_SHAPE.items()}

    def status(self) -> SandboxStatus:
        running = self._running()
        shape: Json = self.shape() | {"slurm_conf": running["variables"]["SLURM_CONF"] if running else None}
        return SandboxStatus(running=bool(running), root=str(self.folder), logs=str(self.logs), **shape)

    def up(
        self,
        *,
        nodes: int | None = None,
        cpus: int | None = None,
        gpus: int | None = None,
        instance_type: str | None = None,
        idle_seconds: int | None = None,
        slurm_conf: Sequence[str] | None = None,
    ) -> SandboxStatus:
        """Start it. What is given is remembered; the rest stays as it was."""
        given = {"nodes": nodes, "cpus": cpus, "gpus": gpus, "instance_type": instance_type}
        changes = given | {"idle_seconds": idle_seconds, "slurm_conf": slurm_conf and list(slurm_conf)}
        with self._turn():
            before = self.shape()
            shape = _checked(before | {key: value for key, value in changes.items() if value is not None})
            if shape != before:
                if (running := self._running()) and _has_jobs(running):
                    raise HpslurmError(
                        "The sandbox has jobs, so its shape cannot change. Run 'hpslurm sandbox down' first."
                    )
                self._stop()
                write_json(self.shape_file, {"format": FORMAT, **shape})
            try:
                self._ensure_started()
            except HpslurmError:
                write_json(self.shape_file, {"format": FORMAT, **before})
                raise
        return self.status()

    def variables(self) -> dict[str, str]:
        """The environment that points Slurm's commands at the sandbox, which is started if need be."""
        with self._turn():
            return dict(self._ensure_started()["variables"])

    def down(self) -> None:
        """Cancel its jobs and end its processes. Its runs are kept."""
        if self.folder.is_dir():
            with self._turn():
                self._stop()

    def fail_node(self, name: str) -> None:
        """As if it had lost power: its processes die with no time to save, and Slurm requeues their jobs."""
        from .processes import on_node, send

        variables = self._with_node(name)
        victims = on_node(variables["SLURM_CONF"], name)
        send(victims, signal.SIGSTOP)  # so that none acts on Slurm's SIGTERM, and Slurm sees no job end by itself
        try:
            _update_node(variables, name, "state=down", "reason=hpslurm sandbox fail-node")
        finally:
            send(victims, signal.SIGKILL)

    def restore_node(self, name: str) -> None:
        from ..agent.core.slurm import CommandFailedError

        with suppress(CommandFailedError):  # it was not down
            _update_node(self._with_node(name), name, "state=resume")

    def _with_node(self, name: str) -> dict[str, str]:
        from .config import node_names

        if name not in (names := node_names(self.shape()["nodes"])):
            raise InputError(f"The sandbox has no node {name!r}. Its nodes are {', '.join(names)}.")
        return self.variables()

    def retire_if_unused(self, seconds: float) -> bool:
        """For the keeper. Once this says yes, a command that comes along starts a new sandbox."""
        with suppress(BlockingIOError), self._turn(wait=False):
            if time.time() - self.used_file.stat().st_mtime > seconds:
                self.running_file.unlink()
                return True
        return False

    @contextmanager
    def _turn(self, wait: bool = True) -> Iterator[None]:
        if sys.platform != "linux":
            raise UnreachableError("The sandbox needs Linux. Use a Linux container or virtual machine, or a cluster.")
        import fcntl

        if not self.logs.is_dir():
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self.logs.mkdir(exist_ok=True)
            (self.folder / ".gitignore").write_text("*\n")
        with (self.folder / "turn.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            yield

    def _keeper_lives(self) -> bool:
        """The keeper holds its lock until it ends, however it ends. A process id could have been reused."""
        try:
            with self.keeper_lock.open() as lock:
                import fcntl

                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except FileNotFoundError:
            pass
        return False

    def _running(self) -> Json | None:
        with suppress(FileNotFoundError):
            running = read_json(self.running_file)
            if running["ready"] and self._keeper_lives():
                return running
        return None

    def _ensure_started(self) -> Json:
        self.used_file.touch()
        if running := self._running():
            return running
        self._stop()
        starter = subprocess.run(
            [sys.executable, "-m", f"{__package__}.keeper", str(self.home)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            cwd=Path(__file__).parents[2],
            start_new_session=True,
        )
        self.used_file.touch()
        if running := self._running():
            return running
        raise UnreachableError(starter.stdout.decode(errors="replace").strip() or "The sandbox did not start.")

    def _stop(self) -> None:
        told = None
        while self._keeper_lives():
            with suppress(FileNotFoundError, ProcessLookupError):
                if told is None:
                    os.kill(told := read_json(self.running_file)["pid"], signal.SIGTERM)
            time.sleep(0.02)
        if self.running_file.exists():  # the keeper was killed, and could not tidy up
            from .processes import end_leftovers

            folder = Path(read_json(self.running_file)["folder"])
            end_leftovers(folder)
            shutil.rmtree(folder, ignore_errors=True)
            self.running_file.unlink()


def _checked(shape: Json) -> Json:
    for key, (least, most) in _LIMITS.items():
        if not least <= shape[key] <= most:
            raise InputError(f"The sandbox cannot have {key} {shape[key]}. Use {least} to {most}.")
    if shape["instance_type"] and not re.fullmatch(r"[\w.-]+", shape["instance_type"]):
        raise InputError(f"{shape['instance_type']!r} is not an instance type. Write one such as ml.p5.48xlarge.")
    return shape | {
        "instance_type": shape["instance_type"] or None,
        "slurm_conf": list(filter(None, shape["slurm_conf"])),
    }


def _update_node(variables: dict[str, str], name: str, *settings: str) -> None:
    from ..agent.core import slurm

    slurm.finish(slurm.start("scontrol", "update", f"nodename={name}", *settings, variables=variables))


def _has_jobs(running: Json) -> bool:
    from ..agent.core import slurm

    return bool(slurm.finish(slurm.start("squeue", "--noheader", variables=running["variables"]))[0].strip())
