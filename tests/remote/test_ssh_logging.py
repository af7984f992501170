"""Each SSH call leaves a debug line with its duration, and nothing of what it carried."""

import re
import subprocess
import sys

PROGRAM = """
import logging, hpslurm
logging.basicConfig(format="%(name)s %(message)s")
logging.getLogger("hpslurm.transport").setLevel(logging.DEBUG)
cluster = hpslurm.Cluster("ssh://head")
cluster.nodes()
cluster.shell(["true", "hunter2"])
"""


def test_connecting_and_each_command_are_logged_without_their_payload(ssh):
    result = subprocess.run(
        [sys.executable, "-c", PROGRAM], env=ssh.env, stdin=subprocess.DEVNULL, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    for call in ("-G head", "head: connect.*", r"head \S+ \.\.\. serve", r"head \S+ \.\.\. shell"):
        assert re.search(rf"^hpslurm\.transport\.\w+ ssh {call}: \d+\.\d+ s$", result.stderr, re.MULTILINE), call
    assert "hunter2" not in result.stderr and not re.search(r"[A-Za-z\d+]{30}", result.stderr)
