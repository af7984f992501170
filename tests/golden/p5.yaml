command: train.py --lr 3e-4 --out ${HPSLURM_CHECKPOINT_DIR}
nodes: 2
instance_type: ml.p5.48xlarge
partition: p5
time: 12:00:00
python: {venv: ~/venvs/train}
