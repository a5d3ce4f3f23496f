"""Plain PyTorch loops: `with GPUDiag() as diag` is a fit, and each pass over `diag.track(loader)` an epoch."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from types import TracebackType
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeVar

from gpu_callbacks.adapters.base import STEPS, Diag, guarded

if TYPE_CHECKING:
    from gpu_callbacks.record.steps import Pass

T = TypeVar("T")
Self = TypeVar("Self", bound="LoopHooks")


class LoopHooks(Diag):
    _in_with = False

    def __enter__(self: Self) -> Self:
        self._begin_loop(sys._getframe(1).f_code.co_filename)
        self._in_with = True
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._in_with = False
        self._finish(error)

    def track(self, loader: Iterable[T], model: Any = None, stage: Literal["train", "valid"] = "train") -> Tracked[T]:
        """The loader's own batches, timed. `model` lets us see its device and its frozen layers."""
        if self._monitor is None and not self._in_with:  # then the fit lasts until exit
            self._begin_loop(sys._getframe(1).f_code.co_filename)
        self._start_loop(model)
        return Tracked(self, loader, "train" if str(stage).startswith("train") else "valid")

    @guarded(STEPS)
    def _begin_loop(self, user_file: str) -> None:
        self._begin("loop", user_file=user_file)

    @guarded(STEPS)
    def _start_loop(self, model: Any) -> None:
        from gpu_callbacks.record.objects import device_of

        if monitor := self._monitor:
            monitor.model = monitor.model if model is None else model
            if not monitor.started:
                monitor.start(device_of(model))

    @guarded(STEPS)
    def _loop_pass_began(self, loader: Iterable[Any], stage: str) -> Pass | None:
        if monitor := self._monitor:
            monitor.epoch += stage == "train"
            current = monitor.begin_pass(stage, max(monitor.epoch, 0), loader, monitor.model)
            monitor.timer.fetch_began(current)
            return current
        return None

    @guarded(STEPS)
    def _loop_pass_ended(self, current: Pass) -> None:
        if self._monitor:
            self._monitor.timer.pass_ended(current)

    @guarded(STEPS)
    def _loop_step_began(self, current: Pass, batch: Any) -> None:
        if self._monitor:
            self._monitor.timer.step_began(current, batch)

    @guarded(STEPS)
    def _loop_step_ended(self, current: Pass) -> None:
        if monitor := self._monitor:
            monitor.timer.fetch_began(current)
            if current.batch == 1:
                monitor.first_step_ended()


class Tracked(Generic[T]):
    def __init__(self, diag: LoopHooks, loader: Iterable[T], stage: str) -> None:
        self._diag, self._loader, self._stage = diag, loader, stage

    def __getattr__(self, name: str) -> Any:
        """So that it can stand in for the loader: `.dataset`, `.sampler` and so on."""
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._loader, name)

    def __len__(self) -> int:
        return len(self._loader)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[T]:
        diag = self._diag
        if (current := diag._loop_pass_began(self._loader, self._stage)) is None:
            yield from self._loader
            return
        try:
            for batch in self._loader:
                diag._loop_step_began(current, batch)
                # Yielded out of a list, so that we do not keep a batch that the user has dropped.
                box, batch = [batch], None  # type: ignore[assignment]
                yield box.pop()
                diag._loop_step_ended(current)
        finally:
            diag._loop_pass_ended(current)
