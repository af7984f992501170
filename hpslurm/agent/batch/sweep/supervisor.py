"""The batch script's process in a sweep. It starts the worker, and another if that one dies."""

import logging
import os
import signal
import sys
import traceback

from ...core.debug import ignoring
from ...core.errors import HpslurmError
from ...core.processes import signal_marked
from ...core.states import Stop
from ...core.store import RunDir
from ...core.sweep.causes import MAX_LOSSES
from ...core.sweep.folder import SweepDir
from ...core.sweep.journal import Journal, WorkerName
from ..own_job import OwnJob
from .worker import FROM_SUPERVISOR, Worker

logger = logging.getLogger(__name__)

_MAX_WORKERS = 2 * MAX_LOSSES  # so that a trial which kills its worker is given up first
_HAS_LEFT = 0
# Where Slurm signals only this process, the worker must hear of it.
_RELAYED = {signal.SIGTERM: FROM_SUPERVISOR, signal.SIGUSR1: signal.SIGUSR1}


def _work(sweep: SweepDir, name: str, command: list[str]) -> int:
    try:
        worker = Worker(sweep, name, command)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        return 1 if worker.work() == Stop.SIGNAL else _HAS_LEFT
    except (HpslurmError, OSError) as error:
        logger.info("the worker failed: %s", error)
        print(f"[hpslurm] the worker failed: {error}", file=sys.stderr)
    except Exception:
        logger.exception("the worker failed")
        traceback.print_exc()
    return 1


def supervise_worker(run: RunDir, command: list[str]) -> int:
    """Exits 0 whatever became of the trials: the journals have that."""
    sweep = SweepDir(run)
    job = OwnJob(None)
    awaited = {signal.SIGCHLD, *_RELAYED}
    signal.pthread_sigmask(signal.SIG_BLOCK, {*awaited, FROM_SUPERVISOR})
    for _ in range(_MAX_WORKERS):
        name = str(WorkerName(job.own_id, job.requeues, os.urandom(3).hex()))
        if not (worker := os.fork()):
            os._exit(_work(sweep, name, command))
        while not (ended := os.waitpid(worker, os.WNOHANG))[0]:
            if relayed := _RELAYED.get(signal.Signals(signal.sigwait(awaited))):
                os.kill(worker, relayed)
        signal_marked(f"HPSLURM_WORKER={name}", signal.SIGKILL)
        if ended[1] == _HAS_LEFT:
            return 0
        logger.info("worker %s died, with the exit code %s", name, os.waitstatus_to_exitcode(ended[1]))
        with ignoring("close the worker's journal", OSError):
            Journal(sweep.workers / name).close(Stop.DIED)  # which frees its trials
    return 1
