"""Full disks, damaged records and partial answers of Slurm change no verdict, and break no command."""

import json
import shutil
from pathlib import Path

import pytest
from breaking import Disk
from lab import WAITING_SCRIPT, wait_for
from sweeping import AWAITS_GO, await_starts, counts, go, start_counts, sweep_of


def test_a_job_can_succeed_on_a_disk_that_stays_full(lab):
    disk, run = Disk(lab), lab.start_waiting(nodes=2)
    with disk.full():
        lab.release(run)
        assert lab.json("wait")["state"] == "succeeded"
        assert "Deleted" in lab.hpslurm("delete", run["run"], "--yes").stdout


def test_a_job_can_be_cancelled_on_a_full_disk(lab):
    disk, run = Disk(lab), lab.start_waiting(name="job")
    await_starts(sweep := sweep_of(lab, AWAITS_GO, 1, name="sweep"), 1)
    with disk.full():
        assert [lab.json("cancel", each["run"])["state"] for each in (run, sweep)] == ["cancelled"] * 2


def test_a_restart_waits_for_room(lab):
    disk = Disk(lab)
    run = lab.submit(script=f"((HPSLURM_ATTEMPT == 1)) || exit 0; {WAITING_SCRIPT}; exit 3")
    lab.await_log(run, "ready")
    with disk.full():
        lab.release(run)
        wait_for(lambda: lab.json("status")["attempts"][0]["ended_at"], "the attempt to end")
    assert [each["state"] for each in lab.json("wait")["attempts"]] == ["failed", "succeeded"]


def test_a_program_that_met_a_full_disk_is_restarted_once_there_is_room(lab):
    script = '((HPSLURM_ATTEMPT > 1)) || python3 -c \'open("/dev/full", "wb", 0).write(b"x")\''
    lab.root.mkdir()
    usage = shutil.disk_usage(lab.root)
    has_room = usage.free > 0.05 * (usage.used + usage.free)
    run = lab.finish(status=None, script=script)
    assert (run["attempts"][0]["cause"]["kind"], run["state"]) == ("disk_full", "succeeded" if has_room else "failed")


FORGETS = '#!/bin/bash\n[[ $* == *--user* ]] || exec "$(PATH=$REAL_PATH type -P squeue)" "$@"'


def test_an_answer_that_lacks_a_job_does_not_end_its_run(lab):
    lab.put_first_on_path("squeue", FORGETS)
    run, held = lab.start_waiting(), lab.submit(command="true", sbatch=["--hold"], name="held")
    assert {each["run"]: each["state"] for each in lab.json("list")} == {run["run"]: "running", held["run"]: "pending"}
    for refused in (("resume", run["run"]), ("delete", run["run"], "--yes")):
        lab.hpslurm(*refused, status=1)
    assert [lab.json("cancel", each["run"])["state"] for each in (run, held)] == ["cancelled"] * 2


def test_nor_does_it_take_a_trial_from_its_worker(lab):
    lab.put_first_on_path("squeue", FORGETS)
    program = (
        f'[ "$1" = 0 ] || until [ -e "$HPSLURM_OUTPUT_DIR/../0" ]; do sleep 0.05; done\n[ "$1" = 1 ] || {AWAITS_GO}'
    )
    run = sweep_of(lab, program, 2, sweep={"parallel": 2})
    await_starts(run, 2)
    wait_for(lambda: len(lab.slurm("squeue", "--noheader").splitlines()) == 1, "one worker to leave")
    assert lab.json("status")["state"] == "running"
    go(run)
    assert (counts(lab.json("wait")), start_counts(run)) == ({"succeeded": 2}, {0: 1, 1: 1})


def test_a_job_that_slurm_does_not_show_yet_is_pending(lab):
    run = lab.submit(command="true", sbatch=["--hold"])
    lab.put_first_on_path("squeue", "#!/bin/bash")
    lab.put_first_on_path("scontrol", "#!/bin/bash\necho 'slurm_load_jobs error: Invalid job id specified' >&2; exit 1")
    assert lab.json("status")["state"] == "pending"
    (file,) = Path(run["run_dir"], "events").iterdir()
    file.write_text(json.dumps(json.loads(file.read_text()) | {"time": "2020-01-01T00:00:00.000000Z"}))
    assert lab.json("status")["state"] == "unknown"


