"""What the agent needs to know of a job, as it reads no job files."""

from typing import TYPE_CHECKING

import msgspec

from ...agent.core.wire import Json
from ...render.needs import needs_of
from ...render.plan import Plan
from ...spec import units
from .snapshot import Snapshot

if TYPE_CHECKING:
    from ...agent.core.sweep.trials import Trials


def _recipe_record(plan: Plan, trials: "Trials | None") -> Json:
    from ...recipes.parameters import FROM_EARLIER_RUN, TRAINING
    from ...spec.recipes import technique_of
    from .recipe_checks import fixed_values, on_the_cluster

    job = plan.job
    return {
        "files": on_the_cluster(plan, trials),
        "has_bash": bool(job.before or job.setup),
        "takes_model": FROM_EARLIER_RUN in job.recipe.values(),
        "fixed": fixed_values(plan) if technique_of(job) in TRAINING else {},
        "makes_model": technique_of(job) in TRAINING,
    }


def record_of(plan: Plan, code: Snapshot, trials: "Trials | None") -> Json:
    job = plan.job
    paths = {"workdir": job.workdir, "checkpoint_dir": job.checkpoint_dir, "venv": job.python and job.python.venv}
    return {
        "name": job.name,
        "request": plan.summary(),
        "launcher": plan.launcher,
        "nodes": job.nodes,
        "ranks": plan.ranks,
        "commit": code.commit,
        "source": str(code.folder),
        "after": job.after,
        "container": job.container is not None,
        "efa": bool(plan.instance and plan.instance.efa_devices),
        "resume": {
            key: units.seconds(value) if key in ("hang_timeout", "warn_after", "grace") else value
            for key, value in msgspec.structs.asdict(job.resume).items()
            if value is not None
        },
        "sweep": plan.workers and plan.workers.settings,
        "notify": msgspec.to_builtins(job.notify),
        "needs": needs_of(plan),
        "recipe": _recipe_record(plan, trials) if job.recipe else None,
        "storage": {
            "prefetch": [plan.path(path) for path in job.storage.prefetch],
            "sync_to": job.storage.sync_to and plan.path(job.storage.sync_to),
            "sync_every": units.seconds(job.storage.sync_every),
            "snapshot": job.storage.snapshot,
        }
        if job.storage
        else {},
        **{key: plan.path(path) if path else None for key, path in paths.items()},
    }
