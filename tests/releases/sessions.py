"""What a user does with a release when it is recorded. Tests do the same with today's code, and compare."""

import json
import re
import subprocess
import sys
from pathlib import Path

from lab import REPOSITORY, wait_for
from releases.stored import fields_in

# Jobs that fail do so until their run directory has a file named mended, or MENDED is set.
UNLESS_MENDED = '[[ -e $HPSLURM_RUN_DIR/mended || -n $MENDED ]] || { echo "RuntimeError: not mended"; exit 3; }'
SAVES = '((HPSLURM_ATTEMPT > 1)) || echo saved >"$HPSLURM_CHECKPOINT_DIR/step-1"'
GPU_FAULT = "RuntimeError: CUDA error: uncorrectable ECC error encountered"
LOADS = 'echo "found" $(ls "$HPSLURM_CHECKPOINT_DIR")'
# Slurm calls its job RUNNING if the agent stops the program, and COMPLETING if it took an scancel.
WAITS = """
trap 'echo "stopped while $(squeue --noheader --format=%T --jobs="$SLURM_JOB_ID")"; exit' TERM
echo ready
until [[ -e $HPSLURM_RUN_DIR/go ]]; do sleep 0.05 || true; done
"""
JOBS = {
    "succeeded": {
        "script": 'cp data.txt "$HPSLURM_OUTPUT_DIR/$NODE_RANK.txt"; echo "$GREETING $NODE_RANK"; echo a >beside.txt',
        "nodes": 2,
        "time": "1h",
        "env": {"GREETING": "hello from"},
        "resume": {"hang_timeout": "10m", "grace": "1m"},
        "notify": {"command": 'cat >"$HPSLURM_RUN_DIR/outputs/notice.json"', "events": ["ended"]},
    },
    "failed": {"script": f"{LOADS}\n{SAVES}\n{UNLESS_MENDED}", "resume": {"max_restarts": 2}},
    "resumed": {"script": UNLESS_MENDED, "resume": {"max_restarts": 0}},
    "moved": {"script": f"((HPSLURM_ATTEMPT % 2 == 0)) || {{ echo '{GPU_FAULT}'; exit 1; }}"},  # to a successor
    "deleted": {"script": SAVES},
    "sweep": {
        "script": f"""
echo "trial $n"
echo "{{\\"square\\": $((n * n))}}" >"$HPSLURM_OUTPUT_DIR/metrics.json"
((n % 2 == 0)) || {UNLESS_MENDED}
""",
        "sweep": {"grid": {"n": [0, 1, 2, 3]}, "parallel": 2, "retries": 1},
    },
    "cancelled": {"script": WAITS},
    "halfway": {  # a sweep that is cancelled
        "script": f'((n == 0)) && exit\necho "$n" >>"$HPSLURM_RUN_DIR/outputs/begun"\n{WAITS}',
        "sweep": {"grid": {"n": [0, 1, 2, 3]}, "parallel": 1},
    },
    "never-started": {"command": "true", "sbatch": ["--begin=now+1hour"]},
}
SBATCH_SCRIPT = '#SBATCH --job-name=script\n#SBATCH --nodes=1\nset -e\nsrun echo "given $1"'


def trials_begun(run):
    file = Path(run["output_dir"], "begun")
    return file.read_text().split() if file.exists() else []


