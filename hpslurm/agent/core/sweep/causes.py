"""Why a trial failed. A journal keeps the kind and the evidence, and the words are added here."""

from ..diagnosis.advice import fitted
from ..diagnosis.signatures import BY_KIND
from ..store import RunDir
from ..wire import Json
from .folder import BEFORE

MOST_LOSSES = 5
_OWN = {
    "timeout": ("The trial ran longer than sweep.timeout", "Raise sweep.timeout."),
    "time_limit": (
        "The trial had all of a worker's time, and neither ended nor saved a checkpoint",
        "Raise 'time', or save into $HPSLURM_CHECKPOINT_DIR and load from there.",
    ),
    "signal": ("The trial was stopped by a signal from outside", "Find out who sent it."),
    "lost": (
        f"The trial lost its worker {MOST_LOSSES} times",
        "It may be what brings its node down, as by using all memory.",
    ),
}


def retry_of(cause: Json) -> str:
    return BY_KIND.get(cause["kind"], BY_KIND["unknown"]).retry


def in_full(run: RunDir, record: Json) -> Json:
    """The cause in a journal's record of a failure."""
    cause, trial = record["cause"], record["trial"]
    known = BY_KIND.get(cause["kind"], BY_KIND["unknown"])
    summary, fix = _OWN.get(cause["kind"]) or (known.summary, known.fix)
    cause = cause | {"summary": summary, "fix": fix, "retry": known.retry}
    return fitted(cause, run, trial=None if trial == BEFORE else trial)
