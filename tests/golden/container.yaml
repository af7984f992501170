command: train.py
nodes: 2
instance_type: ml.p5en.48xlarge
partition: p5en
container:
  image: nvcr.io/nvidia/pytorch:25.01-py3
  mounts: [/fsx/data:/data:ro]
checkpoint_dir: /fsx/$USER/checkpoints
secrets: [HF_TOKEN]
