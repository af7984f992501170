"""The `hpslurm` program: its commands, and how errors become messages and exit statuses."""

import os
import sys
from typing import Annotated

import typer

from .. import __version__
from ..agent.errors import HpslurmError
from . import jobs, nodes, output, runs, sandbox

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # rich would double the time of --help
    context_settings={"help_option_names": ["-h", "--help"]},
)
for group in (jobs, runs, nodes):
    app.add_typer(group.app)
app.add_typer(sandbox.app, name="sandbox")


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"hpslurm {__version__}")
        raise typer.Exit


@app.callback()
def hpslurm(
    cluster: Annotated[str | None, typer.Option(metavar="NAME", help="The cluster for any command.")] = None,
    debug: Annotated[bool, typer.Option("--debug", help="Show a traceback with an error.")] = False,
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Train models on Slurm and SageMaker HyperPod. Start with: hpslurm submit train.yaml --follow"""
    if cluster:
        os.environ["HPSLURM_CLUSTER"] = cluster


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    # --debug may stand anywhere before the user's own command.
    own = sys.argv[1 : sys.argv.index("--") if "--" in sys.argv else None]
    try:
        app([word for word in own if word != "--debug"] + sys.argv[1 + len(own) :], prog_name="hpslurm")
    except Exception as error:
        if "--debug" in own:
            raise
        if isinstance(error, HpslurmError):
            output.note(str(error))
            sys.exit(error.exit_status)
        hint = "" if isinstance(error, OSError) else " This is a fault in hpslurm; --debug shows where."
        output.note(f"{type(error).__name__}: {error}.{hint}")
        sys.exit(1)
