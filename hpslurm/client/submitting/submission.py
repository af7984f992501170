"""Submit a job, or only ask Slurm whether it would take it."""

import warnings
from collections.abc import Callable

import msgspec

from ...agent.core.wire import Json
from ...render.facts import Facts
from ...render.plan import Plan
from ...render.slurm_options import look_at_root
from ...spec.findings import Finding, JobError, raise_errors
from ...spec.job import Job
from ...spec.load import as_values
from ..link import Link
from ..run import Run
from ..values import OnProgress
from . import code_checks, secrets, upload
from .plans import Rendered, check_recipe, prepare, rehearse
from .record import record_of
from .refusals import findings_in, unless_refused
from .snapshot import Snapshot


class DryRun(msgspec.Struct):
    """What `submit` would do. `start` and `nodes` are Slurm's forecast."""

    request: str
    script: str
    files: int
    bytes: int
    start: str | None
    nodes: str | None
    warnings: list[Finding]


def warn_in_python(finding: Finding) -> None:
    warnings.warn(str(finding), stacklevel=4)


def _get_ready(facts: Facts, job: Job, code: Snapshot, for_real: bool) -> tuple[Rendered, list[Finding]]:
    errors = [*code_checks.errors(job, code), *secrets.missing(job)]
    try:
        result = prepare(job, facts, for_real=for_real)
        check_recipe(job, result.trials, result.plan, code)
    except JobError as error:
        raise JobError(errors + error.findings) from None
    raise_errors(errors + secrets.written_in(result.script, job))
    return result, [*result.warnings, *code_checks.warnings(job, code)]


def dry_run(link: Link, facts: Facts, job: Job, code: Snapshot) -> DryRun:
    result, notes = _get_ready(facts, job, code, for_real=False)
    forecast, findings = rehearse(link, result, code)
    notes += unless_refused(findings)
    return DryRun(
        result.plan.summary(), result.script, code.file_count, code.size, forecast["start"], forecast["nodes"], notes
    )


def submit(
    link: Link,
    facts: Facts,
    job: Job,
    code: Snapshot,
    on_warning: Callable[[Finding], None] | None,
    on_progress: OnProgress | None,
    is_one_machine: bool,
) -> Run:
    warn = on_warning or warn_in_python
    result, notes = _get_ready(facts, job, code, for_real=True)
    for note in notes:
        warn(note)
    look = None if is_one_machine else look_at_root(result.plan)
    record = record_of(result.plan, code, result.trials)
    make_ahead(link, result.plan, record, result.run_id, look, warn)
    answer = upload.submit(
        link,
        upload.Submission("submit", result.run_id, result.run_id, None),
        code,
        on_progress,
        record=record,
        job=as_values(job),
        script=result.script,
        trials=result.trials and {"definition": result.trials.definition, "rows": result.trials.rows.decode()},
        secrets=secrets.values(job),
        look=look,
    )
    for finding in unless_refused(findings_in(answer, result.plan)):
        warn(finding)
    return Run(link, answer["status"])


def make_ahead(
    link: Link, plan: Plan, record: Json, run: str, look: Json | None, warn: Callable[[Finding], None]
) -> None:
    """The venv and the image, while no GPU is held."""
    if record["needs"]:
        answer = link.ask_aloud("make_ahead", record=record, secrets=secrets.values(plan.job), run=run, look=look)
        for finding in findings_in(answer, plan):
            warn(finding)
