"""The callback as a subclass of Lightning's own `Callback`, for LightningCLI and type checkers."""

from __future__ import annotations

import sys
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

from gpu_callbacks.adapters import callback
from gpu_callbacks.adapters.frameworks.lightning import LIGHTNINGS

if TYPE_CHECKING:
    from lightning.pytorch import Callback as _Callback
else:
    _packages = [name for name in LIGHTNINGS if name in sys.modules]
    _packages = _packages or ["lightning.pytorch" if find_spec("lightning") else "pytorch_lightning"]
    _Callback = type("Callback", tuple(import_module(name).Callback for name in _packages), {})


class GPUDiag(callback.GPUDiag, _Callback):
    """`Trainer(callbacks=[GPUDiag()])`"""
