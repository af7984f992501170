command: train.py
nodes: 4
instance_type: ml.trn1.32xlarge
partition: trainium
time: 2d
topology: preferred
launcher_prefix: neuron_parallel_compile
