"""The scripts that 'cluster create' uploads, run as HyperPod would run them."""

import re

import pytest
from laptop import need_plugin
from scratch_node import ScratchNode, owner_of_files_made_by

ADDRESSES = {"head": ["10.1.0.10"], "door": ["10.1.0.11"], "gpu": ["10.1.2.21", "10.1.2.22"], "spare": []}
DONE = "[hpslurm] all steps are done"


def bundle(aws, **changes):
    aws.keys["groups"]["door"] = {"role": "login", "instance_type": "ml.m5.2xlarge"}
    aws.create(**changes)
    return aws.scripts()


def node(aws, group, index=0):
    return ScratchNode(aws.folder / "nodes", ADDRESSES[group][index], ADDRESSES)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and not path.is_symlink()}


def test_extend_adds_users_and_runs_hooks_on_every_role_and_again(aws):
    hook = '\ufeffecho "$HPSLURM_NODE_ROLE of $HPSLURM_NODE_GROUP"\r\nsleep 600 &\r\n'
    (aws.project / "my hook.sh").write_bytes(hook.encode())
    aws.write("second.py", "#!/usr/bin/env python3\nprint('from python')")
    files = bundle(aws, users=[aws.user("ana", 2001)], lifecycle={"hooks": ["my hook.sh", "second.py"]})
    key = " ".join((aws.project / "ana.pub").read_text().split()[:2])
    for group, role in (("gpu", "compute"), ("head", "controller"), ("door", "login")):
        machine = node(aws, group).has_mounted(lustre="/fsx")
        lines = machine.provision(files)
        assert lines[-3:] == [f"[my_hook.sh] {role} of {group}", "[second.py] from python", DONE]
        assert machine.read("var/log/provision/provisioning.log").splitlines() == lines
        assert "ana:x:2001:2001::/fsx/ana:/bin/bash" in machine.read("etc/passwd").replace(":!:", ":x:")
        assert "RemoveIPC=no" in machine.read("etc/systemd/logind.conf.d/hpslurm.conf")
        assert [call.split()[0] for call in machine.calls] == ["useradd", "systemctl"]
        assert (machine.shared / "lustre/ana").exists() == (group != "gpu")  # only the controller makes it
        before = contents(machine.root / "etc") | contents(machine.shared)
        assert machine.provision(files)[-1] == DONE
        assert contents(machine.root / "etc") | contents(machine.shared) == before
        assert len(machine.calls) == 2
    ssh = machine.shared / "lustre/ana/.ssh"
    assert (ssh / "authorized_keys").read_text() == f"{key}\n{(ssh / 'id_ed25519.pub').read_text()}"
    listed = machine.shell("cd /fsx/ana; stat -c '%U %a' . .ssh .ssh/authorized_keys .ssh/id_ed25519 .bashrc")
    maker = owner_of_files_made_by("ana")
    assert listed.splitlines() == ["ana 750", *(f"{maker} {mode}" for mode in (700, 600, 600, 644))]
    assert "/opt/slurm/bin" in machine.shell(". /etc/profile.d/hpslurm.sh; echo $PATH")


