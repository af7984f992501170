"""Commands about a cluster's nodes."""

import typer

from . import output
from .common import ClusterOption, JsonOption, open_cluster

app = typer.Typer()


@app.command()
def nodes(cluster: ClusterOption = None, as_json: JsonOption = False) -> None:
    """List the cluster's nodes and how much of each is in use.

    \b
    hpslurm nodes --json
    """
    found = open_cluster(cluster).nodes()
    if as_json:
        output.as_json(found)
        return
    rows = []
    for node in found:
        gpus, cpus = f"{node.gpus_in_use}/{node.gpus}" if node.gpus else None, f"{node.cpus_in_use}/{node.cpus}"
        note = "; ".join(filter(None, ("" if node.is_compute else "login node", node.reason)))
        rows.append((node.name, node.state, node.instance_type, gpus, cpus, ",".join(node.partitions) or None, note))
    output.table(("NODE", "STATE", "TYPE", "GPUS", "CPUS", "PARTITIONS", "NOTE"), rows)
