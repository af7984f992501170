"""Prints one JSON line that proves that all ranks met."""

import json
import os

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
total = torch.tensor(dist.get_rank() + 1)
dist.all_reduce(total)
names = ("NODE_RANK", "LOCAL_RANK", "SLURMD_NODENAME", "HPSLURM_ATTEMPT")
print(json.dumps({"rank": dist.get_rank(), "sum": total.item()} | {name: os.environ[name] for name in names}))
dist.destroy_process_group()
