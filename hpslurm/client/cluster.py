"""A Slurm cluster: submit jobs to it, and find its runs."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import msgspec

from ..script.facts import Facts, Node
from . import target
from .link import Link, finish
from .run import Run
from .values import State

if TYPE_CHECKING:
    from ..spec.findings import Finding
    from .plans import DryRun, JobLike


class Cluster:
    """`name` is `local` or `sandbox`. Without one: HPSLURM_CLUSTER, else this machine's Slurm, else the sandbox."""

    def __init__(self, name: str | None = None, *, root: str | None = None) -> None:
        found = target.resolve(name, root)
        self.name = found.name
        self.is_fallback = found.is_fallback
        self.user = target.submitter()
        self.link = Link(found.transport, found.root, self.user)

    def facts(self) -> Facts:
        return msgspec.convert(self.link.ask("probe"), Facts)

    def nodes(self) -> list[Node]:
        return self.facts().nodes or []

    def submit(self, job: "JobLike", *, on_warning: "Callable[[Finding], None] | None" = None) -> Run:
        """Submit a Job or a job file. Warnings go to `on_warning`, else to Python's `warnings`."""
        probe = self.link.stream("probe")  # the cluster answers while the renderer loads and the code is listed
        try:
            from .plans import submit, with_code

            job, code = with_code(job)
        finally:
            facts = msgspec.convert(finish(probe), Facts)
        return submit(self.link, facts, job, code, on_warning)

    def dry_run(self, job: "JobLike") -> "DryRun":
        """Everything but submitting: Slurm is asked whether it would take the job, and nothing is left behind."""
        from .plans import dry_run, with_code

        return dry_run(self.link, self.facts(), *with_code(job))

    def run(self, run: str | int | None = None, *, exact: bool = False, prefer_alive: bool = False) -> Run:
        """Find a run by id, unique prefix, job name or Slurm job id. Without any, one's own newest.

        Several runs may share a name. Then one's own newest is taken, unless `exact` is set, which
        refuses to choose; `prefer_alive` then still allows the only one that has not ended.
        """
        text = None if run is None else str(run)
        return Run(self.link, self.link.ask("status", run=text, exact=exact, prefer_alive=prefer_alive))

    def runs(self, *, limit: int | None = None, states: Sequence[State] = (), mine: bool = False) -> list[Run]:
        """Newest first, each with its `last_status`."""
        return [Run(self.link, each) for each in self.link.ask("list_runs", limit=limit, states=states, mine=mine)]
