# 'hpslurm submit job.yaml --follow' ships this folder, and runs the command under torchrun on every GPU.
command: train.py --epochs 6
nodes: 1
time: 30m
# instance_type: ml.p5.48xlarge     # default: the cluster's GPU nodes
# python: {requirements: [torch]}   # built once on the cluster; or {venv: /fsx/me/venv}
# env: {NCCL_DEBUG: WARN}
# secrets: [HF_TOKEN]               # from your shell to the job, and into no file
# resume: {on_time_limit: continue}
