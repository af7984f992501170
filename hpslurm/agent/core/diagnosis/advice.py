"""Make a cause's fix one that can be typed, and that this kind of run takes."""

from ..store import RunDir
from ..wire import Json


def fitted(cause: Json, run: RunDir, *, attempt: int | None = None, trial: int | None = None) -> Json:
    """A signature's fix is written for a plain job that ships its code, with RUN and N to be filled in."""
    fix, record = cause["fix"], run.record
    if record["launcher"] == "sbatch":  # its log has no ranks, and it resumes only as it is
        fix = f"Read the log: 'hpslurm logs RUN --attempt {attempt or 1}'." if "--rank N" in fix else fix
        fix = "Mend it, and submit the script again." if "hpslurm resume" in fix else fix
    if run.is_sweep:
        which = "" if trial is None else f" --trial {trial}"
        fix = fix.replace("hpslurm resume", "hpslurm sweep retry") if which else fix
    else:
        which = "" if cause.get("rank") is None else f" --rank {cause['rank']}"
    if record["workdir"]:
        fix = fix.replace(" --update-code", "")
    return cause | {"fix": fix.replace(" --rank N", which).replace(" RUN", f" {run.id}")}
