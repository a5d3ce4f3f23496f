"""Hand out batches, and time the steps on them until there is an answer."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from gpu_callbacks.tuning.speed import Epoch, Rhythm, steady_steps

STEPS_AHEAD = 3  # a host that ran further ahead of the GPU would queue work for long after the trial
QUIET = 0.02  # a trial whose noise is below this share needs no more steps
FEWEST_PERIODS = 2
CHECK_EVERY_S = 0.05


@dataclass(frozen=True)
class Limits:
    shortest_s: float  # of settled steps
    longest_s: float  # however noisy they are
    cut_off_s: float  # for all of the trial's steps, even if they have not settled


class _HostMark:
    """Like a device's event, for the CPU, whose work is done when the call returns."""

    def __init__(self) -> None:
        self._at = time.perf_counter()

    def synchronize(self) -> None:
        pass

    def elapsed_time(self, later: _HostMark) -> float:
        return 1000 * (later._at - self._at)


def _mark(device: torch.device) -> Any:
    if device.type == "cpu":
        return _HostMark()
    event = torch.get_device_module(device).Event(enable_timing=True)
    if device.type == "cuda":
        event.record(torch.cuda.current_stream(device))
    else:
        event.record()
    return event


def wait_for(device: torch.device) -> None:
    _mark(device).synchronize()


class _Stopwatch:
    """Notes when the device finishes each step, without making the host wait for the latest."""

    def __init__(self, device: torch.device, step_ends_s: list[float]) -> None:
        wait_for(device)
        self._device, self._step_ends_s = device, step_ends_s
        self._start = _mark(device)
        self._queued: deque[Any] = deque()

    def step_was_launched(self) -> None:
        self._queued.append(_mark(self._device))
        self.catch_up(0 if self._device.type == "cpu" else STEPS_AHEAD)

    def catch_up(self, steps_ahead: int = 0) -> None:
        while len(self._queued) > steps_ahead:
            mark = self._queued.popleft()
            mark.synchronize()
            self._step_ends_s.append(self._start.elapsed_time(mark) / 1000)


class Timing:
    """A step is whatever happens between one batch of `batches()` and the request for the next."""

    def __init__(self, device: torch.device, rhythm: Rhythm, limits: Limits) -> None:
        self._device, self._rhythm, self._limits = device, rhythm, limits
        self.epochs: list[Epoch] = []
        self._began = self._checked = self._first_step_s = 0.0
        self._steps = 0

    def batches(self, new_epoch: Callable[[], Iterator[tuple[Any, float]]]) -> Iterator[Any]:
        """`new_epoch` gives each batch with its number of samples. An epoch that is short is run again."""
        self._began = time.perf_counter()
        while True:
            epoch = Epoch()
            self.epochs.append(epoch)
            yield from self._timed(new_epoch(), epoch)
            if not (epoch.whole_s and epoch.step_ends_s) or self._elapsed_s >= self._limits.shortest_s:
                return

    def _timed(self, batches: Iterator[tuple[Any, float]], epoch: Epoch) -> Iterator[Any]:
        watch, began = _Stopwatch(self._device, epoch.step_ends_s), time.perf_counter()
        for batch, samples in batches:
            yield batch
            watch.step_was_launched()
            epoch.samples += samples
            self._steps += 1
            if self._steps == 1:
                self._first_step_s = self._elapsed_s
            if self._must_stop() or (len(self.epochs) == 1 and self._has_an_answer(epoch)):
                watch.catch_up()
                return
        watch.catch_up()
        epoch.whole_s = time.perf_counter() - began

    @property
    def _elapsed_s(self) -> float:
        return time.perf_counter() - self._began

    def _must_stop(self) -> bool:
        """Spawned workers may take longer to start than a whole trial may, so the wait for them does not count."""
        is_late = self._elapsed_s - self._first_step_s >= self._limits.cut_off_s
        return is_late and self._steps >= FEWEST_PERIODS * self._rhythm.accumulation

    def _has_an_answer(self, epoch: Epoch) -> bool:
        rhythm, limits = self._rhythm, self._limits
        if self._steps % rhythm.period or self._steps < (rhythm.settling_periods + FEWEST_PERIODS) * rhythm.period:
            return False
        if self._elapsed_s < max(limits.shortest_s, self._checked + CHECK_EVERY_S):
            return False
        self._checked = self._elapsed_s
        if (steady := steady_steps(epoch.step_ends_s, rhythm)) is None:
            return False
        is_quiet = steady.noise is not None and steady.noise <= QUIET
        return steady.timed_s >= (limits.shortest_s if is_quiet else limits.longest_s)
