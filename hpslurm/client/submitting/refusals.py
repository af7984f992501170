"""Explain what the head node and sbatch had to say about a job."""

import re

from ...agent.core.errors import HpslurmError
from ...agent.core.wire import Json
from ...render.placement import inventory
from ...render.plan import Plan
from ...spec.findings import Finding, JobError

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


def unless_refused(findings: list[Finding]) -> list[Finding]:
    for finding in findings:
        if finding.level == "error":
            raise HpslurmError(str(finding))
    return findings


def slurms_words(refusal: str) -> str:
    said = re.sub(r"(sbatch: )?(error: )?(Batch job submission failed: |allocation failure: )?", "", refusal)
    return "; ".join(line for line in said.splitlines() if not line.startswith("Try "))


def findings_in(answer: Json, plan: Plan) -> list[Finding]:
    job = plan.job
    findings = [job.warning(*each) for each in answer.get("warnings", ())]
    if mistake := answer.get("mistake"):
        raise JobError([job.error(*mistake)])
    if refusal := answer.get("refusal"):
        said = slurms_words(refusal)
        fix = next(
            (fix for pattern, fix in _REFUSAL_FIXES if re.search(pattern, said)), "Ask only for what the cluster has."
        )
        comparison = f"\nThe job asks for {plan.summary()}. The cluster has:\n{inventory(plan.facts)}"
        findings.append(
            Finding("sbatch", "error", f"Slurm refuses the job: {said}.", fix + comparison, job.places.get("", ""))
        )
    return findings
