"""What the commands under `hpslurm cluster` share."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from .. import output
from ..common import AWS_FLAGS, confirm

if TYPE_CHECKING:
    from ...client.admin.cluster import ClusterAdmin

DEFAULT_FILE = Path("cluster.yaml")

ClusterArgument = Annotated[
    str | None,
    typer.Argument(metavar="[CLUSTER]", help="Its name or its file. Default: cluster.yaml here, else the one in use."),
]
ForceOption = Annotated[bool, typer.Option("--force", help="Go on even if running jobs may be killed.")]


def open_admin(cluster: str | Path | None, yes: bool = False) -> "ClusterAdmin":

    from ...client.admin.cluster import ClusterAdmin

    cluster = cluster or os.environ.get("HPSLURM_CLUSTER") or (DEFAULT_FILE if DEFAULT_FILE.is_file() else None)
    profile, region = AWS_FLAGS.get("profile"), AWS_FLAGS.get("region")
    return ClusterAdmin(cluster, profile=profile, region=region, note=output.note, confirm=None if yes else confirm)
