"""The process that `once` starts: it builds a venv, imports an image or fetches a data set. Its output is the log."""

import contextlib
import itertools
import os
import re
import shutil
import string
import subprocess
import tempfile
import threading
import time
from pathlib import Path

from .. import files
from ..errors import HpslurmError
from ..processes import write_all
from ..secrets import secret_hider
from ..store import names_in, read_json, write_text
from ..wire import Json
from . import build_once as once
from . import prefetch

PRODUCTS = {"venv": "venv", "image": "image.sqsh", "prefetch": "nothing"}
_ECR = re.compile(r"docker://(\d{12}\.dkr\.ecr(?:-fips)?\.([a-z\d-]+)\.amazonaws\.com(?:\.cn)?)#.*")
# These would make pip skip a package that it sees elsewhere, or put it elsewhere.
_MISLEADING = ("PYTHONPATH", "PYTHONHOME", "VIRTUAL_ENV", "PIP_USER", "PIP_TARGET", "PIP_PREFIX", "PIP_ROOT")


def _run(command: list[str], order: Json, **variables: str) -> None:
    environment = {name: value for name, value in os.environ.items() if name not in _MISLEADING} | variables
    hide = secret_hider(order["secrets"])
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        for line in process.stdout or ():
            write_all(1, hide(line))
    if process.returncode:
        raise HpslurmError(f"{os.path.basename(command[0])} ended with status {process.returncode}")


def _filled(variables: dict[str, str]) -> dict[str, str]:
    try:
        return {name: string.Template(text).substitute(os.environ) for name, text in variables.items()}
    except KeyError as error:
        raise HpslurmError(f"the installer's settings use ${error.args[0]}. List it under 'secrets'") from None


def _venv(order: Json, venv: Path) -> None:
    wanted, constraints = venv.with_name("requirements.txt"), venv.with_name("constraints.txt")
    write_text(wanted, "\n".join([*order["lines"], ""]))
    write_text(constraints, "\n".join([*order["constraints"], ""]))
    # By name alone: pip and uv misread a path with a space or a per cent sign.
    sources = ["-r", wanted.name, *["-c", constraints.name] * bool(order["constraints"])]
    python, variables = str(venv / "bin/python"), _filled(order["variables"])
    if uv := shutil.which("uv") or shutil.which("uv", path=os.path.expanduser("~/.local/bin")):
        _run([uv, "venv", "--no-project", "--python", order["interpreter"], str(venv)], order, **variables)
        # Copies, so that clearing uv's cache, or editing a file there, cannot reach the environment.
        options = ["--python", python, "--compile-bytecode", "--link-mode=copy"]
        _run([uv, "pip", "install", *options, *sources], order, **variables)
    else:
        _run([order["interpreter"], "-m", "venv", str(venv)], order)
        _run([python, "-m", "pip", "install", "--no-input", "--progress-bar=off", *sources], order, **variables)


def _image(order: Json, image: Path) -> None:
    command = ["enroot", "import", "--output", str(image), "--", order["image"]]
    if not (ecr := _ECR.fullmatch(order["image"])):
        _run(command, order)
    else:
        login = subprocess.run(
            ["aws", "ecr", "get-login-password", "--region", ecr[2]], stdout=subprocess.PIPE, text=True
        )
        if login.returncode:
            raise HpslurmError("ECR gave no password. The node's role needs ecr:GetAuthorizationToken")
        os.environ["HPSLURM_ECR_PASSWORD"] = login.stdout.strip()
        with tempfile.TemporaryDirectory() as settings:  # enroot fills the variable in
            Path(settings, ".credentials").write_text(f"machine {ecr[1]} login AWS password $HPSLURM_ECR_PASSWORD\n")
            _run(command, order | {"secrets": [*order["secrets"], "HPSLURM_ECR_PASSWORD"]}, ENROOT_CONFIG_PATH=settings)
    if not image.stat().st_size:
        raise HpslurmError("enroot wrote an empty file")


def _beat(place: Path) -> None:
    for count in itertools.count():
        with contextlib.suppress(OSError):
            write_text(place / once.BEAT, f"{os.uname().nodename} {os.getpid()} {count}")
        time.sleep(2)


def _discard(product: Path) -> None:
    with contextlib.suppress(OSError):
        files.remove(product)


def build(folder: str) -> int:
    place = Path(folder)
    threading.Thread(target=_beat, args=(place,), daemon=True).start()
    order = read_json(place / once.ORDER)
    product = place / PRODUCTS[order["kind"]]
    try:
        if order["kind"] == "prefetch":
            prefetch.fetch(order["paths"], lambda text: print(text, flush=True))
        else:
            {"venv": _venv, "image": _image}[order["kind"]](order, product)
    except Exception as error:  # whatever it is, those who wait must hear of it
        _discard(product)
        with contextlib.suppress(OSError):
            print(f"hpslurm: {error}", flush=True)
        (place / once.FAILED).touch()
        return 1
    (place / once.DONE).touch()
    for earlier in once.tries(place.parent):
        # A run holds its image by a hard link, but uses its venv in place.
        if int(earlier.name) < int(place.name) and (order["kind"] == "image" or once.DONE not in names_in(earlier)):
            _discard(earlier / once.DONE)
            (earlier / once.FAILED).touch()
            _discard(earlier / product.name)
    return 0
