"""One fit's life: check, record, report."""

from __future__ import annotations

import atexit
import os
import threading
from collections.abc import Callable, Iterable
from math import isnan
from types import FrameType
from typing import Any

import numpy as np

from gpu_callbacks.live import console, preflight
from gpu_callbacks.live.alerts import Alerts
from gpu_callbacks.live.autosave import Autosave
from gpu_callbacks.live.history import History
from gpu_callbacks.live.settings import Settings
from gpu_callbacks.model.containment import contained
from gpu_callbacks.model.errors import CPUFallbackError
from gpu_callbacks.model.facts import Fit
from gpu_callbacks.model.tables import NVML_LAG_S
from gpu_callbacks.record.background import Ticker
from gpu_callbacks.record.instruments import Instruments
from gpu_callbacks.record.machine import describe_machine, probe_cuda
from gpu_callbacks.record.objects import describe_model
from gpu_callbacks.record.ranks import Exchange
from gpu_callbacks.record.recording import Recording
from gpu_callbacks.record.steps import Pass
from gpu_callbacks.render.report import report_on
from gpu_callbacks.render.text import opening_text

EXPORT_HINT = 'To keep this run: import gpu_callbacks; gpu_callbacks.last().to_csv("run.csv"), or .to_html("run.html")'


class Monitor:
    def __init__(
        self,
        settings: Settings,
        history: History,
        faults: dict[str, str],
        source: str,
        callbacks: Iterable[Any] = (),
        top: FrameType | None = None,
        user_file: str | None = None,
        stage: Callable[[], str] | None = None,
    ) -> None:
        self._settings, self._history, self._pid = settings, history, os.getpid()
        ignore = [*settings.ignore, *(["cpu"] if settings.on_cpu == "ignore" else [])]
        self.fit = Fit(len(history.recordings), source=source, callback=history.name, ignore=ignore, faults=faults)
        with contained(faults, "describing the machine"):
            self.fit.machine = describe_machine()
        self.recording = Recording(self.fit)
        self._instruments = Instruments(self.recording, settings.interval, callbacks, top, user_file, stage)
        self.timer = self._instruments.timer
        self.started = self._greeted = False
        self._finishing = threading.Lock()
        self._exchange: Exchange | None = None
        self._autosave: Autosave | None = None
        self._tickers: list[Ticker] = []
        self.model: Any = None  # these two are the adapter's to keep, and go with the fit
        self.epoch = -1
        self.passes: dict[str, Pass] = {}
        self.cleanups: list[Callable[[], object]] = []
        history.add(self.recording)
        history.running = self._instruments.facts
        atexit.register(self.finish)

    @property
    def innermost_pass(self) -> Pass | None:
        """Validation may run in the middle of a training pass."""
        return self.passes.get("valid") or self.passes.get("train")

    def start(
        self, device: str | None, chose_cpu: bool = False, asked_before: bool = False, local_ranks: int | None = None
    ) -> None:
        """Before the first batch is loaded. `device` is None where there is no model to tell it."""
        self.started, faults = True, self.fit.faults
        with contained(faults, "joining the other ranks"):
            self._exchange = Exchange.join(self.fit, local_ranks)
        if message := self._check(device, chose_cpu, asked_before):
            if self._settings.on_cpu == "raise":
                error = CPUFallbackError(message)
                self.finish(error)
                raise error
            preflight.warn(message)
        self._settle_device(device, last_chance=False)
        self._instruments.start()
        ticks = {"watching for the end of the fit": self._watch}
        if self.fit.rank == 0 and self._settings.verbose:
            ticks["early diagnosis"] = Alerts(self._instruments).tick
        self._begin_saving(self._instruments.facts)
        self._tickers = [Ticker(part, faults, tick) for part, tick in ticks.items()]

    def _begin_saving(self, facts: Callable[[], Fit]) -> None:
        if self.fit.rank == 0 and self._settings.out and not self._autosave:
            self._autosave = Autosave(self._settings.out, self.recording, facts)

    def _check(self, device: str | None, chose_cpu: bool = False, asked_before: bool = False) -> str | None:
        with contained(self.fit.faults, "the check for a CPU fallback"):
            self.fit.device = device
            self.fit.cuda = probe_cuda(self.fit.machine, device, asked_before)
            self.fit.cuda.chose_cpu, self.fit.cuda.model_seen = chose_cpu, device is not None
            return preflight.fallback_message(self.fit)
        return None

    def _settle_device(self, device: str | None, last_chance: bool) -> None:
        with contained(self.fit.faults, "reading the GPU"):
            if self.fit.cuda and self.fit.cuda.error and device != "cpu":
                device = "cpu" if device is None else None
            elif device is None:
                device = self._instruments.device_in_use() or ("cpu" if last_chance else None)
            if device:
                self._instruments.use_device(device)

    def begin_pass(self, stage: str, epoch: int, source: Any, model: Any) -> Pass:
        current = self.passes[stage] = self._instruments.begin_pass(stage, epoch, source, model)
        if stage == "train" and self.fit.device:
            self.greet(model)
        return current

    def first_step_ended(self) -> None:
        """With no model to look at, only the first step shows which device is in use."""
        if self.fit.device is None:
            self._settle_device(None, last_chance=True)
            self.greet(self.model)

    def greet(self, model: Any) -> None:
        """Once, when it is settled which layers train."""
        if not self._greeted and self._settings.verbose and self.fit.rank == 0:
            self._greeted = True
            with contained(self.fit.faults, "printing"):
                below_bar = "\n" * (self.fit.source == "lightning")  # whose progress bar is up by now
                console.say(below_bar + opening_text(self.fit, describe_model(model, self.fit.model)))

    def figures(self, since_s: float) -> dict[str, float]:
        """What has been measured lately, for the framework's own table or logger."""
        samples, found = self.recording.own_samples(min(since_s + NVML_LAG_S, self.recording.now() - 0.25)), {}
        for name, summarise in (("gpu_util_pct", np.mean), ("mem_used_mib", np.max), ("cpu_pct", np.mean)):
            if len(known := samples[name][~np.isnan(samples[name])]):
                found[name] = float(summarise(known))
        allocator = zip(("mem_allocated_mib", "mem_reserved_mib"), self.timer.memory, strict=False)
        return found | {name: mib for name, mib in allocator if not isnan(mib)}

    def _watch(self) -> float:
        if self._instruments.stacks.fit_has_ended():  # fastai gives no sign when some of its callbacks raise
            self.finish()
        return 1.0

    def finish(self, error: BaseException | None = None) -> None:
        if os.getpid() != self._pid or not self._finishing.acquire(blocking=False):
            return
        atexit.unregister(self.finish)
        faults, fit = self.fit.faults, self.fit
        while self.cleanups:
            with contained(faults, "cleaning up"):
                self.cleanups.pop()()
        self.model = None
        if not self.started and isinstance(error, Exception) and (message := self._check(None)):
            preflight.warn(message)
        try:
            with contained(faults, "finishing the record"):
                fit = self.recording.fit = self._instruments.finish(error)
                fit.faults = faults
        finally:
            self._history.running = None
            for ticker in self._tickers:
                ticker.stop(1)
        if self._exchange:
            with contained(faults, "gathering the other ranks"):
                self._exchange.finish(self.recording, failed=error is not None)
        self._begin_saving(lambda: fit)  # a fit that never started is recorded too
        if self._autosave:
            self._autosave.finish()
        speaks = fit.rank == 0 or type(error).__name__ == "OutOfMemoryError"  # rank 0 may be stuck in a collective
        if self._settings.verbose and speaks and not isinstance(error, CPUFallbackError):
            with contained(faults, "the report"):
                console.show(report_on(self._history.data()))
                if fit.rank == 0 and self.recording.step_count and (not self._autosave or self._autosave.failed):
                    console.say(EXPORT_HINT)
        if self._exchange and isinstance(error, Exception):
            self._exchange.leave_after_failure()
