"""Run trivial trials as a sweep, beside xargs, GNU parallel and a job array, on a sandbox of its own.

Needs GNU parallel and strace, and the right to trace slurmd. Exits 1 if a target is missed.
"""

import argparse
import compileall
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

from commands import HPSLURM, run, seconds

import hpslurm

SLOTS = 20
ARRAY_TASKS = 1000  # Slurm's default limits allow no array of 10,000


def job_file(folder: Path, count: int, program: str = "true") -> str:
    """The trials come from a file, which is the costlier way."""
    folder = Path(tempfile.mkdtemp(dir=folder))
    (folder / "trials.csv").write_text("n,lr\n" + "".join(f"{n},{n}e-6\n" for n in range(count)))
    sweep = {"trials": "trials.csv", "parallel": SLOTS}
    (folder / "job.yaml").write_text(json.dumps({"command": f"{program} ${{n}} ${{lr}}", "sweep": sweep}))
    return str(folder / "job.yaml")


def worker_memory_mb(process: subprocess.Popen[bytes], run_dir: str) -> float:
    """The highest that any worker reaches until `process` ends."""
    peak = 0
    while process.poll() is None:
        found = subprocess.run(["pgrep", "-f", f"{run_dir}/support/agent work"], capture_output=True, text=True)
        for pid in found.stdout.split():
            try:
                peak = max(peak, *map(int, re.findall(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())), 0)
            except OSError:
                continue
        time.sleep(1)
    return peak / 1024


def sweep(job: str) -> dict[str, float]:
    start = time.perf_counter()
    submitted = json.loads(run(HPSLURM, "submit", job, "--json"))
    figures = {"submit": time.perf_counter() - start}
    with subprocess.Popen([HPSLURM, "wait"], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as waiter:
        watcher = threading.Thread(target=lambda: figures.update(memory=worker_memory_mb(waiter, submitted["run_dir"])))
        watcher.start()
        assert waiter.wait() == 0, "the sweep did not succeed"
        figures["whole"] = time.perf_counter() - start
        watcher.join()
    figures["status"] = statistics.median(seconds(HPSLURM, "status") for _ in range(3))
    figures["widest"] = max(len(folders + files) for _, folders, files in os.walk(submitted["run_dir"]))
    return figures


def by_shell(program: str, count: int) -> float:
    return seconds("sh", "-c", f"seq {count} | {program} true")


def job_array(variables: dict[str, str]) -> float:
    options = [f"--array=1-{ARRAY_TASKS}%{SLOTS}", "--output=/dev/null", "--wrap=true"]
    start = time.perf_counter()
    run("sbatch", *options, **variables)
    while run("squeue", "--noheader", **variables):
        time.sleep(0.5)
    return time.perf_counter() - start


def path_calls(folder: Path, variables: dict[str, str], count: int) -> int:
    """Of all that the nodes run, the calls that name a path in the run's directory. Each trial prints a line."""
    daemons = [
        f"--attach={file.read_text().strip()}" for file in Path(variables["SLURM_CONF"]).parent.glob("slurmd-*.pid")
    ]
    trace = folder / "trace"
    command = ["strace", "--follow-forks", "--trace=%file", f"--output={trace}", *daemons]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as strace:
        try:
            status = json.loads(run(HPSLURM, "submit", job_file(folder, count, "echo"), "--wait", "--json"))
        finally:
            strace.terminate()
    calls = sum(status["run_dir"] in line for line in trace.read_text().splitlines())
    assert calls, "nothing was traced"
    return calls


def measure(folder: Path, rounds: int) -> list[str]:
    """The targets that were missed."""
    run(HPSLURM, "sandbox", "up", "--cpus=5")
    variables = json.loads((folder / "home/sandbox/running.json").read_text())["variables"]
    job, small, floors = job_file(folder, 10_000), [], []
    for _ in range(rounds):
        floors.append(by_shell(f"xargs -n1 -P{SLOTS}", 10_000))
        small.append(sweep(job))
    ours, floor = {key: statistics.median(each[key] for each in small) for key in small[0]}, statistics.median(floors)
    rates = {
        f"xargs -P{SLOTS}": 10_000 / floor,
        "hpslurm, submit to end of wait": 10_000 / ours["whole"],
        "GNU parallel --joblog": 10_000 / by_shell(f"parallel -j{SLOTS} --joblog {folder}/joblog", 10_000),
        f"job array of {ARRAY_TASKS:,}": ARRAY_TASKS / job_array(variables),
    }
    print(f"{'10,000 trials':<32}{'a second':>10}{'times xargs':>13}")
    for name, rate in rates.items():
        print(f"{name:<32}{rate:>10.0f}{rate * floor / 10_000:>13.2f}")
    calls = path_calls(folder, variables, 10_000) / 10_000
    print(f"path calls for each trial: {calls:.2f}\n")

    large = sweep(job_file(folder, 100_000))
    print(f"{'trials':>8}{'ms each':>9}{'worker MB':>11}{'submit s':>10}{'status s':>10}{'widest folder':>15}")
    for count, each in ((10_000, ours), (100_000, large)):
        figures = f"{each['memory']:>11.0f}{each['submit']:>10.2f}{each['status']:>10.2f}{each['widest']:>15.0f}"
        print(f"{count:>8}{each['whole'] / count * 1000:>9.2f}{figures}")
    targets = {
        "0.75 times xargs": floor / ours["whole"] >= 0.75,
        "6 path calls": calls <= 6,
        "time per trial at 100,000": large["whole"] <= 10 * ours["whole"],
        "memory per trial at 100,000": large["memory"] <= 10 * ours["memory"],
        "submit in 5 s": large["submit"] < 5,
        "status in 2 s": large["status"] < 2,
        "3,000 entries in a folder": large["widest"] <= 3000,
    }
    return [name for name, is_met in targets.items() if not is_met]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    compileall.compile_dir(Path(hpslurm.__file__).parent, quiet=1)
    with tempfile.TemporaryDirectory() as name:
        os.environ |= {"HPSLURM_HOME": f"{name}/home", "HPSLURM_ROOT": f"{name}/root", "HPSLURM_CLUSTER": "sandbox"}
        try:
            missed = measure(Path(name), rounds)
        finally:
            run(HPSLURM, "sandbox", "down")
    print(f"Missed: {', '.join(missed)}." if missed else "All targets are met.")
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
