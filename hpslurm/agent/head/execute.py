"""Run a command beside a running job, on its nodes, as a further step."""

import os
import subprocess
from typing import NamedTuple

from ..core import hostlist, slurm
from ..core.errors import HpslurmError, InputError
from ..core.history import History, describe
from ..core.srun_output import Unlabeller
from ..main import Request
from .lookup import Candidates


class Step(NamedTuple):
    node: str
    options: list[str]
    variables: dict[str, str]


def step_beside(request: Request, run: str | None, node: str | None, all_nodes: bool = False) -> Step:
    candidates = Candidates(request)
    found = candidates.for_reading(run)
    history = History(found, candidates.queue)
    attempts = [attempt for attempt in history.running_attempts() if attempt["nodes"]]
    if found.is_sweep:  # each worker stands for an attempt
        if all_nodes:
            raise InputError(f"Each worker of {found.id} is a job of its own. Name one of their nodes with --node.")
        jobs = [job for job in history.live_jobs if job.state == "RUNNING"]
        attempts = [
            {"own_id": job.own_id, "number": 1, "nodes": [{"name": name} for name in hostlist.expand(job.nodes)]}
            for job in jobs
        ]
    if not attempts:
        state = describe(found, candidates.queue)["state"].replace("running", "still starting")
        raise HpslurmError(f"The state of {found.id} is {state}, and only a running one has nodes to go to.")
    homes = {each["name"]: attempt for attempt in attempts for each in attempt["nodes"]}
    if node is not None and node not in homes:
        raise InputError(f"Run {found.id} is not on {node}. Its nodes are {', '.join(homes)}.")
    node = node or next(iter(homes))
    attempt = homes[node]
    names = [each["name"] for each in attempt["nodes"]] if all_nodes else [node]
    variables = {
        "HPSLURM_RUN_DIR": str(found.path),
        "HPSLURM_OUTPUT_DIR": str(found.outputs),
        "HPSLURM_CHECKPOINT_DIR": found.checkpoint_dir,
        "HPSLURM_ATTEMPT": str(attempt["number"]),
    }
    options = [f"--jobid={attempt['own_id']}", "--overlap", f"--nodelist={','.join(names)}", f"--nodes={len(names)}"]
    options += [f"--ntasks={len(names)}", "--ntasks-per-node=1", "--wait=0", "--kill-on-bad-exit=0"]
    options += ["--quiet", f"--chdir={found.workdir}"]
    return Step(node, options, variables)


def execute(request: Request, run: str | None, command: list[str], node: str | None, all_nodes: bool) -> int:
    _, options, variables = step_beside(request, run, node, all_nodes)
    if all_nodes:
        # Each task first says where it is, since srun labels lines by task number only.
        options += ["--label", "bash", "-c", 'echo "$SLURMD_NODENAME"; echo "$SLURMD_NODENAME" >&2; exec "$@"', "-"]
    srun = slurm.start("srun", *options, *command, variables=variables)
    try:
        _relay(request, srun, all_nodes)
        return srun.wait()
    finally:
        srun.terminate()


def _relay(request: Request, srun: subprocess.Popen[bytes], labelled: bool) -> None:
    assert srun.stdout and srun.stderr
    streams = {srun.stdout.fileno(): "stdout", srun.stderr.fileno(): "stderr"}
    namers = {descriptor: _NodeNamer() for descriptor in streams}
    while streams:
        for descriptor in request.pause(60, tuple(streams)):
            name, chunk = streams[descriptor], os.read(descriptor, 1 << 16)
            if not chunk:
                del streams[descriptor]
            if text := namers[descriptor].rewrite(chunk) if labelled else chunk:
                request.send({"stream": name}, text)


class _NodeNamer:
    """Turns srun's task labels into node names. A task's first line is its node's name."""

    def __init__(self) -> None:
        self._lines = Unlabeller()
        self._names: dict[int | None, bytes] = {None: b"slurm"}

    def rewrite(self, chunk: bytes) -> bytes:
        text = b""
        for task, line in self._lines.feed(chunk):
            if task in self._names:
                text += b"[%s] %s\n" % (self._names[task], line)
            else:
                self._names[task] = line
        return text
