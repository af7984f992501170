"""Options and steps that several commands share."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated

import typer

from ..agent.errors import InputError
from . import output

if TYPE_CHECKING:
    from ..client.cluster import Cluster

ClusterOption = Annotated[
    str | None, typer.Option("--cluster", "-c", metavar="NAME", help="local or sandbox. Also HPSLURM_CLUSTER.")
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
YesOption = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")]
RunArgument = Annotated[
    str | None,
    typer.Argument(
        metavar="[RUN]", help="A run id, a unique prefix, a job name or a Slurm job id. Default: your newest."
    ),
]

INTERRUPTED = 130


def open_cluster(name: str | None) -> "Cluster":
    from ..client.cluster import Cluster

    cluster = Cluster(name)
    if cluster.is_fallback:
        output.note("No cluster is configured, so this uses the sandbox: a real Slurm on this machine.")
    return cluster


def has_terminal() -> bool:
    return sys.stdin is not None and sys.stdin.isatty() and sys.stderr.isatty()


def confirm(question: str) -> None:
    if not has_terminal():
        raise InputError(f"{question} There is no terminal to ask at, so add --yes.")
    if not typer.confirm(question, err=True):
        raise typer.Exit(1)


@contextmanager
def detachable(run_id: str) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        output.note(f"\nDetached; the run goes on. See it with 'hpslurm logs {run_id} --follow',")
        output.note(f"or stop it with 'hpslurm cancel {run_id}'.")
        raise typer.Exit(INTERRUPTED) from None
