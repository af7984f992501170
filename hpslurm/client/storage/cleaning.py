"""Delete what is old, so that the file system does not fill."""

from ...agent.core.errors import InputError
from ...spec import units
from ..link import Link
from ..run import Run
from ..values import Cleared
from .cluster import Confirm, option


def delete_older_than(link: Link, age: str, checkpoints: bool, everyone: bool, confirm: Confirm) -> Cleared:
    if age.isdecimal() and int(age):
        raise InputError(f"--older-than: {age} has no unit. Write {age}d for days, or {age}h for hours.")
    seconds = option("--older-than", units.seconds, age)
    found = link.ask("old_runs", seconds=seconds, everyone=everyone, with_deleted=checkpoints)
    runs = [Run(link, each) for each in found["runs"]]
    for status in (run.last_status for run in runs):
        link.note(f"  {status.run}, {status.state}, {units.size_in_words(status.bytes or 0)}, by {status.submitted_by}")
    for run, why in found["spared"].items():
        link.note(f"{run} stays, as {why}.")
    if confirm:
        what = "code, logs, outputs and checkpoints" if checkpoints else "code, logs and outputs"
        confirm(f"Delete the {what} of {units.counted(len(runs), 'run')}, and venvs and images that no run holds?")
    # Again, since one may have been resumed while the question stood.
    again = link.ask("old_runs", seconds=seconds, everyone=everyone, with_deleted=checkpoints) if confirm else found
    deleted = [run.delete(checkpoints=checkpoints) for run in runs if run.id in [each["run"] for each in again["runs"]]]
    return Cleared(deleted, found["spared"], link.ask("clear_cache", seconds=seconds))
