#!/bin/bash
# The kind of script that HyperPod users commonly start from, cut down to the sandbox's nodes.
#SBATCH --nodes=2
#SBATCH --exclusive
#SBATCH --output=tutorial.out
MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
srun torchrun --nnodes=2 --nproc-per-node=1 --rdzv-backend=c10d --rdzv-id="$SLURM_JOB_ID" \
  --rdzv-endpoint="$MASTER_ADDR:29500" trainer.py
