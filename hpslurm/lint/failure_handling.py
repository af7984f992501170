"""What someone's own script does when an srun fails, as far as its text shows. Such guesses only warn."""

import re
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from ..render.batch_script import BatchScript

_STRING = re.compile(r"""\\. | '[^']*' | "(?:[^"\\]|\\.)*" """, re.VERBOSE | re.DOTALL)
_OPERATOR = re.compile(r"(&&|\|\||(?<![<>|])&(?!>)|;)")
_DEFINITION = re.compile(r"function +([\w:-]+)(?: *\(\))?|([\w:-]+) *\(\)")
_OPENERS = re.compile(rf"(?:(?:(?:then|do|else)\b|{{|\((?!\()|{_DEFINITION.pattern}) *)*")
_SRUN = re.compile(r"(?<![^\s(`/])srun(?![^\s)])")
_ONLY_NAMES_IT = re.compile(r"(echo|printf|which|type|pkill|pgrep|command -v)\b(?!.*[(`]srun)")
_IS_TESTED = re.compile(r"(if|elif|while|until|!) ")
_GIVES_UP = re.compile(r"(exit|return) +([1-9]|\$\{?\w)")
_IS_NO_WORK = re.compile(
    r"(echo|printf|date|exit|sleep|disown|squeue|sacct|scontrol show|fi|done)\b|\w+=[^\s(`]*$|[)}]|$"
)

# The ways to leave a loop once its srun has succeeded, from that srun on.
_LEAVES = r"\b(break|(exit|return)( 0| *;))"
_THEN_LEAVES = rf"(&& ([^;]*|{{[^}}]*)|; then\b((?!\b(else|elif|fi|done)\b).)*){_LEAVES}"
_IS_ZERO = r"(if )?(\[+|\(\(|test) *\$?{name}\}}? *(-eq|==?) *0 *(\]+|\)\))? "
_RETRIES = re.compile(
    r"(until|while !) "
    rf"|(if (?!!))?STEP {_THEN_LEAVES}"
    rf"|STEP ; {_IS_ZERO.format(name='[?]')}{_THEN_LEAVES}"
    rf"|STEP ; (local )?(?P<status>\w+)=\$\? ; ([^;]*; ){{0,3}}{_IS_ZERO.format(name='{?(?P=status)')}{_THEN_LEAVES}"
)


class Command(NamedTuple):
    """What lies between two of ; & && ||, without its strings and without a 'then' or the like before it."""

    line: int
    opener: str
    text: str
    operator: str  # the one that follows
    loops: int  # how many are around it
    function: str | None


def _unquoted(string: re.Match[str]) -> str:
    if re.fullmatch(r'"\$\{?[\w?@]+\}?"|"0"', string[0]):
        return string[0][1:-1]
    return "$(srun)" if re.match(r'".*(\$\(|`)srun\s', string[0]) else "_"


def _commands(script: BatchScript) -> Iterator[Command]:
    loops, function = 0, None
    for statement in script.statements:
        line = _STRING.sub(_unquoted, statement.text).partition("\n")[0]
        defined = _DEFINITION.match(line)
        function = (defined[1] or defined[2] if defined else function) if statement.is_in_function else None
        parts = [each.strip() for each in _OPERATOR.split(line)]
        for part, operator in zip(parts[::2], [*parts[1::2], ";"], strict=True):
            text = _OPENERS.sub("", part, count=1)
            if re.match(r"(for|while|until)\b", text):
                loops += 1
            if part:
                yield Command(statement.line, part.removesuffix(text), text, operator, loops, function)
            if loops and re.match(r"done\b", text):
                loops -= 1


class FailureHandling:
    """A step is a command that runs srun, itself or through a function. Steps are known by their place."""

    def __init__(self, script: BatchScript) -> None:
        self._commands = list(_commands(script))
        self._steps, functions = list[int](), set[str | None]()
        wrappers = {each.text.split()[0] for each in self._commands if _SRUN.search(each.text)}  # as in: retry srun a
        for at, each in enumerate(self._commands):
            runs_srun = _SRUN.search(each.text) and not _ONLY_NAMES_IT.match(each.text)
            is_given_srun = each.function in wrappers and each.text.endswith("$@")
            if runs_srun or is_given_srun or functions & set(each.text.split()[:3]):
                self._steps.append(at)
                functions.add(each.function)
        self._waits_in_a_trap = any(re.search(r"\bwait\b", trap) for trap in re.findall(r"\btrap .*", script.code))

    def _after(self, at: int, most: int = 40) -> list[Command]:
        """In the same function, or outside all."""
        function = self._commands[at].function
        later = (self._commands[each] for each in range(at + 1, len(self._commands)))
        return list(islice((each for each in later if each.function == function), most))

    def _is_retried(self, at: int) -> bool:
        step = self._commands[at]
        if not step.loops:
            return False
        tested = _IS_TESTED.match(step.text) and re.match(r"(\w+ )?(! )?", step.text)
        following = "".join(f"{each.opener}{each.text} {each.operator} " for each in self._after(at))
        return bool(_RETRIES.match(f"{tested[0] if tested else ''}STEP {step.operator} {following}"))

    def _gives_up(self, at: int) -> bool:
        """It ends with an error after the last try, or never stops trying."""
        step, after = self._commands[at], self._after(at)
        end = next((n for n, each in enumerate(after) if each.loops == step.loops and each.text[:4] == "done"), 0)
        is_the_only_condition = step.text.startswith(("until", "while")) and step.operator == ";"
        if is_the_only_condition and not any(each.text.startswith("break") for each in after[:end]):
            return True
        near = zip([step, *after], after[: end + 6], strict=False)
        ends_with_its_status = step.loops == 1 and [each.text for each in after] == ["break", "done"]
        exits = any(_GIVES_UP.match(each.text) and before.operator != "||" for before, each in near)
        return ends_with_its_status or exits

    def retry_without_an_end(self) -> int | None:
        """The line of an srun whose every try may fail while the script goes on."""
        unchecked = (at for at in self._steps if self._is_retried(at) and not self._gives_up(at))
        return next((self._commands[at].line for at in unchecked), None)

    def abandoned_step(self) -> int | None:
        """The line of an srun that is put in the background shortly before the script ends, and with it the job."""
        scope, found = set[str | None]([None]), None
        for at in reversed(self._steps):  # from the last step into the function that it calls
            step = self._commands[at]
            if step.function not in scope:
                continue
            after = self._after(at, len(self._commands))
            if not all(_IS_NO_WORK.match(each.text) for each in after):
                break
            closers = [each for each in after if each.text.startswith((")", "}", "done"))]
            if any(each.operator == "&" for each in [step, *closers]):
                found = step.line
                break
            scope = {step.text.split()[0]}
        return None if self._waits_in_a_trap else found
