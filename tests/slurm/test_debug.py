"""--debug shows each call with its duration, a job logs its decisions, and neither shows a secret."""

import re
from pathlib import Path

import pytest

SECRET = "hunter2-hunter2"


def debug_log(run):
    return "".join(file.read_text() for file in Path(run["run_dir"], "debug").iterdir())


@pytest.mark.quick
def test_debug_shows_the_head_nodes_calls_and_no_secret(lab):
    lab.env["TOKEN"] = SECRET
    job = lab.job(command="true", secrets=["TOKEN"], sbatch=["--hold"])
    shown = lab.hpslurm("submit", job, "--debug").stderr + lab.hpslurm("--debug", "status").stderr
    for call in ("scontrol show config", "sbatch --parsable ", "squeue "):
        assert re.search(rf"^debug .* head node: {call}.*: \d+\.\d+ s, status 0$", shown, re.MULTILINE), shown
    assert SECRET not in shown
    assert lab.hpslurm("status").stderr == ""


def test_the_supervisor_logs_its_decisions_and_what_it_ignores(lab):
    lab.env["TOKEN"] = SECRET
    lab.put_first_on_path(
        "scontrol",
        '#!/bin/sh\nif [ "$3" = job ] && mkdir "$HPSLURM_RUN_DIR/once"; then echo "no, $TOKEN" >&2; exit 1; fi\n'
        'PATH=$REAL_PATH exec scontrol "$@"\n',
    )
    run = lab.finish(script='[ "$HPSLURM_ATTEMPT" = 2 ] || exit 3', secrets=["TOKEN"])
    log = debug_log(run)
    assert f"Slurm does not show job {run['job_id']}: no, ***" in log
    assert "the policy says restart: restart 1 of 3" in log and "attempt 2 succeeded" in log
    assert SECRET not in log


def test_a_sweeps_worker_logs_why_it_leaves(lab):
    run = lab.finish(command="true", sweep={"grid": {"n": [1, 2]}, "parallel": 1})
    assert re.search(r"worker \S+ leaves: done", debug_log(run))
