"""A job's secrets, which are taken from this process's environment."""

import os

from ...spec.findings import Finding
from ...spec.job import Job


def values(job: Job) -> dict[str, str]:
    return {name: os.environ[name] for name in job.secret_names() if name in os.environ}


def missing(job: Job) -> list[Finding]:
    return [
        job.error("secrets", f"{name} is not set here.", "Export it before you submit.")
        for name in job.secret_names()
        if not os.environ.get(name)
    ]


def written_in(script: str, job: Job) -> list[Finding]:
    return [
        job.error("secrets", f"the value of {name} is also written in the job.", "Take it out.")
        for name, value in values(job).items()
        if len(value) >= 8 and value in script
    ]
