"""lint finds each trap on its line, and is quiet on what is fine."""

import pytest
from lab import REPOSITORY

from hpslurm import Job, lint, render
from hpslurm.lint.rules import RULES, lint_text

TUTORIAL = REPOSITORY / "tests/programs/tutorial.sbatch"
HEAD = "#!/bin/bash\n#SBATCH --nodes=2 --exclusive\n#SBATCH --open-mode=append\n"
SRUN = "srun --auto-resume=1"
FIRST = '$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)'

# The rule, its line, a script that trips it, and the nearest one that is fine. HEAD comes first where there is no #!.
TRAPS = [
    ("header", 1, "\n#!/bin/bash\ntrue", "#!/bin/bash\ntrue"),
    ("header", 5, "set -e\n#SBATCH --time=5", "set -e\n##SBATCH --time=5"),
    ("header", 4, "  #SBATCH --time=5", "\n# words\n#SBATCH --time=5"),
    ("header", 7, "cat <<E\nx\nE\n#SBATCH -t 5", "sbatch <<'E'\n#SBATCH -t 5\nE"),
    ("header", 5, "next='x'\n#SBATCH -t 5", "next='x\n#SBATCH -t 5\n'"),
    ("directive-values", 4, "#SBATCH --output=$HOME/log", "#SBATCH --output=/home/%u/log  # not $HOME"),
    ("directive-values", 4, "#SBATCH -o ~/log", "#SBATCH -o log~"),
    ("directive-values", 4, "#SBATCH –-time=5", "#SBATCH --time=5"),
    ("directive-values", 4, "#SBATCH --auto-resume=1", f"{SRUN} a"),
    ("directive-values", 5, "#SBATCH --mem=0\n#SBATCH --mem-per-cpu=1G", "#SBATCH --mem-per-cpu=1G"),
    ("directive-values", 4, "#SBATCH --time = 4", "#SBATCH --time 4"),
    ("directive-values", 4, "#SBATCH --time= 4", "#SBATCH --job-name='a = b'"),
    ("directive-values", 4, "#SBATCH -t=4", "#SBATCH -t4"),
    ("directive-values", 4, "#SBATCH --job-name=my job", "#SBATCH -J 'my job' -t 4  # four minutes"),
    ("exit-status", 4, f"for n in 1 2; do {SRUN} a && break; sleep 9; done", f"until {SRUN} a; do sleep 9; done"),
    ("background", 5, f"f() {{\n{SRUN} a &\n}}\nf", f"f() {{\n{SRUN} a &\n}}\nf\nwait"),
    ("background", 4, f"{SRUN} a &\nsleep 2", f"trap wait EXIT\n{SRUN} a &"),
    ("pasted-text", 4, "python a.py –lr 3", "python a.py --title 'a –b'  # c –d"),
    ("pasted-text", 4, "cd a &amp;&amp; ls", "echo a –b"),
    ("pasted-text", 4, "export A=“b”", "curl 'a?b&amp;c'"),
    ("background", 4, f"{SRUN} a >log 2>&1 &\necho started", f"{SRUN} a >log 2>&1 &\nwait"),
    ("background", 5, f"set -e\n{SRUN} a & pid=$!", f"set -e\n{SRUN} ray start --block &\npython a.py"),
    ("exit-status", 5, f"set -e\n{SRUN} a && echo b\necho c", f"set -e\n{SRUN} a && echo b || exit\necho c"),
    ("log-truncation", 3, "#!/bin/sh\n#SBATCH -N 1\n#SBATCH -o log", "#!/bin/sh\n#SBATCH -o log --no-requeue"),
    ("log-truncation", 4, "#SBATCH --open-mode truncate", "#SBATCH --open-mode append"),
    ("auto-resume", 5, "srun hostname\nA=1 \\\n srun torchrun a.py", f"srun hostname\n{SRUN} torchrun a.py"),
    ("auto-resume", 4, "srun --auto-resume=0 a", "echo 'now; srun a'"),
    ("auto-resume", 3, f"#!/bin/sh\n#SBATCH --no-requeue\n{SRUN} a", f"{SRUN} a"),
    ("master-address", 4, f"export MASTER_ADDR={FIRST}\n{SRUN} a", f"{SRUN} bash -c 'export MASTER_ADDR={FIRST}; a'"),
    (
        "master-address", 5,
        f"all=($(scontrol show hostnames))\nhead=${{all[0]}}\n{SRUN} torchrun --rdzv_endpoint $head:1 a.py",
        f"head={FIRST}\necho $head\n{SRUN} step.sh",
    ),
    ("master-address", 4, f"MASTER_ADDR=$(hostname)\n{SRUN} a", f"MASTER_ADDR=localhost\n{SRUN} a"),
    ("master-address", 4, f"MASTER_ADDR={FIRST}\n{SRUN} f", f"f() {{\n MASTER_ADDR={FIRST}\n}}\n{SRUN} f"),
    ("master-address", 4, f"export A=1 MASTER_ADDR=$(hostname)\n{SRUN} a", f"export A=1 B=$(hostname)\n{SRUN} a"),
    ("master-address", 4, f"{SRUN} a --master_addr=$HOSTNAME", f"{SRUN} bash -c 'a --master_addr=$(squeue)'"),
    (
        "master-address", 5, f"ALL=(\n --rdzv_endpoint=$(hostname)\n)\n{SRUN} torchrun ${{ALL[@]}}",
        f"ALL=(\n --rdzv_id=$(hostname)\n)\n{SRUN} torchrun ${{ALL[@]}}",
    ),
    ("auto-resume", 5, f"{SRUN} a\nsrun torchrun a.py", f"srun a\n{SRUN} torchrun a.py"),
    ("header", 4, "\xa0\n", " \n\f\n#SBATCH -t 5"),
    ("directive-values", 4, "#SBATCH\xa0--time=5", "#SBATCH -J café"),
    ("variables", 4, "export NCCL_PROTO=${NCCL_PROTO:-simple}", "export NCCL_PROTO=${NCCL_PROTO:-LL}"),
    ("launchers", 4, f"torchrun --nnodes 2 a.py\n{SRUN} a", f"torchrun --nnodes 1 a.py\n{SRUN} a"),
    ("launchers", 5, f"#SBATCH --ntasks-per-gpu=1\n{SRUN} torchrun a", f"#SBATCH -n 16\n{SRUN} a --name no-torchrun"),
    ("launchers", 4, f"{SRUN} torchrun --master_addr=localhost a", f"{SRUN} -N 1 torchrun --master_addr=localhost a"),
    ("exit-status", 4, f"{SRUN} a\nkill $MONITOR", f"set -u -e\n{SRUN} a\nkill $MONITOR"),
    ("variables", 4, "export FI_EFA_USE_DEVICE_RDMA=1", "# export FI_EFA_USE_DEVICE_RDMA=1"),
    ("variables", 4, "export NCCL_PROTO='Simple'", "export NCCL_PROTO=Simple,LL"),
    ("variables", 4, "export RDMAV_FORK_SAFE=1", "unset RDMAV_FORK_SAFE"),
    ("variables", 4, "export NCCL_SOCKET_IFNAME=eth0", "export NCCL_SOCKET_IFNAME=^docker,lo,veth"),
    ("variables", 4, "export GLOO_SOCKET_IFNAME=^lo", "export GLOO_SOCKET_IFNAME=ens5"),
    ("variables", 4, "export NCCL_MIN_NCHANNELS=8", "echo NCCL_MIN_NCHANNELS=8"),
    ("variables", 4, "export NCCL_NET=Socket", 'export NCCL_NET="AWS Libfabric"'),
    ("variables", 4, "export FI_PROVIDER=tcp", "export FI_PROVIDER=efa"),
    ("launchers", 5, f"#SBATCH --ntasks-per-node=8\n{SRUN} torchrun a.py", f"#SBATCH --ntasks-per-node=8\n{SRUN} a.py"),
    ("launchers", 5, f"#SBATCH -n 16\n{SRUN} torchrun a", f"#SBATCH -n 16\n{SRUN} --ntasks-per-node=1 torchrun a"),
    ("launchers", 5, f'RUN="torchrun a.py"\n{SRUN} -n 16 $RUN', f'RUN="torchrun a.py"\n{SRUN} -n 2 $RUN'),
    (
        "launchers", 5, f"#SBATCH --tasks-per-node 8\n{SRUN} accelerate launch a.py",
        f"#!/bin/sh\n#SBATCH -n 4 --ntasks-per-node=1 --exclusive --no-requeue\n{SRUN} accelerate launch a.py",
    ),
    ("launchers", 4, f"{SRUN} torchrun --standalone a.py", f"{SRUN} -N 1 torchrun --standalone a.py"),
    ("launchers", 4, f"{SRUN} bash -c 'torchrun --rdzv_id=$RANDOM a.py'", f"{SRUN} torchrun --rdzv_id=$RANDOM a.py"),
    ("launchers", 4, "torchrun a.py", "#SBATCH -N 1\ntorchrun a.py"),
    ("warning-signal", 4, f"#SBATCH --signal=USR1@9\n{SRUN} torchrun a", f"#SBATCH --signal=B:USR1\n{SRUN} torchrun a"),
    ("exit-status", 4, f"{SRUN} a | tee log", f"set -o pipefail\n{SRUN} a | tee log"),
    ("exit-status", 4, f"{SRUN} a\nfind .", f"set -eu\n{SRUN} a\nfind ."),
    ("exit-status", 4, f"{SRUN} a\necho done", f"{SRUN} a\nstatus=$?\necho done\nexit $status"),
]  # fmt: skip


