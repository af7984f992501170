#!/bin/bash
#SBATCH --job-name=ddp-training
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gres=gpu:8
#SBATCH --cpus-per-task=96
#SBATCH --exclusive
#SBATCH --output=logs/%x_%j.out
#SBATCH --error=logs/%x_%j.err

# Use EFA, and have NCCL say so.
export FI_PROVIDER=efa
export FI_EFA_USE_DEVICE_RDMA=1
export NCCL_DEBUG=INFO

# The job's first node is the master.
NODE_LIST=$(scontrol show job "$SLURM_JOB_ID" | awk -F= '/ NodeList=/ {print $2}')
export MASTER_ADDR=$(scontrol show hostnames "$NODE_LIST" | head -n 1)
export MASTER_PORT=29500

echo "Training on $NODE_LIST, with $MASTER_ADDR as the master"
srun --auto-resume=1 torchrun \
    --nnodes="$SLURM_NNODES" \
    --nproc_per_node=8 \
    --rdzv_id="$SLURM_JOB_ID" \
    --rdzv_backend=c10d \
    --rdzv_endpoint="$MASTER_ADDR:$MASTER_PORT" \
    train.py
