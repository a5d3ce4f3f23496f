"""Hand out batches, and time the steps on them until there is an answer."""

from __future__ import annotations

import time
from array import array
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from gpu_callbacks.record.clock.events import GpuClock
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


def wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    elif device.type != "cpu":
        torch.get_device_module(device).synchronize()


class _CudaStepEnds:
    """When the GPU finishes each step, by the clock that records fits. Python never waits for the latest steps."""

    def __init__(self, device: torch.device, step_ends_s: list[float]) -> None:
        self._step_ends_s, self._gaps_and_steps_ms = step_ends_s, array("d")
        self._clock, self._steps_sent = GpuClock(str(device), self._gaps_and_steps_ms), 0
        self._clock.step_began(is_short=False)

    def step_was_sent(self) -> None:
        self._clock.step_ended(0.0, 0.0)
        self._clock.step_began(is_short=False)
        self._steps_sent += 1
        self.catch_up(STEPS_AHEAD)

    def catch_up(self, steps_ahead: int = 0) -> None:
        ends_s, times_ms = self._step_ends_s, self._gaps_and_steps_ms
        while self._steps_sent - len(ends_s) > steps_ahead:
            if not times_ms:
                time.sleep(0)  # lets the thread that pins batches run
                self._clock.collect()
                continue
            gap_ms, step_ms = times_ms.pop(0), times_ms.pop(0)
            ends_s.append(ends_s[-1] + (gap_ms + step_ms) / 1000 if ends_s else step_ms / 1000)


class _OtherStepEnds:
    """On the CPU's clock. Apple's GPU can hang for good if an event is waited for and then timed (pytorch#162872).

    So Python only waits for the event of the step before, which leaves the device one step to work on meanwhile.
    """

    def __init__(self, device: torch.device, step_ends_s: list[float]) -> None:
        self._device, self._step_ends_s, self._began = device, step_ends_s, time.perf_counter()
        self._event_before: Any = None

    def step_was_sent(self) -> None:
        if self._device.type != "cpu":
            event = torch.get_device_module(self._device).Event()
            event.record()
            if self._event_before:
                self._event_before.synchronize()
            self._event_before = event
        self._step_ends_s.append(time.perf_counter() - self._began)

    def catch_up(self) -> None:
        wait_for(self._device)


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
        wait_for(self._device)
        watch = (_CudaStepEnds if self._device.type == "cuda" else _OtherStepEnds)(self._device, epoch.step_ends_s)
        began = time.perf_counter()
        for batch, samples in batches:
            yield batch
            watch.step_was_sent()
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
