"""The tests of this folder need no daemon, and cannot start one."""

import os

import pytest

DAEMONS = ("munged", "slurmctld", "slurmd")
RULE = "A test in tests/unit starts no sandbox. Move it to tests/slurm."


def pytest_itemcollected(item):
    """pytest calls this for the tests of this folder only."""
    item.add_marker(pytest.mark.quick)


@pytest.fixture(scope="module", autouse=True)
def tried_to_start(tmp_path_factory):
    """The file that appears if Slurm's daemons are called. Nor is the developer's own sandbox to be found."""
    folder = tmp_path_factory.mktemp("no-daemons")
    for name in DAEMONS:
        (folder / name).write_text(f"#!/bin/sh\n: >'{folder}/tried'\nexit 1\n")
        (folder / name).chmod(0o755)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", str(folder), prepend=os.pathsep)
        patch.setenv("HPSLURM_HOME", str(folder / "home"))
        yield folder / "tried"


@pytest.fixture(autouse=True)
def no_sandbox(tried_to_start):
    yield
    if tried_to_start.exists():
        tried_to_start.unlink()
        pytest.fail(RULE)


@pytest.fixture
def plain_home():
    pytest.fail(RULE)


@pytest.fixture
def hyperpod_home():
    pytest.fail(RULE)
