"""The process that builds a venv, imports an image or fetches a data set. Its output is the build's log."""

import contextlib
import itertools
import os
import re
import shutil
import signal
import string
import subprocess
import tempfile
import threading
import time
from collections.abc import Mapping
from pathlib import Path

from .. import files
from ..errors import HpslurmError
from ..processes import write_all
from ..records import Build
from ..secrets import secret_hider
from ..store import names_in, read_record, write_text
from . import prefetch
from .build_once import BUILD_FILE, DONE, FAILED, HEARTBEAT, tries

PRODUCTS = {"venv": "venv", "image": "image.sqsh", "prefetch": "nothing"}
_BEAT_SECONDS, _LONGEST_SILENCE_HOURS = 2, 2
_ECR = re.compile(r"docker://(\d{12}\.dkr\.ecr(?:-fips)?\.([a-z\d-]+)\.amazonaws\.com(?:\.cn)?)#.*")
# These would make pip skip a package that it sees elsewhere, or put it elsewhere.
_MISLEADING = ("PYTHONPATH", "PYTHONHOME", "VIRTUAL_ENV", "PIP_USER", "PIP_TARGET", "PIP_PREFIX", "PIP_ROOT")


def _run(command: list[str], build: Build, **variables: str) -> None:
    environment = {name: value for name, value in os.environ.items() if name not in _MISLEADING} | variables
    hide = secret_hider(build.secrets)
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        for line in process.stdout or ():
            write_all(1, hide(line))
    if process.returncode:
        raise HpslurmError(f"{os.path.basename(command[0])} ended with status {process.returncode}")


def _filled(variables: Mapping[str, str]) -> dict[str, str]:
    try:
        return {name: string.Template(text).substitute(os.environ) for name, text in variables.items()}
    except KeyError as error:
        raise HpslurmError(f"the installer's settings use ${error.args[0]}. List it under 'secrets'") from None


def _venv(build: Build, venv: Path) -> None:
    wanted, constraints = venv.with_name("requirements.txt"), venv.with_name("constraints.txt")
    write_text(wanted, "\n".join([*build.lines, ""]))
    write_text(constraints, "\n".join([*build.constraints, ""]))
    # By name alone: pip and uv misread a path with a space or a per cent sign.
    sources = ["-r", wanted.name, "-c", constraints.name] if build.constraints else ["-r", wanted.name]
    python, variables = str(venv / "bin/python"), _filled(build.variables)
    if uv := shutil.which("uv") or shutil.which("uv", path=os.path.expanduser("~/.local/bin")):
        _run([uv, "venv", "--no-project", "--python", build.interpreter, str(venv)], build, **variables)
        # Copies, so that clearing uv's cache, or editing a file there, cannot reach the environment.
        options = ["--python", python, "--compile-bytecode", "--link-mode=copy"]
        _run([uv, "pip", "install", *options, *sources], build, **variables)
    else:
        _run([build.interpreter, "-m", "venv", str(venv)], build)
        _run([python, "-m", "pip", "install", "--no-input", "--progress-bar=off", *sources], build, **variables)


def _image(build: Build, image: Path) -> None:
    command = ["enroot", "import", "--output", str(image), "--", build.image]
    if not (ecr := _ECR.fullmatch(build.image)):
        _run(command, build)
    else:
        ask_ecr = ["aws", "ecr", "get-login-password", "--region", ecr[2]]
        login = subprocess.run(ask_ecr, stdout=subprocess.PIPE, text=True)
        if login.returncode:
            raise HpslurmError("ECR gave no password. The node's role needs ecr:GetAuthorizationToken")
        os.environ["HPSLURM_ECR_PASSWORD"] = login.stdout.strip()
        with tempfile.TemporaryDirectory() as settings:  # enroot fills the variable in
            Path(settings, ".credentials").write_text(f"machine {ecr[1]} login AWS password $HPSLURM_ECR_PASSWORD\n")
            _run(command, build.replace(secrets=[*build.secrets, "HPSLURM_ECR_PASSWORD"]), ENROOT_CONFIG_PATH=settings)
    if not image.stat().st_size:
        raise HpslurmError("enroot wrote an empty file")


def _send_heartbeats(place: Path) -> None:
    """It also ends a build that hangs, for which jobs would else wait for ever."""
    size, grew_at = 0, 0
    for count in itertools.count():
        with contextlib.suppress(OSError):  # whoever waits takes this builder for dead, and says so
            write_text(place / HEARTBEAT, f"{os.uname().nodename} {os.getpid()} {count}")
        if size != (size := os.fstat(1).st_size):
            grew_at = count
        if (count - grew_at) * _BEAT_SECONDS > _LONGEST_SILENCE_HOURS * 3600:
            with contextlib.suppress(OSError):
                print(f"hpslurm: the build has printed nothing for {_LONGEST_SILENCE_HOURS} hours", flush=True)
                (place / FAILED).touch()
            os.killpg(0, signal.SIGKILL)
        time.sleep(_BEAT_SECONDS)


def _discard(product: Path) -> None:
    with contextlib.suppress(OSError):
        files.remove(product)


def run_build(folder: str) -> int:
    place = Path(folder)
    threading.Thread(target=_send_heartbeats, args=(place,), daemon=True).start()
    build = read_record(place / BUILD_FILE, Build)
    product = place / PRODUCTS[build.kind]
    try:
        if build.kind == "prefetch":
            prefetch.fetch(build.paths, lambda text: print(text, flush=True))
        else:
            {"venv": _venv, "image": _image}[build.kind](build, product)
    except Exception as error:  # whatever it is, those who wait must hear of it
        _discard(product)
        with contextlib.suppress(OSError):
            print(f"hpslurm: {error}", flush=True)
        (place / FAILED).touch()
        return 1
    (place / DONE).touch()
    for earlier in tries(place.parent):
        # A run holds its image by a hard link, but uses its venv in place.
        if int(earlier.name) < int(place.name) and (build.kind == "image" or DONE not in names_in(earlier)):
            _discard(earlier / DONE)
            (earlier / FAILED).touch()
            _discard(earlier / product.name)
    return 0
