"""Checks of a job that need no cluster. Each rule is a generator of findings."""

import re
import subprocess
from collections.abc import Callable, Iterator
from contextlib import suppress

from ..agent import hostlist
from . import instances, options, units, words
from .findings import BadValueError, Finding, closest, shown
from .job import BUCKET, EVENTS, NODE_VARIABLES, Job, Launcher
from .requirements import URL_WITH_PASSWORD
from .words import Word

_BASH_VARIABLES = re.compile(
    r"_|BASH(_.*|OPTS|PID)?|COMP_WORDBREAKS|DIRSTACK|E?UID|EPOCH(REALTIME|SECONDS)|FUNCNAME|GROUPS|HISTCMD|IFS|LINENO"
    r"|OPTIND|PIPESTATUS|PPID|(OLD)?PWD|S?RANDOM|SECONDS|SHELLOPTS|SHLVL|POSIXLY_CORRECT"
)
_OWN_VARIABLES = re.compile(
    r"(LOCAL_)?RANK|LOCAL_WORLD_SIZE|HPSLURM_(TAG|TASK|STAGE|STEPS|TRIAL|WORKER|FIRST_PORT|WORDS?(_\d+)?)|hpslurm_.*"
)
_SECRET_NAME = re.compile(r"(.*_)?(TOKEN|PASSWORD|SECRET|API_KEY|ACCESS_KEY)")
_NESTED_SRUN = re.compile(r"^[ \t]*(exec |time )?(\S*/)?srun\s(?!.*--(overlap|jobid|help|version))", re.MULTILINE)
_LAUNCHERS = re.compile(r"(\S*/)?(torchrun|deepspeed|accelerate launch|python\S* -m torch\.distributed\.\w+|srun)( |$)")


def is_reserved(name: str) -> bool:
    return bool(name in NODE_VARIABLES or _OWN_VARIABLES.fullmatch(name) or _BASH_VARIABLES.fullmatch(name))


def launcher_of(job: Job) -> Launcher:
    if job.launcher or job.recipe:
        return job.launcher or "torchrun"
    command = words.command_words(job.command or [])
    wraps_itself = _LAUNCHERS.match(" ".join(map(words.literal, command[:3])))
    return "torchrun" if command and words.runs_python(command) and not wraps_itself else "none"


def cluster_path(text: str, user: str, home: str) -> str:
    """A path on the cluster, in which `~`, `$HOME` and `$USER` are known before the job runs."""
    word = words.parse(re.sub(r"^~(?=/|$)", "${HOME}", text))
    known = {"HOME": home, "USER": user}
    if unknown := [name for name in words.variables(word) if name not in known]:
        raise BadValueError(
            f"${unknown[0]} has no value when the job is submitted.",
            "Only ~, $HOME and $USER do; write $$ for a dollar sign.",
        )
    return "".join(part if isinstance(part, str) else known[part.name] for part in word)


def errors(job: Job, unreadable: set[str]) -> list[Finding]:
    """The keys in `unreadable` have been reported, and that the job lacks them is no second mistake."""
    found = [*_values(job), *_program(job), *_variables(job), *_missing(job, unreadable), *_notices(job, unreadable)]
    if job.recipe and not any(key.startswith("recipe.") for key in unreadable):
        from . import recipes

        found += recipes.errors(job)
    if not {"command", "recipe", "env", "srun", "launcher_args", "launcher_prefix"} & {each.check for each in found}:
        found += [*_launcher(job), *_references(job)]
    return found + list(_sweep(job, unreadable))


def warnings(job: Job) -> list[Finding]:
    """For a job without errors."""
    return [*_likely_slips(job), *_bash_syntax(job)]


def _single_name(text: str) -> None:
    if not re.fullmatch(r"[^\s\"'\\#$]+", text) or not text.isprintable():
        raise BadValueError(f"{shown(text)} cannot be a name in Slurm.", "Remove spaces, quotes, \\, # and $.")


def _one_line(text: str) -> None:
    if re.search(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]", text):
        raise BadValueError(f"{shown(text)} holds a line break or an invisible character.", "Remove it.")


def _time(text: str) -> None:
    if not (0 < (minutes := units.minutes(text)) <= 10 * 365 * 24 * 60 or minutes == units.UNLIMITED):
        raise BadValueError(f"{shown(text)} is no time, or over ten years.", "Write 12h, or unlimited.")


def _some_time(text: str) -> None:
    if units.seconds(text) < 1:
        raise BadValueError(f"{shown(text)} is less than a second.", "Write a time such as 10m, or remove the line.")


def _node_list(text: str) -> None:
    _single_name(text.replace(", ", ","))
    try:
        hostlist.expand(text)
    except ValueError as error:
        raise BadValueError(f"{shown(text)} is not a list of nodes: {error}.", "Write node-[1-3],node-7.") from None


