"""Read a text file however an editor saved it."""

import json
from pathlib import Path

from ..agent.core.errors import InputError

LIMIT_BYTES = 1 << 20


def read_text(path: Path, limit: int = LIMIT_BYTES) -> str:
    """UTF-8, UTF-16 or UTF-32, with or without a byte-order mark; any line ending becomes a newline."""
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Check the path.") from None
    if len(data) > limit:
        raise InputError(f"{path}: the file is larger than the limit of {limit >> 20} MiB. Is it the right file?")
    try:
        text = data.decode(json.detect_encoding(data))  # it looks only at the first four bytes
    except UnicodeDecodeError as error:
        line, byte = error.object.count(b"\n", 0, error.start) + 1, error.object[error.start]
        problem = f"the byte 0x{byte:02x} is not valid in {error.encoding.upper()}."
        raise InputError(f"{path}:{line}: {problem} Save the file as UTF-8.") from None
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def shipped_folder(name: str) -> Path:
    """Inside the package in a wheel, and beside it in a checkout."""
    package = Path(__file__).parent.parent
    return package / name if (package / name).is_dir() else package.parent / name
