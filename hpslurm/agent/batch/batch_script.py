"""Runs someone's own sbatch script as its batch shell would, and keeps its log and its result. It restarts nothing."""

import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

from ..core import hostlist
from ..core.debug import ignoring
from ..core.processes import marked, shell_status
from ..core.records import NodeRanks
from ..core.srun_output import OneTask, as_last_drawn
from ..core.states import State, Stop
from ..core.store import RunDir
from . import bash_reports
from .attempt import Attempt
from .exits import Verdict
from .own_job import OwnJob
from .script_verdict import SlurmEvidence, judge
from .watchdog import Watchdog

_PASSED_ON = ("SIGTERM", "SIGINT", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGQUIT", "SIGURG")
_TICK_SECONDS = 0.25
_FORK_SECONDS = 0.5  # for a step in the background to start


def _start(run: RunDir, attempt: Attempt, script: str, reports: Path | None) -> subprocess.Popen[bytes]:
    folder = run.workdir
    with open(script, errors="surrogateescape") as file:
        interpreter = file.readline()[2:].strip().split(None, 1)  # shared storage may not allow programs
    variables = {"SLURM_SUBMIT_DIR": folder, "PWD": folder, "HPSLURM_ATTEMPT": str(attempt.folder.number)}
    variables |= {"HPSLURM_OUTPUT_DIR": str(run.outputs), "HPSLURM_CHECKPOINT_DIR": str(run.checkpoints)}
    variables |= bash_reports.variables(reports, interpreter)
    os.chmod(script, 0o700)  # for one that has srun start it again
    command, env = [*interpreter, script, *run.record.arguments], os.environ | variables
    return subprocess.Popen(command, cwd=folder, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)


def _follow(process: subprocess.Popen[bytes], attempt: Attempt, evidence: SlurmEvidence) -> None:
    lines, node, watchdog = OneTask(), os.environ["SLURMD_NODENAME"], Watchdog()

    def on_output(chunk: bytes) -> None:
        for _, line in lines.feed(chunk):
            attempt.on_output()
            evidence.read_line(line)
            attempt.write(b"[%s] %s\n" % (node.encode(), as_last_drawn(line)))

    def tick() -> None:
        if process.poll() is not None:
            watchdog.note_exit()

    assert process.stdout
    watchdog.follow(process.stdout.fileno(), on_output, tick, _TICK_SECONDS, {})


def _after_exit_0(
    attempt: Attempt, subject: str, reports: Path | None, script: str, evidence: SlurmEvidence
) -> Verdict:
    if any(each != os.getpid() for each in marked(f"SLURM_JOB_ID={os.environ['SLURM_JOB_ID']}")):
        time.sleep(_FORK_SECONDS)
    failure, handled, warning = judge(bash_reports.BashReports(reports, script), evidence)
    if failure:
        return Verdict(State.FAILED, 1, f"{failure}, though {subject} went on and exited with 0")
    if warning:
        attempt.say(f"warning: the job {warning}")
        attempt.record.lasting_warnings = [warning]
    return Verdict(State.SUCCEEDED, 0, handled and f"{subject} went on after {handled} had failed")


def run_script(run: RunDir, arguments: list[str]) -> int:
    reports = bash_reports.make_folder()
    try:
        return _run(run, arguments[0], reports)
    finally:
        if reports:
            shutil.rmtree(reports, ignore_errors=True)


def _run(run: RunDir, script: str, reports: Path | None) -> int:
    job = OwnJob(None)
    attempt = Attempt(run, job, queued_at=job.queued_at())
    record, names = attempt.record, hostlist.expand(os.environ["SLURM_JOB_NODELIST"])
    record.nodes = [NodeRanks(name=name, ranks=[]) for name in names]
    attempt.save()
    attempt.say(f"attempt {record.number}, job {job.name}, on {', '.join(names)}")
    try:
        process = _start(run, attempt, script, reports)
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
    _follow(process, attempt, evidence := SlurmEvidence(job))
    status = shell_status(process.wait())
    record.stop = job.why_it_stops() or record.stop
    subject = f"array task {job.task}" if job.is_array else "the script"
    if record.stop:
        verdict = attempt.verdict(status)
    elif status:
        verdict = Verdict(State.FAILED, status, f"{subject} exited with status {status}")
    else:
        verdict = _after_exit_0(attempt, subject, reports, script, evidence)
        status = verdict.exit_code or 0
    attempt.conclude(verdict)
    if verdict.state == State.FAILED:
        with ignoring("diagnose the log", OSError):
            cause = attempt.diagnose()
            if cause.kind == "unknown" and evidence.errors:  # the script's last words came long after
                cause.evidence = evidence.errors[0]
    attempt.end()
    return status