def _absolute_path(text: str) -> None:
    if not cluster_path(text, "user", "/home").startswith("/"):
        raise BadValueError(f"{shown(text)} is a path on the cluster, so it must be absolute.", "Start it with / or ~.")


def _mount(text: str) -> None:
    parts = text.split(":")
    if "," in text or len(parts) > 3 or not text.isprintable():
        raise BadValueError(f"{shown(text)} is not one mount.", "Write SOURCE[:TARGET[:FLAGS]], with no comma.")
    for path in parts[:2]:
        _absolute_path(path)


def _place_in_s3(text: str) -> None:
    place = cluster_path(text, "user", "home")
    if not re.fullmatch(rf"s3://{BUCKET}(/[^/]+)*/?", place) or not place.isprintable() or len(place.encode()) > 500:
        raise BadValueError(f"{shown(text)} is not a place in S3.", "Write s3://BUCKET/FOLDER.")


def _values(job: Job) -> Iterator[Finding]:
    checks: dict[str, Callable[..., object]] = {
        **dict.fromkeys(("instance_type", "partition", "account", "qos", "reservation"), _single_name),
        **dict.fromkeys(("name", "constraint"), _one_line),
        **dict.fromkeys(("workdir", "checkpoint_dir"), _absolute_path),
        "time": _time,
        "memory": units.mebibytes,
        "command": words.command_words,
        "launcher_prefix": words.command_words,
        "sbatch": lambda value: options.check("sbatch", words.option_words(value)),
        "srun": lambda value: options.check("srun", words.option_words(value)),
        "launcher_args": lambda value: options.check("launcher_args", words.option_words(value)),
    }
    tasks = [(key, check, getattr(job, key)) for key, check in checks.items()]
    tasks += [(f"exclude.{index}", _node_list, text) for index, text in enumerate(job.exclude)]
    tasks += [(f"env.{name}", words.parse, text) for name, text in job.env.items()]
    tasks += [(f"resume.{key}", _some_time, getattr(job.resume, key)) for key in ("hang_timeout", "warn_after")]
    tasks += [("resume.grace", units.seconds, job.resume.grace)]
    tasks += [("sweep.timeout", _some_time, job.sweep and job.sweep.timeout)]
    if job.python:
        tasks += [("python.venv", _absolute_path, job.python.venv)]
        tasks += [("python.conda", lambda text: cluster_path(text, "user", "/home"), job.python.conda)]
        tasks += [("python.interpreter", lambda text: _one_line(cluster_path(text, "", "/")), job.python.interpreter)]
    if job.storage:
        tasks += [
            (f"storage.prefetch.{index}", _absolute_path, text) for index, text in enumerate(job.storage.prefetch)
        ]
        tasks += [("storage.sync_to", _place_in_s3, job.storage.sync_to)]
        tasks += [("storage.sync_every", _some_time, job.storage.sync_every)]
    if job.container:
        tasks += [("container.image", lambda text: _one_line(cluster_path(text, "", "/")), job.container.image)]
        tasks += [(f"container.mounts.{index}", _mount, text) for index, text in enumerate(job.container.mounts)]
    for key, check, value in tasks:
        try:
            if value:
                check(value)
        except BadValueError as bad:
            yield job.error(key, bad.problem, bad.fix)


def _program(job: Job) -> Iterator[Finding]:
    if job.command is not None and job.script is not None:
        yield job.error("script", "a job has either 'command' or 'script'.", "Remove one.")
    with suppress(BadValueError):
        for first in map(words.literal, words.command_words(job.command or [])[:1]):
            if re.match(rf"{words.NAME.pattern}=", first):
                yield job.error("command", f"{shown(first)} sets a variable.", "Put it under 'env'.")
            elif not first or first.startswith("-"):
                yield job.error("command", f"{shown(first)} is not a program.", "Start with one, such as train.py.")
    command = " ".join(job.command) if isinstance(job.command, list) else job.command
    for key, text in {"command": command, "script": job.script, "setup": job.setup, "before": job.before}.items():
        if text and _NESTED_SRUN.search(text.replace("\\\n", " ")) and "SLURM_OVERLAP" not in f"{text}{job.env}":
            problem = "already runs under srun on each node, so an srun of its own would wait for ever."
            yield job.error(key, problem, "Take srun away, or give it --overlap.")
    if job.code and job.workdir:
        yield job.error("workdir", "a job either ships 'code' or runs in a 'workdir' on the cluster.", "Remove one.")


