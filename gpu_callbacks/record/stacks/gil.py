"""Choose Python's switch interval so that the sampling thread gets the GIL in time to read a stack.

A thread that waits for the GIL takes it by force only after a whole switch interval, and each release restarts that
wait. So code that releases the GIL briefly and often starves the sampler, as a dataset does that makes a tensor of each
row. The sampler then gets in at some longer release, and the wrong call gets the blame.

The shortest possible interval cures this, and we call using it "hurrying". It has two costs. The sampler spins on a
core for as long as a call holds the GIL, and threads that compute side by side keep interrupting each other. So the
sampler hurries only after it has starved, while its spinning stays cheap, and while no other thread computes.
"""

from __future__ import annotations

import ctypes
import sys
import threading

from gpu_callbacks.record.host.threads import cpu_seconds

if sys.platform == "linux":
    import resource

PATIENT_INTERVAL_S = 0.0002  # at Python's own 5 ms, even ordinary code starves a sampler
HURRIED_INTERVAL_S = 0.000001  # the shortest that Python takes
INTERVAL_ERROR_S = 0.000002  # Python truncates the interval to whole microseconds
LEAD_S = 0.006  # the interval is lowered this long before a sample: lowering it needs the GIL, which may take 5 ms
LATE_S = 0.001  # five of the lowered intervals: a sampler that waited longer was kept from the GIL
SPARE_WAKE_UPS = 3  # the sampler wakes this often without starving: as its sleep ends, and as the GIL is handed over
HURRY_FOR_SAMPLES = 50  # then the sampler tries without hurrying, which may put one sample in 50 on the wrong line
MOST_SPINNING = 0.01  # of the fit so far, not counting the longest spin: we aim to cost under 1% of a core
MOST_OTHER_COMPUTING = 0.05  # of the time between two wakings: loggers and progress bars compute less than this
PR_SET_TIMERSLACK = 29  # from <linux/prctl.h>


class GilWait:
    """Create it on the sampled thread, and call `note` on the sampling thread."""

    def __init__(self, began: float) -> None:
        self.interval_s = PATIENT_INTERVAL_S
        self.lead_s = LEAD_S
        self.others_compute = False  # whether any of the program's threads does, besides the sampled one
        self._began = self._noted_at = self._hurry_until = began
        self._spun_s = self._longest_spin_s = 0.0
        self._wake_ups = 0
        self._sampled = threading.get_ident()
        self._others_cpu_s = cpu_seconds(besides=self._sampled)

    def note(self, now: float, late_s: float, period_s: float) -> None:
        """Call it on each waking, with how late a sample is, and the time from one sample to the next."""
        wake_ups_before, self._wake_ups = self._wake_ups, _wake_ups()
        self.others_compute = self._others_have_computed(now)
        if self.others_compute:
            self._hurry_until = now
        elif late_s > LATE_S and _interval_is(HURRIED_INTERVAL_S):
            self._spun_s += late_s
            self._longest_spin_s = max(self._longest_spin_s, late_s)
        elif late_s > LATE_S and _starved(late_s, self._wake_ups - wake_ups_before):
            self._hurry_until = now + HURRY_FOR_SAMPLES * max(late_s, period_s)
            self.lead_s = max(self.lead_s, LEAD_S + 2 * late_s)  # the next wait may be longer than this one
            _make_timeouts_exact()
        if now < self._hurry_until and self._may_spin(now):
            self.interval_s = HURRIED_INTERVAL_S
        else:
            self.interval_s, self.lead_s = PATIENT_INTERVAL_S, LEAD_S

    def can_rest(self, until_sample_s: float) -> bool:
        """Whether the next sample is so far off that the program can have its own interval until shortly before."""
        return until_sample_s > self.lead_s + LEAD_S

    def _may_spin(self, now: float) -> bool:
        """The longest spin is left out: one pause, such as a full garbage collection, says nothing of later calls."""
        return self._spun_s - self._longest_spin_s < MOST_SPINNING * (now - self._began)

    def _others_have_computed(self, now: float) -> bool:
        before, self._others_cpu_s = self._others_cpu_s, cpu_seconds(besides=self._sampled)
        since, self._noted_at = self._noted_at, now
        computed_s = sum(cpu_s - before.get(thread, 0.0) for thread, cpu_s in self._others_cpu_s.items())
        return computed_s > MOST_OTHER_COMPUTING * (now - since)


def interval_is_a_samplers() -> bool:
    return _interval_is(PATIENT_INTERVAL_S) or _interval_is(HURRIED_INTERVAL_S)


def _interval_is(interval_s: float) -> bool:
    return abs(sys.getswitchinterval() - interval_s) < INTERVAL_ERROR_S


def _starved(waited_s: float, wake_ups: int) -> bool:
    """Behind one long call, a thread wakes once an interval. More wake-ups mean that it missed brief releases."""
    return wake_ups > waited_s / sys.getswitchinterval() + SPARE_WAKE_UPS


def _wake_ups() -> int:
    """How often the calling thread has slept and woken. Where that cannot be counted, we never hurry."""
    if sys.platform != "linux":
        return 0
    return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw


def _make_timeouts_exact() -> None:
    """Linux adds 50 µs to each of a thread's timeouts, unless the thread asks it not to."""
    ctypes.PyDLL(None).prctl(PR_SET_TIMERSLACK, ctypes.c_ulong(1))
