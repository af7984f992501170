"""Time 'logs' on a large log, and weigh 'sweep results' on a large sweep. Exits 1 if a target is missed."""

import argparse
import compileall
import itertools
import json
import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from commands import HPSLURM, run
from diagnose import training_lines

import hpslurm

LOG_BYTES, TRIALS = 300 * 10**6, 100_000
LEAST_SPEED, MOST_MEMORY = 60, 150  # MB/s for 'logs', and MB for 'sweep results --json'
TRIAL = """\
#!/bin/sh
format='{"step": 300, "loss": 0.%s, "val": {"loss": 1.%s, "accuracy": 0.9%s}}'
printf "$format" "$1" "$1" "$1" >"$HPSLURM_OUTPUT_DIR/metrics.json"
"""


def family(pid: int) -> list[int]:
    children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    return [pid, *(each for child in children for each in family(int(child)))]


def measured(*arguments: str) -> tuple[float, float]:
    """Seconds, and MB: the sum of the peaks of the command and of its agent. The output goes through a pipe."""
    peaks, start = {}, time.perf_counter()
    with (
        subprocess.Popen([HPSLURM, *arguments], stdout=subprocess.PIPE) as process,
        subprocess.Popen(["cat"], stdin=process.stdout, stdout=subprocess.DEVNULL),
    ):
        while process.poll() is None:
            with suppress(OSError):
                for pid in family(process.pid):
                    if peak := re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text()):
                        # Slurm's commands come and go, one after another.
                        peaks[Path(f"/proc/{pid}/comm").read_text()] = int(peak[1])
            time.sleep(0.02)
    assert process.returncode == 0
    return time.perf_counter() - start, sum(peaks.values()) * 1024 / 1e6


def finished(folder: Path, **keys: object) -> dict[str, str]:
    (folder / "job.yaml").write_text(json.dumps(keys))
    return json.loads(run(HPSLURM, "submit", str(folder / "job.yaml"), "--wait", "--json"))


def large_log(folder: Path) -> str:
    """A real run, whose log is then replaced. Half of the lines are rank 0's."""
    status = finished(folder, command="true")
    lines = itertools.islice(training_lines(random.Random(0)), 120_000)
    part = "".join(re.sub(r"rank \d*[02468]\]", "rank 0]", line) for line in lines).encode()
    with Path(status["run_dir"], "attempts/1/log").open("wb") as log:
        log.writelines([part] * (LOG_BYTES // len(part)) + [part[: part.rindex(b"\n", 0, LOG_BYTES % len(part)) + 1]])
    return status["run"]


def large_sweep(folder: Path) -> str:
    (folder / "trial").write_text(TRIAL)
    (folder / "trial").chmod(0o755)
    (folder / "trials.csv").write_text("n,lr\n" + "".join(f"{n},{n}e-6\n" for n in range(TRIALS)))
    return finished(folder, command="./trial ${n} ${lr}", sweep={"trials": "trials.csv", "parallel": 20})["run"]


def measure(log: str, sweep: str, rounds: int) -> bool:
    def medians(*arguments: str) -> list[float]:
        return list(map(statistics.median, zip(*(measured(*arguments) for _ in range(rounds)), strict=True)))

    speeds, memories = {}, {}
    print(f"{f'logs of {LOG_BYTES // 10**6} MB':<32}{'MB/s':>8}{'peak MB':>9}")
    for options in ("", "--rank 0", "--json"):
        seconds, memory = medians("logs", log, *options.split())
        speeds[options] = LOG_BYTES / 1e6 / seconds
        print(f"{options or 'as text':<32}{speeds[options]:>8.0f}{memory:>9.0f}")
    print(f"\n{f'results of {TRIALS:,} trials':<32}{'seconds':>8}{'peak MB':>9}")
    for options in ("--json", "--json --sort loss", "--csv", ""):
        seconds, memories[options] = medians("sweep", "results", sweep, *options.split())
        print(f"{options or 'as a table':<32}{seconds:>8.1f}{memories[options]:>9.0f}")
    return speeds[""] >= LEAST_SPEED and memories["--json"] < MOST_MEMORY


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    compileall.compile_dir(Path(hpslurm.__file__).parent, quiet=1)
    with tempfile.TemporaryDirectory() as name:
        os.environ |= {"HPSLURM_HOME": f"{name}/home", "HPSLURM_ROOT": f"{name}/root", "HPSLURM_CLUSTER": "sandbox"}
        (project := Path(name, "project")).mkdir()
        try:
            run(HPSLURM, "sandbox", "up", "--cpus=5")
            is_met = measure(large_log(project), large_sweep(project), rounds)
        finally:
            run(HPSLURM, "sandbox", "down")
    print("All targets are met." if is_met else "A target is missed.")
    return int(not is_met)


if __name__ == "__main__":
    sys.exit(main())
