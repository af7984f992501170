# Teach a model to answer with the name of a Slurm command.
recipe:
  technique: sft
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  data: data/sft.jsonl
  learning_rate: 1e-3
  micro_batch_size: 8
  max_epochs: 10
