"""The agent's commands. Each loads only its own module, as every short command of the client waits for `serve`."""

import importlib
import logging
import os
import sys
from pathlib import Path

from .core.debug import ignoring
from .core.errors import HpslurmError
from .core.secrets import secret_hider
from .core.store import RunDir

logger = logging.getLogger(__name__)

_COMMANDS = {
    "serve": "head.server:serve",
    "shell": "head.execute:run_shell",
    "build": "core.storage.builder:run_build",
    "relay": "node.relay:serve_port",
}
# A job's script starts one of these. They are given the run, and keep a log of their decisions.
_JOB_COMMANDS = {
    "supervise": "batch.supervisor:supervise",
    "work": "batch.sweep.supervisor:supervise_worker",
    "run-script": "batch.batch_script:run_script",
}


class _JobLog(logging.FileHandler):
    """It hides the job's secrets, and drops a line that only repeats the last, as a fault may last for days."""

    def __init__(self, run: RunDir) -> None:
        run.debug_logs.mkdir(exist_ok=True)
        super().__init__(run.debug_logs / f"{os.environ['SLURM_JOB_ID']}.log", encoding="utf-8", errors="replace")
        self._hide_secrets, self._last = secret_hider(run.record.secrets), ""

    def filter(self, record: logging.LogRecord) -> bool:
        earlier, self._last = self._last, record.getMessage()
        return self._last != earlier

    def format(self, record: logging.LogRecord) -> str:
        return os.fsdecode(self._hide_secrets(os.fsencode(super().format(record))))


def _call(name: str, *arguments: object) -> int:
    module, _, function = name.partition(":")
    status: int = getattr(importlib.import_module(f".{module}", __package__), function)(*arguments)
    return status


def main(arguments: list[str]) -> int:
    command, *rest = arguments
    if command in _COMMANDS:
        return _call(_COMMANDS[command], *rest)
    try:
        run = RunDir(Path(os.environ["HPSLURM_RUN_DIR"]))
        logging.raiseExceptions = False  # a full disk costs lines of this log, and nothing else
        with ignoring("open the job's log", OSError):
            logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s", handlers=[_JobLog(run)])
        return _call(_JOB_COMMANDS[command], run, rest)
    except (HpslurmError, OSError) as error:
        logger.info("the job ends: %s", error)
        print(f"hpslurm: {error}", file=sys.stderr)
        return 1
