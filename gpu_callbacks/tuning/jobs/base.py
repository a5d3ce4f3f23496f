"""What `tune` needs of a framework."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, ClassVar

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from gpu_callbacks.analysis.advice.frameworks import Framework
from gpu_callbacks.model.tuning import Change
from gpu_callbacks.tuning.checkpointing import switches_in
from gpu_callbacks.tuning.feed import Feed
from gpu_callbacks.tuning.loaders import for_validation, has_a_batch_size, is_indexed, with_settings
from gpu_callbacks.tuning.out_of_memory import drop_half_made_state

TF32 = {"float32_matmul_precision": "high"}
BF16, FP16 = "bf16-mixed", "16-mixed"


class Job:
    """Methods may change the user's objects freely: all that `trained` and `data` hold is saved and put back."""

    source: ClassVar[str]  # as in `Report.source`
    scales_gradients: ClassVar[bool] = True  # as fp16 needs
    can_apply: ClassVar[bool] = False
    can_apply_a_rescue: ClassVar[bool] = True
    model_name: ClassVar[str] = "model"  # as the user's code would reach it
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
    can_accumulate = True
    validates_first = False
    user_file: str | None = None

    def prepare(self, at_the_end: ExitStack) -> None:
        """Called once, before the first trial."""

    def forget_a_failed_step(self, has_just_run_out: bool) -> None:
        """Called before anything is saved, to drop what a step that raised has left half done."""
        if has_just_run_out:
            for model in self.models:
                model.zero_grad(set_to_none=True)
            for optimizer in self._optimizers():
                drop_half_made_state(optimizer)

    def _optimizers(self) -> list[Any]:
        """What may be an optimiser that the real fit will use again."""
        return self.trained

    def accumulation_with(self, change: Change) -> int:
        return int(change.get("accumulation", self.accumulation))

    def checkpointing_switches(self) -> list[str]:
        """The calls that would turn gradient checkpointing on. There are none if it is on."""
        return [f"{self.model_name}{path}()" for path, _ in switches_in(self.models)]

    def accumulation_call(self, change: Change) -> str:
        samples = change["batch_size"] * change["accumulation"]
        return self.framework.accumulation.format(factor=change["accumulation"], samples=samples)

    def counted_in_batches(self) -> list[str]:
        """The user's settings that would mean something else with smaller batches."""
        return []

    @contextmanager
    def telling_of_updates(self, tell: Callable[[], None]) -> Iterator[None]:
        with register_optimizer_step_post_hook(lambda *arguments: tell()):
            yield

    def may_validate(self) -> bool:
        return True

    def valid_loader_with(self, change: Change) -> Any:
        """None, unless there is one that can be read again, and whose batch size can be set."""
        return None

    def valid_batches(self, length: int) -> int:
        return length

    def validate(self, change: Change, feed: Feed) -> None:
        """Keeps the memory that `train` left in use. The feed raises `TrialOver`."""
        raise NotImplementedError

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
        """Train with the change's `precision`, `accumulation` and `compile`, until the feed raises `TrialOver`."""
        raise NotImplementedError

    def apply(self, change: Change) -> None:
        """Set the change for the real fit."""
        raise NotImplementedError


def resized_for_validation(loader: Any, change: Change) -> Any:
    return with_settings(loader, for_validation(change)) if has_a_batch_size(loader) and is_indexed(loader) else None


def do_nothing(*arguments: Any, **named: Any) -> None:
    pass


def set_matmul_precision(change: Change) -> None:
    if precision := change.get("float32_matmul_precision"):
        torch.set_float32_matmul_precision(precision)
