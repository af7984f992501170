"""Make a run directory and hand its script to sbatch, once."""

import contextlib
import re
import time

from ..core import slurm
from ..core.errors import InputError
from ..core.history import ALIVE, History, Queue, describe, has_done_its_work
from ..core.sbatch import NotQueuedError, sbatch_once
from ..core.store import FORMAT, RunDir, now, write_json, write_text
from ..core.wire import Json
from ..main import Request
from . import upload
from .lookup import Candidates
from .path_checks import MistakeError, check_paths
from .run_layout import lay_out, pin_needs


def submit(
    request: Request,
    run: str,
    record: Json,
    job: Json,
    script: str,
    code: list[Json],
    secrets: Json,
    trials: Json | None,
    look: Json | None,
) -> Json:
    """`look` has the arguments of `check_root`, where the nodes are other machines."""
    try:
        warnings, after = check_paths(record, request.root), _earlier_runs(request, record)
    except MistakeError as mistake:
        return {"mistake": mistake.args}
    record = {"format": FORMAT, "submitted_by": request.user, "submitted_at": now(), **record}
    record |= {"after": [status["run"] for status in after], "secrets": sorted(secrets)}
    request.root.create()
    if look:
        from .storage.sharing import check_root

        warnings += [("root", doubt[0], doubt[1])] if (doubt := check_root(request, **look)["doubt"]) else []

    # Built elsewhere, so that an interrupted upload is never taken for a run.
    draft, final = RunDir(request.root.uploads / run), request.root.run(run)
    draft.path.mkdir()
    try:
        lay_out(draft, request.root, record)
        upload.receive(request, draft, record, code)
        write_json(draft.job_file, job)
        write_text(draft.script, script)
        write_json(draft.record_file, record)
        pin_needs(draft, request.root, record)
        if trials:
            from ..core.sweep.folder import SweepDir

            SweepDir(draft).lay_out(trials)
        draft.path.rename(final.path)
    except BaseException:
        upload.set_aside(request, draft)
        raise

    try:
        options = _dependency(request, after)
        job_id = _start_workers(final, options, secrets, warnings) if trials else sbatch_once(final, options, secrets)
    except slurm.CommandFailedError as refusal:
        upload.set_aside(request, final)
        return {"refusal": str(refusal)}
    except NotQueuedError:
        upload.set_aside(request, final)  # without its directory, a job that Slurm accepts even later ends at once
        raise
    final.add_event("submitted", job_id)
    return {"status": queued(final, job_id), "warnings": warnings}


def _start_workers(run: RunDir, options: list[str], secrets: Json, warnings: list[tuple[str, str, str]]) -> int:
    from ..core.sweep import array
    from ..core.sweep.folder import SweepDir

    wanted = run.record["sweep"]["workers"]
    job_id, count = array.start(SweepDir(run), list(range(wanted)), options, secrets)
    if count < wanted:
        problem = f"a limit on submitted jobs allows only {count} of {wanted} workers."
        warnings.append(("sweep.parallel", problem, "They run all trials; 'hpslurm sweep scale' adds more later."))
    return job_id


def queued(run: RunDir, job_id: int) -> Json:
    """The status of a run whose job sbatch has just taken, without asking Slurm."""
    return describe(run, Queue([slurm.QueuedJob(job_id, job_id, "PENDING", "None", "", "", str(run.path), run.token)]))


def settle(request: Request, run: str, draft: str, earlier_job: int | None) -> Json | None:
    """After a connection was lost in `submit` or `resume`, whose agent may be at work still.

    The run's status if it has a new job, else None for good.
    """
    if upload.set_aside(request, RunDir(request.root.uploads / draft)):
        return None
    final = request.root.run(run)
    deadline = time.monotonic() + slurm.TIMEOUT_SECONDS + 15
    with contextlib.suppress(FileNotFoundError):
        while final.path.is_dir() and time.monotonic() < deadline:
            status = describe(final, Queue.load())
            if status["job_id"] not in (None, earlier_job):
                return status
            request.pause(0.5)
    if draft == run:
        upload.set_aside(request, final)
    return None


def rehearse(request: Request, record: Json, script: str) -> Json:
    """Ask Slurm whether it would take the script. Nothing is written."""
    try:
        warnings, options = (
            check_paths(record, request.root),
            _dependency(request, _earlier_runs(request, record)),
        )
        options += ["--array=0"] * bool(record.get("sweep"))  # a limit on submitted jobs would only mean fewer workers
        sbatch = slurm.start("sbatch", "--test-only", *options, piped=True)
        _, answer = slurm.finish(sbatch, script.encode(errors="surrogateescape"))
    except MistakeError as mistake:
        return {"mistake": mistake.args}
    except slurm.CommandFailedError as refusal:
        return {"refusal": str(refusal)}
    forecast = re.search(r"to start at (\S+).* on nodes (\S+)", answer)
    if forecast and forecast[1][:4] > str(time.gmtime().tm_year + 1):  # it is behind a job with no time limit
        forecast = None
    return {"start": forecast and forecast[1], "nodes": forecast and forecast[2], "warnings": warnings}


def _earlier_runs(request: Request, record: Json) -> list[Json]:
    if not (names := record["after"]):
        return []
    candidates = Candidates(request)
    try:
        earlier = [describe(candidates.for_reading(name), candidates.queue) for name in names]
    except InputError as error:
        raise MistakeError("after", str(error), "") from None
    for status in earlier:
        if status["state"] not in ALIVE and not has_done_its_work(status):
            problem = f"run {status['run']} is {status['state']}, so this job would never start."
            raise MistakeError("after", problem, "Submit that run again first, or take it out of 'after'.")
    if (record.get("recipe") or {}).get("takes_model"):
        first = request.root.run(earlier[0]["run"])
        if first.is_sweep:
            raise MistakeError("after", f"{first.id} is a sweep, with many models.", "Give the path of one trial's.")
        if not (first.record.get("recipe") or {}).get("makes_model", True):
            raise MistakeError("after", f"{first.id} trains no model.", "Name a run that does first.")
    return earlier


def _dependency(request: Request, earlier: list[Json]) -> list[str]:
    """Not in the script, since Slurm soon forgets a job and would then refuse the script for good."""
    conditions = []
    for status in (each for each in earlier if not has_done_its_work(each)):
        if status.get("sweep"):  # no worker's exit speaks for a sweep; the job looks for itself when it starts
            jobs = History(request.root.run(status["run"]), Queue.load()).live_jobs
            conditions += [f"afterany:{each}" for each in sorted({job.job_id for job in jobs})]
        else:
            conditions.append(f"afterok:{status['job_id']}")
    return ["--dependency=" + ",".join(conditions), "--kill-on-invalid-dep=yes"] if conditions else []
