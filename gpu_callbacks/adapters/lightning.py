"""Lightning. No hook marks the edges of the fetch, so a fit wraps the loop's own methods around it."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any

from gpu_callbacks.adapters.base import STEPS, Diag, guarded
from gpu_callbacks.adapters.patch import Patch
from gpu_callbacks.model.errors import CPUFallbackError

LOG_AT_MOST_EVERY_S = 1.0
_LENT = ("log", "log_dict")  # methods of the model that a Trainer puts on each callback
_UNUSED_STEP_HOOKS = ("on_before_zero_grad", "on_before_backward", "on_after_backward", "on_before_optimizer_step")


def _trainer_frame(function: str) -> FrameType | None:
    frame: FrameType | None = sys._getframe(1)
    while frame and not (
        frame.f_code.co_name == function and frame.f_globals.get("__name__", "").endswith(".trainer.trainer")
    ):
        frame = frame.f_back
    return frame


def _after(hook: Callable[..., None], original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    hook(*args)
    return original(*args, **kwargs)


def _inherited(hook: Any) -> bool:
    return getattr(hook, "__qualname__", "").startswith("Callback.")


class LightningHooks(Diag):
    _chose_accelerator = False
    _logged_s = 0.0
    _handled: int | None = None

    @property
    def state_dict(self) -> Any:
        """The inherited method. A Trainer looks it up in `__init__`, the one place that knows "auto" from "cpu"."""
        if frame := _trainer_frame("__init__"):
            self._chose_accelerator = frame.f_locals.get("accelerator", "auto") != "auto"
        return getattr(super(), "state_dict")  # noqa: B009

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name not in _LENT}

    @guarded(STEPS)
    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        tuning = any(getattr(callback, "_early_exit", False) for callback in trainer.callbacks)
        if stage != "fit" or tuning:
            return
        monitor = self._begin(
            "lightning",
            callbacks=[*trainer.callbacks, *trainer.loggers],
            top=_trainer_frame("_run"),
            stage=lambda: "train" if trainer.training else "valid",
        )
        monitor.model, self._logged_s = pl_module, 0.0
        monitor.start(str(trainer.strategy.root_device), self._chose_accelerator, local_ranks=trainer.num_devices)
        # Lightning skips a hook that is not callable, and calling an empty one costs more than our own work.
        unused = [name for name in _UNUSED_STEP_HOOKS if _inherited(getattr(self, name, None))]
        vars(self).update(dict.fromkeys(unused))
        monitor.cleanups.append(lambda: [vars(self).pop(name, None) for name in (*_LENT, *unused)])
        loop = trainer.fit_loop.epoch_loop
        for owner, name, hook in (
            (loop, "run", self._epoch_began),
            (loop, "_on_before_fetch", self._fetch_began),
            (loop.val_loop, "_on_before_fetch", self._fetch_began),
            (trainer.strategy, "batch_to_device", self._begin_step),
        ):
            monitor.cleanups.append(Patch(owner, name, partial(_after, hook)).undo)
        monitor.cleanups.append(Patch(trainer.fit_loop, "run", self._run_loop).undo)
        if not str(trainer.precision).startswith(("32", "64")):
            monitor.fit.model.reduced_precision = True

    def _run_loop(self, original: Callable[[], None]) -> None:
        """A spawned rank gets no `on_exception`."""
        try:
            original()
        except BaseException as error:
            self._handled = id(error)
            self._finish(error)
            raise
        if monitor := self._monitor:
            monitor.fit.trained_s = round(monitor.recording.now(), 4)

    @guarded(STEPS)
    def _epoch_began(self, *args: Any) -> None:
        """After every epoch hook, so that layers unfrozen in one are seen, and before workers are started."""
        if (monitor := self._monitor) and self in (trainer := monitor.model.trainer).callbacks:  # a tuner takes us out
            current = monitor.begin_pass("train", trainer.current_epoch, trainer.train_dataloader, monitor.model)
            limits = (
                trainer.max_steps * trainer.accumulate_grad_batches,
                trainer.max_epochs * trainer.num_training_batches,
            )
            monitor.fit.planned_steps = min((int(steps) for steps in limits if 0 < steps < float("inf")), default=None)
            monitor.timer.fetch_began(current)

    @guarded(STEPS)
    def _fetch_began(self) -> None:
        # A training_step that takes the iterator fetches within its step.
        if (monitor := self._monitor) and not monitor.timer.in_step and (current := monitor.innermost_pass):
            monitor.timer.fetch_began(current)

    @guarded(STEPS)
    def _begin_step(self, batch: Any = None, *args: Any) -> None:
        if (monitor := self._monitor) and not monitor.timer.in_step and (current := monitor.innermost_pass):
            monitor.timer.step_began(current, batch)

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, *args: Any, **kwargs: Any) -> None:
        self._begin_step(batch)

    on_validation_batch_start = on_train_batch_start

    @guarded(STEPS)
    def on_train_batch_end(self, trainer: Any, *args: Any, **kwargs: Any) -> None:
        if (monitor := self._monitor) and (current := monitor.passes.get("train")):
            monitor.timer.step_ended(current)
            if self._settings.log and monitor.recording.now() - self._logged_s > LOG_AT_MOST_EVERY_S:
                self._log(trainer, trainer.log_every_n_steps)

    @guarded(STEPS)
    def on_validation_batch_end(self, *args: Any, **kwargs: Any) -> None:
        if (monitor := self._monitor) and (current := monitor.passes.get("valid")):
            monitor.timer.step_ended(current)

    @guarded(STEPS)
    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        if (monitor := self._monitor) and not trainer.sanity_checking:
            monitor.begin_pass("valid", trainer.current_epoch, trainer.val_dataloaders, pl_module)

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        self._end_pass("valid")

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._end_pass("train")
        if self._settings.log:
            self._log(trainer, 1)

    @guarded("logging")
    def _log(self, trainer: Any, every: int) -> None:
        """Straight to the loggers: `pl_module.log` would copy each figure to the GPU and back."""
        if (monitor := self._monitor) and every and monitor.timer.counts["train"] % every == 0:
            since_s, self._logged_s = self._logged_s, monitor.recording.now()
            for logger in trainer.loggers if trainer.is_global_zero else ():
                if metrics := {f"gpudiag/{name}": value for name, value in monitor.figures(since_s).items()}:
                    # The loggers' own step, which is not global_step with several optimisers.
                    step = getattr(trainer.fit_loop.epoch_loop, "_batches_that_stepped", trainer.global_step)
                    logger.log_metrics(metrics, step=step)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage == "fit":
            self._finish()

    @guarded(STEPS)
    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        in_children = type(trainer.strategy.launcher).__name__ == "_MultiProcessingLauncher"
        told = self._handled == id(exception) or isinstance(exception, CPUFallbackError)
        self._handled = None
        if self._monitor is None and trainer.state.fn == "fit" and not (in_children or told):
            self._begin("lightning")  # with a driver that is too old, fit() raises before setup()
        self._finish(exception)
