"""Slurm's codes in plain words."""

import re

# The first pattern that matches the start of squeue's reason wins.
_WHY_PENDING = (
    ("None|$", "waiting for the scheduler"),
    ("Resources", "waiting for nodes to become free"),
    ("Priority", "waiting behind jobs of higher priority"),
    ("DependencyNeverSatisfied", "will never start, because a job that it waits for did not succeed"),
    ("Dependency", "waiting for an earlier job to succeed"),
    ("BeginTime", "waiting for its start time, as set by --begin or by Slurm after a requeue"),
    ("JobHeldUser|job.requeued.in.held", "held; release it with 'scontrol release'"),
    ("JobHeldAdmin", "held by an administrator"),
    ("launch.failed|JobHoldMaxRequeue", "held, because Slurm could not start it on its nodes"),
    (
        "ReqNodeNotAvail|Nodes.required|NodeDown",
        "nodes that it needs are down, drained or reserved; see 'hpslurm nodes'",
    ),
    ("Reservation", "waiting for its reservation to begin"),
    ("PartitionTimeLimit", "will never start: its time is above the partition's limit"),
    ("PartitionNodeLimit", "the partition cannot give it that many nodes now; see 'hpslurm nodes'"),
    ("PartitionConfig", "the partition lacks the nodes, CPUs, GPUs or memory that it asks for; see 'hpslurm nodes'"),
    ("PartitionDown|PartitionInactive", "its partition is closed"),
    ("BadConstraints", "will never start: no nodes meet its constraint"),
    (
        "InvalidAccount|InvalidQOS|AccountNotAllowed|QOSNotAllowed",
        "will never start: its account or QOS is not allowed",
    ),
    ("(QOS|Assoc).*PerJob", "will never start: it asks for more than its account or QOS allows one job"),
    ("QOS|Assoc|Max", "waiting, because its account or QOS is at a usage limit"),
    ("JobArrayTaskLimit", "waiting for other tasks of its array to end"),
    ("Licenses", "waiting for a license"),
    ("Cleaning|Prolog", "waiting for its nodes to be made ready"),
)

# Why an attempt was stopped -> (the attempt's state, the words for it).
STOPS = {
    "cancelled": ("cancelled", "cancelled"),
    "time_limit": ("failed", "stopped at its time limit"),
    "preempted": ("failed", "preempted by another job"),
    "node_failure": ("failed", "one of its nodes failed"),
    "signal": ("failed", "stopped by a signal from outside"),
    "hang": ("failed", "hung, with no output or heartbeat for its hang_timeout"),
    "requeued": ("interrupted", "requeued by Slurm"),
}

# How Slurm says that a job ended, for when no supervisor could.
ENDINGS = {
    "CANCELLED": STOPS["cancelled"],
    "TIMEOUT": STOPS["time_limit"],
    "PREEMPTED": STOPS["preempted"],
    "NODE_FAIL": STOPS["node_failure"],
    "BOOT_FAIL": ("failed", "its nodes did not boot"),
    "DEADLINE": ("failed", "its deadline passed"),
    "OUT_OF_MEMORY": ("failed", "killed for using too much memory"),
    "FAILED": ("failed", "the batch script failed or was killed, and left no result"),
}


def why_pending(code: str) -> str:
    words = next((words for pattern, words in _WHY_PENDING if re.match(pattern, code)), "waiting")
    return words if code in ("", "None") else f"{words} (Slurm: {code})"
