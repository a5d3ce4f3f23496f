"""Hand out batches, and time the steps on them until there is an answer."""

from __future__ import annotations

import time
from array import array
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from gpu_callbacks.record.clock.events import GpuClock
from gpu_callbacks.tuning.speed import Epoch, Rhythm, steady_steps

STEPS_AHEAD = 3  # of the GPU. If Python ran further ahead, the GPU would work on for long after the trial
QUIET = 0.02  # noise that needs no more steps: half of the smallest gain that is advised
FEWEST_PERIODS = 2  # one period alone has no spread from which to tell the noise
CHECK_EVERY_S = 0.05  # working out the noise after each step would slow short steps


@dataclass(frozen=True)
class Limits:
    """How long a trial runs."""

    shortest_s: float  # of timed steps, if their times are even
    longest_s: float  # of timed steps, however noisy they are
    cut_off_s: float  # of all steps, with those at an epoch's start that are not timed


def wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    elif device.type != "cpu":
        torch.get_device_module(device).synchronize()


class _StepEnds:
    """Notes when the device finishes each step, and keeps Python from running far ahead of it.

    On CUDA the times come from the clock that records fits. Apple's GPU can hang for good if an event is waited for
    and then timed (pytorch#162872), so elsewhere a step's time is read on the CPU, once the step before has finished.
    """

    def __init__(self, device: torch.device, step_ends_s: list[float]) -> None:
        self._device, self._step_ends_s, self._began = device, step_ends_s, time.perf_counter()
        self._unfinished: deque[Any] = deque()  # an event for each step
        self._gaps_and_steps_ms = array("d")
        self._gpu_clock = GpuClock(str(device), self._gaps_and_steps_ms) if device.type == "cuda" else None
        if self._gpu_clock:
            self._gpu_clock.step_began(is_short=False)

    def step_was_sent(self) -> None:
        if self._gpu_clock:
            self._gpu_clock.step_ended(0.0, 0.0)
            self._gpu_clock.step_began(is_short=False)
            self._wait_until_within(STEPS_AHEAD, torch.cuda.current_stream(self._device))
            self._read_gpu_clock()
        else:
            if self._device.type != "cpu":
                self._wait_until_within(1)
            self._step_ends_s.append(time.perf_counter() - self._began)

    def catch_up(self) -> None:
        wait_for(self._device)
        self._read_gpu_clock()

    def _wait_until_within(self, steps: int, *stream: Any) -> None:
        """It blocks. If it polled, the recording of the first trial would take the wait for work on the CPU."""
        self._unfinished.append(event := torch.get_device_module(self._device).Event())
        event.record(*stream)
        if len(self._unfinished) > steps:
            self._unfinished.popleft().synchronize()

    def _read_gpu_clock(self) -> None:
        ends_s, times_ms = self._step_ends_s, self._gaps_and_steps_ms
        if self._gpu_clock:
            self._gpu_clock.collect()
        while times_ms:
            gap_ms, step_ms = times_ms.pop(0), times_ms.pop(0)
            ends_s.append(ends_s[-1] + (gap_ms + step_ms) / 1000 if ends_s else step_ms / 1000)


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
        step_ends = _StepEnds(self._device, epoch.step_ends_s)
        began = time.perf_counter()
        for batch, samples in batches:
            yield batch
            step_ends.step_was_sent()
            epoch.samples += samples
            self._steps += 1
            if self._steps == 1:
                self._first_step_s = self._elapsed_s
            if self._must_stop() or (len(self.epochs) == 1 and self._has_an_answer(epoch)):
                step_ends.catch_up()
                return
        step_ends.catch_up()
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
