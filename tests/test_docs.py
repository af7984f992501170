import re
import subprocess
import sys

import typer.main
from head_node import make_key
from lab import REPOSITORY

from hpslurm import Job, load_job
from hpslurm.aws.checks import RULES
from hpslurm.cli.main import MODULES, make_app
from hpslurm.spec import cluster
from hpslurm.spec.cluster_file import load_cluster
from hpslurm.spec.convert import fields_of

PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def test_every_job_file_in_the_manual_is_valid(tmp_path):
    texts = [text for page in PAGES for text in blocks(page, "yaml") if "\ngroups:" not in text]
    assert len(texts) >= 5
    for text in texts:
        (tmp_path / "job.yaml").write_text(text)
        assert load_job(tmp_path / "job.yaml").command


def test_the_page_on_clusters_has_a_valid_file_and_every_key_and_check(tmp_path):
    page = REPOSITORY / "docs/clusters.md"
    make_key(tmp_path / "ana")
    (tmp_path / "cluster.yaml").write_text(blocks(page, "yaml")[0])
    assert load_cluster(tmp_path / "cluster.yaml").users[0].ssh_key
    (tmp_path / "cluster.yaml").write_text(blocks(weka := page.with_name("weka.md"), "yaml")[0])
    assert load_cluster(tmp_path / "cluster.yaml").storage.weka
    structs = [
        each for each in vars(cluster).values() if isinstance(each, type) and each.__module__ == cluster.__name__
    ]
    commands = typer.main.get_command(make_app("cluster")).commands["cluster"].commands
    names = {*RULES, *commands, *(key for struct in structs for key in fields_of(struct))}
    assert names <= set(re.findall(r"`([\w-]+)[ `]", page.read_text() + weka.read_text()))


def test_every_key_is_documented():
    table = (REPOSITORY / "docs/job-file.md").read_text().partition("## Keys")[2].partition("\n## ")[0]
    documented = {
        key for line in table.splitlines() if line[:1] == "|" for key in re.findall(r"`(\w+)`", line.split("|")[1])
    }
    assert documented == {*fields_of(Job), "extends"}


def test_every_command_is_documented_and_found_by_its_name():
    commands = typer.main.get_command(make_app()).commands
    assert sorted(commands) == sorted(name for names in MODULES.values() for name in names)
    page = (REPOSITORY / "docs/commands.md").read_text()
    for name in commands:
        assert name in typer.main.get_command(make_app(name)).commands
        assert re.search(rf"`{name}[ `]", page), name


def test_links_lead_somewhere():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
            text = (page.parent / path if path else page).read_text()
            headings = [
                re.sub(r"[^\w -]", "", line).strip().lower().replace(" ", "-")
                for line in re.findall("^#+ (.*)", text, re.M)
            ]
            assert not anchor or anchor in headings, (page, anchor)


def test_the_python_example_runs(lab):
    (program,) = blocks(REPOSITORY / "docs/python-api.md", "python")
    result = subprocess.run(
        [sys.executable, "-c", program], cwd=lab.project, env=lab.env, capture_output=True, text=True
    )
    assert (result.stdout, result.stderr) == ("node 0\n", "")
    assert (lab.project / "results/outputs/1.txt").read_text() == "node 1\n"
