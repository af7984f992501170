"""`hpslurm shell` takes two calls: one works out the command, and one with the user's terminal becomes it."""

import binascii
import json
import os
import signal
import sys

from . import login, slurm
from .execute import step_beside
from .main import Request
from .wire import Json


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
    try:
        os.execvpe(plan["command"][0], plan["command"], slurm.environment() | plan["variables"])
    except OSError as error:
        print(f"{plan['command'][0]}: {error.strerror} on the head node.", file=sys.stderr)
        return 127
