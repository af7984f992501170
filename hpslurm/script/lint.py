"""The traps of sbatch scripts for distributed training. Each rule is a generator; the variables are a table."""

import re
from collections.abc import Callable, Iterator
from typing import Literal

from ..spec.findings import Finding
from .batch_script import BatchScript, Statement, options_in, words_of

Problems = Iterator[tuple[Literal["error", "warning"], int, str, str]]  # the level, the line, the message, the fix

_SRUN = re.compile(
    r"(?:^|[;&|]\s*|\b(?:time|exec|then|do|if|until|while|eval) +|! +)(?:\w+=\S* +)*(?:\S*/)?srun\s(.*)", re.DOTALL
)
_LAUNCHER = re.compile(r"\btorchrun\b|torch\.distributed\.(run|launch)\b|\baccelerate launch\b")
_ASSIGNMENT = re.compile(
    r"(?:(?:export|readonly|declare -\w+) +)*(\w+)\+?=(.*)|(?:mapfile|readarray)(?: -t)? (\w+)(.*)", re.DOTALL
)
_NAMES_A_NODE = re.compile(
    r"\b(scontrol|hostname|squeue|SLURM_(JOB_)?NODELIST|SLURMD_NODENAME|SLURM_LAUNCH_NODE_IPADDR|HOSTNAME)\b"
)
_AS_MASTER = r"(rdzv[-_]endpoint|master[-_]addr|main[-_]process[-_]ip)[= ]\"?\$\{?"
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


def _sruns(script: BatchScript) -> list[Statement]:
    return [
        each
        for each in script.statements
        if _SRUN.search(each.text.partition("\n")[0] + " ") and not re.match(r"echo|printf", each.text)
    ]


def _code(script: BatchScript) -> str:
    return "\n".join(each.text for each in script.statements)


def _assignments(script: BatchScript) -> Iterator[tuple[Statement, str, str]]:
    """Those of the batch shell itself."""
    for each in script.statements:
        if not each.is_in_function and (found := _ASSIGNMENT.match(each.text)):
            yield each, found[1] or found[3], found[2] or found[4] or ""


def _resumes(script: BatchScript) -> bool:
    return bool(re.search(r"--auto-resume(?![= ]0)", _code(script)))


def _is_supervised(script: BatchScript) -> bool:
    """hpslurm leaves --auto-resume out only where it does not apply."""
    return bool(re.search(r'/support/agent" (supervise|work|run-script)\b', _code(script)))


def header(script: BatchScript) -> Problems:
    if not script.text.startswith("#!"):
        yield "error", 1, "sbatch refuses a script that does not begin with #!.", "Put #!/bin/bash first."
    inside = {
        each.line + at for each in script.statements for at in range(each.text.count("\n") + 1) if "<<" in each.text
    }
    for at, line in enumerate(script.lines, 1):
        if re.match(r"\s*#SBATCH\s", line) and at not in script.directives and at not in inside:
            if at > script.first_command:
                problem = f"Slurm ignores this directive, as it follows the command on line {script.first_command}."
                yield "error", at, problem, "Move it above that line."
            else:
                yield "error", at, "Slurm ignores a directive that is indented.", "Start it in the first column."


def directive_values(script: BatchScript) -> Problems:
    for option in script.options:
        text = " ".join(option.words)
        if re.search(r"\$[\w{(]|`", text) or option.value.startswith("~"):
            fix = "Write the value out; in a log's name, %j is the job's id, %x its name and %u the user."
            yield "error", option.line, f"No shell reads a directive, so Slurm takes {text} to the letter.", fix
        elif re.search("(^| )[\u2013\u2014]", text):
            yield "error", option.line, "This holds a dash of a word processor's.", "Type -- in its place."


def log_truncation(script: BatchScript) -> Problems:
    mode, output = script.option("--open-mode"), script.option("--output")
    if script.directives and not (mode and mode.value.startswith("a")) and not script.option("--no-requeue"):
        line = (mode or output).line if mode or output else min(script.directives)  # type: ignore[union-attr]
        if not output or output.value != "/dev/null":
            problem = "A requeue, as after a node's failure, empties the log, and with it the evidence."
            yield "warning", line, problem, "Add: #SBATCH --open-mode=append"


def auto_resume(script: BatchScript) -> Problems:
    if (sruns := _sruns(script)) and not (_resumes(script) or _is_supervised(script) or script.option("--array")):
        main = next((each for each in sruns if _LAUNCHER.search(each.text)), sruns[-1])
        fix = "Give this srun --auto-resume=1, and find the master's address inside its step."
        yield "warning", main.line, "On HyperPod, a hardware fault ends this job for good.", fix


