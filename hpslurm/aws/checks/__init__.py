"""What can be known before a cluster is created or changed. Each rule is small, has a name, and can be skipped."""

from collections.abc import Iterable, Iterator

from ...agent.core.errors import InputError
from ...spec.findings import Finding, closest
from ..account import AwsError
from ..survey import MissingError, Survey
from . import access, capacity, definition, network, storage, weka
from .rule import Rule

RULES: dict[str, Rule] = {
    each.name: each
    for module in (definition, capacity, network, access, storage, weka)
    for each in vars(module).values()
    if isinstance(each, Rule)
}


def known_names(names: Iterable[str]) -> set[str]:
    wanted = {name.strip().lower().replace("_", "-") for each in names for name in each.split(",")}
    for name in sorted(wanted - set(RULES)):
        meant = closest(name, RULES)
        fix = f"Did you mean {meant}?" if meant else f"The checks are {', '.join(RULES)}."
        raise InputError(f"--skip-check {name}: there is no such check. {fix}")
    return wanted


def run(survey: Survey, skipped: Iterable[str] = ()) -> list[Finding]:
    skipped = known_names(skipped)
    return [
        finding
        for name, rule in RULES.items()
        for finding in (
            [Finding(name, "warning", "This check was skipped.")] if name in skipped else _apply(rule, survey)
        )
    ]


def _apply(rule: Rule, survey: Survey) -> Iterator[Finding]:
    has_passed = True
    try:
        for level, key, message, fix in rule.problems(survey):
            has_passed = False
            yield Finding(rule.name, level, message, fix, survey.cluster.place(key))
    except MissingError:
        return
    except AwsError as error:
        yield Finding(rule.name, "warning", f"This could not be checked. {error}")
        return
    if has_passed:
        yield Finding(rule.name, "ok", rule.passed)
