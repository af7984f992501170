"""Start an ended run again, perhaps with a changed job or new code. What is replaced is kept in earlier/."""

import os
from pathlib import Path

from ..core import files, slurm
from ..core.errors import HpslurmError, InputError
from ..core.history import History, Queue
from ..core.sbatch import sbatch_once
from ..core.store import RunDir, names_in, read_json, write_json, write_text
from ..core.wire import Json
from ..main import Request
from . import sweep_control as steering
from . import upload
from .lookup import Candidates
from .path_checks import MistakeError, check_paths
from .pull import written_beside_the_code
from .run_layout import lay_out, pin_needs
from .submit import queued

_FOR_LIFE = ("format", "name", "submitted_by", "submitted_at", "after")


def _ended(request: Request, run: str) -> RunDir:
    candidates = Candidates(request)
    found = candidates.exactly(run, prefer_alive=False)
    if found.is_deleted:
        raise HpslurmError(
            f"Run {found.id} was deleted. Submit its job again with --set checkpoint_dir={found.checkpoint_dir}"
        )
    if History(found, candidates.queue).live_jobs:
        raise HpslurmError(f"Run {found.id} is still alive. To change it, first: hpslurm cancel {found.id}")
    return found


def stored_job(request: Request, run: str, may_live: bool = False, changes: bool = False) -> Json:
    found = request.root.run(run) if may_live else _ended(request, run)
    if changes and found.record["launcher"] == "sbatch":
        raise InputError(
            f"Run {found.id} is a script of your own, and resumes only as it is. Edit it, and submit it again."
        )
    return read_json(found.job_file)


def resume(
    request: Request,
    run: str,
    draft: str,
    secrets: Json,
    change: Json | None,
    code: list[Json],
    ships: bool,
    retries: bool,
) -> Json:
    """`change` has the new `record`, `job` and `script`. Without it, the stored script is submitted as it is."""
    found = _ended(request, run)
    if found.is_sweep:
        steering.check_work_is_left(History(found, Queue([])), retries)
    record = found.record | (change["record"] if change else {}) | {key: found.record[key] for key in _FOR_LIFE}
    record |= {"secrets": sorted(secrets)} | ({} if ships else {key: found.record[key] for key in ("commit", "source")})
    new = RunDir(request.root.uploads / draft)
    try:
        warnings = check_paths(record, request.root, found)
        if change:
            slurm.finish(
                slurm.start("sbatch", "--test-only", piped=True), change["script"].encode(errors="surrogateescape")
            )
        new.path.mkdir()
        try:
            lay_out(new, request.root, record)
            upload.receive(request, new, record, code)
            _ended(request, run)  # the upload may have been long
            found.earlier.mkdir(exist_ok=True)
            spare = RunDir(new.path.rename(found.earlier / str(len(names_in(found.earlier)) + 1)))
        except BaseException:
            upload.set_aside(request, new)
            raise
        _take_over(found, spare, record, change, ships)
        pin_needs(found, request.root, record)
        attempts = len(found.attempts())
        if found.is_sweep:
            is_resized = record["sweep"]["parallel"] != found.record["sweep"]["parallel"]
            is_resized |= bool(change and change["names_parallel"])  # 'sweep scale' may have changed it since
            parallel = record["sweep"]["parallel"] if is_resized else None
            job_id = steering.begin_round(History(found, Queue([])), retries, parallel, secrets)
        else:
            job_id = sbatch_once(found, [], secrets)
        if job_id is None:
            raise HpslurmError(f"Run {found.id} was started again by someone else meanwhile.")
    except MistakeError as mistake:
        return {"mistake": mistake.args}
    except slurm.CommandFailedError as refusal:
        return {"refusal": str(refusal)}
    found.add_event("submitted", job_id, after_attempt=attempts, by=request.user)
    return {"status": queued(RunDir(found.path), job_id), "warnings": warnings}


def _swap(one: Path, other: Path) -> None:
    between = other.with_name(f".{other.name}")
    one.rename(between)
    other.rename(one)
    between.rename(other)


def _take_over(run: RunDir, spare: RunDir, record: Json, change: Json | None, ships: bool) -> None:
    """`spare` has the new files, and is left with the old."""
    written = [entry["name"].removeprefix("code/") for entry in written_beside_the_code(run) if ships]
    kept = []
    if change:
        write_json(spare.job_file, change["job"])
        write_text(spare.script, change["script"])
        write_json(spare.record_file, record)
        kept += [run.job_file, run.script, run.record_file, run.support]
    if ships:
        kept += [run.code, run.shipped_list]
    for path in kept:
        if path.is_dir():
            _swap(path, spare.path / path.name)
        else:  # never absent, as a reader may come at any time
            old = path.read_bytes()
            (spare.path / path.name).replace(path)
            (spare.path / path.name).write_bytes(old)
    # Many programs keep their checkpoints in their working directory.
    for name in written:
        if os.path.lexists(spare.code / name) and not os.path.lexists(run.code / name):
            (run.code / name).parent.mkdir(parents=True, exist_ok=True)
            (spare.code / name).rename(run.code / name)
    for path in set(spare.path.iterdir()) - {spare.path / each.name for each in kept}:
        files.remove(path)
