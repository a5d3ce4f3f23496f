"""A pickle names the module of each class. Those of release 0.1 name modules that have since moved."""

from __future__ import annotations

import sys
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

_MOVED_TO = {
    "callback": dict.fromkeys(("GPUDiag", "_blank"), "adapters.callback"),
    "settings": {"Settings": "live.settings"},
    "errors": dict.fromkeys(("CPUFallbackError", "CPUFallbackWarning", "InputError"), "model.errors"),
    "report": {
        "Report": "render.report",
        **dict.fromkeys(("Finding", "GpuUse", "Location", "NotChecked", "Stretch"), "model.report"),
    },
}


def register_old_modules() -> None:
    """`pickle` imports this package and then looks in `sys.modules`, so they need no files."""
    for old_name, moved_to in _MOVED_TO.items():
        module = ModuleType(f"gpu_callbacks.{old_name}")
        vars(module)["__getattr__"] = partial(_find, moved_to)
        sys.modules[module.__name__] = module


def _find(moved_to: dict[str, str], name: str) -> Any:
    if name not in moved_to:
        raise AttributeError(name)
    return getattr(import_module(f"gpu_callbacks.{moved_to[name]}"), name)
