"""The prompts that reinforcement learning draws from."""

from types import SimpleNamespace
from typing import Any

from . import models, ranks
from .parameters import RecipeError
from .records import Record, records_in


def short_enough(options: SimpleNamespace, tokenizer: Any) -> list[Record]:
    """With their `tokens`. One that was cut short would ask another question."""
    records = [
        each | {"tokens": models.tokens_of(tokenizer, each["prompt"])} for each in records_in(options.data, options)
    ]
    kept = [each for each in records if len(each["tokens"]) <= options.max_prompt_length]
    ranks.say(f"{len(kept):,} prompts; {len(records) - len(kept):,} are left out as longer than max_prompt_length")
    if len(kept) < options.global_batch_size:
        raise RecipeError(f"only {len(kept):,} prompts are left, too few for an update. Raise max_prompt_length.")
    return kept
