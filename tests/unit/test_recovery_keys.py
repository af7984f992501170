"""Mistakes in a job's `notify` and `resume`, which are found without a cluster."""

import json

import pytest

from hpslurm import InputError, load_job


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"notify": {"events": ["ended"]}}, "names nobody to tell"),
        ({"notify": {"webhook": "hooks.example/x"}}, "neither a URL nor a variable"),
        ({"notify": {"sns": "training"}}, "not a topic's ARN"),
        ({"notify": {"command": "true", "events": ["end"]}}, "Use ended, restarted"),
        ({"resume": {"hang_timeout": 30}}, "Write 30s or 30m"),
        ({"resume": {"max_time": 12}}, "Write 12s or 12m"),
        ({"resume": {"on_time_limit": "requeue"}}, "one of stop, continue"),
    ],
)
def test_mistakes(tmp_path, keys, message):
    (tmp_path / "job.yaml").write_text(json.dumps({"command": "true", **keys}, indent=1))
    with pytest.raises(InputError, match=message):
        load_job(tmp_path / "job.yaml")
