# Raise the score that a reward model gives. It must have the policy's tokenizer.
recipe:
  technique: ppo
  model: Qwen/Qwen3-0.6B
  reward_model: Skywork/Skywork-Reward-V2-Qwen3-0.6B
  data: data/prompts.jsonl
  global_batch_size: 8
  max_epochs: 5
