"""Imports point down the layers, wherever in a file they stand."""

import ast
import sys
from importlib.util import resolve_name

from lab import REPOSITORY

LAYERS = ["cli", "client", "aws", "sandbox", "lint", "render", "transport", "spec", "agent", "recipes", "training"]


def imports():
    """Each file's layer, the file, and the parts of a name that it imports."""
    for path in (REPOSITORY / "hpslurm").rglob("*.py"):
        parts = path.relative_to(REPOSITORY).with_suffix("").parts
        if parts[1] in ("__init__", "__main__"):
            continue
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from ((parts[1], path, each.name.split(".")) for each in node.names)
            elif isinstance(node, ast.ImportFrom):
                module = resolve_name("." * node.level + (node.module or ""), ".".join(parts[:-1]))
                yield from ((parts[1], path, [*module.split("."), each.name]) for each in node.names)


def test_imports_point_down():
    found = list(imports())
    assert {layer for layer, _, _ in found} == set(LAYERS)
    assert [
        (path, name)
        for layer, path, name in found
        if name[0] == "hpslurm" and name[1] not in ("__version__", *LAYERS[LAYERS.index(layer) :])
    ] == []


def test_libraries_stay_in_their_layers():
    foreign = {(layer, name[0]) for layer, _, name in imports() if name[0] not in {*sys.stdlib_module_names, "hpslurm"}}
    assert not {layer for layer, _ in foreign} & {"agent", "training"}
    assert {layer for layer, name in foreign if name == "torch"} == {"recipes"}
    assert {layer for layer, name in foreign if name in ("typer", "rich")} == {"cli"}
