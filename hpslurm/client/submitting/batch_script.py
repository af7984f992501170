"""Submit an sbatch script of the user's as it is."""

import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from ...agent.core.errors import HpslurmError, InputError
from ...agent.core.wire import Json
from ...lint.failure_handling import FailureHandling
from ...lint.rules import lint_text
from ...render import batch_script
from ...render.batch_script import BatchScript
from ...render.facts import Facts
from ...render.placement import inventory
from ...render.script import check_root
from ...spec.findings import Finding
from ...spec.job import Job
from ...spec.load import FilePath, as_values
from ...spec.text import read_text
from ...spec.units import counted
from ..link import Link
from ..run import Run
from ..values import OnProgress
from . import code_checks, snapshot, upload
from .plans import new_run_id
from .refusals import slurms_words
from .submission import DryRun, warn_in_python


def is_batch_script(path: FilePath) -> bool:
    if Path(path).suffix.lower() in (".sbatch", ".slurm"):
        return True
    try:
        with Path(path).expanduser().open("rb") as file:
            start = file.read(1 << 16)
    except OSError:
        return False
    return Path(path).suffix.lower() not in (".yaml", ".yml", ".json") and bool(re.search(rb"(?m)^#SBATCH\s", start))


def _warnings(script: BatchScript, path: FilePath, facts: Facts) -> list[Finding]:
    # The run has a log that no requeue empties, text that sbatch can read, and a verdict of its own.
    harmless = ["log-truncation", "exit-status", *["auto-resume"] * (not facts.auto_resume)]
    found = [each for each in lint_text(script.text, str(path)) if each.check not in harmless]
    if log := script.option("--output") or script.option("--error"):
        problem = f"The run keeps the log, so {log.value} is not written."
        found.insert(0, Finding("log", "warning", problem, "Read it with 'hpslurm logs'.", f"{path}:{log.line}"))
    return found


def _request(script: BatchScript, name: str) -> str:
    nodes, array = script.count("--nodes"), script.option("--array")
    parts = [f"the script {name}", nodes and f"on {counted(nodes, 'node')}", array and f"as the array {array.value}"]
    return ", ".join(str(each) for each in parts if each)


class Prepared:
    """From a laptop the current folder is shipped. Elsewhere the script runs where it is called, as with sbatch."""

    def __init__(
        self, link: Link, facts: Facts, path: FilePath, arguments: Sequence[str], name: str | None, for_real: bool
    ) -> None:
        self._link, self._facts, file = link, facts, Path(path).expanduser()
        script = BatchScript(read_text(file))
        if not script.text.startswith("#!") or "\0" in script.text:
            raise InputError(f"{path}:1: a script must begin with #!. Put #!/bin/bash first.")
        check_root(facts.root)
        own_name, folder = script.option("--job-name"), script.option("--chdir")
        name = name or (own_name.value if own_name else "") or file.stem
        given = folder.value if folder else "."
        if link.transport.is_remote and not os.path.isabs(given) and given != ".":
            raise InputError(f"{path}: --chdir={given} is relative to this machine. Give a whole path on the cluster.")
        workdir = None if link.transport.is_remote and given == "." else os.path.abspath(given)
        self.job = Job(
            name=name, command=[each.replace("$", "$$") for each in ("sbatch", file.name, *arguments)], workdir=workdir
        )
        self.code, self.run_id = snapshot.take(self.job), new_run_id(name, facts, for_real)
        self.script = batch_script.wrapped(script, name, f"{facts.root}/runs/{self.run_id}", self.run_id, facts.python)
        self.warnings = [*_warnings(script, path, facts), *code_checks.warnings(self.job, self.code)]
        self.request = _request(script, file.name)
        handling = FailureHandling(script)
        self.record: Json = {
            "name": name, "request": self.request, "launcher": "sbatch", "nodes": script.count("--nodes") or 1,
            "arguments": list(arguments), "expects_failed_steps": handling.answers_for_its_steps(),
            "retries_steps": handling.retries(), "steps_beside_tries": handling.steps_beside_the_tries(),
            "abandons_step_at": handling.abandoned_step(),
            "commit": self.code.commit, "source": str(self.code.folder), "workdir": workdir, "ranks": 1, "after": [],
            "container": False, "efa": False, "resume": {}, "checkpoint_dir": None, "venv": None,
        }  # fmt: skip

    def _checked(self, answer: Json) -> Json:
        if mistake := answer.get("mistake"):
            raise InputError(f"--chdir: {mistake[1]}")
        if refusal := answer.get("refusal"):
            raise HpslurmError(
                f"Slurm refuses the script: {slurms_words(refusal)}. Check its #SBATCH lines.\n"
                f"The cluster has:\n{inventory(self._facts)}"
            )
        return answer

    def dry_run(self) -> DryRun:
        forecast = self._checked(self._link.ask("rehearse", record=self.record, script=self.script))
        return DryRun(
            self.request,
            self.script,
            self.code.file_count,
            self.code.size,
            forecast["start"],
            forecast["nodes"],
            self.warnings,
        )

    def submit(
        self, on_warning: Callable[[Finding], None] | None, on_progress: OnProgress | None, look: Json | None
    ) -> Run:
        for finding in self.warnings:
            (on_warning or warn_in_python)(finding)
        submission = upload.Submission("submit", self.run_id, self.run_id, None)
        request = {"record": self.record, "job": as_values(self.job), "script": self.script, "trials": None}
        answer = upload.submit(self._link, submission, self.code, on_progress, secrets={}, look=look, **request)
        return Run(self._link, self._checked(answer)["status"])
