"""Print, as JSON, the names that a program can rely on, found only in ways that are open to that program.

Each kind maps an owner, such as a command or a function, to its words. `needs X` marks what cannot be left out.
"""

import ast
import functools
import inspect
import json
import re
import subprocess
import sys
import tempfile
import textwrap
import typing
from pathlib import Path

import typer.main

import hpslurm
from hpslurm import training
from hpslurm.cli.main import make_app

# They have no underscore, but are how hpslurm's own parts reach each other.
NOT_FOR_PROGRAMS = re.compile(r"Cluster\.link|Run\(\)|Sandbox\.(\w+_file|keeper_lock|retire_if_unused)")


def commands(command, name="hpslurm"):
    words, position = [], 0
    for each in command.params:
        if each.param_type_name == "argument":
            spellings, takes = [f"argument {(position := position + 1)}"], ["many"] * (each.nargs == -1)
        else:
            spellings = [*each.opts, *each.secondary_opts]
            takes = ["nothing" if each.is_flag else "a value", *["many"] * each.multiple]
        takes += getattr(each.type, "choices", ())
        words += [*spellings, *(f"{spellings[0]} takes {what}" for what in takes)]
        words += [f"needs {spellings[0]}"] * each.required
    yield name, words
    for word, each in getattr(command, "commands", {}).items():
        yield from commands(each, f"{name} {word}")


def job_keys(schema, key=""):
    """A key's words are the types and choices that it takes."""
    if key:
        types = schema.get("type", [])
        yield key, [*([types] if isinstance(types, str) else types), *schema.get("enum", ())]
    for inner in (*schema.get("anyOf", ()), schema.get("items")):
        yield from job_keys(inner, key) if inner else ()
    for name, inner in (schema.get("properties", {}) | {"*": schema.get("additionalProperties")}).items():
        yield from job_keys(inner, f"{key}.{name}".lstrip(".")) if inner else ()


def cluster_keys(folder, path=()):
    """A cluster file has no schema, but the answer to a wrong key or choice lists the right ones."""

    def offered(value, pattern):
        for key in reversed(path):
            value = {key: value}
        (folder / "cluster.yaml").write_text(json.dumps({"zzzzzz": 0} | value))
        try:
            hpslurm.ClusterAdmin(folder / "cluster.yaml")
        except hpslurm.JobError as error:
            about = rf"{re.escape('.'.join(path))}(\.0)?\.?(zzzzzz)?:"
            own = [each for each in error.findings if re.match(about, each.message)]
            return next((found[1].split(", ") for each in own if (found := re.search(pattern, each.fix))), [])

    if path:
        yield ".".join(path), offered("zzzzzz", r"Use one of (.*)\.")
    keys = offered({"zzzzzz": 0}, r"The keys are (.*)\.")
    # Where any key is taken, the user names the entries, and those may have keys.
    if not keys and "*" not in path[-1:]:
        yield from (entry for entry in cluster_keys(folder, (*path, "*")) if not entry[0].endswith("*"))
    for key in keys:
        yield from cluster_keys(folder, (*path, key))


@functools.cache
def namespace_of(module_name):
    """With what the module imports only for type checkers."""
    module = sys.modules[module_name]
    namespace = dict(vars(module))
    for node in ast.parse(inspect.getsource(module)).body:
        if isinstance(node, ast.If) and ast.unparse(node.test).endswith("TYPE_CHECKING"):
            exec(compile(ast.Module(node.body, []), module_name, "exec"), namespace)
    return namespace


def is_ours(value):
    return getattr(value, "__module__", "").partition(".")[0] == "hpslurm"


def value_at(path, annotation, around):
    """A class that is not exported is known by the way to it, so it may move or change its name."""
    words, pending = [], [annotation]
    while pending:
        kind = pending.pop()
        if typing.get_origin(kind) is typing.Literal:
            words += [f"may be {choice}" for choice in typing.get_args(kind)]
        elif typing.get_origin(kind) or isinstance(kind, list):
            pending += typing.get_args(kind) or kind
        elif isinstance(kind, type) and is_ours(kind):
            if getattr(hpslurm, kind.__name__, None) is kind:
                words.append(f"has {kind.__name__}")
            if issubclass(kind, str):
                words += [f"may be {choice.value}" for choice in getattr(kind, "__members__", {}).values()]
            elif getattr(hpslurm, kind.__name__, None) is not kind and kind not in around:
                yield from members(path, kind, (*around, kind))
    yield path, words


def parameters(signature, is_method=False):
    words = []
    for position, each in enumerate(list(signature.parameters.values())[is_method:], 1):
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            words.append("*" if each.kind == each.VAR_POSITIONAL else "**")
            continue
        words += [f"{each.name}="] * (each.kind != each.POSITIONAL_ONLY)
        words += [f"{each.name} at {position}"] * (each.kind != each.KEYWORD_ONLY)
        words += [f"needs {each.name}"] * (each.default is each.empty)
    return words


def hints_of(value):
    return typing.get_type_hints(value, namespace_of(value.__module__))


def function(path, value, around=(), is_method=False):
    yield f"{path}()", parameters(inspect.signature(value), is_method)
    yield from value_at(f"{path}()", hints_of(inspect.unwrap(value)).get("return"), around)


def members(path, kind, around):
    for base in filter(is_ours, kind.__mro__):
        given = hints_of(base.__init__) if is_ours(base.__init__) else {}
        fields = {name: given.get(name) for name in attributes_set_in(base)} | hints_of(base)
        for name, value in (fields | dict(vars(base))).items():
            if name.startswith("_"):
                continue
            if getter := getattr(value, "fget", None) or getattr(value, "func", None):
                yield from value_at(f"{path}.{name}", hints_of(getter).get("return"), around)
            elif inspect.isfunction(inner := getattr(value, "__func__", value)):
                yield from function(f"{path}.{name}", inner, around, not isinstance(value, staticmethod))
            else:
                yield from value_at(f"{path}.{name}", fields.get(name), around)


@functools.cache
def attributes_set_in(kind):
    nodes = ast.walk(ast.parse(textwrap.dedent(inspect.getsource(kind))))
    stored = (node for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store))
    return [node.attr for node in stored if ast.unparse(node.value) == "self"]


def python_names():
    for name in hpslurm.__all__:
        if not isinstance(value := getattr(hpslurm, name), type):
            yield from function(name, value)
            continue
        bases = [base.__name__ for base in value.__mro__[1:] if base.__name__ in hpslurm.__all__]
        yield name, [f"is a {base}" for base in bases]
        if not issubclass(value, Exception):
            yield f"{name}()", parameters(inspect.signature(value))
        yield from members(name, value, (value,))
    for name, value in vars(training).items():
        if inspect.isfunction(value) and is_ours(value) and not name.startswith("_"):
            yield from function(f"training.{name}", value)


def gathered(entries):
    found = {}
    for owner, words in entries:
        if not NOT_FOR_PROGRAMS.match(owner):
            found[owner] = sorted({*found.get(owner, ()), *words})
    return dict(sorted(found.items()))


def all_names(folder):
    schema = json.loads(subprocess.check_output([sys.executable, "-m", "hpslurm", "schema"]))
    return {
        "commands": gathered(commands(typer.main.get_command(make_app()))),
        "job keys": gathered(job_keys(schema)),
        "cluster keys": gathered(cluster_keys(folder)),
        "python": gathered(python_names()),
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print(json.dumps(all_names(Path(scratch))))
