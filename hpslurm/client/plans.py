"""A job's way to the cluster: read, check, probe, render; then upload and sbatch, or only report."""

import os
import re
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import msgspec

from ..agent.wire import Json
from ..script.facts import Facts
from ..script.needs import needs_of
from ..script.plan import Plan, make_plan
from ..script.render import render_script
from ..script.slurm_options import look_at_root, salloc_options
from ..spec import rules, units, words
from ..spec.findings import Finding, JobError, raise_errors
from ..spec.job import Job, slug
from ..spec.load import FilePath, Overrides, as_values, checked, load_job, stored
from . import code_checks, snapshot, upload
from .link import Link
from .refusals import findings_in, unless_refused
from .run import Run
from .snapshot import Snapshot
from .values import OnProgress, Status

if TYPE_CHECKING:
    from ..agent.sweep.trials import Trials
    from .cluster import Cluster

JobLike = Job | FilePath


class DryRun(msgspec.Struct):
    """What `submit` would do. `start` and `nodes` are Slurm's forecast."""

    request: str
    script: str
    files: int
    bytes: int
    start: str | None
    nodes: str | None
    warnings: list[Finding]


class Rendered(NamedTuple):
    plan: Plan
    run_id: str
    script: str
    warnings: list[Finding]
    trials: "Trials | None"


def _as_job(job: JobLike) -> Job:
    job = checked(job) if isinstance(job, Job) else load_job(job)
    if job.name:
        return job
    command = words.command_words(job.command or job.recipe.get("technique") or "script")
    program = os.path.basename(words.literal(words.python_file(command) or command[0]))
    return msgspec.structs.replace(job, name=slug(os.path.splitext(program)[0]))


def with_code(job: JobLike) -> tuple[Job, Snapshot]:
    job = _as_job(job)
    return job, snapshot.take(job)


def _assumed_facts(job: Job) -> Facts:
    if not job.instance_type:
        fix = "Set it, for example to ml.p5.48xlarge, or let hpslurm ask a cluster."
        raise JobError([job.error("instance_type", "is needed to work offline.", fix)])
    root = os.environ.get("HPSLURM_ROOT")
    return Facts(root=root.rstrip("/")) if root else Facts()


def _trials(job: Job) -> tuple["Trials | None", list[Finding]]:
    if not job.sweep:
        return None, []
    from ..spec import sweeps

    trials = sweeps.trials_of(job)
    return trials, list(sweeps.warnings(job, trials))


def _check_recipe(job: Job, trials: "Trials | None", plan: Plan | None, code: Snapshot | None) -> None:
    """With `code`, the files that it names too."""
    if job.recipe:
        from . import recipe_checks

        raise_errors(recipe_checks.errors(job, trials, plan))
        raise_errors(recipe_checks.shipped_errors(job, trials, plan, code) if code else ())


def new_run_id(name: str, facts: Facts, for_real: bool) -> str:
    """By the cluster's clock, so that ids sort by age whoever submits."""
    digits = re.sub(r"\D", "", facts.time)
    return f"{slug(name)}-" + (f"{digits[2:8]}-{digits[8:14]}-{os.urandom(2).hex()}" if for_real else "preview")


def _prepare(job: Job, facts: Facts, *, for_real: bool = False) -> Rendered:
    trials, remarks = _trials(job)
    plan, notes = make_plan(job, facts, trials.total if trials else None)
    _check_recipe(job, trials, plan, None)
    run_id = new_run_id(job.name or "", facts, for_real)
    return Rendered(plan, run_id, render_script(plan, run_id), rules.warnings(job) + remarks + notes, trials)


def rendered(job: JobLike, cluster: "Cluster | None") -> Rendered:
    job = _as_job(job)
    return _prepare(job, cluster.facts() if cluster else _assumed_facts(job))


def render(job: JobLike, cluster: "Cluster | None" = None) -> str:
    """The script that `submit` would use. With no cluster, for HyperPod and the job's `instance_type`."""
    return rendered(job, cluster).script


