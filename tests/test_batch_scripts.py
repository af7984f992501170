"""Someone's own sbatch script runs as it is, as a tracked run."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest
from lab import NODES, REPOSITORY, STAND_INS, WAITING_SCRIPT


def script(lab, text, name="old.sbatch"):
    return lab.write(name, f"#!/bin/bash\n{text}\n").name


def test_the_tutorials_script_runs_unchanged(private):
    lab, plugin = private, private.folder / "auto_resume.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", plugin, STAND_INS / "auto_resume.c"], check=True)
    (lab.folder / "plugstack.conf").write_text(f"required {plugin}\n")
    shape = ["--nodes=2", "--cpus=96", "--gpus=8", f"--slurm-conf=PlugStackConfig={lab.folder}/plugstack.conf"]
    lab.hpslurm("sandbox", "up", *shape)
    shutil.copy(REPOSITORY / "tests/programs/tutorial.sbatch", lab.project)
    lab.write("train.py", "import os\nos.write(1, '<{RANK} of {WORLD_SIZE}>\\n'.format(**os.environ).encode())\n")

    result = lab.hpslurm("submit", "tutorial.sbatch", "--follow")

    assert sorted(map(int, re.findall(r"<(\d+) of 16>", result.stdout))) == list(range(16))
    assert "tutorial.sbatch:18: MASTER_ADDR is fixed" in result.stderr
    assert "tutorial.sbatch:8: The run keeps the log" in result.stderr
    status = lab.json("status", "ddp-training")
    assert (status["state"], status["nodes"]) == ("succeeded", NODES[:2])


def test_it_has_its_folder_its_arguments_and_its_own_text(lab):
    text = """#SBATCH -N 2 -o out.txt --time=7 --export=NONE
cat <<END_OF_SCRIPT
é $# <$1> `basename "$PWD"`
END_OF_SCRIPT
echo "$SLURM_JOB_NUM_NODES nodes" >"$SLURM_SUBMIT_DIR/written\""""
    run = lab.json("submit", script(lab, text, "it's old.sh"), "--wait", "--name=mine", "--", "a $b", "--c")
    assert (run["name"], run["state"], run["exit_code"]) == ("mine", "succeeded", 0)
    assert "] é 2 <a $b> project\n" in lab.log(run)
    assert (lab.project / "written").read_text() == "2 nodes\n"
    assert "TimeLimit=00:07:00" in lab.slurm("scontrol", "show", "job", run["job_id"])


def test_from_a_laptop_its_folder_is_shipped_and_its_files_come_back(ssh):
    ssh.write("data.txt", "shipped\n")
    (ssh.project / "old.sbatch").write_bytes(b"\xef\xbb\xbf#!/bin/bash\r\n#SBATCH -N 1\r\nsrun cp data.txt copy\r\n")
    run = ssh.json("submit", "old.sbatch", "--wait")
    assert Path(run["run_dir"], "code/copy").read_text() == "shipped\n"
    ssh.hpslurm("pull", "--to", "here")
    assert [path.read_text() for path in ssh.project.rglob("copy")] == ["shipped\n"]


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
    run = lab.json("submit", script(lab, text), "--wait", status=int(state == "failed"))
    assert (run["state"], run["exit_code"]) == (state, exit_code)


def test_a_failure_is_diagnosed_and_resumed(lab):
    file = script(lab, "[[ $HPSLURM_ATTEMPT == 2 ]] || python3 -c 'import no_such_module'")
    run = lab.json("submit", file, "--wait", status=1)
    assert "no_such_module" in lab.json("diagnose", status=None)["cause"]["evidence"]
    assert "resumes only as it is" in lab.hpslurm("resume", run["run"], "--set=nodes=2", status=2).stderr
    assert lab.json("resume", run["run"], "--wait")["state"] == "succeeded"


def test_a_cancelled_script_that_exits_0_is_cancelled(lab):
    run = lab.json("submit", script(lab, f"trap 'echo saving; exit 0' TERM\n{WAITING_SCRIPT}"))
    lab.await_log(run, "ready")
    assert lab.hpslurm("exec", "--", "printenv", "SLURM_JOB_ID").stdout == f"{run['job_id']}\n"
    assert lab.json("cancel", run["run"])["state"] == "cancelled"
    assert "saving" in lab.log(run)


