"""The traps of sbatch scripts for distributed training. Each rule is a generator; the variables are a table."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Literal

from ..agent.core.errors import InputError
from ..render.batch_script import BLANKS, QUOTED, VARIABLE, BatchScript, Statement, options_in, words_of
from ..spec.findings import Finding
from ..spec.load import FilePath
from ..spec.text import read_text
from .failure_handling import FailureHandling

Problem = tuple[Literal["error", "warning"], int, str, str]  # the level, the line, the message, the fix
Problems = Iterator[Problem]

_LAUNCHER = re.compile(r"(?<![\w.-])torchrun(?![\w.-])|torch\.distributed\.(run|launch)\b|\baccelerate launch\b")
_NAMES_A_NODE = re.compile(
    r"\b(scontrol|hostname|squeue|SLURM_(JOB_)?NODELIST|SLURMD_NODENAME|SLURM_LAUNCH_NODE_IPADDR|HOSTNAME)\b"
)
_MASTER_OPTION = r"(rdzv[-_]endpoint|master[-_]addr|main[-_]process[-_]ip)[= ]"
_AS_MASTER = _MASTER_OPTION + r"\"?\$\{?"
_IS_LOCAL = re.compile(_MASTER_OPTION + r"\"*(localhost|127\.0\.0\.1)\b")
_PASTED = re.compile(r" [\u2013\u2014](?=-?[A-Za-z])|&(amp|quot|lt|gt|#\d+);|(?<=[ =])\u201c|(?<=\S)\xa0")
_FIND_IT_INSIDE = "Find it inside the step, from 'squeue -h -j $SLURM_JOB_ID -o %N'."
# The variable, the values that do harm, why, and the fix.
_VARIABLES = (
    ("FI_EFA_USE_DEVICE_RDMA", "1", "aborts on types whose EFA has no RDMA, such as g5 and g4dn", "Remove it."),
    ("NCCL_PROTO", "simple", "was for aws-ofi-nccl 1.5 and older, and now only slows small messages", "Remove it."),
    ("RDMAV_FORK_SAFE", r"\w+", "can make EFA fail", "Remove it. FI_EFA_USE_HUGE_PAGE=0 lets data loaders fork."),
    ("NCCL_SOCKET_IFNAME", r"=?eth\d?", "names an interface that HyperPod's nodes lack", "Use ^docker,lo,veth."),
    ("GLOO_SOCKET_IFNAME", r"\^\S+", "is in NCCL's form, which gloo does not know", "Name an interface, or remove it."),
    ("NCCL_(BUFFSIZE|(MIN|MAX)_NCHANNELS)", r"\d+", "overrides what the EFA plugin has tuned", "Remove it."),
    ("NCCL_NET", "socket", "turns EFA off, which is many times slower", "Remove it."),
    ("FI_PROVIDER", "(tcp|sockets)", "turns EFA off, which is many times slower", "Use efa, or remove it."),
)  # fmt: skip


def _resumes(script: BatchScript) -> bool:
    return bool(re.search(r"--auto-resume(?![= ]0)", script.code))


def _is_supervised(script: BatchScript) -> bool:
    """hpslurm leaves --auto-resume out only where it does not apply."""
    return bool(re.search(r'/support/agent" (supervise|work|run-script)\b', script.code))


def header(script: BatchScript) -> Problems:
    if not script.text.startswith("#!"):
        yield "error", 1, "sbatch refuses a script that does not begin with #!.", "Put #!/bin/bash first."
    if odd := next((at for at, line in enumerate(script.lines, 1) if line.strip(BLANKS) and not line.strip()), None):
        yield "error", odd, "This line only looks empty, and counts as a command.", "Delete it."
    # A here-document or a string may hold another script.
    quoted = {at for each in script.statements for at in range(each.line + 1, each.last_line + 1)}
    for at, line in enumerate(script.lines, 1):
        if not re.match(r"\s*#SBATCH\s", line) or at in script.directives or at in quoted:
            continue
        if at > script.first_command:
            problem = f"Slurm ignores this directive, as it follows the command on line {script.first_command}."
            yield "error", at, problem, "Move it above that line."
        else:
            yield "error", at, "Slurm ignores a directive that is indented.", "Start it in the first column."


def _pasted(line: int, what: str) -> Problem:
    return "error", line, f"This holds {what.strip(' ')!a}, from a web page or the like.", "Type it anew."


def pasted_text(script: BatchScript) -> Problems:
    for statement in script.statements:
        command = statement.text.partition("\n")[0]
        if not command.startswith(("echo", "printf")) and (odd := _PASTED.search(QUOTED.sub("", command))):
            yield _pasted(statement.line, odd[0])


def directive_values(script: BatchScript) -> Problems:
    for option in script.options:
        text = " ".join(option.words)
        if re.search(r"\$[\w{(]|`", text) or option.value.startswith("~"):
            fix = "Write the value out; in a log's name, %j is the job's id, %x its name and %u the user."
            yield "error", option.line, f"No shell reads a directive, so Slurm takes {text} to the letter.", fix
        elif odd := re.search(r"(?:^| )[\u2013\u2014]|[\xa0\u200b\u201c\u201d\u2018]|&#?\w+;", text):
            yield _pasted(option.line, odd[0])
        elif re.match(r"--[\w-]+( =|= )|-\w ?=", text):
            yield "error", option.line, "sbatch misreads this =.", "Write it as in --time=4 or -t 4."
        elif stray := option.words[1 if "=" in option.words[0] else 2 :]:
            fix = "Quote the value, or put # before a remark."
            yield "error", option.line, f"sbatch refuses the stray word {stray[0]}.", fix
        elif option.name == "--auto-resume":
            yield "error", option.line, "sbatch does not know --auto-resume.", "Give it to srun."
        elif option.name == "--mem-per-cpu" and script.option("--mem"):
            yield "error", option.line, "sbatch refuses --mem-per-cpu beside --mem.", "Keep one of them."


def log_truncation(script: BatchScript) -> Problems:
    mode, output = script.option("--open-mode"), script.option("--output")
    is_safe = (mode and mode.value.startswith("a")) or (output and output.value == "/dev/null")
    if script.directives and not is_safe and not script.option("--no-requeue"):
        culprit = mode or output
        problem = "A requeue, as after a node's failure, empties the log, and with it the evidence."
        yield "warning", culprit.line if culprit else min(script.directives), problem, "Add: #SBATCH --open-mode=append"


def auto_resume(script: BatchScript) -> Problems:
    if not script.sruns or _is_supervised(script):
        return
    main = next((each for each in script.sruns if _LAUNCHER.search(script.expanded(each))), script.sruns[-1])
    has_its_own = "--auto-resume" in script.expanded(main) or not any("--auto-resume" in e.text for e in script.sruns)
    if not (_resumes(script) and has_its_own) and not script.option("--array"):
        fix = "Give this srun --auto-resume=1, and find the master's address inside its step."
        yield "warning", main.line, "On HyperPod, a hardware fault ends this job for good.", fix
    elif _resumes(script) and script.directives and not script.option("--exclusive"):
        yield "warning", main.line, "HyperPod resumes only a job that has whole nodes.", "Add: #SBATCH --exclusive"


def master_address(script: BatchScript) -> Problems:
    if not _resumes(script):
        return  # a requeue runs the whole script again
    own, fixed = script.assignments, dict[str, Statement]()
    for statement, name, value in own:
        is_for_later = re.match(r"['\"]?\s*\n|'", value)  # the text of a command, which the step runs
        is_derived = any(each in fixed for each in VARIABLE.findall(value))
        if not is_for_later and (_NAMES_A_NODE.search(value) or is_derived or name == "MASTER_ADDR"):
            fixed[name] = statement
    rest = "\n".join(each.text for each in script.statements if each not in fixed.values())
    for name, statement in fixed.items():
        is_master = name == "MASTER_ADDR" or re.search(rf"{_AS_MASTER}{name}\b", script.code)
        is_local = re.search(r"=[\"']?(localhost|127\.0\.0\.1)\b", statement.text)
        is_found_again = re.search(rf"\b{name}=(?!\"?\$\{{?{name}\b)", rest)
        if is_master and not is_local and not is_found_again:
            problem = f"{name} is fixed before srun. When HyperPod replaces that node, the step calls a dead host."
            yield "error", statement.line, problem, _FIND_IT_INSIDE
            return
    # Or with no variable of its own. What single quotes or a backslash keep for the step is fine.
    for statement in (each for each in script.statements if not each.is_in_function and "<<" not in each.text):
        given = re.search(rf"{_AS_MASTER}(\([^)]*|\w+)", re.sub("'[^']*'", "", statement.text))
        if given and _NAMES_A_NODE.search(given[2]):
            problem = "The master is chosen before srun. When HyperPod replaces that node, the step calls a dead host."
            yield "error", statement.line, problem, _FIND_IT_INSIDE
            return


def _with_defaults(line: str) -> str:
    return re.sub(r"\$\{\w+:?[-=]([^}]{0,200})\}", r"\1", line)


def variables(script: BatchScript) -> Problems:
    is_for_neuron = re.search(r"neuron|\btrn\d", script.text, re.IGNORECASE)
    rules = [each for each in _VARIABLES if not (is_for_neuron and each[0] == "FI_EFA_USE_DEVICE_RDMA")]
    for at, line in enumerate(script.lines, 1):
        for name, harmful, why, fix in () if line.lstrip().startswith("echo") else rules:
            if found := re.search(rf"^[^#]*?\b({name}=[\"']?{harmful})(?![\w,])", _with_defaults(line), re.IGNORECASE):
                yield "warning", at, re.sub("['\"]", "", found[1]) + f" {why}.", fix


def _has_several_tasks_a_node(script: BatchScript, own: dict[str, str]) -> bool:
    """`own` are the options of one srun, which outrank the directives."""
    directives = {each.name: each.value for each in script.options}
    given = own if {"--ntasks-per-node", "--ntasks"} & set(own) else directives
    each, tasks = given.get("--ntasks-per-node", ""), given.get("--ntasks", "")
    nodes = (directives | own).get("--nodes", "").rpartition("-")[2]
    if tasks.isdecimal() and nodes.isdecimal():
        return int(tasks) > int(nodes)
    return (each.isdecimal() and int(each) > 1) or (not each and "--ntasks-per-gpu" in given)


def launchers(script: BatchScript) -> Problems:
    nodes = script.count("--nodes") or 1
    for statement in script.sruns:
        if not (launcher := _LAUNCHER.search(text := script.expanded(statement))):
            continue
        words = words_of(re.sub("[\"'()]", " ", text[: launcher.start()]))
        own, line = {each.name: each.value for each in options_in(words)}, statement.line
        if _has_several_tasks_a_node(script, own):
            problem = f"Several tasks on a node each start {launcher[0]}, and they collide on its port and its GPUs."
            yield "error", line, problem, "Use --ntasks-per-node=1: the launcher starts a process for each GPU."
        elif nodes > 1 and "--standalone" in text and not {"--nodes", "--ntasks"} & set(own):
            yield "error", line, "With --standalone each node trains alone.", "Give --nnodes and a rendezvous."
        elif nodes > 1 and _IS_LOCAL.search(text) and not {"--nodes", "--ntasks"} & set(own):
            yield "error", line, "With localhost as the master, the nodes never meet.", "Give the first node's name."
        elif nodes > 1 and re.search(r" -\w*c +'[^']*rdzv[-_]id[= ]\"?\$\{?RANDOM", text):
            yield "error", line, "Each node draws its own $RANDOM, so they never meet.", "Use --rdzv-id=$SLURM_JOB_ID."
    alone = next((each for each in script.statements if _LAUNCHER.match(each.text) and not each.is_in_function), None)
    if alone and nodes > 1 and (not script.sruns or re.search(r"--nnodes[= ](?!1\b)", alone.text)):
        yield "error", alone.line, f"This runs only on the first of the {nodes} nodes.", "Start it with srun."


def warning_signal(script: BatchScript) -> Problems:
    option = script.option("--signal")
    dies_of_it = _LAUNCHER.search(script.code) and not re.search("signals.to.handle", script.code)
    if option and dies_of_it and re.match(r"(R:)?((SIG)?USR[12]|10|12)\b", option.value):  # it is sent to the steps
        problem = "This signal goes to the launcher, which dies of it before anything is saved."
        yield "warning", option.line, problem, "Put B: before it, and trap it in this script."


def background(script: BatchScript) -> Problems:
    if line := FailureHandling(script).abandoned_step():
        yield "error", line, "The script ends while this srun is in the background, and Slurm kills it.", "Add: wait"


def exit_status(script: BatchScript) -> Problems:
    own, handling = [each for each in script.sruns if not each.is_in_function], FailureHandling(script)
    if line := handling.retry_without_an_end():
        yield "warning", line, "If every try fails, the job still ends as COMPLETED.", "Exit with 1 after the last try."
        return
    if not own or handling.abandoned_step() or "$?" in script.code or "PIPESTATUS" in script.code:
        return
    last = own[-1]
    later = (each.text for each in script.statements if each.line > last.line)
    goes_on = any(not re.match(r"(fi|done|esac|wait)\b|[)}]|exit$", text) for text in later)
    is_in_a_list = re.search(r"\bsrun\s.*&&", QUOTED.sub("", last.text))  # set -e lets it pass
    is_handled = re.search(r"\b(if|until|while)\b[^;&|]*\bsrun\b|\|\||&& *(break|exit)\b", last.text)
    if re.search(r"\| *tee\b", last.text) and "pipefail" not in script.code:
        yield "warning", last.line, "tee hides srun's failure, so the job ends as COMPLETED.", "Add: set -o pipefail"
    elif goes_on and (not script.stops_at_errors() or is_in_a_list) and not is_handled:
        problem = "The job's status is its last command's, so it ends as COMPLETED when this srun has failed."
        yield "warning", last.line, problem, "End the line with: || exit" if is_in_a_list else "Add: set -e"


RULES: tuple[Callable[[BatchScript], Problems], ...] = (
    header, directive_values, pasted_text, log_truncation, auto_resume, master_address, variables, launchers,
    warning_signal, background, exit_status,
)  # fmt: skip


def lint_text(text: str, source: str) -> list[Finding]:
    script = BatchScript(text)
    found = [(problem, rule.__name__.replace("_", "-")) for rule in RULES for problem in rule(script)]
    found.sort(key=lambda each: each[0][1])
    return [Finding(check, level, message, fix, f"{source}:{line}") for (level, line, message, fix), check in found]


def lint(path: FilePath) -> list[Finding]:
    file = Path(path).expanduser()
    if "\0" in (text := read_text(file)) or file.suffix.lower() in (".yaml", ".yml"):
        raise InputError(f"{path} is not an sbatch script. For a job file, use 'hpslurm validate'.")
    findings = lint_text(text, str(path))
    if (start := file.read_bytes()[:4096]).startswith((b"\xef\xbb\xbf", b"\xff\xfe")) or b"\r" in start:
        problem = "sbatch refuses a script with Windows line endings or a byte-order mark."
        findings.insert(0, Finding("encoding", "error", problem, "Save it as UTF-8 with LF.", f"{path}:1"))
    return findings or [Finding("lint", "ok", "No known trap.", place=str(path))]
