"""What `tune` needs of a framework."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, ClassVar

import torch

from gpu_callbacks.analysis.advice.frameworks import Framework
from gpu_callbacks.model.tuning import Change
from gpu_callbacks.tuning.feed import Feed
from gpu_callbacks.tuning.loaders import has_a_batch_size, with_settings

TF32 = {"float32_matmul_precision": "high"}
BF16, FP16 = "bf16-mixed", "16-mixed"


class Job:
    """Methods may change the user's objects freely: all that `trained` and `data` hold is saved and put back."""

    source: ClassVar[str]  # as in `Report.source`
    scales_gradients: ClassVar[bool] = True  # as fp16 needs
    can_apply: ClassVar[bool] = False
    framework: Framework
    device: torch.device
    models: list[torch.nn.Module]
    trained: list[Any]
    data: list[Any]
    step: Any = None  # the user's function, which may change what it names
    loader: Any = None  # set by `prepare`, if not before
    length: int | None = None  # of the loader, asked for once
    schedules: Sequence[Any] = ()  # of the learning rate, which the running trial has made
    was_given_the_loader = False
    mixes_precision = False
    accumulation = 1
    user_file: str | None = None

    def prepare(self, at_the_end: ExitStack) -> None:
        """Called once, before the first trial."""

    def batches_in_an_epoch(self, length: int | None) -> int | None:
        return length

    def planned_batches(self, batches_in_an_epoch: int) -> float | None:
        """The batches of the whole fit, if the framework knows its length."""
        return None

    def can_change_batch_size(self) -> bool:
        return has_a_batch_size(self.loader)

    def is_compiled(self) -> bool:
        modules = [module for model in self.models for module in model.modules()]
        return any(hasattr(module, "_orig_mod") or module._compiled_call_impl for module in modules)

    def loader_with(self, change: Change) -> Any:
        return with_settings(self.loader, change)

    def train(self, change: Change, feed: Feed) -> None:
        """Train with the change's `precision` and `compile`, until the feed raises `TrialOver`."""
        raise NotImplementedError

    def apply(self, change: Change) -> None:
        """Set the change for the real fit. Only for a job that `can_apply`."""
        raise NotImplementedError


def do_nothing(*arguments: Any, **named: Any) -> None:
    pass


def set_matmul_precision(change: Change) -> None:
    if precision := change.get("float32_matmul_precision"):
        torch.set_float32_matmul_precision(precision)
