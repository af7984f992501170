"""Read a recipe's data, and give each record one form. A bad one is named by its line."""

import codecs
import json
import os
import re
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

from .parameters import REINFORCED, RecipeError
from .verifiers import last_number

Record = dict[str, Any]
Messages = list[dict[str, str]]

MAX_BYTES = 2 << 30  # each process holds all of it
_MAX_MISTAKES = 10
_ROLES = ("system", "user", "assistant")
_OTHER_FORMATS = (".csv", ".tsv", ".parquet", ".arrow", ".xlsx", ".gz", ".zst", ".zip")


def _lines(path: str) -> Iterator[tuple[int, str]]:
    with open(path, "rb") as file:
        start = file.read(2)
    encoding = "utf-16" if start in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig"
    with open(path, encoding=encoding, errors="surrogateescape" if encoding != "utf-16" else "surrogatepass") as file:
        for number, line in enumerate(file, 1):
            yield number, line.lstrip("\ufeff")  # files that were joined have one at each seam


def _spread_values(text: str, number: int) -> Iterator[tuple[int, object]]:
    """Of a JSON list, or of records that take several lines each."""
    decoder, position, between = json.JSONDecoder(), 0, re.compile(r"[\s,\[\]]*")
    while (start := between.match(text, position).end()) < len(text):  # type: ignore[union-attr]
        number += text.count("\n", position, start)
        try:
            value, position = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            yield number + text.count("\n", start, error.pos), RecipeError(f"this is not JSON ({error.msg}).")
            return
        yield number, value
        number += text.count("\n", start, position)
    if text.lstrip().startswith("[") and not text.rstrip().endswith("]"):
        yield number, RecipeError("the list is never closed. Was the file cut short?")


def _values(path: str) -> Iterator[tuple[int, object]]:
    lines, is_first = _lines(path), True
    for number, line in lines:
        if is_first and (line.strip() == "{" or line.lstrip().startswith("[")):
            yield from _spread_values("".join([line, *(rest for _, rest in lines)]), number)
        elif line.strip():
            is_first = False
            try:
                yield number, json.loads(line)
            except json.JSONDecodeError as error:
                yield number, RecipeError(f"this is not JSON ({error.msg}, at column {error.colno}).")


def _text(value: object, name: str, may_be_empty: bool = False) -> str:
    if isinstance(value, int | float) and not isinstance(value, bool) and value == value:
        return str(value)
    parts = value if isinstance(value, list) else []
    if parts and all(isinstance(each, dict) and isinstance(each.get("text"), str) for each in parts):
        value = "".join(each["text"] for each in parts)  # as OpenAI and Bedrock write content
    if not isinstance(value, str) or not (value.strip() or may_be_empty):
        raise RecipeError(f"{name} is {'empty' if isinstance(value, str) or value is None else 'not text'}.")
    if re.search("[\ud800-\udfff]", value):
        raise RecipeError(f"{name} is not valid UTF-8. Save the file as that.")
    return value


def _messages(value: object, name: str, role: str) -> Messages:
    """Plain text is one message in that role."""
    if not isinstance(value, list):
        return [{"role": role, "content": _text(value, name)}]
    if value and all(isinstance(each, str) for each in value):
        raise RecipeError(f"{name} is a list of texts. Give one, or a record for each.")
    for at, each in enumerate(value):
        if not isinstance(each, dict) or each.get("role") not in _ROLES or each.get("tool_calls"):
            fix = "Tools are not supported."
            raise RecipeError(f"{name}[{at}] needs a role, {' or '.join(_ROLES)}, and content. {fix}")
    if not value:
        raise RecipeError(f"{name} is empty.")
    contents = (_text(each.get("content"), f"{name}[{at}].content") for at, each in enumerate(value))
    return [{"role": each["role"], "content": content} for each, content in zip(value, contents, strict=True)]


def _field(given: Record, *names: str) -> tuple[object, str]:
    if name := next((name for name in names if given.get(name) is not None), None):
        return given[name], name
    others = f" (or {', '.join(names[1:])})" if names[1:] else ""
    fix = f"This record has {', '.join(list(given)[:8]) or 'none'}."
    raise RecipeError(f"the field {names[0]}{others} is missing. {fix}")


def _has(given: Record, *names: str) -> bool:
    return any(given.get(name) is not None for name in names)


def _with_system(given: Record, talk: Messages) -> Messages:
    is_wanted = talk and given.get("system") and talk[0]["role"] != "system"
    return _messages(given["system"], "system", "system") + talk if is_wanted else talk


def _conversation(given: Record, needs_answer: bool) -> Messages:
    if _has(given, "messages") and not _has(given, "completion", "response"):  # a prompt beside them only repeats one
        given = {name: given.get(name) for name in ("messages", "system")}
    talk = _with_system(given, _messages(*_field(given, "prompt", "query", "messages"), "user"))
    if _has(given, "completion", "response") or (needs_answer and talk[-1]["role"] != "assistant"):
        if _has(given, "messages") and not _has(given, "completion", "response"):
            raise RecipeError("its last message must be the assistant's.")
        talk += _messages(*_field(given, "completion", "response"), "assistant")
    if not any(each["role"] == "user" for each in talk[: -1 if talk[-1]["role"] == "assistant" else None]):
        raise RecipeError("it has no message of the user's to answer.")
    return talk


