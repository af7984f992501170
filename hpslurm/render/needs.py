"""A job's venv and image, as the agent is asked to make them, and where the script finds them."""

import hashlib
import json
import re

from ..agent.core.records import Build
from ..spec import words
from ..spec.requirements import CONSTRAINT
from .plan import Plan

_FOR_THE_INSTALLER = re.compile(r"(PIP|UV)_\w+")


def _with_pin(build: Build, *, fresh: bool = False) -> Build:
    mark = hashlib.sha256(json.dumps(vars(build), sort_keys=True).encode()).hexdigest()[:8]
    return build.replace(pin=f"{build.kind}-{mark}", fresh=fresh)


def _for_the_installer(env: dict[str, str]) -> dict[str, str]:
    """As texts for string.Template, so that the builder fills in a secret and nothing stores it."""
    known: dict[str, str] = {}
    for name, text in env.items():
        known[name] = "".join(
            part.replace("$", "$$") if isinstance(part, str) else known.get(part.name, f"${{{part.name}}}")
            for part in words.parse(text)
        )
    return {name: text for name, text in known.items() if _FOR_THE_INSTALLER.fullmatch(name)}


def venv(plan: Plan) -> Build | None:
    python = plan.job.python
    if not python or not python.requirements:
        return None
    return _with_pin(
        Build(
            kind="venv",
            what="the Python environment",
            lines=[line for line in python.requirements if not line.startswith(CONSTRAINT)],
            constraints=[line.removeprefix(CONSTRAINT) for line in python.requirements if line.startswith(CONSTRAINT)],
            interpreter=plan.path(python.interpreter) if python.interpreter else plan.facts.python,
            variables=_for_the_installer(plan.job.env),
        )
    )


def image(plan: Plan) -> Build | None:
    """None too for a file that is on the cluster already."""
    if not (container := plan.job.container):
        return None
    name = plan.path(container.image).strip()
    if name.startswith(("/", "./")) or name.endswith((".sqsh", ".squashfs")):
        return None
    build = Build(kind="image", what=f"the image {name}", image=_enroot_name(name))
    return _with_pin(build, fresh=container.pull == "always")


def builds_of(plan: Plan) -> list[Build]:
    return list(filter(None, (venv(plan), image(plan))))


def _enroot_name(name: str) -> str:
    """Enroot wants REGISTRY#repo:tag, and would look for REGISTRY/repo:tag on Docker Hub."""
    if name.startswith(("dockerd://", "podman://")):
        return name
    name = re.sub(r"^(docker://)?((index\.)?docker\.io[/#])?", "", name)
    name = re.sub(r"(:[\w.-]+)?@sha256:", ":sha256:", name)  # older releases take a digest only as a tag
    registry, slash, rest = name.partition("/")
    is_registry = slash and "#" not in name and re.search(r"\w[.:]\w|^localhost$", registry)
    return f"docker://{registry}#{rest}" if is_registry else f"docker://{name}"
