# Score a model's answers against the references.
# For the one that sft.yaml has tuned: --set after=sft --set recipe.model=after
recipe:
  technique: deterministic
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  data: data/questions.jsonl
  max_new_tokens: 32
