"""OpenSSH's known_hosts files. paramiko's reader knows no patterns, and stops at a line with a marker."""

import base64
import contextlib
import hmac
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple


class Entry(NamedTuple):
    file: str
    marker: str  # "", "@revoked" or "@cert-authority"
    kind: str
    key: str
    comment: str


def _matches(pattern: str, name: str) -> bool:
    if pattern.startswith("|1|"):
        with contextlib.suppress(ValueError):
            salt, digest = map(base64.b64decode, pattern[3:].split("|"))
            return hmac.digest(salt, name.encode(), "sha1") == digest
        return False
    return bool(re.fullmatch(re.escape(pattern).replace(r"\*", ".*").replace(r"\?", "."), name, re.IGNORECASE))


def entries_for(name: str, files: Iterable[str]) -> Iterator[Entry]:
    for file in files:
        try:
            lines = Path(file).read_text(encoding="utf-8-sig", errors="replace").splitlines()
        except OSError:
            continue
        for words in map(str.split, lines):
            marker = words.pop(0) if words and words[0].startswith("@") else ""
            if len(words) >= 3 and not words[0].startswith("#"):
                fitting = [each for each in words[0].split(",") if _matches(each.removeprefix("!"), name)]
                if fitting and not any(each.startswith("!") for each in fitting):
                    yield Entry(file, marker, words[1], words[2], " ".join(words[3:]))


def append_line(file: Path, line: str) -> None:
    file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    is_unfinished = file.is_file() and file.read_bytes()[-1:] not in (b"", b"\n")
    with file.open("a") as opened:
        opened.write(f"\n{line}\n" if is_unfinished else f"{line}\n")
