"""hpslurm.training, inside jobs and outside."""

import json
import os
from pathlib import Path

import pytest

from hpslurm import training

LOOP = """
import time
from hpslurm import training
training.should_stop()
print(training.__file__)
while not training.should_stop():
    time.sleep(0.02)
print("asked")
"""
AGREES = """
import os, signal, torch.distributed as dist
from hpslurm import training
dist.init_process_group("gloo")
if not training.latest_checkpoint():
    for step in range(10**6):
        if step == 20 and dist.get_rank() == 1:
            os.kill(os.getpid(), signal.SIGTERM)
        if training.should_stop():
            break
    with training.checkpoint(step, all_ranks=True) as folder:
        (folder / str(dist.get_rank())).write_text(str(step))
dist.destroy_process_group()
"""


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


def test_it_is_there_with_nothing_installed(lab):
    lab.write("loop.py", LOOP)
    run = lab.submit(command="python3 -S loop.py", launcher="none", env={"PYTHONPATH": "/elsewhere"})
    lab.await_log(run, "training.py")
    assert lab.json("cancel", run["run"])["state"] == "cancelled"
    assert lab.said(run)[0] == [f"{run['run_dir']}/support/python/hpslurm/training.py", "asked"]


def test_a_signal_to_one_rank_stops_all_at_one_step_and_is_no_success(lab):
    lab.write("agrees.py", AGREES)
    run = lab.finish(command="agrees.py", launcher="srun", nodes=2)
    assert [attempt["state"] for attempt in run["attempts"]] == ["failed", "succeeded"]
    assert [path.read_text() for path in Path(run["checkpoint_dir"], "step-00000020").iterdir()] == ["20", "20"]
