"""What `sandbox status` reports. It stands apart so that finding the sandbox does not load msgspec."""

from msgspec import Struct


class SandboxStatus(Struct):
    running: bool
    nodes: int
    cpus: int
    gpus: int
    instance_type: str | None
    idle_seconds: int
    root: str
    logs: str
    slurm_conf: str | None  # export it as SLURM_CONF to use Slurm's own commands
