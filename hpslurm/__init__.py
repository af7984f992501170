"""Train models on Slurm and SageMaker HyperPod.

Names are loaded on first use, so that importing hpslurm costs a command nothing.
"""

import importlib
from typing import TYPE_CHECKING

__version__ = "0.1.0"

if TYPE_CHECKING:
    from .agent.errors import HpslurmError, InputError, UnreachableError
    from .client.cluster import Cluster
    from .client.plans import DryRun, render, validate
    from .client.run import Run
    from .client.values import Attempt, Deleted, Executed, LogLine, Pulled, Status
    from .sandbox.control import Sandbox
    from .script.facts import Node
    from .spec.findings import Finding, JobError
    from .spec.job import Container, Job, Python
    from .spec.load import load_job

__all__ = [
    "Attempt", "Cluster", "Container", "Deleted", "DryRun", "Executed", "Finding", "HpslurmError", "InputError",
    "Job", "JobError", "LogLine", "Node", "Pulled", "Python", "Run", "Sandbox", "Status", "UnreachableError",
    "load_job", "render", "validate",
]  # fmt: skip

_MODULES = {
    "agent.errors": ("HpslurmError", "InputError", "UnreachableError"),
    "client.cluster": ("Cluster",),
    "client.plans": ("DryRun", "render", "validate"),
    "client.run": ("Run",),
    "client.values": ("Attempt", "Deleted", "Executed", "LogLine", "Pulled", "Status"),
    "sandbox.control": ("Sandbox",),
    "script.facts": ("Node",),
    "spec.findings": ("Finding", "JobError"),
    "spec.job": ("Container", "Job", "Python"),
    "spec.load": ("load_job",),
}


def __getattr__(name: str) -> object:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(importlib.import_module(f".{module}", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
