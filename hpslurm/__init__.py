"""Train models on Slurm and SageMaker HyperPod.

Names are loaded on first use, so that importing hpslurm costs a command nothing.
"""

import importlib
from typing import TYPE_CHECKING

__version__ = "0.1.0"

if TYPE_CHECKING:
    from .agent.errors import HpslurmError, InputError, UnreachableError
    from .client.cluster import Cluster
    from .client.connect import Connected, connect
    from .client.plans import DryRun, render, validate
    from .client.run import Run
    from .client.settings import use
    from .client.values import Attempt, Deleted, Executed, LogLine, Pulled, Status
    from .sandbox.control import Sandbox
    from .script.facts import Node
    from .spec.findings import Finding, JobError
    from .spec.job import Container, Job, Python
    from .spec.load import load_job
    from .transport.base import Prompts

__all__ = [
    "Attempt", "Cluster", "Connected", "Container", "Deleted", "DryRun", "Executed", "Finding", "HpslurmError",
    "InputError", "Job", "JobError", "LogLine", "Node", "Prompts", "Pulled", "Python", "Run", "Sandbox", "Status",
    "UnreachableError", "connect", "load_job", "render", "use", "validate",
]  # fmt: skip

_MODULES = {
    "agent.errors": ("HpslurmError", "InputError", "UnreachableError"),
    "client.cluster": ("Cluster",),
    "client.connect": ("Connected", "connect"),
    "client.plans": ("DryRun", "render", "validate"),
    "client.run": ("Run",),
    "client.settings": ("use",),
    "client.values": ("Attempt", "Deleted", "Executed", "LogLine", "Pulled", "Status"),
    "sandbox.control": ("Sandbox",),
    "script.facts": ("Node",),
    "spec.findings": ("Finding", "JobError"),
    "spec.job": ("Container", "Job", "Python"),
    "spec.load": ("load_job",),
    "transport.base": ("Prompts",),
}


def __getattr__(name: str) -> object:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(importlib.import_module(f".{module}", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
