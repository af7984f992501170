"""What the commands on storage report. `--json` prints these."""

from msgspec import Struct

from ...spec.findings import Finding


class NodeStorage(Struct, kw_only=True):
    """`skipped` says why a node was not asked, and `error` what went wrong on one that was."""

    node: str
    file_system: str | None = None
    shared: bool | None = None
    free_bytes: int | None = None
    total_bytes: int | None = None
    write_bytes_per_second: float | None = None
    read_bytes_per_second: float | None = None
    metadata_per_second: float | None = None
    skipped: str | None = None
    error: str | None = None


class StorageReport(Struct):
    path: str
    nodes: list[NodeStorage]
    findings: list[Finding]


class Prefetched(Struct):
    path: str
    file_system: str
    is_tiered: bool
    files: int
    bytes: int


class Tiered(Struct):
    filesystem: str
    bucket: str
    region: str
    group: str


class Snapshot(Struct, kw_only=True):
    """`state` is `local`, `uploading` or `uploaded`. If WEKA does not list it: `gone`, `noted` or `unfinished`."""

    name: str
    filesystem: str
    state: str
    created_at: str | None = None
    percent: int | None = None
    locator: str | None = None
    bucket: str | None = None
    kept_in: str | None = None  # the note on the head node


class Restored(Struct):
    filesystem: str
    snapshot: str
    before: str | None  # the snapshot of what it held until then
