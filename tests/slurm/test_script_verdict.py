"""Someone's own script may exit with 0 though its work has failed, or go on by design after an srun has."""

import shutil

import pytest

MONITOR = "srun --overlap sh -c 'touch up; exec sleep 99' &\nuntil [ -e up ]; do :; done\n"


def tries(body, programs="false false false"):
    return f"for each in {programs}; do\n{body}\necho again\ndone"


@pytest.mark.parametrize(
    ("text", "state", "exit_code"),
    [
        ("exit 7", "failed", 7),
        ("kill -KILL $$", "failed", 137),
        ("srun false\necho done", "failed", 1),
        ("srun false\nsrun true", "failed", 1),
        ("srun false &\nwait", "failed", 1),
        ("srun false || echo sorry", "failed", 1),
        ("srun false 2>&1 | tee log", "failed", 1),
        ("srun false >log 2>&1\nsrun true", "failed", 1),
        ("srun --no-such-option true\necho done", "failed", 1),
        ("srun -N2 true\necho done", "failed", 1),
        ("srun --time=abc true\necho done", "failed", 1),
        ("srun --cpus-per-task=0 true\necho done", "failed", 1),
        ("srun -Y true\necho done", "failed", 1),
        ("srun sleep 99 &\necho started", "failed", 1),
        ("#SBATCH -N 2\nfor each in 1 2 3; do\nsrun false && break\necho again\ndone", "failed", 1),
        ("for each in 1 2; do\nsrun -N2 true && break\necho again\ndone", "failed", 1),
        ("#SBATCH -N 2\nfor each in false false true; do\nsrun $each && break\ndone", "succeeded", 0),
        ("srun false || true", "succeeded", 0),
        ("srun true\necho 'srun: error: slurm_unpack_received_msg: Incompatible versions'", "succeeded", 0),
        ("srun false || srun true", "succeeded", 0),
        ("for each in false true; do\nsrun $each && break\ndone", "succeeded", 0),
        ("srun false\necho '[Auto Resume] Retrying step. Attempt number 1'\nsrun true", "succeeded", 0),
    ],
)
def test_it_succeeds_only_if_nothing_failed_unheeded(lab, text, state, exit_code):
    run = lab.json("submit", lab.batch_script(text), "--wait", status=int(state == "failed"))
    assert (run["state"], run["exit_code"]) == (state, exit_code)


@pytest.mark.parametrize(
    "body",
    [
        "sleep 99 &\nsrun false\nkill $!",
        "srun false || true\nsrun false continue",
        "if true; then srun false; fi",
        "srun false || { echo sorry; }",
        "srun false || touch failed",
        "srun false || srun false",
        "mkdir -p out || true; srun false",
        "timeout 60 srun false",
        "if srun false; then echo good; else echo bad; fi",
        f"{MONITOR}srun --overlap false >log 2>&1\nkill $!; wait",
        f"{MONITOR}kill $!; wait\nsrun sh -c 'kill -9 $$'",
        'echo "on $(srun hostname)"\n' + tries("srun $each && break"),
        "set -e\n" + tries("srun $each >log 2>&1 && break"),
        tries("srun $each && break\nsrun true || true"),
        tries("srun $each | tee log && exit 0") + "\nexit 1",
        tries("srun $each && break") + "\ntrue || exit 1",
        tries("srun $each\nrc=$?\nif [ $rc -ne 0 ]; then break; fi", "true false"),
        tries('srun $each\necho "status $?"\n[ -f STOP ] && break', "false true"),
        "for seed in true false; do\n" + tries("srun $seed && break", "1 2") + "\ndone",
        "#SBATCH -N 2\n" + tries('srun sh -c "[ \\$SLURM_PROCID = $each ]" && break', "0 1 0"),
        "set -e\nretry() {\n" + tries('"$@" && return 0') + "\n}\nretry srun false",
        "until srun false || ((++n > 1)); do\necho again\ndone",
        "srun true || true\nsrun false || { echo sorry; exit; }",
        "start() {\nsrun sleep 99 &\n}\nstart",
        "( srun sleep 99 ) &",
        "trap 'echo bye' EXIT\nsrun sleep 99 >log 2>&1 &\nsleep 0.1\nsqueue",
        "while read -r each; do\nsrun sleep $each </dev/null &\ndone <<<99",
    ],
)
def test_work_that_failed_or_was_cut_off_fails_the_run(lab, body):
    run = lab.json("submit", lab.batch_script(f"{body}\necho done"), "--wait", status=1)
    assert run["reason"].endswith("went on and exited with 0")


@pytest.mark.parametrize(
    "body",
    [
        f"{MONITOR}kill $!; wait",
        f"{MONITOR}srun --overlap true",
        "set -e\nsrun false || true\nsrun true",
        "srun false || srun true",
        "head=$(srun -N1 hostname)\nsrun true\n" + tries("srun $each && break", "false true"),
        tries("if srun $each; then\necho good; break\nfi", "false true"),
        tries("srun $each >log 2>&1 && exit 0", "false true") + "\nexit 1",
        tries('srun $each\nrc=$?\nif [ "$rc" -eq 0 ]; then\nexit 0\nfi', "false true") + "\nexit 1",
        tries("srun $each\n[ $? -eq 0 ] && break", "false true"),
        "train() {\nsrun $1\n}\n" + tries("train $each && exit 0", "false true") + "\nexit 1",
        'set -e\nretry() { "$@" || "$@"; }\nretry srun sh -c "! mkdir once"',
        "until srun sh -c '! mkdir once'; do\necho again\ndone",
    ],
)
def test_a_failed_step_that_the_script_gets_over_does_not(lab, body):
    assert lab.json("submit", lab.batch_script(f"{body}\necho done"), "--wait")["state"] == "succeeded"


def test_what_every_srun_of_a_cluster_complains_of_is_no_failure(lab):
    noisy = f'#!/bin/sh\necho "srun: error: Ignoring an obsolete option" >&2\nexec {shutil.which("srun")} "$@"\n'
    lab.put_first_on_path("srun", noisy)
    assert lab.json("submit", lab.batch_script("srun true\necho done"), "--wait")["reason"] is None
    run = lab.json("submit", lab.batch_script("srun -N2 true\necho done"), "--wait", status=1)
    assert "Only allocated 1 nodes" in run["cause"]["evidence"]
