"""python -m hpslurm_recipes TECHNIQUE --NAME=VALUE ..."""

import importlib
import os
import sys

from .parameters import EVALUATION, GRPO, SUPERVISED, RecipeError, options_of

_PROGRAMS = {"supervised": SUPERVISED, "grpo": GRPO, "ppo": ("ppo",), "evaluation": EVALUATION}
_QUIET = (
    "HF_HUB_DISABLE_TELEMETRY",
    "HF_HUB_DISABLE_PROGRESS_BARS",
    "HF_DATASETS_DISABLE_PROGRESS_BARS",
    "TRL_EXPERIMENTAL_SILENCE",
)


def main(technique: str, *arguments: str) -> int:
    for name in _QUIET:
        os.environ.setdefault(name, "1")
    try:
        options = options_of(technique, dict(each.removeprefix("--").split("=", 1) for each in arguments))
        from . import ranks

        program = next(name for name, techniques in _PROGRAMS.items() if technique in techniques)
        program = "benchmarks" if vars(options).get("task") else program
        with ranks.process_group():
            importlib.import_module(f".{program}", __package__).run(options)
    except RecipeError as error:
        print(f"hpslurm recipe error: {error}", file=sys.stderr)
        return 2
    return 0


sys.exit(main(*sys.argv[1:]))
