"""Which nodes doctor pairs, and what it concludes from their speeds."""

import pytest

from hpslurm.agent.node.pairs import pairs_of
from hpslurm.client.doctor import PairResult, of_pairs


@pytest.mark.parametrize("nodes", range(1, 9))
def test_every_node_meets_its_neighbours_and_none_waits_for_ever(nodes):
    plans = [pairs_of(node, nodes) for node in range(nodes)]
    assert {len(plan) for plan in plans} == {min(nodes - 1, 2)}
    for _ in range(3):
        for pair in {plan[0] for plan in plans if plan}:
            if all(plans[node][:1] == [pair] for node in pair):
                plans[pair[0]].pop(0), plans[pair[1]].pop(0)
    assert not any(plans)


@pytest.mark.parametrize(
    ("speeds", "start"),
    [([400, 90, 95, 410], "Node c is slow: 95.00"), ([400, 90, 405, 410], "The link between b and c")],
)
def test_a_slow_node_is_told_from_a_slow_link(speeds, start):
    results = [PairResult(list(pair), speed) for pair, speed in zip(["ab", "bc", "cd", "da"], speeds, strict=True)]
    slow, rest = of_pairs(results)
    assert (slow.level, slow.message[: len(start)], rest.level) == ("warning", start, "ok")
