# Have a larger model score each answer from 1 to 5.
recipe:
  technique: llmaj
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  data: data/questions.jsonl
  judge_model_id: Qwen/Qwen3-4B-Instruct-2507
  llmaj_metrics: [correctness, helpfulness]
  max_new_tokens: 64
