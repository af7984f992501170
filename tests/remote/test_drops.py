"""Connections that are cut, or fall silent, at the worst moments."""

import os
import random
import re
from pathlib import Path

import pytest
from lab import wait_for

COUNTING = """
count() { for number in $(seq "$1" "$2"); do echo "line $number"; done; }
await() { until [[ -e $HPSLURM_OUTPUT_DIR/$1 ]]; do sleep 0.05; done; }
count 1 100; await first; count 101 20000; await second; count 20001 20100
"""
# Queues the job when the test says so, and not before.
GATED_SBATCH = """#!/bin/bash
touch {folder}/sbatch-began
until [[ -e {folder}/sbatch-may-go ]]; do sleep 0.05; done
{ending}
"""


def numbers(text):
    return [int(number) for number in re.findall(r"line (\d+)$", text, re.MULTILINE)]


def read_until(stream, ending):
    text = ""
    while ending not in (line := stream.readline()):
        assert line, text
        text += line
    return text + line


def jobs(lab):
    listed = lab.slurm("squeue", "--noheader", "--states=all", "--format=%Z")
    return [folder for folder in listed.splitlines() if folder.startswith(str(lab.root))]


def follow_through(lab, disturb):
    run = lab.submit(script=COUNTING)
    lab.await_log(run, "line 100\n")
    with lab.start("logs", "--follow", "--tail", "10") as follower:
        seen = read_until(follower.stdout, "line 100")
        disturb(follower)
        Path(run["output_dir"], "first").touch()
        seen += read_until(follower.stdout, "line 20000")
        Path(run["output_dir"], "second").touch()
        seen += follower.stdout.read()
        assert follower.wait() == 0
        assert "Connected again" in follower.stderr.read()
    assert numbers(seen) == [*range(91, 20101)]


def test_following_loses_and_repeats_no_line_when_cut_in_mid_stream(ssh):
    follow_through(ssh, lambda _: setattr(ssh.head, "cut_after_down", ssh.head.bytes_down + 9000))


def test_following_outlives_a_line_that_falls_silent(ssh):
    ssh.configure_ssh("ServerAliveInterval 1\nServerAliveCountMax 4\n")
    follow_through(ssh, lambda _: ssh.head.freeze())


def test_following_outlives_the_end_of_an_ssm_session_and_of_the_credentials(ssm):
    def disturb(follower):
        ssm.aws.denied.add("StartSession")
        ssm.head.cut()
        read_until(follower.stderr, "denies ssm:StartSession")
        ssm.aws.denied.clear()

    follow_through(ssm, disturb)


def test_wait_learns_of_an_end_that_came_while_it_was_away(ssh):
    run = ssh.start_waiting()
    with ssh.start("wait") as waiter:
        read_until(waiter.stderr, "running")
        ssh.head.is_away = True
        ssh.head.cut()
        read_until(waiter.stderr, "cannot be reached")
        ssh.release(run)
        ssh.await_log(run, "succeeded")
        ssh.head.is_away = False
        assert "succeeded" in waiter.communicate(timeout=120)[0]
        assert waiter.returncode == 0


def test_wait_does_not_go_back_to_a_host_whose_key_has_changed(ssh):
    ssh.start_waiting()
    with ssh.start("wait") as waiter:
        read_until(waiter.stderr, "running")
        ssh.head.new_host_key()
        ssh.head.cut()
        assert "posing" in waiter.communicate(timeout=120)[1]
        assert waiter.returncode == 3


@pytest.mark.parametrize("client", ["openssh"])
def test_a_kept_connection_that_died_unnoticed_is_replaced(ssh):
    ssh.configure_ssh("ServerAliveInterval 1\nServerAliveCountMax 4\n")
    run = ssh.finish(command="true")
    ssh.head.freeze()
    assert ssh.json("status")["run"] == run["run"]


def test_a_drop_in_the_upload_gives_no_job_and_the_next_submit_goes_on_from_there(ssh):
    generator = random.Random(2)
    for number in range(80):
        (ssh.project / f"{number}.bin").write_bytes(generator.randbytes(100_000))
    job = ssh.job(script="cat ./*.bin | wc -c")
    ssh.head.cut_after_up = 7_000_000
    assert "no job was submitted" in ssh.hpslurm("submit", job, status=3).stderr
    assert (ssh.json("list"), jobs(ssh)) == ([], [])
    wait_for(lambda: list(ssh.root.glob("uploads/*.left")), "the agent to give up")

    before = ssh.head.bytes_up
    assert ssh.said(ssh.json("submit", job, "--wait")) == {0: ["8000000"]}
    assert ssh.head.bytes_up - before < 4_000_000
    assert os.listdir(ssh.root / "uploads") == [".gitignore"]


@pytest.mark.parametrize(
    ("ending", "status", "message"),
    [('exec /usr/bin/sbatch "$@"', 0, "but the job was submitted"), ("exit 1", 3, "no job was submitted")],
)
def test_a_drop_during_sbatch_gives_one_job_or_none_and_says_which(ssh, ending, status, message):
    (ssh.head.folder / "bin/sbatch").write_text(GATED_SBATCH.format(folder=ssh.folder, ending=ending))
    (ssh.head.folder / "bin/sbatch").chmod(0o755)
    (ssh.head.home / ".profile").write_text(f"PATH={ssh.head.folder}/bin:$PATH\n")
    with ssh.start("submit", ssh.job(command="true")) as submitter:
        wait_for((ssh.folder / "sbatch-began").exists, "sbatch")
        ssh.head.cut()
        wait_for(lambda: ssh.head.connections == 2, "the client to come back")
        (ssh.folder / "sbatch-may-go").touch()
        assert message in submitter.communicate(timeout=120)[1]
        assert submitter.returncode == status
    assert len(jobs(ssh)) == len(ssh.json("list")) == (status == 0)


def test_pull_goes_on_where_it_was_cut(ssh):
    run = ssh.finish(script='head -c 6000000 /dev/urandom > "$HPSLURM_OUTPUT_DIR/model"')
    before = ssh.head.bytes_down
    ssh.head.cut_after_down = before + 4_000_000
    assert "Connected again" in ssh.hpslurm("pull", "--to", "here").stderr
    assert (ssh.project / "here/outputs/model").read_bytes() == Path(run["output_dir"], "model").read_bytes()
    assert os.listdir(ssh.project / "here/outputs") == ["model"]
    assert ssh.head.bytes_down - before < 9_000_000
