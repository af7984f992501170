"""Of the clients that want to change a run at the same time, exactly one does."""

import os
from pathlib import Path

import pytest
from breaking import at_once
from sweeping import start_counts, sweep_of

# Each rival then has time to pass every check before the first job is queued.
SLOW_SBATCH = '#!/bin/bash\nsleep 1\nexec "$(PATH=$REAL_PATH type -P sbatch)" "$@"'


def winners(results):
    assert all(each.returncode == 0 or "Traceback" not in each.stderr for each in results)
    return [each.args[1] for each in results if each.returncode == 0]


@pytest.mark.parametrize("options", [(), ("--update-code",)])
def test_resume(lab, options):
    run = lab.finish(command="true")
    lab.put_first_on_path("sbatch", SLOW_SBATCH)
    assert winners(at_once(lab, *[("resume", run["run"], *options)] * 3)) == ["resume"]
    assert len(lab.json("wait")["attempts"]) == 2
    assert len(list(Path(run["run_dir"], "events").iterdir())) == 2
    assert os.listdir(lab.root / "uploads") == [".gitignore"]


def test_sweep_retry(lab):
    program = '[ "$HPSLURM_ATTEMPT" != 1 ] && until [ -e "$HPSLURM_RUN_DIR/go" ]; do sleep 0.05; done'
    run = sweep_of(lab, program, 2, "--wait", status=1)
    lab.put_first_on_path("sbatch", SLOW_SBATCH)
    assert winners(at_once(lab, *[("sweep", "retry", run["run"])] * 3)) == ["sweep"]
    Path(run["run_dir"], "go").touch()
    assert (lab.json("wait")["state"], start_counts(run)) == ("succeeded", {0: 2, 1: 2})


def test_resume_against_delete(lab):
    lab.put_first_on_path("squeue", '#!/bin/bash\n"$(PATH=$REAL_PATH type -P squeue)" "$@"\nsleep 0.2')
    for _ in range(3):
        run = lab.submit(command="true", sbatch=["--hold"])
        lab.hpslurm("cancel", run["run"])
        (winner,) = winners(at_once(lab, ("resume", run["run"]), ("delete", run["run"], "--yes")))
        is_queued = run["run"] in lab.slurm("squeue", "--format=%k")
        assert is_queued == Path(run["run_dir"], "job.sbatch").exists() == (winner == "resume")


def test_a_client_that_was_killed_leaves_no_lock_that_holds(lab):
    run = lab.finish(command="true")
    lab.put_first_on_path("sbatch", "#!/bin/bash\nkill -KILL $PPID")
    lab.hpslurm("resume", run["run"], status=None)
    assert Path(run["run_dir"], "lock").is_symlink()
    lab.put_first_on_path("sbatch", SLOW_SBATCH)
    assert winners(at_once(lab, *[("resume", run["run"])] * 3)) == ["resume"]
