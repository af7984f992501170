"""Train models on Slurm and SageMaker HyperPod.

Names are loaded on first use, so that importing hpslurm costs a command nothing.
"""

import importlib
import sys
from types import ModuleType
from typing import TYPE_CHECKING

__version__ = "0.1.0"

if TYPE_CHECKING:
    from .agent.core.errors import HpslurmError, InputError, UnreachableError
    from .aws.failures import ClusterFailedError
    from .client.admin import ClusterAdmin, list_clusters, quotas
    from .client.cluster import Cluster
    from .client.log_files import diagnose
    from .client.remote.connect import Connected, connect
    from .client.run import Run
    from .client.settings import use
    from .client.submitting.plans import render, validate
    from .client.submitting.submit import DryRun
    from .client.timeline import Report
    from .client.values import Attempt, Cause, Deleted, Diagnosis, Executed, LogLine, Pulled, Status, Trial
    from .client.writing.lint import lint
    from .render.facts import Node
    from .sandbox.control import Sandbox
    from .spec.findings import Finding, JobError
    from .spec.job import Container, Distribution, Job, Notify, Python, Random, Resume, Storage, Sweep
    from .spec.load import load_job
    from .transport.base import Prompts

__all__ = [
    "Attempt",
    "Cause",
    "Cluster",
    "ClusterAdmin",
    "ClusterFailedError",
    "Connected",
    "Container",
    "Deleted",
    "Diagnosis",
    "Distribution",
    "DryRun",
    "Executed",
    "Finding",
    "HpslurmError",
    "InputError",
    "Job",
    "JobError",
    "LogLine",
    "Node",
    "Notify",
    "Prompts",
    "Pulled",
    "Python",
    "Random",
    "Report",
    "Resume",
    "Run",
    "Sandbox",
    "Status",
    "Storage",
    "Sweep",
    "Trial",
    "UnreachableError",
    "connect",
    "diagnose",
    "lint",
    "list_clusters",
    "load_job",
    "quotas",
    "render",
    "use",
    "validate",
]  # fmt: skip

_MODULES = {
    "agent.core.errors": ("HpslurmError", "InputError", "UnreachableError"),
    "aws.failures": ("ClusterFailedError",),
    "client.admin": ("ClusterAdmin", "list_clusters", "quotas"),
    "client.writing.lint": ("lint",),
    "client.cluster": ("Cluster",),
    "client.remote.connect": ("Connected", "connect"),
    "client.log_files": ("diagnose",),
    "client.timeline": ("Report",),
    "client.submitting.plans": ("render", "validate"),
    "client.submitting.submit": ("DryRun",),
    "client.run": ("Run",),
    "client.settings": ("use",),
    "client.values": ("Attempt", "Cause", "Deleted", "Diagnosis", "Executed", "LogLine", "Pulled", "Status", "Trial"),
    "sandbox.control": ("Sandbox",),
    "render.facts": ("Node",),
    "spec.findings": ("Finding", "JobError"),
    "spec.job": ("Container", "Distribution", "Job", "Notify", "Python", "Random", "Resume", "Storage", "Sweep"),
    "spec.load": ("load_job",),
    "transport.base": ("Prompts",),
}


def __getattr__(name: str) -> object:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(importlib.import_module(f".{module}", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


class _Package(ModuleType):
    def __setattr__(self, name: str, value: object) -> None:
        """Importing the subpackages lint and render must not replace the public functions of those names."""
        if name not in __all__ or not isinstance(value, ModuleType):
            super().__setattr__(name, value)


sys.modules[__name__].__class__ = _Package
