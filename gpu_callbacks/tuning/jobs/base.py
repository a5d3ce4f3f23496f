"""What `tune` needs of a framework."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, ClassVar

import torch

from gpu_callbacks.analysis.advice.frameworks import Framework
from gpu_callbacks.model.tuning import Change
from gpu_callbacks.record.data.reachable import Walk, is_a
from gpu_callbacks.tuning.feed import Feed
from gpu_callbacks.tuning.loaders import has_a_batch_size, with_settings

TF32 = {"float32_matmul_precision": "high"}
BF16, FP16 = "bf16-mixed", "16-mixed"
_TRAINED = (torch.nn.Module, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler, torch.amp.GradScaler)


class Job:
    """Its methods may change the user's objects freely, since a snapshot of `trained` and `data` puts them back."""

    source: ClassVar[str]  # as in `Report.source`
    scales_gradients: ClassVar[bool] = True  # as fp16 needs
    can_apply: ClassVar[bool] = False
    framework: Framework
    device: torch.device
    models: list[torch.nn.Module]
    trained: list[Any]
    data: list[Any]
    step: Any = None  # the user's function, which may draw from generators of its own
    loader: Any = None  # at the latest after `prepare`
    was_given_the_loader = False
    mixes_precision = False
    accumulation = 1
    user_file: str | None = None

    def prepare(self) -> None:
        """Once, before the first trial."""

    def tear_down(self) -> None:
        """Once, after the last trial."""

    def batches_in_an_epoch(self, length: int | None) -> int | None:
        return length

    def planned_batches(self, batches_in_an_epoch: int) -> float | None:
        """Of the whole fit, if the framework has been told."""
        return None

    def can_change_batch_size(self) -> bool:
        return has_a_batch_size(self.loader)

    def is_compiled(self) -> bool:
        modules = [module for model in self.models for module in model.modules()]
        return any(hasattr(module, "_orig_mod") or module._compiled_call_impl for module in modules)

    def loader_with(self, change: Change) -> Any:
        return with_settings(self.loader, change)

    def train(self, change: Change, feed: Feed) -> None:
        """With the change's `precision` and `compile`, until the feed raises."""
        raise NotImplementedError

    def apply(self, change: Change) -> None:
        """For good, where `can_apply`."""
        raise NotImplementedError


def trained_objects_in(walk: Walk) -> list[Any]:
    """What the user's code names is put back too, so that an optimiser in a global or a closure is not missed."""
    return [value for value, _, _ in walk if is_a(value, _TRAINED)]


def pause_finite_schedules(schedules: Iterable[Any]) -> None:
    """A trial may take more steps than the whole fit, and this schedule raises after its last."""
    for schedule in schedules:
        if isinstance(schedule, torch.optim.lr_scheduler.OneCycleLR):
            vars(schedule)["step"] = lambda *arguments: None


def set_matmul_precision(change: Change) -> None:
    if precision := change.get("float32_matmul_precision"):
        torch.set_float32_matmul_precision(precision)
