"""Time and weigh commands through SSH and SSM, beside the same ones on the head node. Exits 1 if a target is missed.

The head node, the wire and SSM's far end are the tests'. sshd, Slurm, boto3 and AWS's plugin are real.
"""

import argparse
import compileall
import contextlib
import json
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

import hpslurm

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from lab import Lab
from laptop import Laptop

FILES, FILE_BYTES = 5000, 10_000
ROUND_TRIP_SECONDS = 0.2
MOST_STATUS_RATIO, MOST_RESUBMIT_SHARE = 1.3, 0.01


def seconds(lab: Lab, *command: str) -> float:
    start = time.perf_counter()
    lab.hpslurm(*command)
    return time.perf_counter() - start


def status_times(labs: dict[str, Lab], rounds: int) -> dict[str, float]:
    times: dict[str, list[float]] = {name: [] for name in labs}
    for _ in range(1 + rounds):
        for name, lab in labs.items():
            times[name].append(seconds(lab, "status"))
    return {name: statistics.median(each[1:]) for name, each in times.items()}


def round_trips(laptop: Laptop) -> tuple[float, float]:
    """Requests to the agent for each status, and round trips of the network, from the time that a delay adds."""
    (laptop.head.home / ".bashrc").write_text("echo >> ~/commands\n")
    times = {0.0: [], ROUND_TRIP_SECONDS: []}
    for _ in range(9):
        for delay, each in times.items():
            laptop.head.delay = delay / 2
            each.append(seconds(laptop, "status"))
    laptop.head.delay = 0
    quick, slow = map(statistics.median, times.values())
    return (laptop.head.home / "commands").read_text().count("\n") / 18, (slow - quick) / ROUND_TRIP_SECONDS


def shipping(laptop: Laptop) -> list[tuple[int, float]]:
    """Bytes on the wire, both ways, and seconds: for a new tree, and with one file changed. It does not compress."""
    generator = random.Random(0)
    for number in range(FILES):
        path = laptop.project / f"src/package_{number // 50}/module_{generator.randbytes(4).hex()}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(generator.randbytes(FILE_BYTES))
    results = []
    for _ in range(2):
        path.write_bytes(generator.randbytes(FILE_BYTES))
        before, start = laptop.head.bytes_up + laptop.head.bytes_down, time.perf_counter()
        run = json.loads(laptop.start("submit", "--json", "--", "true").communicate()[0])
        results.append((laptop.head.bytes_up + laptop.head.bytes_down - before, time.perf_counter() - start))
        assert Path(run["run_dir"], "code", path.relative_to(laptop.project)).read_bytes() == path.read_bytes()
    return results


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=30)
    rounds = parser.parse_args().rounds
    compileall.compile_dir(Path(hpslurm.__file__).parent, quiet=1)
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        local = Lab(folder, folder / "home")
        local.hpslurm("sandbox", "up")
        stack.callback(local.hpslurm, "sandbox", "down")
        local.finish(command="true")

        def laptop(client: str, route: str) -> Laptop:
            (folder / client / route).mkdir(parents=True)
            made = stack.enter_context(contextlib.closing(Laptop(folder / client / route, folder / "home", client)))
            made.over_ssh() if route == "ssh" else made.with_aws().hpslurm("connect", "research", "--yes")
            made.env["HPSLURM_ROOT"] = str(local.root)
            return made

        # As on a head node, where no sandbox has to be looked after.
        on_head = Lab(Path(tempfile.mkdtemp(dir=folder)), folder / "home")
        on_head.env |= local.slurm_variables() | {"HPSLURM_CLUSTER": "local", "HPSLURM_ROOT": str(local.root)}
        ssh, ssm = laptop("openssh", "ssh"), laptop("openssh", "ssm")
        warm = status_times({"on the head node": on_head, "SSH, kept": ssh, "SSM, kept": ssm}, rounds)
        cold = status_times({f"{route.upper()}, paramiko": laptop("paramiko", route) for route in ("ssh", "ssm")}, 5)
        requests, trips = round_trips(ssh)
        (first, first_seconds), (again, again_seconds) = shipping(ssm)

    base = warm["on the head node"]
    print(f"{'status':<20}{'ms':>6}{'ratio':>8}")
    for name, median in (warm | cold).items():
        print(f"{name:<20}{median * 1000:>6.0f}{median / base:>8.2f}")
    print(f"\nA warm status: {requests:g} request, {trips:.1f} round trips of the network")
    share = again / (FILES * FILE_BYTES)
    print(f"submit of {FILES:,} files through SSM: {first:,} bytes in {first_seconds:.1f} s")
    print(f"and with one changed: {again:,} bytes in {again_seconds:.1f} s, {share:.2%} of the tree")
    return 0 if max(warm.values()) / base <= MOST_STATUS_RATIO and requests == 1 and share < MOST_RESUBMIT_SHARE else 1


if __name__ == "__main__":
    sys.exit(main())
