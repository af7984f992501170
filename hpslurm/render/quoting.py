"""The only ways in which a user's text enters a script."""

import re

from ..spec.words import Variable, Word

Lines = list[list[str]]  # of one command, in words that are ready for bash

_SAFE = re.compile(r"[\w@%+=:,./^-]+", re.ASCII)
_SAFE_IN_DOUBLE_QUOTES = re.compile(r"[\w@%+=:,./^ -]*", re.ASCII)


def quote(text: str) -> str:
    if _SAFE.fullmatch(text):
        return text
    if text.isprintable():
        return "'" + text.replace("'", "'\\''") + "'"
    # Escaped byte by byte, since sbatch refuses a carriage return and the locale on a node may be any.
    return "$'" + "".join(map(_escaped, text)) + "'"


def _escaped(character: str) -> str:
    if character.isprintable():
        return "\\" + character if character in "\\'" else character
    named = {"\n": r"\n", "\t": r"\t", "\r": r"\r"}
    return named.get(character) or "".join(f"\\x{byte:02x}" for byte in character.encode(errors="surrogateescape"))


def shell_word(word: Word) -> str:
    """Exactly one word for bash, whatever its variables hold."""
    if all(isinstance(part, str) for part in word):
        return quote("".join(map(str, word)))
    if all(isinstance(part, Variable) or _SAFE_IN_DOUBLE_QUOTES.fullmatch(part) for part in word):
        return '"' + "".join(f"${{{part.name}}}" if isinstance(part, Variable) else part for part in word) + '"'
    return "".join(f'"${{{part.name}}}"' if isinstance(part, Variable) else quote(part) for part in word)


def directive_word(text: str) -> str:
    """sbatch reads its own lines: it knows quotes, backslashes and comments, but no variables."""
    if re.fullmatch(r"[^\s\"'\\#]+", text):
        return text
    option = re.match(r"--[\w-]+=|", text)
    assert option
    return option[0] + '"' + re.sub(r'(["\\])', r"\\\1", text[option.end() :]) + '"'


def unused_label(label: str, text: str) -> str:
    """For the end of a here-document that holds `text`."""
    taken = re.findall(rf"{label}_*", text)
    return max(taken, key=len) + "_" if taken else label


def here_document(text: str, label: str) -> str:
    """Bash that runs the user's bash in the current shell. Its mistakes cannot spill into the script around it."""
    text = text.replace("\r\n", "\n").rstrip("\n")
    label = unused_label(label, text)
    return f"source /dev/fd/3 3<<'{label}'\n{text}\n{label}"


def wrapped(lines: Lines, indent: str) -> str:
    """A long command, with a line for each group of words."""
    return f" \\\n{indent}".join(" ".join(line) for line in lines if line)
