"""Runs someone's own sbatch script as its batch shell would, and keeps its log and its result. It restarts nothing."""

import os
import signal
import subprocess

from ..core import hostlist
from ..core.debug import ignoring
from ..core.processes import marked, shell_status
from ..core.records import NodeRanks
from ..core.srun_output import OneTask, as_last_drawn
from ..core.states import State, Stop
from ..core.store import RunDir
from .attempt import Attempt
from .exits import Verdict
from .own_job import OwnJob
from .script_steps import ScriptSteps
from .watchdog import Watchdog

_PASSED_ON = ("SIGTERM", "SIGINT", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGQUIT", "SIGURG")
_TICK_SECONDS = 0.25


def _start(run: RunDir, attempt: Attempt, script: str) -> subprocess.Popen[bytes]:
    folder = run.workdir
    with open(script, errors="surrogateescape") as file:
        interpreter = file.readline()[2:].strip().split(None, 1)  # shared storage may not allow programs
    variables = {"SLURM_SUBMIT_DIR": folder, "PWD": folder, "HPSLURM_ATTEMPT": str(attempt.folder.number)}
    variables |= {"HPSLURM_OUTPUT_DIR": str(run.outputs), "HPSLURM_CHECKPOINT_DIR": str(run.checkpoints)}
    os.chmod(script, 0o700)  # for one that has srun start it again
    return subprocess.Popen(
        [*interpreter, script, *run.record.arguments],
        cwd=folder,
        env=os.environ | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )


def _follow(process: subprocess.Popen[bytes], attempt: Attempt, steps: ScriptSteps) -> None:
    lines, node, watchdog = OneTask(), os.environ["SLURMD_NODENAME"], Watchdog()

    def on_output(chunk: bytes) -> None:
        for _, line in lines.feed(chunk):
            attempt.on_output()
            steps.read_line(line)
            attempt.write(b"[%s] %s\n" % (node.encode(), as_last_drawn(line)))

    def tick() -> None:
        if process.poll() is not None:
            watchdog.note_exit()

    assert process.stdout
    watchdog.follow(process.stdout.fileno(), on_output, tick, _TICK_SECONDS, {})


def _has_left_a_process() -> bool:
    return any(each != os.getpid() for each in marked(f"SLURM_JOB_ID={os.environ['SLURM_JOB_ID']}"))


def _hidden_failure(run: RunDir, steps: ScriptSteps) -> str | None:
    """Of a script that has exited with 0."""
    if (line := run.record.abandons_step_at) and _has_left_a_process():
        return f"the srun on line {line} was cut off, as no 'wait' follows it"
    if run.record.expects_failed_steps or not steps.has_any_failed():
        return None
    if not run.record.retries_steps:
        return "an srun failed"
    others = run.record.steps_beside_tries
    if others is None or not steps.has_last_try_succeeded(others):
        return "no try of its srun is known to have succeeded"
    return None


def run_script(run: RunDir, arguments: list[str]) -> int:
    job = OwnJob(None)
    attempt = Attempt(run, job, queued_at=job.queued_at())
    record, names = attempt.record, hostlist.expand(os.environ["SLURM_JOB_NODELIST"])
    record.nodes = [NodeRanks(name=name, ranks=[]) for name in names]
    attempt.save()
    attempt.say(f"attempt {record.number}, job {job.name}, on {', '.join(names)}")
    try:
        process = _start(run, attempt, arguments[0])
    except OSError as error:
        attempt.conclude(Verdict(State.FAILED, 127, f"the script cannot start: {error}"))
        attempt.end()
        return 127

    def pass_on(number: int, _: object) -> None:
        if number == signal.SIGTERM:
            record.stop = Stop.SIGNAL
        process.send_signal(number)

    for name in _PASSED_ON:
        signal.signal(signal.Signals[name], pass_on)
    _follow(process, attempt, steps := ScriptSteps(job))
    status = shell_status(process.wait())
    record.stop = job.why_it_stops() or record.stop
    subject = f"array task {job.task}" if job.is_array else "the script"
    if record.stop:
        verdict = attempt.verdict(status)
    elif status:
        verdict = Verdict(State.FAILED, status, f"{subject} exited with status {status}")
    elif failure := _hidden_failure(run, steps):
        verdict = Verdict(State.FAILED, status := 1, f"{failure}, though {subject} went on and exited with 0")
    else:
        verdict = Verdict(State.SUCCEEDED, 0, f"{subject} went on after an srun had failed" if steps.failure else None)
    attempt.conclude(verdict)
    if verdict.state == State.FAILED:
        with ignoring("diagnose the log", OSError):
            cause = attempt.diagnose()
            if cause.kind == "unknown" and steps.failure:  # the script's last words came long after
                cause.evidence = steps.failure
    attempt.end()
    return status
