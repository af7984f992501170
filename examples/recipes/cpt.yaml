# Go on training a base model on plain text.
recipe:
  technique: cpt
  model: HuggingFaceTB/SmolLM2-135M
  data: data/cpt.jsonl
  dataset_max_len: 32
  global_batch_size: 8
  max_epochs: 5