def test_a_requeue_keeps_the_log_and_the_batch_shell_gets_its_signal(lab):
    run = lab.json("submit", script(lab, f"trap 'scontrol requeue $SLURM_JOB_ID' USR1\n{WAITING_SCRIPT}"))
    lab.await_log(run, "ready")
    lab.slurm("scancel", "--batch", "--signal=USR1", run["job_id"])
    lab.await_log(run, "ready", 2)
    lab.release(run)
    assert [each["state"] for each in lab.json("wait")["attempts"]] == ["interrupted", "succeeded"]
    assert lab.log(run).count("ready") == 2


def test_an_array_has_the_result_of_its_worst_task(lab):
    file = script(lab, "#SBATCH --array=0-2\nexit $((SLURM_ARRAY_TASK_ID == 1))")
    run = lab.json("submit", file, "--wait", status=1)
    assert run["reason"] == "array task 1 exited with status 1"
    assert sorted(each["state"] for each in run["attempts"]) == ["failed", "succeeded", "succeeded"]
    assert f"hpslurm logs {run['run']} --attempt" in run["cause"]["fix"]
    assert "is a job array" in lab.hpslurm("report", status=2).stderr


def test_the_evidence_is_the_srun_that_failed_and_the_fix_is_one_that_a_script_takes(lab):
    run = lab.json("submit", script(lab, "srun sh -c 'exit 3'\necho all is well"), "--wait", status=1)
    for cause in (run["cause"], lab.json("diagnose", status=1)["cause"]):
        assert cause["evidence"].endswith("Exited with exit code 3")
    run = lab.json("submit", script(lab, "python3 -c '{}[1]'"), "--wait", status=1)
    assert run["cause"]["fix"] == "Mend it, and submit the script again."


def test_a_dry_run_and_a_refusal_leave_nothing(lab):
    said = lab.hpslurm("submit", script(lab, "#SBATCH -N 2\ntrue"), "--dry-run").stdout
    assert said.startswith("Slurm would take this job: the script old.sbatch, on 2 nodes.")
    assert "--set" in lab.hpslurm("submit", "old.sbatch", "--set=nodes=1", status=2).stderr
    assert "hpslurm lint old.sbatch" in lab.hpslurm("validate", "old.sbatch", status=2).stderr
    for options in (["--dry-run"], []):
        said = lab.hpslurm("submit", script(lab, "#SBATCH -p nowhere\ntrue"), *options, status=1).stderr
        assert "Slurm refuses the script" in said and "The cluster has:" in said
    assert lab.json("list") == [] and not lab.slurm("squeue", "--noheader")


@pytest.mark.parametrize(
    ("body", "state"),
    [
        ("sleep 99 &\nsrun false\nkill $!", "failed"),
        ("srun false || true\nsrun false continue", "failed"),
        ("if true; then srun false; fi", "failed"),
        ("srun false || { echo sorry; }", "failed"),
        ("for each in false true; do srun $each && exit 0; done; exit 1", "succeeded"),
        ("srun --overlap sh -c 'touch up; exec sleep 99' &\nuntil [ -e up ]; do :; done\nkill $!; wait", "succeeded"),
    ],
)
def test_only_a_step_that_the_script_itself_deals_with_may_fail(lab, body, state):
    lab.write("a.sbatch", f"#!/bin/bash\n{body}\necho done\n")
    assert lab.json("submit", "a.sbatch", "--wait", status=None)["state"] == state


def test_what_every_srun_of_a_cluster_complains_of_is_no_failure(lab):
    noisy = f'#!/bin/sh\necho "srun: error: Ignoring an obsolete option" >&2\nexec {shutil.which("srun")} "$@"\n'
    lab.put_first_on_path("srun", noisy)
    assert lab.json("submit", script(lab, "srun true\necho done"), "--wait")["reason"] is None
    run = lab.json("submit", script(lab, "srun -N2 true\necho done"), "--wait", status=1)
    assert "Only allocated 1 nodes" in run["cause"]["evidence"]
