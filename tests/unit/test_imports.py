"""Imports point down the layers, wherever in a file they stand."""

import ast
import subprocess
import sys
from graphlib import TopologicalSorter
from importlib.util import resolve_name

from lab import REPOSITORY

PACKAGE = REPOSITORY / "hpslurm"
LAYERS = ["cli", "client", "aws", "sandbox", "lint", "render", "transport", "spec", "agent", "recipes", "training"]


def imports():
    """Each file's layer, the file, and the parts of a name that it imports."""
    for path in PACKAGE.rglob("*.py"):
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
    known = {*sys.stdlib_module_names, "hpslurm", "typing_extensions"}  # the last only for mypy
    foreign = {(layer, name[0]) for layer, _, name in imports() if name[0] not in known}
    assert not {layer for layer, _ in foreign} & {"agent", "training"}
    assert {layer for layer, name in foreign if name == "torch"} == {"recipes"}
    assert {layer for layer, name in foreign if name in ("typer", "rich")} == {"cli"}


def modules():
    """Each module of the package, with those that it imports: at its top, in a function or only for types."""
    paths = {".".join(path.relative_to(REPOSITORY).with_suffix("").parts): path for path in PACKAGE.rglob("*.py")}
    names = {path: name for name, path in paths.items()}
    found = {name: set() for name in paths}
    for _, path, parts in imports():
        found[names[path]] |= {".".join(parts), ".".join(parts[:-1])} & paths.keys()
    return found


def test_no_modules_import_each_other_in_a_circle():
    found = modules()
    assert "hpslurm.client.link" in found["hpslurm.client.cluster"]
    TopologicalSorter(found).prepare()  # raises CycleError, with the circle


def test_the_agents_folders_import_only_core():
    def folder(name):
        return name.split(".")[2] if name.startswith("hpslurm.agent.") else name

    pairs = {(folder(name), folder(other)) for name, others in modules().items() for other in others}
    of_the_agent = {
        pair for pair in pairs if pair[0] in ("core", "head", "batch", "node", "main") and pair[0] != pair[1]
    }
    assert of_the_agent == {("head", "core"), ("batch", "core"), ("node", "core")}


def test_the_agent_can_start_before_the_heavy_libraries_load():
    program = (
        "import sys, hpslurm.cli.start, hpslurm.client.target, hpslurm.client.remote.routes, hpslurm.sandbox.control"
    )
    loaded = subprocess.check_output([sys.executable, "-c", f"{program}; print(*sys.modules)"], text=True).split()
    assert not {"typer", "msgspec", "jinja2", "yaml", "inspect"} & set(loaded)
