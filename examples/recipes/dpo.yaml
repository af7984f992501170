# Teach a model to prefer the short answer to the evasive one.
recipe:
  technique: dpo
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  data: data/dpo.jsonl
  global_batch_size: 8
