"""What became of the sruns in someone's own script, as far as srun's messages and Slurm tell."""

import re
from collections import Counter
from functools import cached_property

from ..core import hostlist, slurm
from ..core.debug import ignoring
from ..core.errors import HpslurmError
from .own_job import OwnJob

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
_MOST_ERRORS = 100


class ScriptSteps:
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
        elif self._is_an_error(line) and len(self._errors) < _MOST_ERRORS:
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
