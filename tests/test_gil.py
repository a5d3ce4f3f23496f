"""When a sampler presses harder for the GIL, and when it gives that up."""

import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from fits import network, quiet
from torch.utils.data import DataLoader

from gpu_callbacks.record.stacks import gil
from gpu_callbacks.record.stacks.gil import (
    HURRIED_INTERVAL_S,
    HURRY_FOR_SAMPLES,
    MOST_SPINNING,
    PATIENT_INTERVAL_S,
    GilWait,
)
from gpu_callbacks.record.stacks.training import StackSampler

PERIOD_S = 0.01
TIMEOUTS_A_SECOND = 1 / PATIENT_INTERVAL_S


class Sampler:
    """Its clocks and its wake-ups are the test's to choose."""

    def __init__(self):
        self.now, self.wake_ups, self.others_cpu_s, self.wait = 0.0, 0, 0.0, GilWait(0.0)

    def sample(self, late_s=0.0, releases=0):
        """Gives whether it then hurries."""
        sys.setswitchinterval(self.wait.interval_s)
        self.now += PERIOD_S + late_s
        self.wake_ups += 1 + int(late_s * TIMEOUTS_A_SECOND) + releases
        self.wait.note(self.now, late_s, PERIOD_S)
        return self.wait.interval_s == HURRIED_INTERVAL_S


@pytest.fixture
def sampler(monkeypatch):
    usual, made = sys.getswitchinterval(), Sampler()
    monkeypatch.setattr(gil, "_wake_ups", lambda: made.wake_ups)
    monkeypatch.setattr(gil, "cpu_seconds", lambda besides: {"other": made.others_cpu_s})
    monkeypatch.setattr(gil, "_make_timeouts_exact", lambda: None)
    yield made
    sys.setswitchinterval(usual + 1e-9)


@pytest.mark.parametrize(
    ("late_s", "releases", "hurries"),
    [(0.0, 0, False), (0.0005, 40, False), (0.5, 0, False), (0.008, 200, True)],
    ids=["on time", "hardly late", "behind one long call", "behind many brief releases"],
)
def test_only_a_starved_sampler_hurries(sampler, late_s, releases, hurries):
    assert sampler.sample(late_s, releases) is hurries


@pytest.mark.skipif(sys.platform != "linux", reason="wake-ups are counted on Linux only")
def test_each_sleep_of_the_thread_counts_as_a_wake_up():
    before = gil._wake_ups()
    for _ in range(5):
        time.sleep(0.02)
    assert gil._wake_ups() - before >= 5


def test_the_hurry_ends_unless_it_is_still_needed(sampler):
    sampler.sample(0.008, releases=200)
    hurried = [sampler.sample() for _ in range(2 * HURRY_FOR_SAMPLES)]
    assert all(hurried[: HURRY_FOR_SAMPLES - 1]) and not any(hurried[HURRY_FOR_SAMPLES:])
    assert sampler.wait.lead_s == gil.LEAD_S
    assert sampler.sample(0.008, releases=200)


def test_spinning_behind_long_calls_is_held_to_its_share_of_the_time_and_one_call(sampler):
    long_call_s, spun_s = 0.05, 0.0
    for _ in range(1000):
        if sampler.sample(0.008, releases=200):
            sampler.sample(long_call_s)
            spun_s += long_call_s
    assert spun_s - long_call_s == pytest.approx(MOST_SPINNING * sampler.now, abs=long_call_s)


def test_one_long_pause_does_not_end_the_hurry_but_a_second_does(sampler):
    assert sampler.sample(0.008, releases=200)
    assert sampler.sample(0.1)
    assert not sampler.sample(0.1)


def test_a_stack_is_read_at_the_lowered_interval_even_straight_after_a_rest(monkeypatch):
    intervals, sample = [], StackSampler._record

    def noting_the_interval(self, *sampled):
        intervals.append(gil.interval_is_a_samplers())
        sample(self, *sampled)

    monkeypatch.setattr(GilWait, "can_rest", lambda self, until_sample_s: True)
    monkeypatch.setattr(StackSampler, "_record", noting_the_interval)
    with quiet() as diag:
        for _ in diag.track(range(2000), model=network()):
            time.sleep(0.005)
            if len(intervals) >= 3:
                break
    assert intervals[:3] == [True] * 3


def test_it_does_not_hurry_beside_another_thread_that_computes(sampler):
    assert sampler.sample(0.008, releases=200)
    for late_s, releases in [(0.0, 0), (0.008, 200)]:
        sampler.others_cpu_s += PERIOD_S / 2
        assert not sampler.sample(late_s, releases)


class Pooled:
    """Each item is the switch interval under which a pool of threads computed it."""

    def __len__(self):
        return 40

    def __getitem__(self, index):
        self.pool = getattr(self, "pool", None) or ThreadPoolExecutor(2)
        return self.pool.submit(interval_after_computing).result()


def interval_after_computing():
    until = time.thread_time() + 0.01
    while time.thread_time() < until:
        pass
    return sys.getswitchinterval()


@pytest.mark.skipif(sys.platform != "linux", reason="other threads' clocks are read on Linux only")
def test_a_workers_pool_of_threads_keeps_pythons_own_interval():
    usual = sys.getswitchinterval()
    with quiet() as diag:
        intervals = list(diag.track(DataLoader(Pooled(), None, num_workers=1), model=network()))
    assert statistics.median(intervals) == pytest.approx(usual, rel=0.01)