def found_in(text):
    findings = lint_text(text if "#!" in text else HEAD + text, "s")
    assert all(each.fix for each in findings)
    return [(each.check, each.place) for each in findings]


@pytest.mark.parametrize(("check", "line", "trap", "fine"), TRAPS)
def test_a_trap_is_found_and_its_neighbour_is_not(check, line, trap, fine):
    assert found_in(trap) == [(check, f"s:{line}")]
    assert found_in(fine) == []


def test_every_rule_has_a_case():
    assert {rule.__name__.replace("_", "-") for rule in RULES} == {check for check, *_ in TRAPS}


def test_the_tutorials_script_has_three_traps(private):
    findings = private.json("lint", TUTORIAL, status=1)
    lines = TUTORIAL.read_text().split("\n")
    assert [(each["check"], each["level"], lines[int(each["place"].split(":")[-1]) - 1][:18]) for each in findings] == [
        ("log-truncation", "warning", "#SBATCH --output=l"),
        ("variables", "warning", "export FI_EFA_USE_"),
        ("master-address", "error", "export MASTER_ADDR"),
    ]


def test_hpslurms_own_scripts_are_fine(private):
    scripts = sorted((REPOSITORY / "tests/golden").glob("*.sbatch"))
    assert [each["level"] for each in private.json("lint", *scripts)] == ["ok"] * len(scripts) != []
    for kind in ("p4d.24xlarge", "p5en.48xlarge", "g4dn.12xlarge", "trn2.48xlarge", "c5.4xlarge"):
        for launcher in ("torchrun", "accelerate", "srun", "none"):
            job = Job(command="a.py", nodes=2, instance_type=f"ml.{kind}", launcher=launcher)
            assert found_in(render(job)) == [], (kind, launcher)


