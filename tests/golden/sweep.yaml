command: train.py --lr ${lr} --depth ${depth}
instance_type: ml.p5.48xlarge
partition: p5
gpus_per_node: 1
time: 1d
python: {venv: ~/venvs/train}
sweep:
  grid: {depth: [2, 4, 8, 16]}
  random: {count: 2500, params: {lr: {log_uniform: [1e-5, 1e-2]}}}
  parallel: 160
