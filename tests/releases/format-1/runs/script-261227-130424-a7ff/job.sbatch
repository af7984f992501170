#!/bin/bash
# Written by hpslurm around a script of the user's, which follows as it was given.
#SBATCH --job-name=script
#SBATCH --comment=hpslurm:script-261227-130424-a7ff
#SBATCH --chdir=@FOLDER@/root/runs/script-261227-130424-a7ff
#SBATCH --open-mode=append
#SBATCH --output=@FOLDER@/root/runs/script-261227-130424-a7ff/slurm.log
#SBATCH --job-name=script
#SBATCH --nodes=1
set -e
export HPSLURM_RUN_DIR=@FOLDER@/root/runs/script-261227-130424-a7ff
script=$HPSLURM_RUN_DIR/steps/script-$SLURM_JOB_ID
cat >"$script" <<'END_OF_SCRIPT'
#!/bin/bash
#SBATCH --job-name=script
#SBATCH --nodes=1
set -e
srun echo "given $1"
END_OF_SCRIPT
exec @PYTHON@ -I -S -X utf8 "$HPSLURM_RUN_DIR/support/agent" run-script "$script"
