"""The callback as a subclass of fastai's own `Callback`, for type checkers and `isinstance`."""

from __future__ import annotations

from typing import Any

from fastai.callback.core import Callback

from gpu_callbacks.adapters import callback


class GPUDiag(callback.GPUDiag, Callback):  # type: ignore[misc]
    """`learn.fit_one_cycle(4, cbs=GPUDiag())`"""

    __setattr__ = object.__setattr__

    def __getattr__(self, name: str) -> Any:
        """fastai would look a missing name up on the learner."""
        raise AttributeError(name)
