"""A training loop that notes the time of its start, of a save and of nothing else. It saves on SIGTERM."""

import os
import signal
import time
from pathlib import Path

import torch
import torch.distributed as dist

asked = []
signal.signal(signal.SIGTERM, lambda *_: asked.append(True))
dist.init_process_group("gloo")
checkpoint = Path(os.environ.get("HPSLURM_CHECKPOINT_DIR", "."), "step")


def note(what: str) -> None:
    checkpoint.write_text(str(time.time()))
    with open(os.environ["NOTES"], "a") as notes:
        notes.write(f"{what} {time.time()} {os.getpid()}\n")


for step in range(10**9):
    stops = torch.tensor([float(len(asked))])
    dist.all_reduce(stops)
    if dist.get_rank() == 0 and (step == 0 or stops.item()):
        note("saved" if step else "training")
    if stops.item():
        break
    print("step", step)
    time.sleep(0.1)
dist.destroy_process_group()
