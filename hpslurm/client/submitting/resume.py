"""Go on with a run from its stored job: resume it, steer its sweep, or make up for its copy."""

import os
from collections.abc import Callable
from pathlib import Path

from ...agent.core.wire import Json
from ...render.plan import make_plan
from ...render.script import render_script
from ...spec import slips
from ...spec.findings import Finding, raise_errors
from ...spec.job import Job
from ...spec.load import Overrides, as_values, stored
from ..link import Link
from ..values import OnProgress, Status
from . import code_checks, secrets, snapshot, upload
from .plans import check_recipe
from .record import record_of
from .refusals import findings_in, unless_refused
from .snapshot import Snapshot
from .submission import make_ahead, warn_in_python


def resume(
    link: Link,
    status: Status,
    overrides: Overrides,
    update_code: bool,
    on_warning: Callable[[Finding], None] | None,
    on_progress: OnProgress | None,
    retries: bool = False,
) -> Json:
    """The new status. With no change, the stored script is submitted as it is."""
    warn = on_warning or warn_in_python
    values = link.ask("stored_job", run=status.run, changes=bool(overrides or update_code))
    before, job = stored(values, ()), stored(values, overrides)
    problems = secrets.missing(job)
    for key in ("name", "after", *("code",) * (not update_code and not job.workdir)):
        if getattr(job, key) != getattr(before, key):
            fix = "Add --update-code." if key == "code" else "Submit a new run."
            problems.append(job.error(key, "cannot change when a run is resumed.", fix))
    if _defining(job) != _defining(before):
        problems.append(job.error("sweep", "its trials cannot change when it is resumed.", "Submit a new sweep."))
    if (before.workdir and not job.workdir and not update_code) or (update_code and job.workdir):
        problems.append(job.error("workdir", "a job ships code only if it has none.", "Use --update-code just then."))
    raise_errors(problems)
    code = snapshot.take(job) if update_code else Snapshot(Path(), [], None)
    plan = None
    change: Json | None = None
    if overrides or update_code:
        facts = link.facts()
        plan, notes = make_plan(job, facts, status.sweep.total if status.sweep else None)
        notes += [*code_checks.errors(job, code), *code_checks.warnings(job, code)] if update_code else []
        for note in raise_errors(slips.warnings(job) + notes):
            warn(note)
        check_recipe(job, None, plan, code if update_code else None)
        record = record_of(plan, code, None)
        make_ahead(link, plan, record, status.run, None, warn)
        change = {"record": record, "job": as_values(job), "script": render_script(plan, status.run)}
        change["names_parallel"] = job.places.get("sweep.parallel") != before.places.get("sweep.parallel")
    draft = f"{status.run}.{os.urandom(4).hex()}"
    answer = upload.submit(
        link,
        upload.Submission("resume", status.run, draft, status.job_id),
        code,
        on_progress,
        draft=draft,
        change=change,
        ships=update_code,
        retries=retries,
        secrets=secrets.values(job),
    )
    if answer.get("refusal") or answer.get("mistake") or answer.get("warnings"):
        plan = plan or make_plan(job, link.facts())[0]
        for finding in unless_refused(findings_in(answer, plan)):
            warn(finding)
    return dict(answer["status"])


def _defining(job: Job) -> object:
    return job.sweep and (job.sweep.grid, job.sweep.trials, job.sweep.random, job.sweep.decimal_comma)


def steer(link: Link, run: str, parallel: int | None, retries: bool) -> Json:
    """New workers need the job's secrets."""
    job = stored(link.ask("stored_job", run=run, may_live=True), ())
    raise_errors(secrets.missing(job))
    return dict(link.ask("steer", run=run, parallel=parallel, retries=retries, secrets=secrets.values(job)))


def sync(link: Link, run: str) -> Json:
    """Such of the job's secrets as are set here go along, since the copy or the snapshot may need them."""
    from ..storage.cluster import weka_login

    job = stored(link.ask("stored_job", run=run, may_live=True), ())
    return dict(link.ask_aloud("sync", run=run, secrets=weka_login() | secrets.values(job)))
