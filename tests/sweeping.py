"""Sweeps whose trials note each of their starts, and wait for a test's word where it wants that."""

import os
from collections import Counter
from pathlib import Path

from lab import wait_for

# Its first argument is the trial's parameter n.
NOTES_ITS_START = 'echo "$1 $HPSLURM_ATTEMPT $SLURMD_NODENAME $$" >>"$HPSLURM_RUN_DIR/starts"\n'
AWAITS_GO = 'until [ -e "$HPSLURM_RUN_DIR/go" ]; do sleep 0.05; done\n'


def sweep_of(lab, program, count, *options, status=0, sweep=(), **keys):
    lab.write("trial", f"#!/bin/sh\n{NOTES_ITS_START}{program}", executable=True)
    keys = {"command": "./trial ${n}", "sweep": {"grid": {"n": list(range(count))}, **dict(sweep)}} | keys
    return lab.json("submit", lab.job(**keys), *options, status=status)


def starts(run):
    """Each as n, attempt, node and process id."""
    file = Path(run["run_dir"], "starts")
    lines = [line.split() for line in file.read_text().split("\n")[:-1]] if file.exists() else []
    return [(int(n), int(attempt), node, int(pid)) for n, attempt, node, pid in lines]


def start_counts(run):
    return Counter(n for n, *_ in starts(run))


def await_starts(run, count):
    wait_for(lambda: len(starts(run)) >= count, f"{count} trials to start")


def go(run):
    Path(run["run_dir"], "go").touch()


def counts(status):
    return {
        state: status["sweep"][state]
        for state in ("pending", "running", "succeeded", "failed")
        if status["sweep"][state]
    }


def parent_of(pid):
    return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def widest_folder(run):
    return max(len(folders) + len(files) for _, folders, files in os.walk(run["run_dir"]))