def _launcher(job: Job) -> Iterator[Finding]:
    launcher = launcher_of(job)
    if job.script and job.launcher not in (None, "none"):
        yield job.error("launcher", f"a script runs once on each node, not under {launcher}.", "Remove 'launcher'.")
    if job.script and job.launcher_prefix:
        yield job.error("launcher_prefix", "a script has no launcher.", "Write these words in the script.")
    if job.launcher_args and launcher in ("srun", "none"):
        fix = "Use the key 'srun' for srun's options, or set 'launcher'."
        yield job.error("launcher_args", f"the launcher {launcher} takes no arguments.", fix)


def _variables(job: Job) -> Iterator[Finding]:
    named = [(f"env.{name}", name) for name in job.env]
    for key, name in named + [(f"secrets.{index}", name) for index, name in enumerate(job.secrets)]:
        if not words.NAME.fullmatch(name):
            # Not echoed in full: under 'secrets' it may be NAME=value.
            problem = f"{shown(name.partition('=')[0])} is not just a variable's name."
            yield job.error(key, problem, "Use only letters, digits and _, with no digit first.")
        elif name in NODE_VARIABLES or _OWN_VARIABLES.fullmatch(name):
            yield job.error(key, f"hpslurm sets {name} itself.", "Remove it.")
        elif _BASH_VARIABLES.fullmatch(name):
            yield job.error(key, f"{name} belongs to bash.", "Use another name.")
        elif key.startswith("env") and name in job.secrets:
            yield job.error(key, "is also in 'secrets'.", "Remove it here, and export it before you submit.")


def _references(job: Job) -> Iterator[Finding]:
    secret = set(job.secret_names())
    for name, text in job.env.items():
        if secret.intersection(words.variables(words.parse(text))):
            secret.add(name)
    arguments: dict[str, list[Word]] = {
        "command": words.command_words(job.command or []),
        "recipe": [words.parse(each) for each in job.recipe.values() if isinstance(each, str)],
        "launcher_prefix": words.command_words(job.launcher_prefix),
        "launcher_args": words.option_words(job.launcher_args),
        "srun": words.option_words(job.srun),
    }
    for key, given in arguments.items():
        for name in words.variables(*given):
            if name in secret:
                problem = f"${name} is a secret, and anyone on a node can read a program's arguments."
                yield job.error(key, problem, "Let the program read it from its environment.")
            elif name in ("RANK", "LOCAL_RANK") and launcher_of(job) in ("torchrun", "accelerate"):
                problem = f"${name} is set for each process only after the command has been put together."
                yield job.error(key, problem, "Let the program read it from its environment.")


def _missing(job: Job, unreadable: set[str]) -> Iterator[Finding]:
    if not (job.command or job.script or job.recipe or unreadable & {"command", "script", "recipe"}):
        yield job.error("command", "is missing.", "Add a line such as 'command: train.py'.")
    is_readable = not any(key.startswith("python.") for key in unreadable)
    if (python := job.python) and is_readable:
        is_recipes = bool(
            job.recipe and python.interpreter and not (python.venv or python.conda or python.requirements)
        )
        if sum(map(bool, (python.venv, python.conda, python.requirements, is_recipes))) != 1:
            problem = "needs exactly one of 'venv', 'conda' and 'requirements'."
            yield job.error("python", problem, "Write python: {requirements: requirements.txt}.")
        elif python.interpreter and not (python.requirements or is_recipes):
            yield job.error("python.interpreter", "is for building from 'requirements'.", "Remove it.")
        elif (python.requirements or is_recipes) and job.container:
            fix = "Install them in the image, or in 'setup'."
            yield job.error("python.requirements", "are built with the node's Python, not the image's.", fix)
    if job.container and not job.container.image and "container.image" not in unreadable:
        yield job.error("container", "has no 'image'.", "Add one, or remove 'container'.")


def _notices(job: Job, unreadable: set[str]) -> Iterator[Finding]:
    if not (notify := job.notify):
        return
    if not (notify.webhook or notify.sns or notify.command or any(key.startswith("notify.") for key in unreadable)):
        yield job.error("notify", "names nobody to tell.", "Add 'webhook', 'sns' or 'command'.")
    name = words.NAME.pattern
    if notify.webhook and not re.fullmatch(rf"https?://[!-~]+|\${name}|\$\{{{name}\}}", notify.webhook):
        yield job.error("notify.webhook", "is neither a URL nor a variable.", "Write $SLACK_WEBHOOK, and export that.")
    if notify.sns and not re.fullmatch(r"arn:[\w-]+:sns:[a-z\d-]+:\d{12}:[\w-]+", notify.sns):
        fix = "Write arn:aws:sns:REGION:ACCOUNT:TOPIC, of a standard topic."
        yield job.error("notify.sns", f"{shown(notify.sns)} is not a topic's ARN.", fix)
    for index, event in enumerate(notify.events):
        if event not in EVENTS:
            yield job.error(f"notify.events.{index}", f"{shown(event)} is not an event.", f"Use {', '.join(EVENTS)}.")


