name: ddp
command: train.py --epochs 6
nodes: 2
processes_per_node: 2  # for CPUs; remove it to get one process on each GPU
time: 10m