def master_address(script: BatchScript) -> Problems:
    if not _resumes(script):
        return  # a requeue runs the whole script again
    own, fixed = list(_assignments(script)), dict[str, Statement]()
    for statement, name, value in own:
        is_derived = any(re.search(rf"\$\{{?{each}\b", value) for each in fixed)
        if not re.match(r"['\"]?\s*\n|'", value) and (
            _NAMES_A_NODE.search(value) or is_derived or name == "MASTER_ADDR"
        ):
            fixed[name] = statement
    inside = "\n".join(each.text for each in script.statements if each not in [statement for statement, *_ in own])
    for name, statement in fixed.items():
        is_master = name == "MASTER_ADDR" or re.search(rf"{_AS_MASTER}{name}\b", _code(script))
        is_local = re.search(r"=[\"']?(localhost|127\.0\.0\.1)\b", statement.text)
        if is_master and not is_local and not re.search(rf"\b{name}=(?!\"?\$\{{?{name}\b)", inside):
            problem = f"{name} is fixed before srun. When HyperPod replaces that node, the step calls a dead host."
            yield "error", statement.line, problem, "Find it inside the step, from 'squeue -h -j $SLURM_JOB_ID -o %N'."
            return


def variables(script: BatchScript) -> Problems:
    is_for_neuron = re.search(r"neuron|\btrn\d", script.text, re.IGNORECASE)
    for at, line in enumerate(script.lines, 1):
        for name, harmful, why, fix in _VARIABLES:
            found = re.search(rf"^[^#]*?\b({name}=[\"']?{harmful})(?![\w,])", line, re.IGNORECASE)
            if (
                found
                and not (is_for_neuron and name == "FI_EFA_USE_DEVICE_RDMA")
                and not line.lstrip().startswith("echo")
            ):
                yield "warning", at, re.sub("['\"]", "", found[1]) + f" {why}.", fix


def _expanded(script: BatchScript, statement: Statement) -> str:
    """With the variables that hold its options or its command."""
    text = statement.text.replace("\\\n", " ")
    for each, name, value in reversed(list(_assignments(script))):
        if each is not statement:
            text = re.sub(rf"\$\{{?{name}\b(\[@\])?\}}?", lambda _, value=value: value, text)[:100_000]  # type: ignore[misc]
    return text


def launchers(script: BatchScript) -> Problems:
    nodes, sruns = script.count("--nodes") or 1, _sruns(script)
    for statement in sruns:
        if launcher := _LAUNCHER.search(text := _expanded(script, statement)):
            given = {
                each.name: each.value for each in options_in(words_of(re.sub("[\"'()]", " ", text[: launcher.start()])))
            }
            layout = [name for name in ("--ntasks-per-node", "--ntasks") if name in given]
            counts = {name: given[name] for name in layout} or {
                name: str(script.count(name) or "") for name in ("--ntasks-per-node", "--ntasks")
            }
            limits = {"--ntasks-per-node": 1, "--ntasks": nodes}
            if any(count.isdecimal() and int(count) > limits[name] for name, count in counts.items()):
                problem = (
                    f"Several tasks on a node each start {launcher[0]}, and they collide on its port and its GPUs."
                )
                yield (
                    "error",
                    statement.line,
                    problem,
                    "Use --ntasks-per-node=1: the launcher starts a process for each GPU.",
                )
            elif nodes > 1 and "--standalone" in text and not {"--nodes", "--ntasks"} & set(given):
                yield (
                    "error",
                    statement.line,
                    "With --standalone each node trains alone.",
                    "Give --nnodes and a rendezvous.",
                )
    starts = (each for each in script.statements if _LAUNCHER.match(each.text) and not each.is_in_function)
    if nodes > 1 and not sruns and (statement := next(starts, None)):  # type: ignore[assignment]
        yield "error", statement.line, f"This runs only on the first of the {nodes} nodes.", "Start it with srun."


def exit_status(script: BatchScript) -> Problems:
    code, own = _code(script), [each for each in _sruns(script) if not each.is_in_function]
    if not own or "$?" in code or "PIPESTATUS" in code:
        return
    last, rest = own[-1], [each for each in script.statements if each.line > own[-1].line]
    stops_at_errors = re.search(r"\bset +(-\w*e|-o errexit)", code) or re.match(r"#!.* -\w*e", script.text)
    if re.search(r"\| *tee\b", last.text) and "pipefail" not in code:
        yield "warning", last.line, "tee hides srun's failure, so the job ends as COMPLETED.", "Add: set -o pipefail"
    elif (
        not stops_at_errors
        and "||" not in last.text
        and any(not re.match(r"fi|done|esac|wait|[)}]", each.text) for each in rest)
    ):
        problem = "The job's status is its last command's, so it ends as COMPLETED when this srun has failed."
        yield "warning", last.line, problem, "Add: set -e"


RULES: tuple[Callable[[BatchScript], Problems], ...] = (
    header, directive_values, log_truncation, auto_resume, master_address, variables, launchers, exit_status,
)  # fmt: skip


def lint_text(text: str, source: str) -> list[Finding]:
    script = BatchScript(text)
    found = [(problem, rule.__name__.replace("_", "-")) for rule in RULES for problem in rule(script)]
    found.sort(key=lambda each: each[0][1])
    return [Finding(check, level, message, fix, f"{source}:{line}") for (level, line, message, fix), check in found]