def test_full_mounts_then_sets_up_accounting_then_starts_slurm(aws):
    zfs = aws.cloud.fsx.add(aws.keys["network"]["subnet"], aws.keys["network"]["security_groups"], "OPENZFS")
    storage = aws.keys["storage"] | {"fsx_openzfs": {"id": zfs}}
    files = bundle(
        aws, users=[aws.user("ana", 2001)], lifecycle={"mode": "full", "step_timeout": "2m"}, storage=storage
    )
    assert set(aws.sent("CreateCluster")[0]["InstanceGroups"][0]["LifeCycleConfig"]) == {"SourceS3Uri", "OnCreate"}

    head = node(aws, "head")
    head.write("failures/mount", "")
    asked = "sacctmgr -nP show users format=User; scontrol show config | grep -o 'accounting_storage/.*'"
    for _ in range(2):
        lines = head.provision(files, then=asked)
        assert lines[-5:] == [DONE, "ana", "root", "ubuntu", "accounting_storage/slurmdbd"]
        password = re.search("StoragePass=(.{32})\n", head.read("opt/slurm/etc/slurmdbd.conf"))[1]
        assert password not in "".join(lines + head.calls)
    assert head.shell("stat -c %a /opt/slurm/etc/slurmdbd.conf") == "600\n"
    order = ["mount /fsx", "mount /home", "useradd", "mariadb", "slurmdbd", "slurmctld"]
    firsts = [next(index for index, call in enumerate(head.calls) if each in call) for each in order]
    assert firsts == sorted(firsts)
    root, lustre, nfs = (line.split() for line in head.read("etc/fstab").splitlines())
    assert root[1] == "/"
    assert lustre[:3] == [f"{aws.lustre}.fsx.us-west-2.amazonaws.com@tcp:/{aws.lustre[-8:]}", "/fsx", "lustre"]
    assert {"flock", "_netdev"} <= set(lustre[3].split(","))
    assert nfs[:3] == [f"{zfs}.fsx.us-west-2.amazonaws.com:/fsx", "/home", "nfs"]
    owners = head.shell("cd /srv; stat -c '%n %U' */* nfs/*/.ssh/authorized_keys")
    users = ("ana", "ubuntu")
    assert owners.splitlines() == [
        *(f"{kind}/{user} {user}" for kind in ("lustre", "nfs") for user in users),
        *(f"nfs/{user}/.ssh/authorized_keys {owner_of_files_made_by(user)}" for user in users),
    ]
    assert not (head.root / "etc/systemd/system/slurmd.service").exists()

    for group in ("door", "gpu"):
        machine = node(aws, group)
        assert machine.provision(files)[-1] == machine.provision(files)[-1] == DONE
        unit = machine.read("etc/systemd/system/slurmd.service")
        assert "slurmd -D -s --conf-server 10.1.0.10\n" in unit
        assert "$MAINPID" in unit
        assert machine.calls[-1] == "systemctl enable --now slurmd"
        assert not any("mariadb" in call or "slurmctld" in call for call in machine.calls)
        assert machine.read("etc/fstab") == head.read("etc/fstab")


def test_the_last_line_names_the_step_that_failed(aws):
    aws.write("hook.sh", "[ -e /failures/hang ] && sleep 600; echo no such package; exit 7")
    lifecycle = {"mode": "full", "step_timeout": "3s", "hooks": ["hook.sh"]}
    files = bundle(aws, users=[aws.user("ana", 2001)], lifecycle=lifecycle)
    head = node(aws, "head")

    def failure():
        last = head.provision(files, status=1)[-1]
        assert head.read("var/log/provision/provisioning.log").endswith(f"{last}\n")
        return last

    head.write("failures/mount", "for good")
    assert re.match(r"\[hpslurm\] step mounts failed: it was not done after 3 s.*Connection timed out", failure())
    (head.root / "failures/mount").unlink()

    passwd = head.read("etc/passwd")
    head.write("etc/passwd", f"{passwd}bo:x:2001:2001::/:/bin/sh\n")
    assert failure() == "[hpslurm] step users failed: uid 2001 is bo's, so ana needs another"
    head.write("etc/passwd", passwd)

    head.shell("mkdir /srv/lustre/ana && touch /srv/lustre/ana/data")
    assert failure() == "[hpslurm] step users failed: /fsx/ana belongs to uid 0, not to ana (2001)"
    head.shell("rm /srv/lustre/ana/data")

    assert failure() == "[hpslurm] step hooks failed: hook.sh ended with status 7"
    head.write("failures/hang", "")
    assert failure().endswith("(lifecycle.step_timeout). hook.sh was still running.")
    assert not any("slurm" in call for call in head.calls)

    head.address = "10.9.9.9"
    assert re.match(r"\[hpslurm\] step role failed: .* lists none of this node's addresses", failure())


