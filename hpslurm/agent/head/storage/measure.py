"""Measure a folder from one node. This text is passed to python -c, so it imports nothing of hpslurm's."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

_BLOCK = 4 << 20
_MAX_SECONDS = 10
_FILES = 500


def _data_rates(file: Path, size: int) -> tuple[float, float]:
    """Bytes a second, written through to the servers and read from them."""
    block, written, read = os.urandom(min(_BLOCK, size)), 0, 0  # random, as FSx compresses
    with file.open("w+b", buffering=0) as stream:
        began = time.perf_counter()
        while written < size and time.perf_counter() - began < _MAX_SECONDS:
            written += stream.write(block)
        os.fsync(stream.fileno())
        writing = time.perf_counter() - began
        os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        stream.seek(0)
        began = time.perf_counter()
        while time.perf_counter() - began < _MAX_SECONDS and (chunk := stream.read(_BLOCK)):
            read += len(chunk)
        reading = time.perf_counter() - began
    file.unlink()
    return written / writing, read / reading


def _metadata_rate(folder: Path) -> float:
    """Creations, look-ups and deletions a second."""
    folder.mkdir()
    began, count = time.perf_counter(), 0
    while count < _FILES and time.perf_counter() - began < _MAX_SECONDS / 2:
        os.close(os.open(folder / str(count), os.O_CREAT | os.O_WRONLY, 0o600))
        count += 1
    for action in (os.stat, os.unlink):
        for number in range(count):
            action(folder / str(number))
    return 3 * count / (time.perf_counter() - began)


def measure(scratch: Path, name: str, size: int) -> dict[str, object]:
    near = next(each for each in scratch.parents if each.exists())
    kinds = subprocess.run(["findmnt", "--noheadings", "--output=FSTYPE", f"--target={near}"], capture_output=True)
    info = os.statvfs(near)
    free = info.f_bavail * info.f_frsize
    found: dict[str, object] = {
        "file_system": kinds.stdout.decode().split()[-1] if kinds.stdout else "unknown",
        "free_bytes": free,
        "total_bytes": info.f_blocks * info.f_frsize,
        "shared": (scratch / "head").exists(),
    }
    if found["shared"]:
        try:
            (scratch / f"from-{name}").write_text(name)
            writing, reading = _data_rates(scratch / f"data-{name}", max(1, min(size, free // 100)))
            found |= {"write_bytes_per_second": writing, "read_bytes_per_second": reading}
            found["metadata_per_second"] = _metadata_rate(scratch / f"files-{name}")
        except OSError as error:
            found["error"] = f"it cannot write there: {error.strerror}"
    return found


if __name__ == "__main__":
    print("measured", json.dumps(measure(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]))))
