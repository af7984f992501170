"""From a job to its script, with all that can be checked on the way. Nothing is written on the cluster."""

import os
import re
from typing import TYPE_CHECKING, NamedTuple

import msgspec

from ...agent.core.wire import Json
from ...render.facts import Facts
from ...render.plan import Plan, make_plan
from ...render.script import render_script
from ...render.slurm_options import salloc_options
from ...spec import slips, words
from ...spec.findings import Finding, JobError, raise_errors
from ...spec.job import Job, slug
from ...spec.load import FilePath, checked, load_job
from ..link import Link
from . import code_checks, secrets, snapshot
from .record import record_of
from .refusals import findings_in
from .snapshot import Snapshot

if TYPE_CHECKING:
    from ...agent.core.sweep.trials import Trials
    from ..cluster import Cluster

JobLike = Job | FilePath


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
    from ...spec import sweeps

    trials = sweeps.trials_of(job)
    return trials, list(sweeps.warnings(job, trials))


def check_recipe(job: Job, trials: "Trials | None", plan: Plan | None, code: Snapshot | None) -> None:
    """With `code`, the files that it names too."""
    if job.recipe:
        from . import recipe_checks

        raise_errors(recipe_checks.errors(job, trials, plan))
        raise_errors(recipe_checks.shipped_errors(job, trials, plan, code) if code else ())


def new_run_id(name: str, facts: Facts, for_real: bool) -> str:
    """By the cluster's clock, so that ids sort by age whoever submits."""
    digits = re.sub(r"\D", "", facts.time)
    return f"{slug(name)}-" + (f"{digits[2:8]}-{digits[8:14]}-{os.urandom(2).hex()}" if for_real else "preview")


def prepare(job: Job, facts: Facts, *, for_real: bool = False) -> Rendered:
    trials, remarks = _trials(job)
    plan, notes = make_plan(job, facts, trials.total if trials else None)
    check_recipe(job, trials, plan, None)
    run_id = new_run_id(job.name or "", facts, for_real)
    return Rendered(plan, run_id, render_script(plan, run_id), slips.warnings(job) + remarks + notes, trials)


def rendered(job: JobLike, cluster: "Cluster | None") -> Rendered:
    job = _as_job(job)
    return prepare(job, cluster.facts() if cluster else _assumed_facts(job))


def render(job: JobLike, cluster: "Cluster | None" = None) -> str:
    """The script that `submit` would use. With no cluster, for HyperPod and the job's `instance_type`."""
    return rendered(job, cluster).script


def validate(job: JobLike, cluster: "Cluster | None" = None) -> list[Finding]:
    """All that `submit` would object to or warn of. With no cluster, all that can be known without one."""
    findings: list[Finding] = []
    try:
        job, code = with_code(job)
        findings += [*code_checks.errors(job, code), *code_checks.warnings(job, code)]
        findings += [msgspec.structs.replace(each, level="warning") for each in secrets.missing(job)]
        if cluster or job.instance_type:
            result = rendered(job, cluster)
            findings += result.warnings
            check_recipe(job, result.trials, result.plan, code)
            if cluster:
                findings += rehearse(cluster.link, result, code)[1]
            request = result.plan.summary()
        else:
            trials, remarks = _trials(job)
            findings += slips.warnings(job) + remarks
            check_recipe(job, trials, None, code)
            request = "The job file is well formed; with an instance_type or a cluster, more can be checked"
    except JobError as error:
        return findings + error.findings
    if any(each.level == "error" for each in findings):
        return findings
    return [*findings, Finding("job", "ok", f"{request}.", place=job.places.get("", ""))]


def rehearse(link: Link, result: Rendered, code: Snapshot) -> tuple[Json, list[Finding]]:
    answer = link.ask("rehearse", record=record_of(result.plan, code, result.trials), script=result.script)
    return answer, findings_in(answer, result.plan)


def allocation(job: Job, facts: Facts) -> tuple[list[str], str]:
    """salloc's options for the nodes that `job` would get, and what they are in words."""
    plan, _ = make_plan(checked(job), facts)
    return salloc_options(plan), plan.summary(with_processes=False)