@pytest.fixture
def running(aws):
    """A cluster whose nodes are scratch roots, which SSM reaches."""
    need_plugin()
    files = bundle(aws, users=[aws.user("ana", 2001)])
    cluster = aws.hyperpod.clusters["research"]
    aws.machines = {
        instance: node(aws, group, index).has_mounted(lustre="/fsx")
        for group in ("head", "door", "gpu")
        for index, instance in enumerate(cluster.ids(group))
    }
    for machine in aws.machines.values():
        machine.provision(files)
    aws.cloud.execute = lambda words, target: aws.machines[target[-19:]].execute(words).stdout
    return aws


def test_add_user_reaches_running_nodes_and_future_ones(running):
    aws = running
    away, *_ = aws.hyperpod.clusters["research"].ids("gpu")
    aws.cloud.ssm.disconnected.add(away)
    command = ("cluster add-user", "cluster.yaml", "bo", "--ssh-key", aws.user("bo", 0)["ssh_key"])
    added = aws.json(*command, status=1)
    assert (added["uid"], [each["instance_id"] for each in added["nodes"] if each["error"]]) == (2002, [away])
    aws.cloud.ssm.disconnected.clear()
    assert [each["error"] for each in aws.json(*command)["nodes"]] == [None] * 4
    assert len(aws.sent("UpdateCluster")) == 1
    for machine in aws.machines.values():
        assert machine.shell("id -u bo") == "2002\n"
    assert (aws.project / "bo.pub").read_text().split()[1] in (
        machine.shared / "lustre/bo/.ssh/authorized_keys"
    ).read_text()

    # The file does not have bo, and that drops nobody.
    unchanged = aws.hpslurm("cluster", "update", "--yes")
    assert "Nothing was changed" in unchanged.stdout
    assert "bo is on the cluster but not in this file" in unchanged.stderr
    aws.hpslurm("cluster", "update", aws.save(users=[*aws.keys["users"], aws.user("cy", 2010)]), "--yes")
    assert machine.shell("id -u cy") == "2010\n"
    future = ScratchNode(aws.folder / "nodes", "10.1.2.99", ADDRESSES | {"gpu": ["10.1.2.99"]})
    future.has_mounted(lustre="/fsx").provision(aws.scripts())
    assert future.shell("id -u ana bo cy").split() == ["2001", "2002", "2010"]


def test_a_user_who_clashes_is_added_nowhere(running):
    aws = running
    for words, status, said in [
        (["bo", "--uid", 2001], 2, "The cluster has ana with uid 2001"),
        (["bo; reboot"], 2, "is not a valid user name"),
        (["bo", "--ssh-key", "ana"], 2, "is a private key"),
        (["bo", "--uid", 1001], 1, "uid 1001 is ssm-user's"),
        (["docker"], 2, "is a user or a group of the system"),
        (["research"], 2, "research is the cluster"),
    ]:
        assert said in aws.hpslurm("cluster", "add-user", *words, status=status).stderr
    assert not aws.sent("UpdateCluster")
    assert all(sum("useradd" in call for call in machine.calls) == 1 for machine in aws.machines.values())


def test_a_home_from_an_earlier_cluster_keeps_its_uid(running):
    aws = running
    head = next(iter(aws.machines.values()))
    head.shell("mkdir -p /fsx/old/.ssh && chown -R 2002:2002 /fsx/old")
    said = aws.hpslurm("cluster", "add-user", "bo", "--uid=2002", status=1).stderr
    assert "uid 2002 owns the home /fsx/old" in said
    assert [aws.json("cluster add-user", name)["uid"] for name in ("bo", "old")] == [2003, 2002]
    plan = aws.hpslurm("cluster", "delete", "cluster.yaml", "--force", status=2).stderr
    assert "needs the same uids for old (2002), bo (2003)" in plan
