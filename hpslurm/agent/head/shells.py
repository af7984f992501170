"""`hpslurm shell` takes two calls: one works out the command, and one with the user's terminal becomes it."""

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
from ..core.wire import Json
from ..main import Request
from . import login
from .execute import step_beside


def plan_shell(
    request: Request,
    run: str | None,
    node: str | None,
    allocation: list[str] | None,
    command: list[str],
    has_terminal: bool,
) -> Json:
    # A login shell reads the start-up files itself, and would stack their effects if it had them already.
    plan = {"command": command or [login.shell(), "-l"], "variables": {}, "login": request.is_remote and bool(command)}
    plan["is_watched"] = request.is_remote and not has_terminal
    pty = ["--pty"] if has_terminal else []
    if run:
        step = step_beside(request, run, node)
        start, plan["variables"] = ["srun", *step.options, *pty], step.variables
    elif allocation:
        # An interactive step takes no resources, so srun works inside it as in a batch script.
        start = ["salloc", *allocation, "srun", "--interactive", "--preserve-env", *pty]
    else:
        return plan
    return plan | {"command": start + (command or [login.shell(), "-l"]), "login": request.is_remote}


def become(encoded_plan: str) -> int:
    plan = json.loads(binascii.a2b_base64(encoded_plan))
    if plan["login"]:
        login.adopt_environment()
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and exec would hand that on
    environment = slurm.environment() | plan["variables"]
    try:
        if plan["is_watched"]:
            return _run_watched(plan["command"], environment)
        os.execvpe(plan["command"][0], plan["command"], environment)
    except OSError as error:
        print(f"{plan['command'][0]}: {error.strerror} on the head node.", file=sys.stderr)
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
