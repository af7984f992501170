"""Exact match, F1 and ROUGE of a model's answers against the references of the user's file."""

import statistics
from types import SimpleNamespace

from rouge_score.rouge_scorer import RougeScorer

from . import ranks, sharding, verifiers

_ROUGES = ("rouge1", "rouge2", "rougeL")


def run(options: SimpleNamespace) -> None:
    if options.task:
        from . import benchmarks

        benchmarks.run(options)
        return
    records = sharding.answered(options)
    # Its own tokenizer drops all but the Latin letters.
    rouge, own = RougeScorer(_ROUGES, tokenizer=SimpleNamespace(tokenize=verifiers.words)), []
    for record in records[ranks.RANK :: ranks.WORLD_SIZE]:
        answer, truth = verifiers.final_answer(record["answer"], options.answer_pattern), record["reference"]
        scores = {"exact_match": verifiers.exact(answer, truth), "f1": verifiers.f1(answer, truth)}
        own.append(scores | {name: float(each.fmeasure) for name, each in rouge.score(truth, answer).items()})
    parts = ranks.gather(own)
    examples = [
        sharding.as_example(record) | parts[at % ranks.WORLD_SIZE][at // ranks.WORLD_SIZE]
        for at, record in enumerate(records)
    ]
    names = ("exact_match", "f1", *_ROUGES)
    sharding.report(examples, {name: statistics.fmean(each[name] for each in examples) for name in names})
