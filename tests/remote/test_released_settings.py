"""The settings that a release saved open, whole."""

import contextlib
import json
import subprocess
import sys

import pytest
from lab import NODES
from laptop import Laptop, need_plugin
from releases import sessions
from releases.stored import differences, each_release

pytestmark = each_release


@pytest.fixture
def laptop(tmp_path, plain_home, release):
    with contextlib.closing(Laptop(tmp_path, plain_home, "openssh")) as laptop:
        release.restore_settings(sessions.prepare(laptop))
        yield laptop


@pytest.mark.quick
def test_they_read_the_same_and_a_change_loses_nothing(laptop, release):
    then, now = release.json("printed.json", laptop)["use"], sessions.printed_by(laptop, "use")
    # Whether `local` is listed depends on the machine.
    saved = [[row for row in each["json"] if row["name"] != "local"] for each in (then, now)]
    assert list(differences(*saved)) == []
    assert set(then["text"]) - {"local - - -"} <= set(now["text"])
    program = "import hpslurm; cluster = hpslurm.Cluster(); print(cluster.name, cluster.user)"
    assert subprocess.check_output([sys.executable, "-c", program], env=laptop.env) == b"campus someone@laptop\n"

    laptop.hpslurm("use", "research")
    expected = release.json("settings.json", laptop) | {"current": "research"}
    assert list(differences(expected, json.loads(laptop.settings_file().read_text()))) == []


@pytest.mark.quick
def test_the_ssh_cluster_in_use_leads_to_the_stored_runs(laptop, release):
    runs = release.restore_runs(laptop)
    assert laptop.json("status", "succeeded")["run_dir"] == str(runs["succeeded"])


def test_the_hyperpod_cluster_is_reached_with_its_profile_and_region(laptop, release):
    need_plugin()
    del laptop.env["AWS_ACCESS_KEY_ID"], laptop.env["AWS_SECRET_ACCESS_KEY"]  # the profile has dummies of its own
    found = laptop.json("connect", "research", "--yes")  # the head node is a new one, with another host key
    assert (found["region"], found["root"]) == ("us-west-2", str(laptop.root))
    assert [node["name"] for node in laptop.json("nodes")] == NODES
    then, now = release.json("settings.json", laptop), json.loads(laptop.settings_file().read_text())
    assert list(differences(then["clusters"], now["clusters"])) == []
