#!/bin/bash
# 2 nodes (ml.p5.48xlarge, 8 GPUs each), 16 processes under torchrun, partition p5, time limit 12 hours.
# Written by hpslurm. Calling sbatch on this file starts a further attempt of the same run.
#SBATCH --job-name=p5
#SBATCH --comment=hpslurm:p5-preview
#SBATCH --partition=p5
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --time=12:00:00
#SBATCH --requeue
#SBATCH --chdir=/fsx/ubuntu/hpslurm/runs/p5-preview
#SBATCH --output=/fsx/ubuntu/hpslurm/runs/p5-preview/slurm.log
#SBATCH --open-mode=append
# shellcheck disable=SC1091,SC2016,SC2317,SC2329
set -eo pipefail

export HPSLURM_RUN_DIR=/fsx/ubuntu/hpslurm/runs/p5-preview
export HPSLURM_OUTPUT_DIR=$HPSLURM_RUN_DIR/outputs
export HPSLURM_CHECKPOINT_DIR=$HPSLURM_RUN_DIR/checkpoints

# srun runs this on every node, and again whenever it retries the step.
on_each_node() {
  source "$HPSLURM_RUN_DIR/support/step.sh"

  # The nodes can change between attempts, so the master is found here: each task offers its node
  # and a free port, and the first node's become MASTER_ADDR and MASTER_PORT.
  join_attempt "$SLURMD_NODENAME" "$(free_port)"
  export NNODES=2 GPUS_PER_NODE=8 PROCESSES_PER_NODE=8 WORLD_SIZE=16

  export PYTHONUNBUFFERED=1  # keeps the last lines before a crash
  export PYTHONFAULTHANDLER=1  # prints the stack at a crash or a hang
  export OMP_NUM_THREADS=1  # torchrun's own default, without its warning
  export NCCL_DEBUG=INFO  # shows which network NCCL uses
  export NCCL_SOCKET_IFNAME=^docker,lo,veth  # these reach no other node
  export FI_PROVIDER=efa
  export FI_EFA_USE_HUGE_PAGE=0  # lets data loaders fork
  export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=120  # time to save after SIGTERM
  export TRITON_CACHE_DIR=${TRITON_CACHE_DIR:-$(node_cache)/triton}
  export TORCHINDUCTOR_CACHE_DIR=${TORCHINDUCTOR_CACHE_DIR:-$(node_cache)/inductor}
  export HF_HOME=${HF_HOME:-/fsx/ubuntu/.cache/huggingface}
  cd "$HPSLURM_RUN_DIR/code"
  activate_venv /fsx/ubuntu/venvs/train

  launch_ranks torchrun --nnodes="$NNODES" --nproc-per-node="$PROCESSES_PER_NODE" --max-restarts=0 \
    --rdzv-backend=c10d --rdzv-endpoint="$MASTER_ADDR:$MASTER_PORT" --local-addr="$NODE_ADDR" \
    --rdzv-id="$SLURM_JOB_ID-$HPSLURM_ATTEMPT" \
    --rdzv-conf="is_host=$((NODE_RANK == 0)),read_timeout=900,join_timeout=900" \
    -- train.py --lr 3e-4 --out "${HPSLURM_CHECKPOINT_DIR}"
}

if [[ ${1-} == on-each-node ]]; then
  on_each_node
  exit
fi

source "$HPSLURM_RUN_DIR/support/guard.sh"

# Slurm gives this script to the first node only, so the others read a copy.
script=$HPSLURM_RUN_DIR/steps/job-$SLURM_JOB_ID.sbatch
persistently cp "$0" "$script"

# The supervisor keeps each attempt's log and result, and runs srun again after a crash or a hang.
keep_alive /usr/bin/python3 -I -S -X utf8 "$HPSLURM_RUN_DIR/support/agent" supervise \
  srun --auto-resume=1 --kill-on-bad-exit=1 --wait=0 --label --export=ALL \
    --nodes=2 --ntasks-per-node=1 --cpus-per-task="$SLURM_CPUS_ON_NODE" --distribution=block \
    bash "$script" on-each-node
