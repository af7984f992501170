"""Runs someone's own sbatch script as its batch shell would, and keeps its log and its result. It restarts nothing."""

import contextlib
import os
import select
import signal
import subprocess
import sys
import time

from ..core import hostlist
from ..core.errors import HpslurmError
from ..core.processes import marked, shell_status
from ..core.srun_output import OneTask, as_last_drawn
from ..core.store import RunDir
from ..head import diagnose as explain
from .attempt import Attempt
from .own_job import OwnJob
from .script_steps import ScriptSteps

_PASSED_ON = ("SIGTERM", "SIGINT", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGQUIT", "SIGURG")
_LINGER_SECONDS = 1  # for what the script has left behind to finish its output


def _start(run: RunDir, attempt: Attempt, script: str) -> subprocess.Popen[bytes]:
    folder = run.workdir
    with open(script, errors="surrogateescape") as file:
        interpreter = file.readline()[2:].strip().split(None, 1)  # shared storage may not allow programs
    variables = {"SLURM_SUBMIT_DIR": folder, "PWD": folder, "HPSLURM_ATTEMPT": str(attempt.folder.number)}
    variables |= {"HPSLURM_OUTPUT_DIR": str(run.outputs), "HPSLURM_CHECKPOINT_DIR": str(run.checkpoints)}
    os.chmod(script, 0o700)  # for one that has srun start it again
    return subprocess.Popen(
        [*interpreter, script, *run.record["arguments"]],
        cwd=folder,
        env=os.environ | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )


def _relay(process: subprocess.Popen[bytes], attempt: Attempt, steps: ScriptSteps) -> None:
    assert process.stdout
    lines, node = OneTask(), os.environ["SLURMD_NODENAME"]
    chunk, deadline = b"-", float("inf")
    while chunk:
        if process.poll() is not None:
            deadline = min(deadline, time.monotonic() + _LINGER_SECONDS)
        if time.monotonic() > deadline:
            chunk = b""
        elif select.select([process.stdout], [], [], 0.25)[0]:
            chunk = os.read(process.stdout.fileno(), 1 << 16)
        else:
            continue
        for _, line in lines.feed(chunk):
            attempt.on_output()
            steps.hear(line)
            attempt.write(b"[%s] %s\n" % (node.encode(), as_last_drawn(line)))


def _has_left_a_process() -> bool:
    return any(each != os.getpid() for each in marked(f"SLURM_JOB_ID={os.environ['SLURM_JOB_ID']}"))


def _hidden_failure(run: RunDir, steps: ScriptSteps) -> str | None:
    """Of a script that has exited with 0."""
    if (line := run.record["abandons_step_at"]) and _has_left_a_process():
        return f"the srun on line {line} was cut off, as no 'wait' follows it"
    if run.record["expects_failed_steps"] or not steps.has_any_failed():
        return None
    if not run.record["retries_steps"]:
        return "an srun failed"
    others = run.record["steps_beside_tries"]
    if others is None or not steps.has_last_try_succeeded(others):
        return "no try of its srun is known to have succeeded"
    return None


def _attempt(run: RunDir, script: str) -> int:
    job = OwnJob(None)
    attempt = Attempt(run, job, queued_at=job.queued_at())
    names = hostlist.expand(os.environ["SLURM_JOB_NODELIST"])
    attempt.update(nodes=[{"name": name, "ranks": []} for name in names])
    attempt.say(f"attempt {attempt.folder.number}, job {job.name}, on {', '.join(names)}")
    try:
        process = _start(run, attempt, script)
    except OSError as error:
        attempt.conclude("failed", 127, f"the script cannot start: {error}")
        attempt.end()
        return 127

    def pass_on(number: int, _: object) -> None:
        if number == signal.SIGTERM:
            attempt.record["stop"] = "signal"
        process.send_signal(number)

    for name in _PASSED_ON:
        signal.signal(signal.Signals[name], pass_on)
    _relay(process, attempt, steps := ScriptSteps(job))
    status = shell_status(process.wait())
    attempt.record["stop"] = job.why_it_stops() or attempt.record["stop"]
    subject = f"array task {job.task}" if job.is_array else "the script"
    if attempt.record["stop"]:
        attempt.conclude(*attempt.outcome(status))
    elif status:
        attempt.conclude("failed", status, f"{subject} exited with status {status}")
    elif failure := _hidden_failure(run, steps):
        attempt.conclude("failed", status := 1, f"{failure}, though {subject} went on and exited with 0")
    else:
        attempt.conclude("succeeded", 0, f"{subject} went on after an srun had failed" if steps.failure else None)
    if attempt.record["state"] == "failed":
        with contextlib.suppress(OSError):
            cause = attempt.record["cause"] = explain.cause_of(run, attempt.record)
            if cause["kind"] == "unknown" and steps.failure:  # the script's last words came long after
                cause["evidence"] = steps.failure
    attempt.end()
    return status


def run_script(script: str) -> int:
    try:
        return _attempt(RunDir.of_this_job(), script)
    except (HpslurmError, OSError) as error:
        print(f"hpslurm: {error}", file=sys.stderr)
        return 1
