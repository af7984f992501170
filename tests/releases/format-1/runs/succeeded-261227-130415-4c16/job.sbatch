#!/bin/bash
# 2 nodes, once on each node with no launcher, partition dev, time limit 1 hour.
# Written by hpslurm. Calling sbatch on this file starts a further attempt of the same run.
#SBATCH --job-name=succeeded
#SBATCH --comment=hpslurm:succeeded-261227-130415-4c16
#SBATCH --partition=dev
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --exclusive
#SBATCH --time=01:00:00
#SBATCH --requeue
#SBATCH --chdir=@FOLDER@/root/runs/succeeded-261227-130415-4c16
#SBATCH --output=@FOLDER@/root/runs/succeeded-261227-130415-4c16/slurm.log
#SBATCH --open-mode=append
# shellcheck disable=SC1091,SC2016,SC2317,SC2329
set -eo pipefail

export HPSLURM_RUN_DIR=@FOLDER@/root/runs/succeeded-261227-130415-4c16
export HPSLURM_OUTPUT_DIR=$HPSLURM_RUN_DIR/outputs
export HPSLURM_CHECKPOINT_DIR=$HPSLURM_RUN_DIR/checkpoints

job_script() {
  source /dev/fd/3 3<<'END_OF_SCRIPT'
cp data.txt "$HPSLURM_OUTPUT_DIR/$NODE_RANK.txt"; echo "$GREETING $NODE_RANK"; echo a >beside.txt
END_OF_SCRIPT
}

# srun runs this on every node, and again whenever it retries the step.
on_each_node() {
  source "$HPSLURM_RUN_DIR/support/step.sh"

  # The nodes can change between attempts, so the master is found here: each task offers its node
  # and a free port, and the first node's become MASTER_ADDR and MASTER_PORT.
  join_attempt "$SLURMD_NODENAME" "$(free_port)"
  export NNODES=2 GPUS_PER_NODE=0 PROCESSES_PER_NODE=1 WORLD_SIZE=2

  ulimit -S -c 0  # a hung job is ended with SIGABRT, for its stacks and not for its cores
  export PYTHONUNBUFFERED=1  # keeps the last lines before a crash
  export PYTHONFAULTHANDLER=1  # prints the stack at a crash or a hang
  export TRITON_CACHE_DIR=${TRITON_CACHE_DIR:-$(node_cache)/triton}
  export TORCHINDUCTOR_CACHE_DIR=${TORCHINDUCTOR_CACHE_DIR:-$(node_cache)/inductor}
  [[ ${HF_HOME-} ]] || export HF_TOKEN_PATH=${HF_TOKEN_PATH:-~/.cache/huggingface/token}  # keeps a login
  export HF_HOME=${HF_HOME:-@FOLDER@/root/cache/huggingface}
  cd "$HPSLURM_RUN_DIR/code"
  export GREETING='hello from'

  launch job_script
}

if [[ ${1-} == on-each-node ]]; then
  on_each_node
  exit
fi

# Slurm gives this script to the first node only, so the others read a copy.
script=$HPSLURM_RUN_DIR/steps/job-$SLURM_JOB_ID.sbatch
cp "$0" "$script"

# The supervisor keeps each attempt's log and result, and runs srun again after a crash or a hang.
# This cluster's srun has no --auto-resume, which is HyperPod's. Slurm requeues the job if a node fails.
exec @PYTHON@ -I -S -X utf8 "$HPSLURM_RUN_DIR/support/agent" supervise \
  srun --kill-on-bad-exit=1 --wait=0 --label --export=ALL \
    --nodes=2 --ntasks-per-node=1 --cpus-per-task=8 --distribution=block \
    bash "$script" on-each-node
