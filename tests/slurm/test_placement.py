"""Placement by what a real Slurm says of its nodes."""

import json

from lab import NODES


def test_on_real_slurm_hyperpods_files_tell_types_and_login_nodes_apart(private):
    lab = private
    groups = {"door": ("ml.g5.xlarge", NODES[:1]), "a": ("ml.c5.xlarge", NODES[1:2]), "b": ("ml.g5.xlarge", NODES[2:])}
    described = [
        {"Name": name, "InstanceType": kind, "Instances": [{"InstanceName": node} for node in nodes]}
        for name, (kind, nodes) in groups.items()
    ]
    config = lab.folder / "resource_config.json"
    config.write_text(json.dumps({"InstanceGroups": [*described, {"Name": "empty", "Instances": None}]}))
    config.with_name("provisioning_parameters.json").write_text('{"controller_group": "h", "login_group": "door"}')
    lab.env["SAGEMAKER_RESOURCE_CONFIG_PATH"] = str(config)

    assert lab.finish(command="true", nodes=2)["nodes"] == NODES[2:]
    assert lab.finish(command="true", gpus_per_node=0)["nodes"] == NODES[1:2]
    lab.slurm("scontrol", "update", f"nodename={NODES[3]}", "state=drain", "reason=bad fan State=X")
    table = [line.split() for line in lab.hpslurm("nodes").stdout.splitlines()]
    assert table[1] == [NODES[0], "idle", "ml.g5.xlarge", "-", "0/8", "dev", "login", "node"]
    assert table[4][1:3] + table[4][6:8] == ["idle+drain", "ml.g5.xlarge", "bad", "fan"]


def test_a_job_asks_only_for_the_cpus_that_remain(private):
    lab = private
    lab.hpslurm("sandbox", "up", "--nodes=1", "--cpus=8")
    conf = lab.slurm_variables()["SLURM_CONF"]
    with open(conf) as file:
        text = file.read().replace("RealMemory=16000", "RealMemory=16000 CpuSpecList=2,3")
    with open(conf, "w") as file:
        file.write(text)
    lab.slurm("scontrol", "reconfigure")
    assert "--cpus-per-task=6" in lab.hpslurm("render", lab.job(command="true")).stdout
    assert "have 6" in lab.hpslurm("submit", lab.job(command="true", cpus_per_node=8), status=2).stderr
