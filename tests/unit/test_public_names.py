"""The package takes its public names from the stub that type checkers read."""

import ast
import subprocess
import sys

from lab import REPOSITORY

import hpslurm


def test_the_names_are_those_that_the_stub_exports():
    stub = ast.parse((REPOSITORY / "hpslurm/__init__.pyi").read_text())
    exported = [name.asname for node in stub.body if isinstance(node, ast.ImportFrom) for name in node.names]
    assert sorted(exported) == hpslurm.__all__
    assert not hasattr(hpslurm, "nonesuch")


def test_importing_a_subpackage_leaves_the_function_of_its_name():
    program = "import hpslurm.lint, hpslurm.render; assert callable(hpslurm.lint) and callable(hpslurm.render)"
    subprocess.run([sys.executable, "-c", program], check=True)
