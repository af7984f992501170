#!/bin/bash
# 4 nodes (ml.g5.12xlarge, 4 GPUs each), 16 processes under srun, partition g5, no time limit.
# Written by hpslurm. Calling sbatch on this file starts a further attempt of the same run.
#SBATCH --job-name=g5
#SBATCH --comment=hpslurm:g5-preview
#SBATCH --partition=g5
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=4
#SBATCH --exclusive
#SBATCH --requeue
#SBATCH --chdir=/fsx/ubuntu/hpslurm/runs/g5-preview
#SBATCH --output=/fsx/ubuntu/hpslurm/runs/g5-preview/slurm.log
#SBATCH --open-mode=append
#SBATCH --mail-type END
# shellcheck disable=SC1091,SC2016,SC2317,SC2329
set -eo pipefail

export HPSLURM_RUN_DIR=/fsx/ubuntu/hpslurm/runs/g5-preview
export HPSLURM_OUTPUT_DIR=$HPSLURM_RUN_DIR/outputs
export HPSLURM_CHECKPOINT_DIR=$HPSLURM_RUN_DIR/checkpoints

job_before() {
  source /dev/fd/3 3<<'END_OF_BEFORE'
python prepare.py
END_OF_BEFORE
}

# srun runs this on every node, and again whenever it retries the step.
on_each_node() {
  source "$HPSLURM_RUN_DIR/support/step.sh"

  # The nodes can change between attempts, so the master is found here: each task offers its node
  # and a free port, and the first node's become MASTER_ADDR and MASTER_PORT.
  join_attempt "$SLURMD_NODENAME" "$(free_port)"
  export NNODES=4 GPUS_PER_NODE=4 PROCESSES_PER_NODE=4 WORLD_SIZE=16
  export RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID LOCAL_WORLD_SIZE=$PROCESSES_PER_NODE

  export PYTHONUNBUFFERED=1  # keeps the last lines before a crash
  export PYTHONFAULTHANDLER=1  # prints the stack at a crash or a hang
  export NCCL_SOCKET_IFNAME=^docker,lo,veth  # these reach no other node
  export FI_PROVIDER=efa
  export FI_EFA_USE_HUGE_PAGE=0  # lets data loaders fork
  export TRITON_CACHE_DIR=${TRITON_CACHE_DIR:-$(node_cache)/triton}
  export TORCHINDUCTOR_CACHE_DIR=${TORCHINDUCTOR_CACHE_DIR:-$(node_cache)/inductor}
  export HF_HOME=${HF_HOME:-/fsx/ubuntu/.cache/huggingface}
  cd "$HPSLURM_RUN_DIR/code"
  activate_conda lightning
  export LD_LIBRARY_PATH=/opt/extra/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
  export NCCL_DEBUG=WARN
  once_per_run job_before
  wait_for_first_task
  source /dev/fd/3 3<<'END_OF_SETUP'
export DATA=/fsx/data/$USER
END_OF_SETUP
  release_other_tasks

  require_variables DATA
  launch python -m pipeline.fit --tag 'first try' --data "${DATA}"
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
    --nodes=4 --ntasks-per-node=4 --cpus-per-task=$((SLURM_CPUS_ON_NODE / 4)) --distribution=block \
    bash "$script" on-each-node
