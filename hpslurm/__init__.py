"""Train models on Slurm and SageMaker HyperPod.

Names are loaded on first use, so that importing hpslurm costs a command nothing.
"""

import importlib
import re
import sys
from pathlib import Path
from types import ModuleType

__version__ = "0.1.0"

# Each public name, with its module. Type checkers need them as imports, so the stub is the one place that lists them.
_STUB = Path(__file__).with_suffix(".pyi").read_text(encoding="utf-8")
_MODULES = {name: module for module, name in re.findall(r"^from (\S+) import (\w+)", _STUB, re.MULTILINE)}
__all__ = sorted(_MODULES)


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULES[name], __name__), name)


class _Package(ModuleType):
    def __setattr__(self, name: str, value: object) -> None:
        """Importing the subpackages lint and render must not replace the public functions of those names."""
        if name not in __all__ or not isinstance(value, ModuleType):
            super().__setattr__(name, value)


sys.modules[__name__].__class__ = _Package
