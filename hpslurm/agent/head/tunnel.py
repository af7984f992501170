"""The head node's part of `forward`: start the relay on the job's node, and pass messages both ways."""

import contextlib
import subprocess
import threading

from ..core import slurm, wire
from ..core.errors import HpslurmError
from ..core.processes import write_all
from ..main import Request
from .execute import step_beside
from .probe import python_for_nodes
from .run_layout import share_agent


def tunnel(request: Request, run: str, node: str | None, port: int) -> None:
    step = step_beside(request, run, node)
    relay = [python_for_nodes(), "-I", "-S", str(share_agent(request.root)), "relay", str(port)]
    srun = slurm.start("srun", *step.options, "--unbuffered", *relay, piped=True)
    assert srun.stdout and srun.stderr
    try:
        if not wire.await_greeting(srun.stdout):
            raise HpslurmError(f"The relay did not start on {step.node}: {srun.stderr.read().decode(errors='replace')}")
        threading.Thread(target=_to_the_node, args=(request, srun), daemon=True).start()
        request.send({"node": step.node})
        for header, payload in wire.decode(srun.stdout):
            request.send(header, payload)
    finally:
        srun.terminate()


def _to_the_node(request: Request, srun: subprocess.Popen[bytes]) -> None:
    assert srun.stdin
    with contextlib.suppress(OSError):
        for header, payload in request.incoming:
            write_all(srun.stdin.fileno(), wire.encode(header, payload))
    srun.terminate()
