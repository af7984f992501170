"""`hpslurm shell` takes two calls: one works out the command, and one runs it on the user's terminal."""

import binascii
import contextlib
import json
import os
import select
import signal
import subprocess
import sys
import threading

from ..core import slurm
from ..core.processes import shell_status
from ..core.replies import ShellPlan
from . import login
from .execute import step_beside
from .requests import PlanShell
from .server import Caller


def plan_shell(caller: Caller, request: PlanShell) -> ShellPlan:
    pty = ["--pty"] if request.has_terminal else []
    start, variables = [], dict[str, str]()
    if request.run:
        _, options, variables = step_beside(caller, request.run, request.node)
        start = ["srun", *options, *pty]
    elif request.allocation:
        # An interactive step takes no resources, so srun works inside it as in a batch script.
        start = ["salloc", *request.allocation, "srun", "--interactive", "--preserve-env", *pty]
    return ShellPlan(
        command=start + (request.command or [login.shell(), "-l"]),
        variables=variables,
        # A login shell reads the start-up files itself, and would stack their effects if it had them already.
        login=caller.is_remote and bool(start or request.command),
        is_watched=caller.is_remote and not request.has_terminal,
    )


def run_shell(encoded_plan: str) -> int:
    plan = ShellPlan.from_json(json.loads(binascii.a2b_base64(encoded_plan)))
    if plan.login:
        login.adopt_environment()
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and exec would hand that on
    environment = slurm.environment() | plan.variables
    try:
        if plan.is_watched:
            return _run_watched(plan.command, environment)
        os.execvpe(plan.command[0], plan.command, environment)
    except OSError as error:
        print(f"{plan.command[0]}: {error.strerror} on the head node.", file=sys.stderr)
        return 127


def _run_watched(command: list[str], environment: dict[str, str]) -> int:
    """Without a terminal, sshd tells a command nothing when its user leaves, and an allocation would stay held."""
    process = subprocess.Popen(command, env=environment, start_new_session=True)

    def hang_up() -> None:
        poll = select.poll()
        poll.register(1, select.POLLERR)
        poll.poll()
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGHUP)

    threading.Thread(target=hang_up, daemon=True).start()
    return shell_status(process.wait())
