"""Tiering and snapshots of WEKA, on the head node. What it takes to rebuild a file system is noted outside it."""

import contextlib
import os
import re
import time
from pathlib import Path

from ...core import hyperpod, slurm
from ...core.errors import HpslurmError, InputError
from ...core.storage import outcome, weka
from ...core.storage.mounts import WEKA, mount_of, mounts_of_kind
from ...core.store import names_in, read_json, write_json
from ...core.wire import Json
from ...main import Request

_SECONDS_TO_BEGIN = 120
_FAILURES_BORNE = 5


def _notes(request: Request) -> Path:
    for folder in (request.root.path, Path.home() / ".hpslurm"):
        if mount_of(folder).kind != WEKA:
            return folder / "locators"
    own = Path(f"/var/tmp/hpslurm-{os.getuid()}")
    own.mkdir(mode=0o700, exist_ok=True)
    if own.lstat().st_uid != os.getuid():
        raise HpslurmError(f"{own} belongs to another user, so locators cannot be kept there. Have it removed.")
    return own / "locators"


def _keep(request: Request, snapshot: Json) -> Json:
    """With its bucket and its size, as far as they are known."""
    if not snapshot["locator"]:
        return snapshot
    folder, filesystem = _notes(request), snapshot["filesystem"]
    folder.mkdir(parents=True, exist_ok=True)
    # A name may be used again, and the earlier snapshot is still in the bucket.
    file = folder / re.sub(r"[^\w.+-]", "_", f"{filesystem}+{snapshot['name']}+{snapshot['locator']}.json")[-200:]
    if file.exists():
        facts = read_json(file)
    else:
        sizes = [os.statvfs(each.target) for each in mounts_of_kind(WEKA) if weka.name_of(each) == filesystem]
        facts = {"capacity": sizes[0].f_blocks * sizes[0].f_frsize if sizes else None}
        facts |= read_json(note) if (note := folder.with_name(f"tier-{filesystem}.json")).exists() else {}
    write_json(file, kept := facts | snapshot | {"kept_in": str(file)})
    return kept


def weka_file_system(request: Request, filesystem: str | None) -> str:
    return weka.file_system(filesystem, request.root.path)


def _region(given: str | None) -> str:
    region = given or os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION") or hyperpod.region()
    if not region or not re.fullmatch(hyperpod.REGION, region):
        raise InputError("The bucket's region is not known. Give one such as --region us-west-2.")
    return region


def tier(
    request: Request, filesystem: str, bucket: str, region: str | None, group: str, policy: Json, secrets: Json
) -> Json:
    """`policy` has the seconds for WEKA's options."""
    os.environ.update(secrets)
    weka.checked(group, "group")
    place = {"bucket": bucket, "region": _region(region), "group": group}
    if policy:  # first, as it shows a wrong group, and a bucket is hard to detach
        options = [word for option, seconds in policy.items() for word in (option, f"{seconds}s")]
        weka.call("fs", "group", "update", group, *options)
    weka.call_unless_done("fs", "tier", "s3", "attach", filesystem, weka.register(bucket, place["region"]))
    (folder := _notes(request).parent).mkdir(parents=True, exist_ok=True)
    write_json(folder / f"tier-{filesystem}.json", place)
    return place | {"filesystem": filesystem}


def snapshot(request: Request, filesystem: str | None, name: str | None, upload: bool, secrets: Json) -> Json:
    """With `upload`, one that exists is taken up, so that the same command carries on."""
    os.environ.update(secrets)
    filesystem = weka_file_system(request, filesystem)
    name = weka.checked(name or time.strftime("hpslurm-%y%m%d-%H%M%S", time.gmtime()), "snapshot")
    if (found := weka.find(filesystem, name)) and not upload:
        raise InputError(f"{filesystem} has a snapshot {name} already. Choose another name, or add --upload.")
    request.send({"note": f"{name} was taken earlier, and holds the files of that time" if found else f"taking {name}"})
    found = found or weka.take(filesystem, name)
    if not upload:
        return found
    if found["state"] not in ("uploading", "uploaded"):
        try:
            weka.call("fs", "snapshot", "upload", filesystem, name, "--site", "local")
        except HpslurmError as error:
            raise HpslurmError(f"{name} is taken, but not uploaded. {error} See 'hpslurm storage tier'.") from None
    return _await_upload(request, filesystem, name)


def _await_upload(request: Request, filesystem: str, name: str) -> Json:
    began, failures, shown = time.monotonic(), 0, None
    while True:
        try:
            found, failures = weka.find(filesystem, name), 0
        except HpslurmError:
            if (failures := failures + 1) > _FAILURES_BORNE:
                raise
        else:
            waited = time.monotonic() - began
            state = found["state"] if found else "deleted"
            if not found or (
                state not in ("uploading", "uploaded") and (state != "local" or waited > _SECONDS_TO_BEGIN)
            ):
                raise HpslurmError(
                    f"The upload of {name} has not finished, and its state is {state}. See 'weka events'."
                )
            found = _keep(request, found)
            if state == "uploaded":
                if not found["locator"]:
                    raise HpslurmError(
                        f"{name} is uploaded, but WEKA gives no locator. Note it from 'weka fs snapshot'."
                    )
                return found
            if found["percent"] != shown:
                shown = found["percent"]
                request.send({"note": f"uploading {name}: {shown or 0}%"})
        request.pause(min(0.2 + (time.monotonic() - began) / 10, 10))


def list_snapshots(request: Request, filesystem: str | None, secrets: Json) -> Json:
    """`present` is None where WEKA does not answer. The notes are of use just then."""
    os.environ.update(secrets)
    present, problem = None, None
    try:
        filesystem = weka_file_system(request, filesystem)
        present = [_keep(request, each) for each in weka.snapshots(filesystem)]
    except HpslurmError as error:
        problem = str(error)
    noted = [read_json(_notes(request) / name) for name in sorted(names_in(_notes(request)))]
    return {"filesystem": filesystem, "present": present, "noted": noted, "problem": problem}


def living_jobs(request: Request) -> list[str]:
    """Everyone's. One that is queued would lose its run directory."""
    layout = "--format=%i (%j) of %u"
    return slurm.ask("squeue", "--noheader", "--all", layout).splitlines()


def restore(request: Request, filesystem: str, name: str, secrets: Json) -> str:
    """Returns the snapshot of what was there before."""
    os.environ.update(secrets)
    before = weka.take(filesystem, time.strftime("before-%y%m%d-%H%M%S-", time.gmtime()) + os.urandom(2).hex())
    os.chdir("/")  # this process must not hold the file system either
    endings = outcome.endings_of_snapshot(request.root, name)
    weka.call("fs", "restore", filesystem, name, answer="yes\n")
    for file, ending in endings.items():  # a run's own snapshot is older than the record of it
        with contextlib.suppress(OSError):
            write_json(file, ending)
    return str(before["name"])


def rebuild(request: Request, new: str, source: Json, ssd_bytes: int | None, secrets: Json) -> None:
    """A new file system from an uploaded snapshot, perhaps on another WEKA cluster."""
    os.environ.update(secrets)
    names = weka.checked(new, "file system"), weka.checked(source["group"], "group")
    sizes = f"{source['capacity']}B", f"{ssd_bytes or source['capacity']}B"
    weka.call(
        "fs", "download", *names, *sizes, weka.register(source["bucket"], _region(source["region"])), source["locator"]
    )
