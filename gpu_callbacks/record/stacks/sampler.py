"""The loop that every stack sampler runs: when to wake, and which switch interval the process has meanwhile."""

from __future__ import annotations

import random
import sys
import threading
from abc import ABC, abstractmethod
from time import perf_counter
from typing import Generic, NamedTuple, TypeVar

from gpu_callbacks.record.stacks.gil import LATE_S, GilWait, interval_is_a_samplers

Captured = TypeVar("Captured")
JITTER = (0.5, 1.5)  # each period is scaled by a random factor, or samples could hit the same point of every step


class Schedule(NamedTuple):
    """Samples are frequent at first, so that a short fit is understood, and then grow rare, to cost little."""

    shortest_s: float
    longest_s: float
    grows_after_s: float
    growth: float  # the seconds that the period gains with each second

    def period_s(self, elapsed_s: float) -> float:
        return min(self.longest_s, max(self.shortest_s, (elapsed_s - self.grows_after_s) * self.growth))


class Sampler(ABC, Generic[Captured]):
    """Create it on the thread to be sampled. Another thread calls `tick`, and sleeps for as long as that says."""

    spares_busy_threads = False  # whether to keep the program's own switch interval while its other threads compute
    _due: float  # the time of the next sample

    def __init__(self, timer_tick_s: float = 0.0) -> None:
        """`timer_tick_s` is how much later than it asked the sampling thread may wake."""
        self._timer_tick_s = timer_tick_s
        self._thread = threading.get_ident()
        self._random = random.Random()  # never the global generator, which the user may have seeded
        self._usual_interval: float | None = None
        self._gil = GilWait(perf_counter())
        self._start_schedule()

    @abstractmethod
    def _period_s(self, now: float) -> float:
        """The mean time from one sample to the next."""

    @abstractmethod
    def _capture(self) -> Captured:
        """Copy what changes quickly, without giving up the GIL."""

    @abstractmethod
    def _record(self, captured: Captured, seconds: float, in_a_long_call: bool) -> None:
        """The sample counts for `seconds`. `in_a_long_call`: one call held the GIL, and kept the sampler waiting."""

    def tick(self) -> float:
        now = perf_counter()
        if now < self._due:
            self._gil.note(now, 0.0, self._period_s(now))
        else:
            self._take_sample(now)
        if self._gil.can_rest(self._due - self._timer_tick_s - perf_counter()):
            self.restore_interval()
            self._wake_at = self._due - self._timer_tick_s - self._gil.lead_s
        else:
            self._lower_interval()
            self._wake_at = self._due
        return max(0.0, self._wake_at - perf_counter())

    def _take_sample(self, now: float) -> None:
        captured = self._capture()  # this comes first, since the program takes the GIL back after one switch interval
        in_a_long_call = now - self._due - self._timer_tick_s > LATE_S
        self._gil.note(now, now - self._wake_at - self._timer_tick_s, self._period_s(now))
        self._lower_interval()  # reading a new stack gives up the GIL, and has to get it back
        self._record(captured, self._take_due_time(now), in_a_long_call)
        self._take_due_time(perf_counter())  # drop the samples that fell due while we worked: nobody saw those stacks

    def _start_schedule(self) -> None:
        self._counted_to = self._due = self._wake_at = perf_counter()

    def _take_due_time(self, now: float) -> float:
        """The seconds of all samples that have fallen due. A call that held the GIL delayed them, so they are its."""
        period_s, counted_from = self._period_s(now), self._counted_to
        while self._due <= now:
            self._counted_to = self._due
            self._due += period_s * self._random.uniform(*JITTER)
        return self._counted_to - counted_from

    def _lower_interval(self) -> None:
        if self.spares_busy_threads and self._gil.others_compute:
            self.restore_interval()
            return
        if self._usual_interval is None or not interval_is_a_samplers():
            self._usual_interval = sys.getswitchinterval()
        sys.setswitchinterval(self._gil.interval_s)

    def restore_interval(self) -> None:
        usual, self._usual_interval = self._usual_interval, None
        if usual is not None and interval_is_a_samplers():  # otherwise the user has set it meanwhile
            sys.setswitchinterval(usual + 1e-9)  # Python truncates to microseconds, which could lose one
