# 'hpslurm submit job.yaml --wait' trains each point of the grid. 'hpslurm sweep results --sort loss' compares them.
command: train.py --lr ${lr} --width ${width}
cpus_per_node: 1                    # resources are one trial's
# gpus_per_node: 1
# python: {requirements: [torch]}   # built once on the cluster; or {venv: /fsx/me/venv}
sweep:
  grid:
    lr: [1e-3, 3e-2]
    width: [16, 64]
  parallel: 2                       # trials at a time
  # retries: 1
