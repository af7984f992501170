name: tune
command: train.py --lr ${lr} --width ${width}
cpus_per_node: 1  # of one trial; on GPU nodes, write gpus_per_node: 1
sweep:
  grid:
    lr: [1e-3, 3e-2]
    width: [4, 16, 64]
  parallel: 2
  retries: 1