def make_runs(lab):
    """Leave runs of every kind in the lab's root. Returns what each command answered in JSON."""
    answers = {}

    def ask(command, *arguments, status=0):
        answers[" ".join([command, *arguments])] = answer = lab.json(command, *arguments, status=status)
        return answer

    lab.write("code/data.txt", "shipped\n")
    for name, keys in JOBS.items():
        lab.job(f"{name}.yaml", code="code", **keys)
    ask("submit", "succeeded.yaml", "--dry-run")
    ask("submit", "succeeded.yaml", "--wait")
    ask("submit", "resumed.yaml", "--wait", status=1)
    ask("submit", "failed.yaml", "--wait", status=1)
    ask("resume", "resumed", "--set=env.MENDED=yes", "--wait")
    ask("submit", "moved.yaml", "--wait")
    ask("submit", "sweep.yaml", "--wait", status=1)
    ask("submit", lab.batch_script(SBATCH_SCRIPT), "--wait", "--", "a word")
    ask("submit", "deleted.yaml", "--wait")
    ask("delete", "deleted", "--yes")

    lab.await_log(ask("submit", "cancelled.yaml"), "ready")
    ask("cancel", "cancelled")
    run = ask("submit", "halfway.yaml")
    wait_for(lambda: trials_begun(run), "a trial to wait")
    ask("cancel", "halfway")
    lab.slurm("scancel", ask("submit", "never-started.yaml")["job_id"])
    ask("wait", "never-started", status=1)
    wait_for(lambda: not lab.slurm("squeue", "--noheader"), "the queue to empty")

    ask("pull", "succeeded", "--to=pulled")
    ask("list", "--size")
    ask("delete", "--older-than=30d", "--yes")
    for command in ("nodes", "watch", "sandbox status"):
        ask(command)
    return answers


def questions_about(lab):
    """Commands that only read, for the runs that `make_runs` left."""
    yield "list"
    for run in lab.json("list", "--size"):
        yield f"status {run['run']}"
        if run["sweep"]:
            yield from (f"{command} {run['run']}" for command in ("sweep results", "logs", "logs --trial=1"))
            yield f"diagnose {run['run']}"
        elif not run["deleted"] and run["attempts"]:
            yield from (f"{command} {run['run']}" for command in ("logs", "report", "diagnose"))


def printed_by(lab, command):
    """As text and as JSON, without what changes as time passes."""
    text, as_json = (lab.hpslurm(*command.split(), *flag, status=None) for flag in ((), ("--json",)))
    ageless = re.sub(r"\d+[smhd]( \d+[smh])?(?= +(ago by )?tester)", "AGE", text.stdout)
    lines = as_json.stdout.splitlines()
    return {
        "exit_statuses": [text.returncode, as_json.returncode],
        "text": [" ".join(line.split()) for line in ageless.splitlines()],
        "json": list(map(json.loads, lines)) if command.startswith("logs") else json.loads(as_json.stdout),
    }


def prepare(laptop):
    """One way over SSH and one over SSM, with an AWS profile. hpslurm has saved nothing yet."""
    laptop.over_ssh().with_aws()
    for name in ("HPSLURM_CLUSTER", "HPSLURM_ROOT", "HPSLURM_USER", "AWS_REGION"):
        del laptop.env[name]
    profile = "[profile work]\naws_access_key_id = dummy\naws_secret_access_key = dummy\n"
    laptop.env["AWS_CONFIG_FILE"] = str(laptop.write("aws-config", profile))
    return laptop


def save_clusters(laptop):
    shared = ("--identity", laptop.key, "--root", laptop.root)
    laptop.hpslurm("connect", f"ssh://ubuntu@127.0.0.1:{laptop.head.port}", "--name=by-port", *shared)
    laptop.hpslurm("connect", "research", "--yes", "--profile=work", "--region=us-west-2", *shared)
    laptop.hpslurm("connect", "ssh://ubuntu@head", "--name=campus", "--python=python3", *shared)


def names(lab):
    """Of the installed hpslurm, with the JSON fields of commands that need no cluster."""
    program = [sys.executable, "-m", "releases.names"]
    found = json.loads(subprocess.check_output(program, cwd=REPOSITORY / "tests", env=lab.env))
    lab.job(command="train.py", instance_type="ml.p5.48xlarge")
    lab.write("train.py", "")
    lab.write("log", "ModuleNotFoundError: No module named 'torch'\n")
    offline = ["render job.yaml --offline", "validate job.yaml --offline", "diagnose ./log", "recipes", "use"]
    offline += [f"lint {lab.batch_script('srun true')}", "sandbox status"]
    return found | {"json": {each: sorted(fields_in(lab.json(each, status=None))) for each in offline}}
