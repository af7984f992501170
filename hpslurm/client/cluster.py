"""A Slurm cluster: submit jobs to it, and find its runs."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, get_args

import msgspec

from ..agent.core.errors import InputError
from ..agent.core.store import Root
from ..render.facts import Facts, Node
from ..transport.base import Prompts
from . import settings, target
from .link import Link
from .run import Run
from .values import Cleared, OnProgress, Overview, State, Status, as_list

if TYPE_CHECKING:
    from ..spec.findings import Finding
    from ..spec.job import Job
    from ..spec.load import FilePath
    from .storage.cluster import ClusterStorage, Confirm
    from .submitting.plans import JobLike
    from .submitting.submission import DryRun


class Cluster:
    """`name` is a saved name, `local`, `sandbox`, ssh://[USER@]HOST[:PORT] or a HyperPod cluster's name.

    Without one: HPSLURM_CLUSTER, else the one in use, else this machine's Slurm, else the sandbox.
    """

    def __init__(
        self,
        name: str | None = None,
        *,
        root: str | None = None,
        profile: str | None = None,
        region: str | None = None,
        prompts: Prompts = Prompts(),  # noqa: B008 (a tuple)
    ) -> None:
        found = target.resolve(name, root, prompts, profile, region)
        self.name = found.name
        self.is_fallback = found.is_fallback
        self._root = found.root
        self.region = region or found.region
        self.user = settings.submitter()
        self.link = Link(found.transport, found.root, self.user, prompts)

    def close(self) -> None:
        """End paramiko's connection before this process ends. The next call would open another."""
        self.link.transport.close()

    def facts(self) -> Facts:
        return self.link.facts()

    def nodes(self) -> list[Node]:
        return self.facts().nodes or []

    def submit(
        self,
        job: "JobLike",
        *,
        on_warning: "Callable[[Finding], None] | None" = None,
        on_progress: OnProgress | None = None,
    ) -> Run:
        """Submit a Job or a job file. Warnings go to `on_warning`, else to Python's `warnings`."""
        probe = self.link.begin("probe")  # the cluster answers while the renderer loads and the code is listed
        try:
            from .submitting.plans import with_code
            from .submitting.submission import submit

            job, code = with_code(job)
        finally:
            facts = msgspec.convert(probe(), Facts)
        return submit(self.link, facts, job, code, on_warning, on_progress, is_one_machine=self.name == "sandbox")

    def dry_run(self, job: "JobLike") -> "DryRun":
        """Everything but submitting: Slurm is asked whether it would take the job, and nothing is left behind."""
        from .submitting.plans import with_code
        from .submitting.submission import dry_run

        return dry_run(self.link, self.facts(), *with_code(job))

    def submit_script(
        self,
        path: "FilePath",
        arguments: Sequence[str] = (),
        *,
        name: str | None = None,
        on_warning: "Callable[[Finding], None] | None" = None,
        on_progress: OnProgress | None = None,
    ) -> Run:
        """Submit an sbatch script as it is. What `lint` finds in it goes to `on_warning`."""
        from .submitting.batch_script import Prepared

        facts = self.facts()
        look = {"placement": [], "has_free_node": any(node.is_free for node in facts.nodes or ())}
        prepared = Prepared(self.link, facts, path, arguments, name, for_real=True)
        return prepared.submit(on_warning, on_progress, None if self.name == "sandbox" else look)

    def dry_run_script(self, path: "FilePath", arguments: Sequence[str] = (), *, name: str | None = None) -> "DryRun":
        from .submitting.batch_script import Prepared

        return Prepared(self.link, self.facts(), path, arguments, name, for_real=False).dry_run()

    def overview(self, run: str | None = None, *, metric: str | None = None) -> Overview:
        """The nodes, the queue, the newest runs, and a metric of `run` or of one's own newest that has any."""
        return msgspec.convert(self.link.ask("overview", run=run, metric=metric), Overview)

    def run_ids(self) -> list[str]:
        """Newest first, without a word to Slurm."""
        if self.name == "sandbox":  # which would start it
            return Root(self._root).run_ids()
        return list(self.link.ask("run_ids"))

    def run(self, run: str | int | None = None, *, exact: bool = False, prefer_alive: bool = False) -> Run:
        """Find a run by id, unique prefix, job name or Slurm job id. Without any, one's own newest.

        Several runs may share a name. Then one's own newest is taken, unless `exact` is set, which
        refuses to choose; `prefer_alive` then still allows the only one that has not ended.
        """
        text = None if run is None else str(run)
        return Run(self.link, self.link.ask("status", run=text, exact=exact, prefer_alive=prefer_alive))

    def runs(
        self, *, limit: int | None = None, states: Sequence[State] = (), mine: bool = False, sizes: bool = False
    ) -> list[Run]:
        """Newest first, each with its `last_status`. `sizes` adds `bytes`, and runs that were deleted in part."""
        wanted = as_list(states)
        if unknown := set(wanted) - set(get_args(State)):
            raise InputError(f"{unknown.pop()!r} is not a state. The states are {', '.join(get_args(State))}.")
        return [
            Run(self.link, each)
            for each in self.link.ask("list_runs", limit=limit, states=wanted, mine=mine, sizes=sizes)
        ]

    def delete_older_than(
        self, age: str, *, checkpoints: bool = False, everyone: bool = False, confirm: "Confirm" = None
    ) -> Cleared:
        """One's own runs that ended so long ago, such as "30d", and the venvs and images that no run holds."""
        from .storage.cleaning import delete_older_than

        return delete_older_than(self.link, age, checkpoints, everyone, confirm)

    @property
    def storage(self) -> "ClusterStorage":
        from .storage.cluster import ClusterStorage

        return ClusterStorage(self)

    def doctor(
        self,
        job: "JobLike | None" = None,
        *,
        nodes: int | None = None,
        on_change: "Callable[[Status], None] | None" = None,
    ) -> "list[Finding]":
        """Check nodes with a job of their own: all idle ones, or `nodes`. `job` gives placement and environment."""
        from .doctor import examine

        return examine(self, job, nodes, on_change)

    def shell(self, command: Sequence[str] = (), *, allocate: "Job | None" = None) -> int:
        """Give this process's terminal to a shell or a command on the head node, and return its status.

        With `allocate`, it runs on the nodes that this job would get, which are held until it ends.
        """
        options = None
        if allocate:
            from .submitting.plans import allocation

            options, summary = allocation(allocate, self.facts())
            self.link.note(f"Asking for {summary}.")
        return self.link.shell(command, run=None, node=None, allocation=options)
