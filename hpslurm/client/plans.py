"""A job's way to the cluster: read, check, probe, render; then upload and sbatch, or only report."""

import os
import re
import warnings
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NamedTuple

import msgspec

from ..agent.errors import HpslurmError
from ..agent.wire import Json
from ..script.facts import Facts
from ..script.placement import inventory
from ..script.plan import Plan, make_plan
from ..script.render import render_script
from ..spec import rules, words
from ..spec.findings import Finding, JobError, closest, raise_errors
from ..spec.job import Job, slug
from ..spec.load import FilePath, checked, load_job
from . import snapshot
from .run import Run

if TYPE_CHECKING:
    from .cluster import Cluster

JobLike = Job | FilePath

_REFUSAL_FIXES = (
    ("[Ii]nvalid account|account/partition", "Set 'account' to one of yours; 'sacctmgr show associations' lists them."),
    ("[Ii]nvalid qos", "Set 'qos' to one that you may use, or remove it."),
    ("[Rr]eservation", "Check 'reservation' against 'scontrol show reservations'."),
    ("[Ii]nvalid feature", "Check 'constraint' against the features in 'hpslurm nodes --json'."),
    ("generic resource", "Remove GPU options from 'sbatch'; hpslurm asks for GPUs where Slurm tracks them."),
    (
        "unrecognized option|invalid option|ambiguous|[Ii]nvalid (--|directive|argument)",
        "Correct the options in 'sbatch'.",
    ),
    ("job array", "Keep the array's highest index below the cluster's MaxArraySize."),
    ("QOS|policy|MaxJobCount|temporarily unable", "A limit on jobs or their size was reached. Ask for less, or wait."),
    ("[Aa]ccess|permission denied|not permitted", "Choose a partition that you may use, and no negative 'nice'."),
    ("batch script", "The template must begin with #!/bin/bash."),
)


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


def _as_job(job: JobLike) -> Job:
    job = checked(job) if isinstance(job, Job) else load_job(job)
    if job.name:
        return job
    command = words.command_words(job.command or "script")
    program = os.path.basename(words.literal(words.python_file(command) or command[0]))
    return msgspec.structs.replace(job, name=slug(os.path.splitext(program)[0]))


def _assumed_facts(job: Job) -> Facts:
    if not job.instance_type:
        fix = "Set it, for example to ml.p5.48xlarge, or let hpslurm ask a cluster."
        raise JobError([job.error("instance_type", "is needed to work offline.", fix)])
    root = os.environ.get("HPSLURM_ROOT")
    return Facts(root=root.rstrip("/")) if root else Facts()


def prepare(job: Job, cluster: "Cluster | None", *, for_real: bool = False) -> Rendered:
    facts = cluster.facts() if cluster else _assumed_facts(job)
    plan, notes = make_plan(job, facts)
    # The cluster's clock, so that ids sort by age whoever submits.
    digits = re.sub(r"\D", "", facts.time)
    ending = f"{digits[2:8]}-{digits[8:14]}-{os.urandom(2).hex()}" if for_real else "preview"
    run_id = f"{slug(job.name or '')}-{ending}"
    return Rendered(plan, run_id, render_script(plan, run_id), rules.warnings(job) + notes)


def rendered(job: JobLike, cluster: "Cluster | None") -> Rendered:
    return prepare(_as_job(job), cluster)


def render(job: JobLike, cluster: "Cluster | None" = None) -> str:
    """The script that `submit` would use. With no cluster, for HyperPod and the job's `instance_type`."""
    return rendered(job, cluster).script


def validate(job: JobLike, cluster: "Cluster | None" = None) -> list[Finding]:
    """All that `submit` would object to or warn of. With no cluster, all that can be known without one."""
    findings: list[Finding] = []
    try:
        job = _as_job(job)
        code = snapshot.take(job)
        findings += [*_program_errors(job, code), *snapshot.warnings(job, code)]
        findings += [job.warning("secrets", problem, fix) for problem, fix in _missing_secrets(job)]
        if cluster or job.instance_type:
            result = prepare(job, cluster)
            findings += result.warnings
            if cluster:
                findings += _rehearse(cluster, result, code)[1]
            request = result.plan.summary()
        else:
            findings += rules.warnings(job)
            request = "The job file is well formed; with an instance_type or a cluster, more can be checked"
    except JobError as error:
        return findings + error.findings
    if any(each.level == "error" for each in findings):
        return findings
    return [*findings, Finding("job", "ok", f"{request}.", place=job.places.get("", ""))]


def dry_run(cluster: "Cluster", job: JobLike) -> DryRun:
    result, code, notes = _get_ready(cluster, job, for_real=False)
    forecast, findings = _rehearse(cluster, result, code)
    notes += _unless_refused(findings)
    shipped = sum("folder" not in entry for entry in code.entries)
    return DryRun(result.plan.summary(), result.script, shipped, code.size, forecast["start"], forecast["nodes"], notes)


