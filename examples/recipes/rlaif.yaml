# Reward an answer by what a larger model thinks of it.
recipe:
  technique: rlaif
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  data: data/prompts.jsonl
  judge_model_id: Qwen/Qwen3-4B-Instruct-2507
  rubric: Does the answer name the right command, in one short sentence?
  global_batch_size: 8
  max_new_tokens: 64
  max_epochs: 5
