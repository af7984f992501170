"""Read a text file however an editor saved it."""

import codecs
from pathlib import Path

from ..agent.core.errors import InputError

LIMIT_BYTES = 1 << 20
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def _encoding(data: bytes) -> str:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return encoding
    if data[1:2] == data[3:4] == b"\0":
        return "utf-16-le"
    return "utf-16-be" if data[0:1] == data[2:3] == b"\0" else "utf-8"


def read_text(path: Path, limit: int = LIMIT_BYTES) -> str:
    """UTF-8 or UTF-16, with or without a byte-order mark; any line ending becomes a newline."""
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Check the path.") from None
    if len(data) > limit:
        raise InputError(f"{path}: the file is larger than the limit of {limit >> 20} MiB. Is it the right file?")
    try:
        text = data.decode(_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{path}:{line}: the byte 0x{data[error.start]:02x} is not valid in {error.encoding.upper()}. "
            "Save the file as UTF-8."
        ) from None
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def shipped_folder(name: str) -> Path:
    """Inside the package in a wheel, and beside it in a checkout."""
    package = Path(__file__).parent.parent
    return package / name if (package / name).is_dir() else package.parent / name
