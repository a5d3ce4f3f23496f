"""Is my GPU being used, and why not?"""

from __future__ import annotations

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from gpu_callbacks.adapters.callback import GPUDiag
from gpu_callbacks.adapters.old_pickles import register_old_modules
from gpu_callbacks.live.history import latest_results
from gpu_callbacks.model.errors import CPUFallbackError, CPUFallbackWarning, InputError
from gpu_callbacks.model.version import __version__ as __version__

if TYPE_CHECKING:
    from gpu_callbacks.live.run import Run
    from gpu_callbacks.model.report import Finding
    from gpu_callbacks.render.report import Report
    from gpu_callbacks.tuning.result import Tuning
    from gpu_callbacks.tuning.tune import tune

__all__ = [
    "CPUFallbackError",
    "CPUFallbackWarning",
    "Finding",
    "GPUDiag",
    "InputError",
    "Report",
    "Run",
    "Tuning",
    "check",
    "last",
    "load",
    "tune",
]
_IMPORTED_ON_USE = {
    "Finding": "model.report",
    "Report": "render.report",
    "Run": "live.run",
    "Tuning": "tuning.result",
    "tune": "tuning.tune",
}
register_old_modules()


def load(path: str | os.PathLike[str]) -> Run:
    """Read a run folder, a flat CSV, profiler traces or an `nvidia-smi` log. Raises `InputError` for all else."""
    from gpu_callbacks.live.run import Run
    from gpu_callbacks.readers.load import read

    return Run(read(path))


def last() -> Run | None:
    """The run of the callback that began a fit most recently in this process, if any has."""
    history = latest_results()
    return history.run() if history else None


def check() -> Report:
    """Will PyTorch use a GPU in this interpreter, and if not, why?"""
    from gpu_callbacks.live.preflight import check_interpreter

    return check_interpreter()


def __getattr__(name: str) -> Any:
    if name in ("fastai", "lightning", "transformers"):
        return import_module(f"{__name__}.{name}")
    if name in _IMPORTED_ON_USE:
        return getattr(import_module(f"{__name__}.{_IMPORTED_ON_USE[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
