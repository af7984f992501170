"""Time 'hpslurm diagnose' on made-up logs of 1 GB, beside grep for one word. Exits 1 if the target is missed."""

import itertools
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

HPSLURM = str(Path(sys.executable).with_name("hpslurm"))
LEAST_SPEED, MOST_MEMORY = 50, 100  # MB/s and MB, for the training log
ENDING = "[ip-10-1-0-7 rank 51] torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB\n"


def training_lines(generator: random.Random) -> Iterator[str]:
    """Steps from 64 ranks, with NCCL's chatter, progress bars, and an error now and then that the job survives."""
    for step in range(10**9):
        rank = generator.randrange(64)
        label = f"[ip-10-1-0-{rank // 8} rank {rank}] "
        loss, rate, speed = generator.random(), generator.random(), generator.randrange(9999)
        yield f"{label}step {step} | loss {loss:.4f} | lr {rate:.3e} | {speed} tokens/s\n"
        if step % 20 == 0:
            buffer = generator.getrandbits(48)
            yield f"{label}ip-10-1-0-1:7:9 [0] NCCL INFO AllReduce: opCount {step:x} sendbuff {buffer:#x} count 4096\n"
        if step % 50 == 0:
            yield f"{label}{step % 100}%|{'#' * (step % 10):<10}| {step}/99999 [00:01<00:09, 1.07it/s]\n"
        if step % 3000 == 0:
            yield f"{label}download failed: ConnectionResetError: [Errno 104] Connection reset by peer; retrying\n"


def text_lines(generator: random.Random) -> Iterator[str]:
    """The worst case: no line repeats, as when a model's samples are logged."""
    words = ["".join(generator.choices("etaoinshrdlucmfw", k=generator.randint(2, 10))) for _ in range(20_000)]
    weights = list(itertools.accumulate(1 / rank for rank in range(1, len(words) + 1)))
    while True:
        yield " ".join(generator.choices(words, cum_weights=weights, k=16)) + "\n"


def timed(*command: str) -> tuple[float, float, bytes]:
    """Seconds, MB of memory at the peak, and the output."""
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        output = process.stdout.read()
        usage = os.wait4(process.pid, 0)[2]
    return time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e6, output


def main() -> int:
    print(f"{'1 GB of':<16}{'MB/s':>6}{'peak MB':>9}{'times grep':>12}")
    results = {}
    for name, lines in (("training log", training_lines), ("free text", text_lines)):
        with tempfile.NamedTemporaryFile() as log:
            # Blocks are read one by one, so 10 MB over and over is as hard as 1 GB that is all new.
            part = "".join(itertools.islice(lines(random.Random(0)), 120_000)).encode()
            log.writelines([part] * -(-(10**9) // len(part)) + [ENDING.encode()])
            log.flush()
            grep = timed("grep", "-aci", "outofmemoryerror", log.name)[0]
            seconds, memory, output = timed(HPSLURM, "diagnose", log.name, "--json")
            assert json.loads(output)["cause"]["rank"] == 51
            results[name] = log.tell() / 1e6 / seconds, memory
        print(f"{name:<16}{results[name][0]:>6.0f}{memory:>9.0f}{seconds / grep:>12.1f}")
    speed, memory = results["training log"]
    return 0 if speed >= LEAST_SPEED and memory < MOST_MEMORY else 1


if __name__ == "__main__":
    sys.exit(main())
