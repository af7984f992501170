"""The agent's files, and the few lines that install and start them on the head node."""

import binascii
import hashlib
import json
import os
import zlib
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from ..agent.core import wire
from ..transport.base import Transport

PYTHON_TOO_OLD = 69  # an exit status
_ENTRY_POINT = "import sys\n\nfrom hpslurm_agent.main import main\n\nsys.exit(main(sys.argv[1:]))\n"
# The login shell may be csh or fish, so it sees no line break, no backslash and no quote inside a quote.
_PYTHON = [
    "-I",
    "-S",
    "-X",
    "utf8",
    "-c",
    "import binascii,sys,zlib;exec(zlib.decompress(binascii.a2b_base64(sys.argv[1])))",
]

# Its arguments are itself, the agent's folder, and "install" or the agent's own. Unpacked, the agent has bytecode.
_BOOTSTRAP = f"""\
import os
if sys.version_info < (3, 10):
    import shutil
    for newer in filter(None, (shutil.which("python3.%d" % minor) for minor in range(20, 9, -1))):
        os.execv(newer, [newer] + {_PYTHON!r} + sys.argv[1:])
    sys.stderr.write("hpslurm needs Python 3.10 or newer on the head node, which has " + sys.version.split()[0])
    sys.exit({PYTHON_TOO_OLD})
folder = os.path.expanduser(sys.argv[2])
if sys.argv[3] == "install":
    import json, shutil
    draft = folder + "." + os.urandom(4).hex()
    for name, text in json.loads(zlib.decompress(sys.stdin.buffer.read(int(sys.argv[4])))).items():
        os.makedirs(os.path.dirname(os.path.join(draft, name)), exist_ok=True)
        with open(os.path.join(draft, name), "w", encoding="utf-8") as file:
            file.write(text)
    try:
        os.rename(draft, folder)
    except OSError:
        shutil.rmtree(draft)
    os.write(1, {wire.greeting("installed")!r})
elif os.path.isdir(folder):
    sys.path.insert(0, folder)
    from hpslurm_agent.main import main
    sys.exit(main(sys.argv[3:]))
else:
    os.write(1, {wire.greeting("missing")!r})
"""


def _sources(package: Path, folder: str) -> Iterator[str]:
    for name in sorted(os.listdir(package / folder)):
        if name.endswith((".py", ".sh")):
            yield f"{folder}/{name}"
        elif os.path.exists(f"{package}/{folder}/{name}/__init__.py"):
            yield from _sources(package, f"{folder}/{name}")


@cache
def _archive() -> tuple[str, dict[str, str]]:
    """The agent's files, and the name that their content gives them."""
    package = Path(__file__).parents[1]
    files = {
        f"hpslurm_{name}": (package / name).read_text(encoding="utf-8")
        for name in (*_sources(package, "agent"), *_sources(package, "recipes"))
    }
    files["training.py"] = (package / "training.py").read_text(encoding="utf-8")
    files["__main__.py"] = _ENTRY_POINT
    return hashlib.sha256("\0".join([*files, *files.values()]).encode()).hexdigest()[:16], files


def packed_agent() -> bytes:
    return zlib.compress(json.dumps(_archive()[1]).encode())


def as_word(data: bytes) -> str:
    return binascii.b2a_base64(data, newline=False).decode()


def command(transport: Transport, *arguments: str) -> list[str]:
    program = as_word(zlib.compress(_BOOTSTRAP.encode()))
    return [transport.python, *_PYTHON, program, f"{transport.cache}/{_archive()[0]}", *arguments]
