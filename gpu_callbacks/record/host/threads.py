"""How much the program's other Python threads compute while the training thread fetches a batch.

A thread that waits for the GIL is asleep, just like one that waits for a disk. The only difference that we can see is
that another thread computes meanwhile.
"""

from __future__ import annotations

import re
import sys
import threading
import time
from collections import defaultdict
from contextlib import suppress

from gpu_callbacks.model.facts import Loader
from gpu_callbacks.model.packages import package_of

MOST_NAMES = 100  # a program may start a thread with a new name at each step, and our memory must not grow with that
SMALLEST_PCT = 5  # loggers and progress bars compute less than this, and slow no fetch
ENOUGH_FETCHING_S = 0.1  # ten ticks of a coarse CPU clock: a share of less would be noise
# Our own threads, a DataLoader's, and those that Python did not start, such as autograd's.
_NOT_THE_PROGRAMS = re.compile(r"^gpudiag|^QueueFeederThread|\(_serve\)$|_pin_memory_loop|^Dummy-")


class OtherThreads:
    """Call `fetch_began` and `fetch_ended` on the training thread. It sees nothing except on Linux."""

    def __init__(self) -> None:
        self._before: dict[threading.Thread, float] = {}
        self._computed_s: defaultdict[str, float] = defaultdict(float)
        self._fetched_s = 0.0

    def fetch_began(self) -> None:
        self._before = cpu_seconds(besides=threading.get_ident())

    def fetch_ended(self, seconds: float) -> None:
        before, self._before = self._before, {}
        self._fetched_s += seconds
        for thread, cpu_s in cpu_seconds(besides=threading.get_ident()).items():
            computed_s = cpu_s - before.get(thread, 0.0)
            if computed_s > 0 and len(self._computed_s) < MOST_NAMES:
                self._computed_s[_name(thread)] += computed_s

    def fill(self, loader: Loader) -> None:
        computed_s = self._computed_s.copy()
        if self._fetched_s < ENOUGH_FETCHING_S:
            return
        if (pct := 100 * sum(computed_s.values()) / self._fetched_s) >= SMALLEST_PCT:
            loader.other_threads_pct = round(min(pct, 100), 1)
            loader.busiest_thread = max(computed_s, key=computed_s.__getitem__)


def cpu_seconds(besides: int) -> dict[threading.Thread, float]:
    """The CPU time of each of the program's threads, except the one whose `ident` is given."""
    if sys.platform != "linux":
        return {}
    found = {}
    for thread in threading.enumerate():
        if thread.ident != besides and thread.native_id and not _NOT_THE_PROGRAMS.search(thread.name):
            with suppress(OSError):  # it has just ended
                found[thread] = time.clock_gettime(_clock_of(thread.native_id))
    return found


def _clock_of(native_id: int) -> int:
    """Linux's id for a thread's CPU clock. `pthread_getcpuclockid` gives the same, but may crash if the thread ends."""
    return ~native_id << 3 | 6  # MAKE_THREAD_CPUCLOCK(id, CPUCLOCK_SCHED) in the kernel's headers


def _name(thread: threading.Thread) -> str:
    """The name of the thread's class, if that is a subclass. Numbers are dropped, so a pool's threads share a name."""
    kind = type(thread)
    if kind is threading.Thread:
        return re.sub(r"[-_]\d+", "", thread.name)
    package = package_of(kind.__module__)
    return kind.__name__ if package == "__main__" else f"{kind.__name__} of {package}"