def validate(job: JobLike, cluster: "Cluster | None" = None) -> list[Finding]:
    """All that `submit` would object to or warn of. With no cluster, all that can be known without one."""
    findings: list[Finding] = []
    try:
        job, code = with_code(job)
        findings += [*code_checks.errors(job, code), *code_checks.warnings(job, code)]
        findings += [job.warning("secrets", problem, fix) for problem, fix in _missing_secrets(job)]
        if cluster or job.instance_type:
            result = rendered(job, cluster)
            findings += result.warnings
            _check_recipe(job, result.trials, result.plan, code)
            if cluster:
                findings += _rehearse(cluster.link, result, code)[1]
            request = result.plan.summary()
        else:
            trials, remarks = _trials(job)
            findings += rules.warnings(job) + remarks
            _check_recipe(job, trials, None, code)
            request = "The job file is well formed; with an instance_type or a cluster, more can be checked"
    except JobError as error:
        return findings + error.findings
    if any(each.level == "error" for each in findings):
        return findings
    return [*findings, Finding("job", "ok", f"{request}.", place=job.places.get("", ""))]


def dry_run(link: Link, facts: Facts, job: Job, code: Snapshot) -> DryRun:
    result, notes = _get_ready(facts, job, code, for_real=False)
    forecast, findings = _rehearse(link, result, code)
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
    warn = on_warning or (lambda finding: warnings.warn(str(finding), stacklevel=4))
    result, notes = _get_ready(facts, job, code, for_real=True)
    for note in notes:
        warn(note)
    look = None if is_one_machine else look_at_root(result.plan)
    record = _record(result.plan, code, result.trials)
    _make_ahead(link, result.plan, record, result.run_id, look, warn)
    answer = upload.submit(
        link,
        upload.Submission("submit", result.run_id, result.run_id, None),
        code,
        on_progress,
        record=record,
        job=as_values(job),
        script=result.script,
        trials=result.trials and {"definition": result.trials.definition, "rows": result.trials.rows.decode()},
        secrets=_secrets(job),
        look=look,
    )
    for finding in unless_refused(findings_in(answer, result.plan)):
        warn(finding)
    return Run(link, answer["status"])


def _make_ahead(
    link: Link, plan: Plan, record: Json, run: str, look: Json | None, warn: Callable[[Finding], None]
) -> None:
    """The venv and the image, while no GPU is held."""
    if record["needs"]:
        answer = link.ask_aloud("make_ahead", record=record, secrets=_secrets(plan.job), run=run, look=look)
        for finding in findings_in(answer, plan):
            warn(finding)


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
    warn = on_warning or (lambda finding: warnings.warn(str(finding), stacklevel=4))
    values = link.ask("stored_job", run=status.run, changes=bool(overrides or update_code))
    before, job = stored(values, ()), stored(values, overrides)
    problems = [job.error("secrets", *each) for each in _missing_secrets(job)]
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
        facts = msgspec.convert(link.ask("probe"), Facts)
        plan, notes = make_plan(job, facts, status.sweep.total if status.sweep else None)
        notes += [*code_checks.errors(job, code), *code_checks.warnings(job, code)] if update_code else []
        for note in raise_errors(rules.warnings(job) + notes):
            warn(note)
        _check_recipe(job, None, plan, code if update_code else None)
        record = _record(plan, code, None)
        _make_ahead(link, plan, record, status.run, None, warn)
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
        secrets=_secrets(job),
    )
    if answer.get("refusal") or answer.get("mistake") or answer.get("warnings"):
        plan = plan or make_plan(job, msgspec.convert(link.ask("probe"), Facts))[0]
        for finding in unless_refused(findings_in(answer, plan)):
            warn(finding)
    return dict(answer["status"])


def _defining(job: Job) -> object:
    return job.sweep and (job.sweep.grid, job.sweep.trials, job.sweep.random, job.sweep.decimal_comma)


def steer(link: Link, run: str, parallel: int | None, retries: bool) -> Json:
    """New workers need the job's secrets."""
    job = stored(link.ask("stored_job", run=run, may_live=True), ())
    raise_errors(job.error("secrets", *each) for each in _missing_secrets(job))
    return dict(link.ask("steer", run=run, parallel=parallel, retries=retries, secrets=_secrets(job)))


