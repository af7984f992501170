"""What the package exports, and what its parts may import."""

import ast
import subprocess
import sys

import pytest
from lab import REPOSITORY

import hpslurm


def test_every_public_name_exists_and_importing_the_package_loads_none():
    assert all(getattr(hpslurm, name).__name__ == name for name in hpslurm.__all__)
    program = "import hpslurm, sys; print([name for name in sys.modules if name.startswith('hpslurm.')])"
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "[]\n"


@pytest.mark.parametrize("folder", ["hpslurm/agent", "lifecycle_scripts/provision"])
def test_what_runs_on_the_cluster_imports_only_itself_and_the_standard_library(folder):
    for path in (REPOSITORY / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(), feature_version=(3, 10))):
            if isinstance(node, ast.ImportFrom) and node.level:
                assert node.level <= len(path.relative_to(REPOSITORY / folder).parts), path
            elif isinstance(node, ast.Import | ast.ImportFrom):
                names = [node.module] if isinstance(node, ast.ImportFrom) else [each.name for each in node.names]
                known = {*sys.stdlib_module_names, "typing_extensions"}  # the latter only for mypy
                assert {name.partition(".")[0] for name in names} <= known, path
