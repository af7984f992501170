# Reward an answer whose last number is the right one.
recipe:
  technique: rlvr
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  data: data/sums.jsonl
  preset_reward_function: numeric
  global_batch_size: 8
  max_new_tokens: 64
  max_epochs: 5
