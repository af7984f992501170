"""Change a job file in place, if that adds no mistake to it."""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from ...agent.core.errors import InputError
from ...recipes.parameters import OTHER_NAMES, PARAMETERS
from ...spec import document, editing
from ...spec.convert import key_name
from ...spec.findings import Finding, JobError, MissingKey, closest
from ...spec.key_help import KEYS
from ...spec.load import FilePath, assemble, setting_of
from ...spec.text import read_text


def mistakes_in(file: FilePath, text: str) -> list[Finding]:
    try:
        assemble(file, text=text)
    except JobError as error:
        return error.findings
    return []


def _refuse_unknown(keys: list[str], file: FilePath) -> None:
    """A key that is to be removed, and is not there, may be misspelt."""
    name = ".".join(map(key_name, keys))
    known = [*KEYS, *(f"recipe.{each.name}" for each in PARAMETERS)]
    if name not in known:
        near = closest(name, known)
        fix = f"Did you mean {near}?" if near else "Check its spelling."
        raise InputError(f"--set: {file} has no {'.'.join(keys)} to remove, and was not changed. {fix}")


def configure(file: FilePath, settings: Sequence[str]) -> list[Finding]:
    """`settings` are KEY=VALUE, as for --set; an empty value removes the key. Returns the mistakes left."""
    path = Path(os.path.realpath(Path(file).expanduser()))
    text = before = read_text(Path(file).expanduser())
    if not isinstance(document.parse(text, str(file)).value, document.Pairs):
        raise InputError(f"{file} is not a job file. 'hpslurm init' writes one.")
    for keys, value in map(setting_of, settings):
        keys = [*keys[:-1], OTHER_NAMES.get(keys[-1], keys[-1])] if keys[0] == "recipe" else keys
        earlier_text, text = text, editing.with_key(text, keys, value)
        if text == earlier_text and value.is_null:
            _refuse_unknown(keys, file)
    earlier, left = {each.message for each in mistakes_in(file, before)}, mistakes_in(file, text)
    # What is only missing may come with the next call.
    if new := [each for each in left if each.message not in earlier and not (earlier and isinstance(each, MissingKey))]:
        raise JobError([*new, Finding("configure", "error", f"{file} was not changed.")])
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    draft.write_text(text, encoding="utf-8", newline="\r\n" if b"\r" in path.read_bytes() else "\n")
    shutil.copymode(path, draft)
    draft.replace(path)
    return left
