"""Seeded property tests: any argument, value or folder name arrives unchanged or is refused, and never runs."""

import json
import os
import random

import pytest

PIECES = [
    *" '\"\\%#*?~!&|;<>(){}[]=:,-$\t\n\r`", "é", "日本", "\xa0", "\x1b", "\x7f", "\u2028", "a", "Z", "0", "%j", "%%",
    "$$", "${local_rank}", "$HOME", "--", "--nnodes=9", "--log", "\n#SBATCH --nodes=9\n", "\r\n", "END_OF_SETUP",
    "$(touch RAN)", "`touch RAN`", "; touch RAN;", "'; touch RAN; '", '"; touch RAN; "', "\ntouch RAN\n",
]  # fmt: skip
REPORTER = """
import json, os, sys
seen = {"arguments": sys.argv[1:], "folder": os.getcwd(), "variables": dict(os.environ), "files": os.listdir()}
with open(os.environ["HPSLURM_OUTPUT_DIR"] + "/seen.json", "w") as file:
    json.dump(seen, file)
"""


def odd_text(chance, longest=6):
    return "".join(chance.choices(PIECES, k=chance.randint(0, longest)))


def escaped(text):
    return text.replace("$", "$$")


def write_job(lab, **keys):
    """ASCII-only JSON, because YAML does not allow every character unescaped."""
    (lab.project / "report.py").write_text(REPORTER)
    (lab.project / "job.yaml").write_text(json.dumps(keys))


def seen_by(run):
    with open(f"{run['output_dir']}/seen.json") as file:
        return json.load(file)


def assert_nothing_ran(lab):
    assert list(lab.folder.rglob("RAN")) == []


@pytest.mark.parametrize("launcher", ["torchrun", "accelerate", "srun", "none"])
def test_arguments_and_variables_arrive_unchanged(lab, launcher):
    chance = random.Random(launcher)
    arguments = PIECES + [odd_text(chance) for _ in range(150)]
    values = {f"VALUE_{index}": odd_text(chance) for index in range(150)}
    references = [f"<${{{name}}}>" for name in values]
    env = {name: escaped(value) for name, value in values.items()}
    write_job(lab, command=["report.py", *map(escaped, arguments), *references], env=env, launcher=launcher)
    seen = seen_by(lab.json("submit", "job.yaml", "--wait"))

    assert seen["arguments"] == arguments + [f"<{value}>" for value in values.values()]
    assert {name: seen["variables"][name] for name in values} == values
    assert_nothing_ran(lab)


def test_arguments_after_two_dashes_arrive_unchanged(lab):
    chance = random.Random(1)
    arguments = [*PIECES, "\udcff", *(odd_text(chance) for _ in range(100))]
    write_job(lab)
    run = lab.json("submit", "--wait", "--set", "launcher=none", "--", "report.py", *arguments)
    assert seen_by(run)["arguments"] == arguments
    assert_nothing_ran(lab)


@pytest.mark.parametrize("seed", range(4))
def test_the_names_of_folders_and_files_arrive_unchanged(lab, seed):
    chance = random.Random(seed)
    project, workdir, checkpoints, *files = (f"n{index}{odd_text(chance)}"[:200] for index in range(30))
    lab.project = lab.folder / project
    lab.project.mkdir()
    for name in files:
        (lab.project / name).touch()
    write_job(lab, command="report.py", launcher="none", checkpoint_dir=escaped(f"{lab.folder}/{checkpoints}"))
    seen = seen_by(lab.json("submit", "job.yaml", "--wait"))
    assert sorted(seen["files"]) == sorted([*files, "job.yaml", "report.py"])
    assert seen["variables"]["HPSLURM_CHECKPOINT_DIR"] == f"{lab.folder}/{checkpoints}"

    lab.project = lab.project.rename(lab.folder / workdir)
    write_job(lab, command="report.py", launcher="none", workdir=escaped(str(lab.project)))
    assert seen_by(lab.json("submit", "job.yaml", "--wait"))["folder"] == str(lab.project)
    assert_nothing_ran(lab)


ROOTS = ["a b é 'single' \"double\" #x", "100% %j %% %", "$(touch RAN) `touch RAN`;*"]


@pytest.mark.parametrize("name", ROOTS + [f"r{odd_text(random.Random(seed), 4)}" for seed in range(8)], ids=ascii)
def test_a_root_and_a_job_name_work_or_are_refused_by_name(lab, name):
    lab.env["HPSLURM_ROOT"] = root = f"{lab.folder}/{name}"
    write_job(lab, command="report.py", launcher="none", name=name)
    result = lab.hpslurm("submit", "job.yaml", "--wait", "--json", status=0 if name in ROOTS else None)
    if result.returncode == 0:
        run = json.loads(result.stdout)
        assert seen_by(run)["variables"]["HPSLURM_RUN_DIR"] == f"{root}/runs/{run['run']}"
        assert os.path.exists(f"{run['run_dir']}/slurm.log")
        assert lab.json("status", name.strip())["name"] == name.strip()
    else:
        assert result.returncode == 2
        assert repr(name.strip())[1:-1] in result.stderr
    assert_nothing_ran(lab)
