"""The samplers' loop, on a clock of the test's own."""

import math
import sys
from types import SimpleNamespace

import pytest

from gpu_callbacks.record import background
from gpu_callbacks.record.stacks import gil, sampler

WINDOWS_TICK_S, FINE_TICK_S = 0.0156, 0.00005


class Clock:
    """Its timers fire on ticks."""

    def __init__(self, tick_s):
        self.now, self.tick_s = 0.001, tick_s

    def sleep(self, timeout=0.0):
        self.now = (math.floor((self.now + timeout) / self.tick_s + 1e-6) + 1) * self.tick_s


class Counting(sampler.Sampler):
    def __init__(self, period_s):
        super().__init__(background.timer_tick_s.__wrapped__())
        self.period_s, self.samples = period_s, []

    def _period_s(self, now):
        return self.period_s

    def _capture(self):
        return gil.interval_is_a_samplers()

    def _record(self, interval_was_low, seconds, in_a_long_call):
        self.samples.append(SimpleNamespace(interval_was_low=interval_was_low, seconds=seconds, held=in_a_long_call))


@pytest.fixture(params=[WINDOWS_TICK_S, FINE_TICK_S], ids=["Windows", "Linux"])
def clock(request, monkeypatch):
    made, usual = Clock(request.param), sys.getswitchinterval()
    monkeypatch.setattr(background, "threading", SimpleNamespace(Lock=lambda: SimpleNamespace(acquire=made.sleep)))
    for module in (background, sampler):
        monkeypatch.setattr(module, "perf_counter", lambda: made.now)
    monkeypatch.setattr(gil, "cpu_seconds", lambda besides: {})
    monkeypatch.setattr(gil, "_wake_ups", lambda: 0)
    yield made
    sys.setswitchinterval(usual + 1e-9)


def run(clock, period_s, seconds, gil_held_s=0.0):
    """Gives the samples but the first, which is taken at once."""
    counting, end = Counting(period_s), clock.now + seconds
    while clock.now < end:
        clock.sleep(counting.tick())
        clock.now += gil_held_s
    return counting.samples[1:]


@pytest.mark.parametrize("period_s", [0.008, 0.03, 0.4])
def test_a_timer_that_fires_late_is_no_long_call(clock, period_s):
    samples = run(clock, period_s, seconds=60)
    assert not any(sample.held for sample in samples) and all(sample.interval_was_low for sample in samples)
    assert sum(sample.seconds for sample in samples) == pytest.approx(60, abs=3 * period_s + WINDOWS_TICK_S)


def test_a_call_that_holds_the_gil_for_longer_than_a_tick_is_one(clock):
    samples = run(clock, 0.008, seconds=10, gil_held_s=0.05)
    assert samples and all(sample.held for sample in samples)


def test_the_training_threads_sampler_allows_for_the_tick(monkeypatch):
    pytest.importorskip("torch")
    from gpu_callbacks import GPUDiag

    monkeypatch.setattr("gpu_callbacks.record.stacks.training.timer_tick_s", lambda: 3600)
    with GPUDiag(on_cpu="ignore", verbose=False) as diag:
        for step in diag.track(range(100_000)):
            sum(range(10**6))  # this holds the GIL
            if step > 5 and (sites := diag._history.running.facts().sites):
                break
    assert sites and not any(site.held_pct for site in sites)
