"""Results go to standard output; progress, warnings and errors to standard error."""

import json
import os
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, TextIO

import typer

from ..agent.core.text import printable

if TYPE_CHECKING:
    from ..spec.findings import Finding

_COLOURS = {
    "succeeded": "green", "ok": "green", "running": "cyan", "pending": "yellow", "warning": "yellow",
    "failed": "red", "error": "red", "unknown": "magenta", "healthy": "green", "degraded": "yellow",
}  # fmt: skip


def coloured(word: str, stream: TextIO | None = None) -> str:
    colour = _COLOURS.get(word.strip())
    wanted = colour and (stream or sys.stdout).isatty() and not os.environ.get("NO_COLOR")
    return typer.style(word, fg=colour) if wanted else word


def note(text: str) -> None:
    sys.stdout.flush()
    print(text, file=sys.stderr)


def warning(finding: "Finding") -> None:
    note(f"{coloured('warning', sys.stderr)}: {finding}")


def as_json(value: object) -> None:
    import msgspec

    print(json.dumps(msgspec.to_builtins(value), indent=2))


def table_lines(header: Sequence[str], rows: Iterable[Sequence[object]]) -> list[str]:
    lines = [list(header), *(["-" if cell is None else printable(str(cell)) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    padded = (map(str.ljust, line, widths) for line in lines)
    return ["  ".join(map(coloured, line)).rstrip() for line in padded]


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Plain columns that are never cut or wrapped, so that an id can be copied and a row can be searched for."""
    print(*table_lines(header, rows), sep="\n")


def fields(rows: Iterable[tuple[str, object]], stream: TextIO | None = None) -> None:
    for label, value in rows:
        if value is not None:
            print(f"  {label:<12}" + "\n".join(map(printable, str(value).split("\n"))), file=stream)
