"""A cluster's storage: check it, warm it, and tier, snapshot and restore WEKA."""

import os
import re
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec

from ...agent.core.errors import HpslurmError, InputError
from ...agent.core.storage.weka import LOGIN
from ...agent.core.wire import Json
from ...spec import units
from ...spec.findings import BadValueError, Finding
from ...spec.job import BUCKET
from ..values import as_list
from . import check, locators
from .values import Prefetched, Restored, Snapshot, StorageReport, Tiered

if TYPE_CHECKING:
    from ..cluster import Cluster

Confirm = Callable[[str], None] | None  # gets the question before a change, and raises to refuse it

_MOST_JOBS_NAMED = 10


def weka_login() -> dict[str, str]:
    return {name: os.environ[name] for name in LOGIN if os.environ.get(name)}


def option(name: str, read: Callable[[str], float], text: str) -> int:
    try:
        return round(read(text))
    except BadValueError as bad:
        raise InputError(f"{name}: {bad.problem} {bad.fix}") from None


def _bucket(text: str) -> str:
    name = text.removeprefix("s3://").rstrip("/")
    if not re.fullmatch(BUCKET, name, re.ASCII):
        raise InputError(f"{text!r} is not a bucket's name. WEKA takes a whole bucket, with no folder.")
    return name


class Snapshots(NamedTuple):
    found: list[Snapshot]
    warnings: list[Finding]


class ClusterStorage:
    """Get it as `Cluster.storage`. Without `filesystem`, the WEKA file system is the one that the head node mounts."""

    def __init__(self, cluster: "Cluster") -> None:
        self._cluster, self._link = cluster, cluster.link

    def _ask(self, operation: str, **arguments: object) -> Any:
        return self._link.ask_aloud(operation, secrets=weka_login(), **arguments)

    def check(self, path: str | None = None, *, partition: str | None = None, size_mib: int = 256) -> StorageReport:
        """Of the root of runs, or of `path`, from the head node and every compute node that is free."""
        return check.check(self._cluster, path, partition, size_mib)

    def prefetch(self, paths: Sequence[str]) -> list[Prefetched]:
        return msgspec.convert(self._ask("prefetch", paths=as_list(paths)), list[Prefetched])

    def tier(
        self,
        bucket: str,
        *,
        filesystem: str | None = None,
        group: str = "default",
        keep_on_ssd: str | None = None,
        demote_after: str | None = None,
        confirm: Confirm = None,
    ) -> Tiered:
        """The times are such as 2h, and apply to all file systems of the `group`."""
        bucket = _bucket(bucket)
        given = {
            "--target-ssd-retention": ("--keep-on-ssd", keep_on_ssd),
            "--start-demote": ("--demote-after", demote_after),
        }
        policy = {wekas: option(ours, units.seconds, text) for wekas, (ours, text) in given.items() if text}
        filesystem = self._link.ask("weka_file_system", filesystem=filesystem)
        if confirm:
            confirm(f"Tier {filesystem} to the bucket {bucket}? It is billed, and must then outlive the file system.")
        request = {"bucket": bucket, "region": self._cluster.region, "group": group, "policy": policy}
        return msgspec.convert(self._ask("tier", filesystem=filesystem, **request), Tiered)

    def snapshot(self, name: str | None = None, *, filesystem: str | None = None, upload: bool = False) -> Snapshot:
        """With `upload`, returns when it is in S3."""
        taken = self._ask("snapshot", filesystem=filesystem, name=name, upload=upload)
        locators.keep(self._cluster.name, [taken])
        return msgspec.convert(taken, Snapshot)

    def snapshots(self, *, filesystem: str | None = None) -> Snapshots:
        """Those that WEKA has, and after them the uploaded ones that only a note still knows, as `gone`."""
        answer = self._ask("list_snapshots", filesystem=filesystem)
        present = answer["present"] or []
        locators.keep(self._cluster.name, answer["noted"] + present)
        listed = {each["locator"] for each in present}
        state = "gone" if answer["present"] is not None else "noted"
        others = [
            each | {"state": state if each["state"] == "uploaded" else "unfinished"}
            for each in locators.known(self._cluster.name)
            if each["locator"] not in listed and answer["filesystem"] in (None, each["filesystem"])
        ]
        if answer["problem"] and not others:
            raise HpslurmError(answer["problem"])
        doubt = Finding("weka", "warning", answer["problem"] or "", "These are the ones that were noted earlier.")
        return Snapshots(msgspec.convert(present + others, list[Snapshot]), [doubt] * bool(answer["problem"]))

    def restore(
        self, name: str, *, filesystem: str | None = None, force: bool = False, confirm: Confirm = None
    ) -> Restored:
        """Put the whole file system back. What it held is kept in a snapshot. `force` ignores jobs."""
        filesystem = self._link.ask("weka_file_system", filesystem=filesystem)
        answer = self._ask("list_snapshots", filesystem=filesystem)
        if answer["problem"]:
            raise HpslurmError(answer["problem"])
        if name not in [each["name"] for each in answer["present"]]:
            raise InputError(
                f"{filesystem} has no snapshot {name}. See 'hpslurm storage snapshots'. One in S3 needs --as."
            )
        self._spare_jobs(force)
        if confirm:
            confirm(f"Put all of {filesystem}, for every user, back to the snapshot {name}?")
            self._spare_jobs(force)
        return Restored(filesystem, name, self._ask("restore", filesystem=filesystem, name=name))

    def _spare_jobs(self, force: bool) -> None:
        if not force and (jobs := self._link.ask("living_jobs")):
            lines = [f"  job {each}" for each in jobs[:_MOST_JOBS_NAMED]]
            count = units.counted(len(jobs), "running or queued job")
            first = f"Nothing was restored: that would change files under {count}."
            raise HpslurmError("\n".join([first, *lines, "Wait for them or cancel them, or add --force."]))

    def rebuild(
        self,
        snapshot: str,
        new: str,
        *,
        bucket: str | None = None,
        group: str | None = None,
        capacity: str | None = None,
        ssd_capacity: str | None = None,
        confirm: Confirm = None,
    ) -> Restored:
        """Make the file system `new` from an uploaded `snapshot`, by name or locator, also on another WEKA cluster."""
        locators.keep(self._cluster.name, self._ask("list_snapshots", filesystem=None)["noted"])
        source: Json = {"group": "default", "region": self._cluster.region}
        source |= locators.find(self._cluster.name, snapshot)
        total, on_ssd = (
            option(name, units.mebibytes, text) << 20 if text else None
            for name, text in (("--capacity", capacity), ("--ssd-capacity", ssd_capacity))
        )
        given: Json = {"bucket": bucket and _bucket(bucket), "group": group, "capacity": total}
        source |= {key: value for key, value in given.items() if value}
        if missing := [f"--{key}" for key in ("bucket", "capacity") if not source.get(key)]:
            raise InputError(f"Too little is noted of {snapshot}. Give {' and '.join(missing)}.")
        if confirm:
            size = units.size_in_words(on_ssd or source["capacity"])
            confirm(f"Make the file system {new} from {snapshot} in {source['bucket']}, with {size} of SSD?")
        self._ask("rebuild", new=new, source=source, ssd_bytes=on_ssd)
        return Restored(new, snapshot, None)
