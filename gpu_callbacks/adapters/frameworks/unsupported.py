"""Other libraries that take callbacks. We record nothing for them, so we say once what to use."""

from __future__ import annotations

from typing import Any

from gpu_callbacks.adapters.base import Adapter
from gpu_callbacks.adapters.callers import module_of, user_frame
from gpu_callbacks.adapters.loops import hooks
from gpu_callbacks.model.containment import log
from gpu_callbacks.model.packages import package_of

_STAGES = ("train", "test", "predict", "validation", "fit")
# Keras and skorch fail on a callback that lacks one of theirs. Fabric's users call Lightning's, with other arguments.
UNSUPPORTED_HOOKS = (
    *("set_model", "set_params", "initialize", "on_after_setup", "on_grad_computed"),
    *(f"on_{part}_{edge}" for part in ("epoch", "batch") for edge in ("begin", "end")),
    *(f"on_{stage}_{edge}" for stage in _STAGES for edge in ("begin", "start", "end")),
    *(f"on_{stage}_batch_{edge}" for stage in _STAGES[:-1] for edge in ("begin", "start", "end")),
    *(f"on_{stage}_epoch_{edge}" for stage in _STAGES[:-1] for edge in ("start", "end")),
)
_ONLY_PYTORCH = "Put `with GPUDiag():` around the training, or start it with: gpudiag run train.py"
_ANY_BACKEND = "Start the script with: gpudiag run train.py"
_KNOWN = {
    "lightning": ("Fabric", _ONLY_PYTORCH),
    "lightning_fabric": ("Fabric", _ONLY_PYTORCH),
    "skorch": ("skorch", _ONLY_PYTORCH),
    "ignite": ("Ignite", _ONLY_PYTORCH),
    "keras": ("Keras", _ANY_BACKEND),
    "tf_keras": ("Keras", _ANY_BACKEND),
}


class UnsupportedAdapter(Adapter):
    source = "unsupported"
    _has_told = False

    def on_hook(self) -> None:
        if self._has_told or hooks.is_listening():  # then the training is recorded anyway
            return
        self._has_told = True
        package = package_of(module_of(user_frame(("gpu_callbacks.",))))
        name, advice = _KNOWN.get(package, (package, _ANY_BACKEND))
        log(f"it records nothing as a callback of {name}. {advice}")

    def on_call(self, first_argument: Any) -> bool | None:
        """Stable-Baselines3 passes its local variables, and stops training unless it gets True."""
        self.on_hook()
        return True if isinstance(first_argument, dict) else None