def _question(given: Record, needs_reference: bool = False) -> Record:
    talk = _conversation(given, needs_reference)
    reference = talk.pop()["content"] if talk[-1]["role"] == "assistant" else None
    return {"prompt": talk, "reference": reference}


def _sft(given: Record, _: SimpleNamespace) -> Record:
    if given.get("tools"):
        raise RecipeError("tools are not supported.")
    return {"messages": _conversation(given, needs_answer=True)}


def _dpo(given: Record, _: SimpleNamespace) -> Record:
    chosen, rejected = (_messages(*_field(given, name), "assistant") for name in ("chosen", "rejected"))
    if chosen[:-1] != rejected[:-1] or {chosen[-1]["role"], rejected[-1]["role"]} != {"assistant"}:
        raise RecipeError("chosen and rejected must differ only in their last message, which is the assistant's.")
    own = {key: given.get(key) for key in given if key != "response"}
    prompt = _with_system(given, chosen[:-1]) or _question(own)["prompt"]
    return {"prompt": prompt, "chosen": chosen[-1]["content"], "rejected": rejected[-1]["content"]}


def _rlvr(given: Record, options: SimpleNamespace) -> Record:
    record = _question(given)
    if options.reward_function:
        return record | {"given": given}
    nested = given["reward_model"] if isinstance(given.get("reward_model"), dict) else {}
    truth = _text(*_field(given | nested, "ground_truth", "answer", "solution", "response", "completion"))
    if options.preset_reward_function == "numeric" and last_number(truth) is None:
        raise RecipeError(f"the ground truth {truth[:40]!r} holds no plain number. Give a reward_function.")
    if options.preset_reward_function == "regex":
        try:
            re.compile(truth)
        except re.error as error:
            raise RecipeError(f"the ground truth is not a regular expression ({error}).") from None
    return record | {"reference": truth}


def _evaluated(given: Record, options: SimpleNamespace) -> Record:
    """Where no model is to answer, the record has the answer."""
    record = _question(given, needs_reference=options.technique == "deterministic")
    names = [] if options.model else ["answer"]
    if getattr(options, "mode", "") == "pairwise" and not options.baseline_model:
        names.append("baseline")
    return record | {name: _text(*_field(given, name), may_be_empty=True) for name in names}


_FORMS: dict[str, Callable[[Record, SimpleNamespace], Record]] = {
    "sft": _sft,
    "cpt": lambda given, _: {"text": _text(*_field(given, "text"))},
    "dpo": _dpo,
    "ppo": lambda given, _: _question(given),
    "rlvr": _rlvr,
    "rlaif": lambda given, _: _question(given),
    "deterministic": _evaluated,
    "llmaj": _evaluated,
}


def _check_file(path: str, name: str) -> None:
    if not os.path.isfile(path):
        raise RecipeError(f"{name} is {'a folder' if os.path.isdir(path) else 'not there'}. Name a file of JSON lines.")
    if path.lower().endswith(_OTHER_FORMATS):
        raise RecipeError(f"{name} is not JSON. Save it with one JSON object on each line.")
    if os.path.getsize(path) > MAX_BYTES:
        raise RecipeError(f"{name} is over the limit of {MAX_BYTES >> 30} GiB. Use a part, or a program of your own.")


def records_in(path: str, options: SimpleNamespace, name: str | None = None) -> Iterator[Record]:
    """Raises RecipeError, at the end or at the tenth bad record. `name` is the file's in messages."""
    name, count, mistakes = name or path, 0, []
    _check_file(path, name)
    try:
        for number, value in _values(path):
            try:
                if not isinstance(value, dict):
                    raise value if isinstance(value, RecipeError) else RecipeError("this is not a JSON object.")
                count += 1
                yield _FORMS[options.technique](value, options) | {"line": number}
            except RecipeError as error:
                mistakes.append(f"{name}:{number}: {error}")
                if len(mistakes) == _MAX_MISTAKES:
                    break
    except (OSError, ValueError, RecursionError) as error:
        mistakes.append(f"{name} cannot be read: {error}.")
    if mistakes:
        raise RecipeError("\n".join(mistakes))
    least = options.global_batch_size if options.technique in REINFORCED else 1
    if not count:
        raise RecipeError(f"{name} is empty.")
    if count < least:
        fix = "Add some, or lower global_batch_size."
        raise RecipeError(f"{name} has {count:,} records, and an update takes {least:,}. {fix}")


def problem_of(path: str, options: dict[str, object], name: str | None = None) -> str | None:
    try:
        for _ in records_in(path, SimpleNamespace(**options), name):
            pass
    except RecipeError as error:
        return str(error)
    return None
