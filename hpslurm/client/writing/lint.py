"""Lint a file that holds an sbatch script."""

from pathlib import Path

from ...agent.core.errors import InputError
from ...lint.rules import lint_text
from ...spec.findings import Finding
from ...spec.load import FilePath
from ...spec.text import read_text


def lint(path: FilePath) -> list[Finding]:
    file = Path(path).expanduser()
    if "\0" in (text := read_text(file)) or file.suffix.lower() in (".yaml", ".yml"):
        raise InputError(f"{path} is not an sbatch script. For a job file, use 'hpslurm validate'.")
    findings = lint_text(text, str(path))
    if (start := file.read_bytes()[:4096]).startswith((b"\xef\xbb\xbf", b"\xff\xfe")) or b"\r" in start:
        problem = "sbatch refuses a script with Windows line endings or a byte-order mark."
        findings.insert(0, Finding("encoding", "error", problem, "Save it as UTF-8 with LF.", f"{path}:1"))
    return findings or [Finding("lint", "ok", "No known trap.", place=str(path))]
