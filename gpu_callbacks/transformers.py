"""The callback as a subclass of Hugging Face's own `TrainerCallback`, for type checkers and `isinstance`."""

from __future__ import annotations

from transformers import TrainerCallback

from gpu_callbacks.adapters import callback


class GPUDiag(callback.GPUDiag, TrainerCallback):
    """`Trainer(..., callbacks=[GPUDiag()])`"""
