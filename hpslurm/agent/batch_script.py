"""Runs someone's own sbatch script as its batch shell would, and keeps its log and its result. It restarts nothing."""

import contextlib
import os
import re
import select
import signal
import subprocess
import sys
import time
from pathlib import Path

from . import explain, hostlist
from .attempt import Attempt
from .errors import HpslurmError
from .own_job import OwnJob
from .step_output import OneTask, as_last_drawn
from .store import RunDir

_PASSED_ON = (
    signal.SIGTERM,
    signal.SIGINT,
    signal.SIGHUP,
    signal.SIGUSR1,
    signal.SIGUSR2,
    signal.SIGQUIT,
    signal.SIGURG,
)
_STEP_FAILED = re.compile(rb"srun: error: .*: tasks? [\d,-]+: ")
_LINGER_SECONDS = 1  # for what the script has left behind to finish its output


def _start(run: RunDir, attempt: Attempt, script: str) -> subprocess.Popen[bytes]:
    folder = run.record["workdir"] or str(run.code)
    with open(script, errors="surrogateescape") as file:
        interpreter = file.readline()[2:].strip().split(None, 1)  # shared storage may not allow programs
    variables = {"SLURM_SUBMIT_DIR": folder, "PWD": folder, "HPSLURM_ATTEMPT": str(attempt.folder.number)}
    variables |= {"HPSLURM_OUTPUT_DIR": str(run.outputs), "HPSLURM_CHECKPOINT_DIR": str(run.checkpoints)}
    os.chmod(script, 0o700)  # for one that has srun start it again
    return subprocess.Popen(
        [*interpreter, script], cwd=folder, env=os.environ | variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )


def _relay(process: subprocess.Popen[bytes], attempt: Attempt, node: str) -> bool:
    """Whether a step has failed."""
    assert process.stdout
    lines, has_failed, chunk, deadline = OneTask(), False, b"-", float("inf")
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
            has_failed |= bool(_STEP_FAILED.match(line))
            attempt.write(b"[%s] %s\n" % (node.encode(), as_last_drawn(line)))
    return has_failed


def _attempt(run: RunDir, script: str) -> int:
    job, attempt = OwnJob(None), Attempt(run)
    names = hostlist.expand(os.environ["SLURM_JOB_NODELIST"])
    attempt.update(nodes=[{"name": name, "ranks": []} for name in names])
    attempt.say(f"attempt {attempt.folder.number}, job {job.job_id}, on {', '.join(names)}")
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

    for number in _PASSED_ON:
        signal.signal(number, pass_on)
    has_failed_step = _relay(process, attempt, os.environ["SLURMD_NODENAME"])
    status = process.wait() if process.wait() >= 0 else 128 - process.wait()
    attempt.record["stop"] = job.why_it_stops() or attempt.record["stop"]
    if attempt.record["stop"]:
        attempt.conclude(*attempt.outcome(status))
    elif status:
        attempt.conclude("failed", status, f"the script exited with status {status}")
    else:  # it may have tried again, or it may have lost the status
        attempt.conclude(
            "succeeded", 0, "the script exited with 0, but an srun in it had failed" if has_failed_step else None
        )
    if attempt.record["state"] == "failed":
        with contextlib.suppress(OSError):
            attempt.record["cause"] = explain.cause_of(run, attempt.record)
    attempt.end()
    return status


def run_script(script: str) -> int:
    try:
        return _attempt(RunDir(Path(os.environ["HPSLURM_RUN_DIR"])), script)
    except (HpslurmError, OSError) as error:
        print(f"hpslurm: {error}", file=sys.stderr)
        return 1
