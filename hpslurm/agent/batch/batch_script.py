"""Runs someone's own sbatch script as its batch shell would, and keeps its log and its result. It restarts nothing."""

import os
import re
import signal
import subprocess
from collections import Counter
from functools import cached_property

from ..core import hostlist, slurm
from ..core.debug import ignoring
from ..core.errors import HpslurmError
from ..core.processes import marked, shell_status
from ..core.records import NodeRanks
from ..core.srun_output import OneTask, as_last_drawn
from ..core.states import State, Stop
from ..core.store import RunDir
from .attempt import Attempt
from .exits import Verdict
from .own_job import OwnJob
from .watchdog import Watchdog

_PASSED_ON = ("SIGTERM", "SIGINT", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGQUIT", "SIGURG")
_TICK_SECONDS = 0.25
_TASKS_FAILED = re.compile(r"srun: error: .*: tasks? (\d[\d,-]*): ")
# An error that begins with the name of one of Slurm's functions is one that srun lives through.
_REFUSED = re.compile(
    r"srun: (error: (?!\w*_\w*[:( ]|ioctl|spank|If munged|WARNING)|fatal: |(unrecognized|invalid) option|option '"
    r"|command not found)"
)
_RETRIED = "Retrying step. Attempt number"  # by HyperPod
_ENDED_ON_PURPOSE = "srun: forcing job termination"  # as when the script kills a step that it has put in the background
_OF_A_KILLED_TASK = (": Killed", ": Terminated")
_OF_A_KILLED_STEP = "Timed out waiting for job step to complete"
_MAX_ERRORS = 100


class ScriptSteps:
    """What became of the script's sruns, as far as srun's messages and Slurm tell."""

    def __init__(self, job: OwnJob) -> None:
        self._job = job
        self._errors: dict[str, None] = {}  # in order, and since HyperPod last ran a step again
        self._failures_by_task: Counter[str] = Counter()
        self._kills_by_task: Counter[str] = Counter()
        self._steps_ended = 0  # on purpose
        self._was_retried = False

    def read_line(self, raw: bytes) -> None:
        if b"srun: " not in raw and _RETRIED.encode() not in raw:
            return
        line = raw.decode(errors="replace").strip()[:600]
        if _RETRIED in line:
            self._was_retried = True
            self._errors.clear()
        elif _ENDED_ON_PURPOSE in line:
            self._steps_ended += 1
        elif self._is_an_error(line) and len(self._errors) < _MAX_ERRORS:
            self._errors[line] = None

    def _is_an_error(self, line: str) -> bool:
        """Counts the tasks that it names. Each step that the script has ended excuses one kill of a task."""
        if not (found := _TASKS_FAILED.search(line)):
            return bool(_REFUSED.search(line)) and not (self._steps_ended and line.endswith(_OF_A_KILLED_STEP))
        try:
            tasks = hostlist.expand(f"[{found[1]}]")
        except ValueError:
            return True
        if line.endswith(_OF_A_KILLED_TASK) and all(self._kills_by_task[each] < self._steps_ended for each in tasks):
            self._kills_by_task.update(tasks)
            return False
        self._failures_by_task.update(tasks)
        return True

    @cached_property
    def _further_step(self) -> tuple[int | None, str]:
        """Its number is how many steps came before. Its messages are those that every srun here has."""
        one_task = [f"--jobid={self._job.own_id}", "--overlap", "--nodes=1", "--ntasks=1", "--chdir=/"]
        with ignoring("count the script's steps", HpslurmError, ValueError, IndexError):
            number, messages = slurm.Command("srun", *one_task, "printenv", "SLURM_STEP_ID").finish()
            return int(number.split()[-1]), messages
        return None, ""

    @property
    def failure(self) -> str | None:
        """srun's words on the first step that failed for good. A stale slurm.conf makes it complain of any step."""
        real = (line for line in self._errors if _TASKS_FAILED.search(line) or line not in self._further_step[1])
        return next(real, None)

    def has_any_failed(self) -> bool:
        """Slurm is asked for a script that sends srun's messages to a file. It also counts what was got over."""
        if not (self.failure or self._was_retried or self._job.requeues):
            with ignoring("ask Slurm whether a step failed", HpslurmError):
                shown = slurm.ask("scontrol", "--details", "show", "job", self._job.name)
                harmless = "0:|137:|143:" if self._steps_ended else "0:0"
                return bool(re.search(rf"DerivedExitCode=(?!{harmless})", shown))
        return bool(self.failure)

    def has_last_try_succeeded(self, other_steps: int) -> bool:
        """srun says nothing of a success, so the tries must outnumber the failures, on which all tasks must agree."""
        counts, started = set(self._failures_by_task.values()), self._further_step[0]
        return started is not None and not self._job.requeues and counts == {started - other_steps - 1}


def _start(run: RunDir, attempt: Attempt, script: str) -> subprocess.Popen[bytes]:
    folder = run.workdir
    with open(script, errors="surrogateescape") as file:
        interpreter = file.readline()[2:].strip().split(None, 1)  # shared storage may not allow programs
    variables = {"SLURM_SUBMIT_DIR": folder, "PWD": folder, "HPSLURM_ATTEMPT": str(attempt.folder.number)}
    variables |= {"HPSLURM_OUTPUT_DIR": str(run.outputs), "HPSLURM_CHECKPOINT_DIR": str(run.checkpoints)}
    os.chmod(script, 0o700)  # for one that has srun start it again
    command, env = [*interpreter, script, *run.record.arguments], os.environ | variables
    return subprocess.Popen(command, cwd=folder, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)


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


def _hidden_failure(run: RunDir, steps: ScriptSteps) -> str | None:
    """Of a script that has exited with 0."""
    leftovers = (each for each in marked(f"SLURM_JOB_ID={os.environ['SLURM_JOB_ID']}") if each != os.getpid())
    if (line := run.record.abandons_step_at) and any(leftovers):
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
