"""A pickle names the module of each class. Those of release 0.1 name modules that have since moved."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

_MOVED_TO = {
    "callback": dict.fromkeys(("GPUDiag", "_blank"), "adapters.callback"),
    "adapters.loop": {"Tracked": "adapters.old_pickles"},
    "run": {"Run": "live.run"},
    "settings": {"Settings": "live.settings"},
    "errors": dict.fromkeys(("CPUFallbackError", "CPUFallbackWarning", "InputError"), "model.errors"),
    "report": {
        "Report": "render.report",
        **dict.fromkeys(("Finding", "GpuUse", "Location", "NotChecked", "Stretch"), "model.report"),
    },
}


class Tracked:
    """What `track` returned in release 0.1, which pickled it whole. It loads as a loader that is no longer timed."""

    _loader: Any

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # `pickle` asks before it has set `_loader`
            raise AttributeError(name)
        return getattr(self._loader, name)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        yield from self._loader


def register_old_modules() -> None:
    """`pickle` imports this package and then looks in `sys.modules`, so the old modules need no files."""
    for old_name, moved_to in _MOVED_TO.items():
        module = ModuleType(f"gpu_callbacks.{old_name}")
        vars(module)["__getattr__"] = partial(_find, moved_to)
        sys.modules[module.__name__] = module


def _find(moved_to: dict[str, str], name: str) -> Any:
    if name not in moved_to:
        raise AttributeError(name)
    return getattr(import_module(f"gpu_callbacks.{moved_to[name]}"), name)
