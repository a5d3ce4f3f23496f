"""Plain PyTorch loops: `with GPUDiag() as diag` is a fit, and each pass over `diag.track(loader)` an epoch."""

from __future__ import annotations

import os
import warnings
import weakref
from typing import TYPE_CHECKING, Any

from gpu_callbacks.adapters.base import STEPS, guarded
from gpu_callbacks.adapters.loops.passes import Iteration, PassAdapter, Watcher, loaders_of, user_frame
from gpu_callbacks.adapters.loops.untracked import UntrackedAdapter
from gpu_callbacks.adapters.tracked import stand_in
from gpu_callbacks.adapters.uncompiled import hide_from_compiler
from gpu_callbacks.live.history import History
from gpu_callbacks.live.settings import Settings
from gpu_callbacks.model.containment import log

if TYPE_CHECKING:
    from gpu_callbacks.live.monitor import Monitor

_VALIDATION_STAGES = ("val", "eval", "test", "dev", "predict")


class LoopAdapter(PassAdapter):
    def __init__(self, callback: Any, settings: Settings, history: History) -> None:
        super().__init__(callback, settings, history)
        self._had_block = self._in_block = False
        self._told_of_late_training = False
        self.untracked = UntrackedAdapter(callback, settings, history)

    # The fit

    def enter(self) -> None:
        hide_from_compiler()
        self._had_block = self._in_block = True
        monitor = self.monitor
        if monitor is None or monitor.recording.step_count:  # otherwise `iter()` came just before the block
            self._forget_fit()
            self.untracked.listen(in_block=True)

    def exit(self, error: BaseException | None) -> None:
        self._in_block = False
        if self.untracked.is_listening:
            self.untracked.end_fit(error)
            self.untracked.stop()
        self.finish(error)
        self._forget_fit()

    def track(self, loader: Any, model: Any, stage: object) -> Any:
        hide_from_compiler()
        if self._in_block:
            self._take_over()
            self._start(model)
        return stand_in(loader, Watcher(self, Iteration(loader, model, _stage_named(stage))))

    def _take_over(self) -> None:
        if self.untracked.is_listening:
            self._pid = os.getpid()
            self.untracked.hand_over()
            if self.history.running is None and not self.untracked.cannot_begin:
                self._begin_fit()
            self.faults = self.monitor.fit.faults if self.monitor else self.faults

    @guarded(STEPS)
    def _begin_fit(self) -> None:
        """With no block to end it, a fit lasts until another begins, or the callback is dropped, or Python exits."""
        self._forget_fit()
        self._pid = os.getpid()
        monitor = self.begin(user_file=user_frame().f_code.co_filename)
        if not self._in_block:
            adapter = weakref.ref(self)
            monitor.leave_open_ended(
                is_idle=lambda: (alive := adapter()) is None or not (alive._in_block or alive._in_a_pass()),
                is_abandoned=lambda: adapter() is None,
            )

    def _in_a_pass(self) -> bool:
        return any(iteration.has_given for iteration in self._open) or self.in_loader

    @guarded(STEPS)
    def _start(self, model: Any) -> None:
        if monitor := self.monitor:
            if hasattr(model, "parameters"):
                self._model = weakref.ref(model)
            monitor.start_with(model)

    # Its passes

    @guarded(STEPS)
    def opened(self, iteration: Iteration) -> Monitor | None:
        self._take_over()
        if self.history.running is None and not self._had_block:
            self._begin_fit()
        if (monitor := self.monitor) is None:
            self._tell_of_late_training(iteration)
            return None
        self._start(iteration.model)
        together = self._open_beside_partners(iteration)
        if iteration.stage == "train" and self._began_epoch not in together:
            self._epoch, self._began_epoch = self._epoch + 1, iteration
        monitor.pass_began(iteration.stage, max(self._epoch, 0), loaders_of(together), self._model())
        return monitor

    def _tell_of_late_training(self, iteration: Iteration) -> None:
        after_block = self._had_block and not self._in_block and self.history.running is None
        if after_block and iteration.stage == "train" and not self._told_of_late_training:
            self._told_of_late_training = True
            log("the with block has ended, so this pass is not recorded. Put it in a with block too")


def _stage_named(stage: object) -> str:
    name = str(getattr(stage, "value", stage)).lower()
    if name.startswith("train"):
        return "train"
    if not name.startswith(_VALIDATION_STAGES):
        message = f'track() knows no stage {stage!r}, and counts it as validation. Use "train" or "valid"'
        frame = user_frame()
        try:
            registry = frame.f_globals.setdefault("__warningregistry__", {})
            warnings.warn_explicit(message, UserWarning, frame.f_code.co_filename, frame.f_lineno, registry=registry)
        except UserWarning:  # warnings are errors here, but this must not stop a fit
            log(message)
    return "valid"