def _secrets(job: Job) -> dict[str, str]:
    return {name: os.environ[name] for name in job.secret_names()}


def allocation(job: Job, facts: Facts) -> tuple[list[str], str]:
    """salloc's options for the nodes that `job` would get, and what they are in words."""
    plan, _ = make_plan(checked(job), facts)
    return salloc_options(plan), plan.summary(with_processes=False)


def _get_ready(facts: Facts, job: Job, code: Snapshot, for_real: bool) -> tuple[Rendered, list[Finding]]:
    errors = [*code_checks.errors(job, code), *(job.error("secrets", *each) for each in _missing_secrets(job))]
    try:
        result = _prepare(job, facts, for_real=for_real)
        _check_recipe(job, result.trials, result.plan, code)
    except JobError as error:
        raise JobError(errors + error.findings) from None
    for name in job.secret_names():
        if len(value := os.environ.get(name, "")) >= 8 and value in result.script:
            errors.append(job.error("secrets", f"the value of {name} is also written in the job.", "Take it out."))
    raise_errors(errors)
    return result, [*result.warnings, *code_checks.warnings(job, code)]


def _missing_secrets(job: Job) -> list[tuple[str, str]]:
    return [
        (f"{name} is not set here.", "Export it before you submit.")
        for name in job.secret_names()
        if not os.environ.get(name)
    ]


def _recipe_record(plan: Plan, trials: "Trials | None") -> Json:
    from ..recipes.parameters import FROM_EARLIER_RUN, TRAINING
    from ..spec.recipes import technique_of
    from .recipe_checks import on_the_cluster

    job = plan.job
    return {
        "files": on_the_cluster(plan, trials),
        "has_bash": bool(job.before or job.setup),
        "takes_model": FROM_EARLIER_RUN in job.recipe.values(),
        "makes_model": technique_of(job) in TRAINING,
    }


def _record(plan: Plan, code: Snapshot, trials: "Trials | None") -> Json:
    """What the agent needs to know of a job, which does not read job files."""
    job = plan.job
    paths = {"workdir": job.workdir, "checkpoint_dir": job.checkpoint_dir, "venv": job.python and job.python.venv}
    return {
        "name": job.name,
        "request": plan.summary(),
        "launcher": plan.launcher,
        "nodes": job.nodes,
        "ranks": plan.ranks,
        "commit": code.commit,
        "source": str(code.folder),
        "after": job.after,
        "container": job.container is not None,
        "efa": bool(plan.instance and plan.instance.efa_devices),
        "resume": {
            key: units.seconds(value) if key in ("hang_timeout", "warn_after", "grace") else value
            for key, value in msgspec.to_builtins(job.resume).items()
        },
        "sweep": plan.workers and plan.workers.settings,
        "notify": msgspec.to_builtins(job.notify),
        "needs": needs_of(plan),
        "recipe": _recipe_record(plan, trials) if job.recipe else None,
        "storage": {
            "prefetch": [plan.path(path) for path in job.storage.prefetch],
            "sync_to": job.storage.sync_to and plan.path(job.storage.sync_to),
            "sync_every": units.seconds(job.storage.sync_every),
            "snapshot": job.storage.snapshot,
        }
        if job.storage
        else {},
        **{key: plan.path(path) if path else None for key, path in paths.items()},
    }


def _rehearse(link: Link, result: Rendered, code: Snapshot) -> tuple[Json, list[Finding]]:
    answer = link.ask("rehearse", record=_record(result.plan, code, result.trials), script=result.script)
    return answer, findings_in(answer, result.plan)


def sync(link: Link, run: str) -> Json:
    """Such of the job's secrets as are set here go along, since the copy or the snapshot may need them."""
    from .storage import weka_login

    names = stored(link.ask("stored_job", run=run, may_live=True), ()).secret_names()
    secrets = weka_login() | {name: os.environ[name] for name in names if name in os.environ}
    return dict(link.ask_aloud("sync", run=run, secrets=secrets))
