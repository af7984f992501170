#!/bin/bash
# 4 trials, 2 at a time, on 2 workers of 1 node, partition dev, no time limit.
# Written by hpslurm. Calling sbatch on this file adds workers to the same sweep.
#SBATCH --job-name=sweep
#SBATCH --comment=hpslurm:sweep-261227-130422-63eb
#SBATCH --partition=dev
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --exclusive
#SBATCH --array=0-1
#SBATCH --requeue
#SBATCH --chdir=@FOLDER@/root/runs/sweep-261227-130422-63eb
#SBATCH --output=@FOLDER@/root/runs/sweep-261227-130422-63eb/logs/workers/%j.log
#SBATCH --open-mode=append
# shellcheck disable=SC1091,SC2016,SC2317,SC2329,SC2154
set -eo pipefail

export HPSLURM_RUN_DIR=@FOLDER@/root/runs/sweep-261227-130422-63eb

job_script() {
  source /dev/fd/3 3<<'END_OF_SCRIPT'

echo "trial $n"
echo "{\"square\": $((n * n))}" >"$HPSLURM_OUTPUT_DIR/metrics.json"
((n % 2 == 0)) || [[ -e $HPSLURM_RUN_DIR/mended || -n $MENDED ]] || { echo "RuntimeError: not mended"; exit 3; }
END_OF_SCRIPT
}

# One trial on one node. Its worker has set its parameters, its folders and the master's address.
on_each_node() {
  source "$HPSLURM_RUN_DIR/support/step.sh"

  join_trial
  export OMP_NUM_THREADS=$HPSLURM_CPUS  # else every trial would take every core
  export RANK=$NODE_RANK
  export NNODES=1 GPUS_PER_NODE=0 PROCESSES_PER_NODE=1 WORLD_SIZE=1

  export PYTHONUNBUFFERED=1  # keeps the last lines before a crash
  export PYTHONFAULTHANDLER=1  # prints the stack at a crash or a hang
  export TRITON_CACHE_DIR=${TRITON_CACHE_DIR:-$(node_cache)/triton}
  export TORCHINDUCTOR_CACHE_DIR=${TORCHINDUCTOR_CACHE_DIR:-$(node_cache)/inductor}
  [[ ${HF_HOME-} ]] || export HF_TOKEN_PATH=${HF_TOKEN_PATH:-~/.cache/huggingface/token}  # keeps a login
  export HF_HOME=${HF_HOME:-@FOLDER@/root/cache/huggingface}
  cd "$HPSLURM_RUN_DIR/code"

  launch job_script
}

if [[ ${1-} == on-each-node ]]; then
  on_each_node
  exit
fi

# Slurm gives this script to the first node only, so the others read a copy.
script=$HPSLURM_RUN_DIR/steps/job-$SLURM_JOB_ID.sbatch
cp "$0" "$script"

# Each task of the array is a worker, which takes trials until none is left. Slurm requeues it if its node fails.
# It starts each trial with this command.
exec @PYTHON@ -I -S -X utf8 "$HPSLURM_RUN_DIR/support/agent" work \
  bash "$script" on-each-node
