"""Look on the head node at the paths that a job names, before it waits in the queue."""

import importlib
import os
import shutil
from pathlib import Path
from types import ModuleType

from ..core.store import Root, RunDir, read_json
from ..core.wire import Json


class MistakeError(Exception):
    """A key of the job, its problem and the fix. The client adds the file and line."""


def _of_recipes(module: str) -> ModuleType:
    """They are installed beside the agent."""
    return importlib.import_module(f"hpslurm_recipes.{module}")


def _is_a_model(folder: str) -> bool:
    return any(os.path.exists(f"{folder}/{name}") for name in _of_recipes("parameters").MODEL_FILES)


def _check_checkpoints(fixed: Json, folder: str) -> None:
    """The recipe would refuse them too, but only after its wait in the queue."""
    for file in Path(folder).glob(f"[!.]*/{_of_recipes('parameters').COMPLETE}"):
        saved = read_json(file)
        for name in (name for name, value in fixed.items() if saved.get(name, value) != value):
            problem = f"{file.parent} was saved with {saved[name]}."
            raise MistakeError(f"recipe.{name}", problem, "Put that back, or start a new run without that checkpoint.")


def _check_recipe_file(named: Json, may_be_missing: bool) -> None:
    if not os.path.exists(named["path"]):
        if not may_be_missing:
            raise MistakeError(
                named["key"],
                f"{named['path']} is not on the cluster.",
                "Correct it, or name a file in the code folder.",
            )
    elif "model" in named["key"] and not may_be_missing and not _is_a_model(named["path"]):
        raise MistakeError(named["key"], f"{named['path']} has no config.json.", "Name a model's folder.")
    elif named["options"] and (problem := _of_recipes("records").problem_of(named["path"], named["options"])):
        raise MistakeError(named["key"], problem, "")


def check_paths(record: Json, root: Root, resumed: RunDir | None = None) -> list[tuple[str, str, str]]:
    """Refuse what is missing for certain. Only warn of a venv or a program, which compute nodes may still have."""
    storage, warnings = record.get("storage", {}), []
    if record["workdir"] and not os.path.isdir(record["workdir"]) and not record["container"]:
        problem = f"{record['workdir']} is not a folder on the cluster."
        raise MistakeError("workdir", problem, "Correct it, or use 'code' to ship a folder.")
    for path in storage.get("prefetch", ()):
        if not os.path.exists(path) and not record["after"]:  # else an earlier run may write it
            raise MistakeError("storage.prefetch", f"{path} is not on the cluster.", "Correct it.")
    for each in (record.get("recipe") or {}).get("files", ()):
        _check_recipe_file(
            each, may_be_missing=bool(record["after"] or record["container"] or record["recipe"]["has_bash"])
        )
    if (fixed := (record.get("recipe") or {}).get("fixed")) and (
        folder := record["checkpoint_dir"] or (resumed and resumed.checkpoints)
    ):
        _check_checkpoints(fixed, str(folder))
    if storage.get("snapshot"):
        from ..core.storage.delivery import weka_file_systems

        if not weka_file_systems(record, root.path):
            raise MistakeError("storage.snapshot", f"{root.path} is not on WEKA.", "Remove it, or use storage.sync_to.")
    if storage.get("sync_to") and not shutil.which("aws"):
        warnings.append(("storage.sync_to", "the head node has no aws program.", "The compute nodes need it."))
    if record["venv"] and not record["container"] and not os.path.isfile(record["venv"] + "/bin/activate"):
        warnings.append(("python.venv", f"{record['venv']}/bin/activate is not on the head node.", "Check the path."))
    return warnings
