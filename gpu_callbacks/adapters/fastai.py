"""fastai. Its events give no sign of an exception and no edge of the fetch, so a fit wraps `learn._with_events`."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import FrameType
from typing import Any

from gpu_callbacks.adapters.base import STEPS, Diag, guarded
from gpu_callbacks.adapters.patch import Patch

COLUMNS = ("gpu_util", "gpu_mem")


def _fit_frame() -> FrameType | None:
    """The frame that sent this event, if `fit` did: `validate` and `get_preds` send `before_fit` too."""
    frame: FrameType | None = sys._getframe(1)
    while frame and not (
        frame.f_globals.get("__name__") == "fastai.learner"
        and frame.f_code.co_name in ("_with_events", "__enter__", "__exit__")
    ):
        frame = frame.f_back
    return frame if frame and frame.f_code.co_name == "_with_events" else None


class FastaiHooks(Diag):
    name = "gpu_diag"
    order = 55  # after the Recorder names its columns, and before the progress bar and CSVLogger print them
    _learn: Any = None
    _awaits_fit = False

    @property
    def learn(self) -> Any:
        return self._learn

    @learn.setter
    def learn(self, learn: Any) -> None:
        before = self._learn
        vars(self)["_learn"] = learn
        if learn is not None:
            vars(self)["_awaits_fit"] = True
        elif before is not None and _fit_frame() is None:
            self._detached(sys.exc_info()[1])

    def __call__(self, event: str) -> None:
        if event == "before_fit":
            self._before_fit()
        elif event == "after_fit" and _fit_frame():
            self._finish()

    @guarded(STEPS)
    def _before_fit(self) -> None:
        from gpu_callbacks.record.objects import device_of

        learn, self._awaits_fit = self._learn, False
        if not (top := _fit_frame()) or any(type(callback).__name__ == "LRFinder" for callback in learn.cbs):
            return
        monitor = self._begin("fastai", callbacks=learn.cbs, top=top)
        monitor.cleanups.append(Patch(learn, "_with_events", self._with_events).undo)
        with suppress(TypeError):
            monitor.fit.planned_steps = learn.n_epoch * len(learn.dls.train)
        if any("MixedPrecision" in base.__name__ for callback in learn.cbs for base in type(callback).__mro__):
            monitor.fit.model.reduced_precision = True
        monitor.start(device_of(learn.model), asked_before=True)
        monitor.greet(learn.model)
        if self._settings.log and (recorder := vars(learn).get("recorder")):
            # Only the header needs the names. Left in, they would shift users' `metric_names[1:-1]`.
            names, recorder.metric_names = recorder.metric_names, recorder.metric_names + list(COLUMNS)
            monitor.cleanups.append(partial(setattr, recorder, "metric_names", names))

    @guarded(STEPS)
    def _detached(self, error: BaseException | None) -> None:
        # fastai moves the model before our turn, so a broken CUDA can end the fit before it begins for us.
        if self._awaits_fit and isinstance(error, Exception):
            self._begin("fastai")
        self._finish(error)

    def _with_events(
        self, original: Callable[..., None], body: Callable[[], None], event: str, *rest: Any, **named: Any
    ) -> None:
        if event == "batch":
            self._batch_began()
            original(body, event, *rest, **named)
            self._batch_ended()
        elif event in ("train", "validate"):
            original(partial(self._run_pass, body, "train" if event == "train" else "valid"), event, *rest, **named)
        elif event == "epoch":
            self._run_epoch(partial(original, body, event, *rest, **named))
        else:
            original(body, event, *rest, **named)

    def _run_epoch(self, epoch: Callable[[], None]) -> None:
        columns = self._add_columns()
        try:
            epoch()
        except BaseException as error:
            if type(error).__name__ != "CancelFitException":
                self._finish(error)
            raise
        finally:
            if columns:
                columns.undo()

    def _run_pass(self, batches: Callable[[], None], stage: str) -> None:
        self._fastai_pass_began(stage)
        try:
            batches()
        finally:
            self._end_pass(stage)

    @guarded(STEPS)
    def _fastai_pass_began(self, stage: str) -> None:
        if monitor := self._monitor:
            learn = self._learn
            monitor.timer.fetch_began(monitor.begin_pass(stage, learn.epoch, learn.dl, learn.model))

    @guarded(STEPS)
    def _batch_began(self) -> None:
        if (monitor := self._monitor) and (current := monitor.innermost_pass):
            monitor.timer.step_began(current, self._learn.xb)

    @guarded(STEPS)
    def _batch_ended(self) -> None:
        if (monitor := self._monitor) and (current := monitor.innermost_pass):
            monitor.timer.fetch_began(current)

    @guarded("the epoch table")
    def _add_columns(self) -> Patch | None:
        if not (self._monitor and self._settings.log):
            return None
        began_s = self._monitor.recording.now()
        return Patch(self._learn, "logger", lambda logger, row: logger(self._with_cells(row, began_s) or row))

    @guarded("the epoch table")
    def _with_cells(self, row: Any, since_s: float) -> Any:
        if not (self._monitor and row is self._learn.recorder.log):
            return row
        figures = self._monitor.figures(since_s)
        util, mib = figures.get("gpu_util_pct"), figures.get("mem_used_mib", figures.get("mem_reserved_mib"))
        cells = ["" if util is None else f"{util:.0f}%", "" if mib is None else f"{mib / 1024:.1f}GiB"]
        return row + [""] * (len(self._learn.recorder.metric_names) - len(row) - len(cells)) + cells

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_learn"}