def test_a_warning_is_no_failure_and_a_wrong_file_is_bad_input(private):
    private.write("a.sh", HEAD + "export NCCL_NET=Socket\n")
    assert private.hpslurm("lint", "a.sh").stdout.startswith("warning: a.sh:4: NCCL_NET=Socket turns EFA off")
    assert "hpslurm validate" in private.hpslurm("lint", private.job(command="true"), status=2).stderr
    assert "none.sh: No such file" in private.hpslurm("lint", "none.sh", status=2).stderr


@pytest.mark.parametrize(("encoding", "ending"), [("utf-8", "\r\n"), ("utf-8-sig", "\n"), ("utf-16", "\r\n")])
def test_a_file_from_windows_is_told_so_and_read_all_the_same(tmp_path, encoding, ending):
    (file := tmp_path / "a.sbatch").write_text(TUTORIAL.read_text(), encoding, newline=ending)
    assert [each.check for each in lint(file)] == ["encoding", *(each.check for each in lint(TUTORIAL))]


def test_a_file_that_cannot_be_read_hides_no_other(private):
    (private.project / "latin.sh").write_bytes(b"#!/bin/sh\n# caf\xe9\n")
    result = private.hpslurm("lint", "latin.sh", TUTORIAL, status=2)
    assert "latin.sh:2" in result.stderr and "MASTER_ADDR is fixed" in result.stdout


def test_a_generated_script_of_thousands_of_steps_is_read_to_its_end():
    steps = "".join(f"LR={each}\n{SRUN} a $LR\n" for each in range(3000))
    assert found_in(f"set -e\n{steps}export NCCL_NET=Socket") == [("variables", "s:6005")]
