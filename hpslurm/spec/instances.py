"""HyperPod's instance types, from instances.csv."""

from functools import cache
from pathlib import Path
from typing import NamedTuple

# Their sizes have no accelerator, and an EFA only where the table says so.
_CPU_FAMILIES = (
    "c5", "c5n", "c6a", "c6g", "c6i", "c7g", "c8a", "c8g", "i3en", "m5", "m6a", "m6g", "m6i", "m7g", "m7i", "m8a",
    "m8g", "r5d", "r6i", "r7i", "t3",
)  # fmt: skip
_WITHOUT_HYPERTHREADS = ("c6g", "c7g", "c8a", "c8g", "g7", "m6g", "m7g", "m8a", "m8g", "p6e-gb200")
_NETWORK_CARDS = {"ml.p6-b300.48xlarge": 17, "ml.p6e-gb200.36xlarge": 17}  # where they outnumber the EFAs


class InstanceType(NamedTuple):
    name: str
    accelerator: str = ""
    gpus: int = 0
    neuron_cores: int = 0
    vcpus: int = 0  # 0: not known
    memory_gib: int = 0
    efa_devices: int = 0


def full_name(name: str) -> str:
    return "ml." + name.lower().removeprefix("ml.")


@cache
def table() -> dict[str, InstanceType]:
    _, *rows = (line.split(",") for line in Path(__file__).with_suffix(".csv").read_text("ascii").splitlines())
    return {name: InstanceType(name, accelerator, *map(int, numbers)) for name, accelerator, *numbers in rows}


def find(name: str) -> InstanceType | None:
    name = full_name(name)
    is_cpu_type = name.count(".") == 2 and name.split(".")[1] in _CPU_FAMILIES
    return table().get(name) or (InstanceType(name) if is_cpu_type else None)


def max_threads_per_core(name: str) -> int:
    return 1 if full_name(name).split(".")[1] in _WITHOUT_HYPERTHREADS else 2


def efa_devices(name: str) -> int:
    known = find(name)
    return known.efa_devices if known else 0


def network_cards(name: str) -> int:
    """Each takes a network interface, and an address of the subnet."""
    return _NETWORK_CARDS.get(name) or max(1, efa_devices(name))
