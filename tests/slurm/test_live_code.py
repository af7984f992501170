"""A queued run either imports its own copy of the code, or `submit` has said that it will not."""

import json
import subprocess
import sys

import pytest
from lab import BIN

PYPROJECT = """
    [build-system]
    requires = ["setuptools"]
    build-backend = "setuptools.build_meta"
    [project]
    name = "model"
    version = "1"
    [tool.setuptools]
    packages = ["model"]
    package-dir = {%s}
"""


def edited_while_queued(lab, **keys):
    """What submit warned of, and what the run then imported."""
    lab.write("src/model/__init__.py", "WHEN = 'as submitted'")
    lab.write("train.py", "import model; print(model.WHEN)")
    result = lab.hpslurm("submit", lab.job(command="train.py", launcher="none", sbatch="--hold", **keys), "--json")
    run = json.loads(result.stdout)
    lab.write("src/model/__init__.py", "WHEN = 'edited later on'")
    lab.slurm("scontrol", "release", run["job_id"])
    lab.hpslurm("wait", run["run"])
    return [line for line in result.stderr.splitlines() if "later edit" in line], lab.said(run)[0]


def check_the_warning_and_its_fix(lab, origin, **keys):
    (warning,), printed = edited_while_queued(lab, **keys)
    assert origin in warning and printed == ["edited later on"]
    name, value = warning.rpartition("add to 'env': ")[2].split(": ")
    assert edited_while_queued(lab, env={name: value}, **keys) == ([], ["as submitted"])


@pytest.mark.parametrize("layout", ['"" = "src"', 'model = "src/model"'], ids=["pth file", "import hook"])
def test_an_editable_install(lab, layout):
    venv = lab.folder / "venv"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    lab.write("pyproject.toml", PYPROJECT % layout)
    lab.write("src/model/__init__.py", "")
    install = ["install", "--quiet", "--no-index", "--no-build-isolation", "--no-deps", "--prefix", venv, "-e", "."]
    subprocess.run([BIN / "python", "-m", "pip", *install], cwd=lab.project, env=lab.env, check=True)
    check_the_warning_and_its_fix(lab, "an editable install", python={"venv": str(venv)})


def test_a_pythonpath_from_the_shell(lab):
    lab.env["PYTHONPATH"] = f"{lab.project}/src"
    check_the_warning_and_its_fix(lab, "your shell's PYTHONPATH")


def test_a_path_into_the_live_folder(lab):
    (warning,), printed = edited_while_queued(lab, setup="export PYTHONPATH=$SLURM_SUBMIT_DIR/src")
    assert "setup: " in warning and printed == ["edited later on"]
    assert edited_while_queued(lab, setup="export PYTHONPATH=$HPSLURM_RUN_DIR/code/src") == ([], ["as submitted"])