def _sweep(job: Job, unreadable: set[str]) -> Iterator[Finding]:
    """What shows without its trials. `sweeps` has the rest."""
    if not (sweep := job.sweep):
        return
    if not any(key.startswith("sweep.") for key in unreadable):
        if not (sweep.grid or sweep.trials or sweep.random):
            yield job.error("sweep", "has no trials.", "Add 'grid', 'trials' or 'random'.")
        if sweep.random and not (sweep.random.count and sweep.random.params):
            fix = "Write {count: 20, params: {lr: {log_uniform: [1e-5, 1e-2]}}}."
            yield job.error("sweep.random", "needs 'count' and 'params'.", fix)
        for name in (name for name, values in sweep.grid.items() if not values):
            yield job.error(f"sweep.grid.{name}", "has no values, so there would be no trial.", "Give it some.")
    if job.doctor:
        yield job.error("doctor", "would check the node before every trial.", "Run 'hpslurm doctor' first instead.")
    if "CUDA_VISIBLE_DEVICES" in job.env and job.gpus_per_node:
        yield job.error("env.CUDA_VISIBLE_DEVICES", "would put all trials of a node on the same GPUs.", "Remove it.")
    with suppress(BadValueError):
        if {"--array", "-a"} & set(map(options.name_of, words.option_words(job.sbatch))):
            yield job.error("sbatch", "a sweep is a job array already.", "Remove --array, and set sweep.parallel.")


def _likely_slips(job: Job) -> Iterator[Finding]:
    for key in ("before", "setup", "script") if job.python and job.python.requirements else ():
        if re.search(r"\bpip3? +(un)?install\b", getattr(job, key) or ""):
            problem = "its pip would change an environment that other runs share."
            yield job.warning(key, problem, "Add the package to python.requirements.")
    if job.storage and "storage.sync_every" in job.places and not job.storage.sync_to:
        yield job.warning("storage.sync_every", "does nothing without sync_to.")
    if job.sweep and "resume.max_restarts" in job.places and not job.sweep.retries:
        yield job.warning("resume.max_restarts", "does not apply to a sweep.", "Set sweep.retries.")
    if job.time and re.fullmatch(r"\d+:\d+", job.time):
        meaning = units.time_in_words(units.minutes(job.time))
        yield job.warning(
            "time", f"Slurm reads {job.time} as minutes and seconds: {meaning}.", f"Hours are {job.time}:00."
        )
    for name, text in job.env.items():
        is_key = _SECRET_NAME.fullmatch(name) and len(text) >= 8 and not words.variables(words.parse(text))
        if is_key or URL_WITH_PASSWORD.search(text):
            yield job.warning(
                f"env.{name}", "looks like a secret, and will be written into the script.", "Use 'secrets'."
            )
    command = " ".join(map(words.literal, words.command_words(job.command or [])))
    if (own := _LAUNCHERS.match(command)) and "MASTER_ADDR" not in command and job.nodes > 1:
        problem = f"starts {own[2]} itself, once on each node, so the nodes may never meet."
        yield job.warning("command", problem, "Give just the program, and hpslurm adds the launcher.")
    elif (
        not own
        and not job.launcher
        and launcher_of(job) == "none"
        and re.search(r"\.py( |$)", command)
        and job.nodes > 1
    ):
        problem = "starts a Python file through another program, so it runs once on each node, without torchrun."
        yield job.warning("command", problem, "Start with the file and set 'python', or set 'launcher'.")
    for name, text in job.env.items():
        if re.search("(^|:)~/", text):
            yield job.warning(f"env.{name}", "no shell expands its ~.", "Write $HOME.")
    if job.notify and job.notify.webhook and job.notify.webhook.startswith("https:"):
        problem = "anyone who has this URL can post to it, and it will be stored with the run."
        yield job.warning("notify.webhook", problem, "Write $SLACK_WEBHOOK, and export that.")
    if job.instance_type and not instances.find(job.instance_type):
        near = closest(instances.full_name(job.instance_type), instances.table())
        fix = (f"Did you mean {near}? If not, set" if near else "Set") + " gpus_per_node, and EFA variables in 'env'."
        yield job.warning("instance_type", f"{job.instance_type} is not in hpslurm's table.", fix)


def _bash_syntax(job: Job) -> Iterator[Finding]:
    """Only a warning, since this machine's bash may be older than the cluster's."""
    for key in ("before", "setup", "script"):
        if text := getattr(job, key):
            with suppress(OSError):
                bash = subprocess.run(["bash", "-n"], input=text, capture_output=True, text=True, errors="replace")
                if bash.returncode:
                    complaint = bash.stderr.partition("\n")[0].removeprefix("bash: ")
                    yield job.warning(key, f"bash cannot read it ({complaint}).", "Correct that line.")
