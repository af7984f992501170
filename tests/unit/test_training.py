"""hpslurm.training, outside a job."""

import json
import os
from pathlib import Path

import pytest

from hpslurm import training


@pytest.fixture(autouse=True)
def outside_a_job(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(step, **options):
    with training.checkpoint(step, **options) as folder:
        (folder / "state").write_text(str(step))


def test_only_whole_checkpoints_are_seen_and_the_newest_are_kept():
    assert training.latest_checkpoint() is None
    for step in (9, 10, 200, 200, 3000):
        save(step, keep=2)
    with pytest.raises(OSError, match="full"), training.checkpoint(4000) as folder:
        (folder / "state").write_text("half")
        raise OSError("full")
    assert (training.latest_checkpoint() / "state").read_text() == "3000"
    save(3001, keep=None)
    assert sorted(os.listdir("checkpoints")) == ["step-00000200", "step-00003000", "step-00003001"]


def test_a_rank_that_saves_by_itself_is_refused(monkeypatch):
    monkeypatch.setenv("RANK", "1")
    with pytest.raises(ValueError, match="all_ranks=True"):
        save(1)


def test_metrics():
    import torch

    training.log_metrics(1, loss=torch.tensor(0.5), accuracy=0.1)
    training.log_metrics(2, loss=float("nan"))
    assert json.loads(Path("outputs/metrics.json").read_text()) == {"step": 2, "loss": None, "accuracy": 0.1}
    assert [json.loads(line)["loss"] for line in Path("outputs/metrics.jsonl").read_text().splitlines()] == [0.5, None]