def submit(cluster: "Cluster", job: JobLike, on_warning: Callable[[Finding], None] | None) -> Run:
    warn = on_warning or (lambda finding: warnings.warn(str(finding), stacklevel=4))
    result, code, notes = _get_ready(cluster, job, for_real=True)
    job = result.plan.job
    for note in notes:
        warn(note)
    answer = cluster.link.ask(
        "submit",
        code.contents(),
        run=result.run_id,
        record=_record(result.plan, code),
        job=msgspec.to_builtins(msgspec.structs.replace(job, places={})),
        script=result.script,
        code=code.entries,
        secrets={name: os.environ[name] for name in job.secrets},
    )
    for finding in _unless_refused(_findings_in(answer, result.plan)):
        warn(finding)
    return Run(cluster.link, answer["status"])


def _get_ready(cluster: "Cluster", job: JobLike, for_real: bool) -> tuple[Rendered, snapshot.Snapshot, list[Finding]]:
    job = _as_job(job)
    code = snapshot.take(job)
    errors = [*_program_errors(job, code), *(job.error("secrets", *each) for each in _missing_secrets(job))]
    try:
        result = prepare(job, cluster, for_real=for_real)
    except JobError as error:
        raise JobError(errors + error.findings) from None
    for name in job.secrets:
        if len(value := os.environ.get(name, "")) >= 8 and value in result.script:
            errors.append(job.error("secrets", f"the value of {name} is also written in the job.", "Take it out."))
    raise_errors(errors)
    return result, code, [*result.warnings, *snapshot.warnings(job, code)]


def _missing_secrets(job: Job) -> list[tuple[str, str]]:
    return [
        (f"{name} is not set here.", "Export it before you submit.") for name in job.secrets if not os.environ.get(name)
    ]


def _program_errors(job: Job, code: snapshot.Snapshot) -> Iterator[Finding]:
    """A program that was not shipped is better found now than after hours in the queue."""
    command = words.command_words(job.command or [])
    if not command or job.workdir or job.setup or job.before:
        return
    word = words.python_file(command) or command[0]
    text, is_python = words.literal(word), word is not command[0] or words.python_file(command) is not None
    name = os.path.normpath(text)
    shipped = {entry["name"]: entry for entry in code.entries}
    through_link = any("link" in shipped.get(name[:at], ()) for at, letter in enumerate(name) if letter == "/")
    if words.variables(word) or os.path.isabs(text) or through_link:
        return
    if not is_python and "/" not in text:
        if name.endswith(".sh") and name in shipped:
            yield job.error("command", f"{text} is not looked for in the code folder.", f"Write 'bash {text}'.")
    elif name not in shipped:
        if os.path.lexists(code.folder / name):
            problem, fix = (
                "is ignored or outside the code folder, so it is not shipped",
                "Check .gitignore, .hpslurmignore and 'code'.",
            )
        else:
            near = closest(name, list(shipped)[:5000])
            problem, fix = (
                f"is not in {code.folder}",
                f"Did you mean {near}?" if near else "Correct it, or set 'code'.",
            )
        yield job.error("command", f"{text} {problem}.", fix)
    elif not is_python and not shipped[name].get("mode", 0o100) & 0o100:
        yield job.error("command", f"{text} is not executable.", f"Run 'chmod +x {text}'.")


def _record(plan: Plan, code: snapshot.Snapshot) -> Json:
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
        "after": job.after,
        "container": job.container is not None,
        **{key: plan.path(path) if path else None for key, path in paths.items()},
    }


def _rehearse(cluster: "Cluster", result: Rendered, code: snapshot.Snapshot) -> tuple[Json, list[Finding]]:
    answer = cluster.link.ask("rehearse", record=_record(result.plan, code), script=result.script)
    return answer, _findings_in(answer, result.plan)


def _unless_refused(findings: list[Finding]) -> list[Finding]:
    for finding in findings:
        if finding.level == "error":
            raise HpslurmError(str(finding))
    return findings


def _findings_in(answer: Json, plan: Plan) -> list[Finding]:
    job = plan.job
    findings = [job.warning(*each) for each in answer.get("warnings", ())]
    if mistake := answer.get("mistake"):
        raise JobError([job.error(*mistake)])
    if refusal := answer.get("refusal"):
        said = re.sub(r"(sbatch: )?(error: )?(Batch job submission failed: |allocation failure: )?", "", refusal)
        said = "; ".join(line for line in said.splitlines() if not line.startswith("Try "))
        fix = next(
            (fix for pattern, fix in _REFUSAL_FIXES if re.search(pattern, said)), "Ask only for what the cluster has."
        )
        comparison = f"\nThe job asks for {plan.summary()}. The cluster has:\n{inventory(plan.facts)}"
        findings.append(
            Finding("sbatch", "error", f"Slurm refuses the job: {said}.", fix + comparison, job.places.get("", ""))
        )
    return findings