def changed(**fields):
    return lambda text: json.dumps(json.loads(text) | fields)


DAMAGE = [
    ("events/submitted-*.json", lambda text: "{}"),
    ("events/submitted-*.json", changed(job_id=[1], time=5)),
    ("run.json", lambda text: "{}"),
    ("run.json", lambda text: text[:20]),
    ("run.json", lambda text: None),
    ("run.json", changed(name=None, submitted_at="yesterday", checkpoint_dir=5)),
    ("run.json", changed(sweep={"total": "many"})),
    ("attempts/1/attempt.json", lambda text: "[]"),
    ("attempts/1/attempt.json", changed(nodes=None)),
    ("attempts/1/attempt.json", changed(exit_code="zero", ended_at=7)),
]


def test_damaged_runs_break_no_command_for_the_others_and_can_be_deleted(lab):
    good = lab.finish(script='touch "$HPSLURM_CHECKPOINT_DIR/last"', name="good")
    copies = [Path(good["run_dir"]).with_name(f"bad-200101-000000-{number:04}") for number in range(len(DAMAGE))]
    for copy, (pattern, damage) in zip(copies, DAMAGE, strict=True):
        (file,) = shutil.copytree(good["run_dir"], copy, symlinks=True).glob(pattern)
        file.unlink() if (text := damage(file.read_text())) is None else file.write_text(text)
    listed = lab.json("list")
    assert [each["state"] for each in listed] == ["succeeded"] + ["unknown"] * len(DAMAGE)
    assert len(lab.hpslurm("list", "--size").stdout.splitlines()) == 2 + len(DAMAGE)
    assert lab.json("status")["run"] == lab.json("status", good["job_id"])["run"] == good["run"]
    assert lab.json("watch")["runs"][0]["run"] == good["run"]
    assert lab.json("delete", "--older-than=1d", "--yes")["runs"] == []
    for copy in copies:
        assert lab.json("delete", copy.name, "--yes")["run"] == copy.name
        assert not (copy / "code").exists()
    assert [each["run"] for each in lab.json("list")] == [good["run"]]
    for copy in filter(Path.exists, copies):
        lab.hpslurm("delete", copy.name, "--yes", "--checkpoints")
    assert not any(map(Path.exists, copies))


def test_a_damaged_run_that_is_alive_can_be_cancelled_but_not_deleted(lab):
    run = lab.start_waiting()
    next(Path(run["run_dir"], "events").iterdir()).write_text("{}")
    assert "is running" in lab.hpslurm("delete", run["run"], "--yes", status=1).stderr
    lab.hpslurm("cancel", run["run"], "--yes", "--no-wait")
    wait_for(lambda: not lab.slurm("squeue", "--noheader"), "the job to end")


@pytest.mark.parametrize("then", [("resume", "--wait"), ("delete", "--yes", "--checkpoints")])
def test_a_run_that_an_earlier_failure_cancelled_keeps_that_reason(lab, then):
    script = f"((HPSLURM_ATTEMPT == 1)) || exit 0; {WAITING_SCRIPT}; exit 3"
    first = lab.submit(name="first", script=script, resume={"max_restarts": 0})
    lab.submit(name="second", command="true", after="first")
    lab.release(first)
    lab.hpslurm("wait", "first", status=1)
    lab.hpslurm(then[0], "first", *then[1:])
    second = lab.json("wait", "second", status=1)
    assert (second["state"], second["reason"]) == (
        "cancelled",
        f"never started, because run {first['run']} did not succeed",
    )


def test_delete_says_that_it_removes_the_outputs_and_how_large_they_are(lab):
    run = lab.finish(script='head -c 3145728 /dev/zero >"$HPSLURM_OUTPUT_DIR/model"')
    assert "outputs (3.0 MiB)" in lab.hpslurm("delete", run["run"], status=2).stderr
    assert "with its outputs (3.0 MiB)" in lab.hpslurm("delete", run["run"], "--yes").stdout
