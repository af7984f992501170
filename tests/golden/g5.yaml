command: python -m pipeline.fit --tag 'first try' --data $DATA
launcher: srun
nodes: 4
instance_type: ml.g5.12xlarge
partition: g5
python: {conda: lightning}
env:
  LD_LIBRARY_PATH: /opt/extra/lib:$LD_LIBRARY_PATH
  NCCL_DEBUG: WARN
before: python prepare.py
setup: export DATA=/fsx/data/$USER
sbatch: [--mail-type END]
