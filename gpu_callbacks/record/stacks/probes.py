"""What a stack does not show: whether the GPU has work at that moment, and whether the running call blocks.

Both probes run on the sampler's thread, and give None where they cannot run safely.
"""

from __future__ import annotations

import ctypes
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

RELAXED_CAPTURE_MODE = 2  # cudaStreamCaptureModeRelaxed
SLOW_QUERY_S = 0.001  # a query takes microseconds, so one that took this long was held back by the driver
PROBE_S = 0.00025  # longer than it takes to send an operation to the GPU, which was up to 170 µs in real traces
RUNNING_SHARE = 0.5  # of a probe: a thread that computes for more of it has not stopped to wait for the GIL
ASLEEP_SHARE = 0.1  # of a probe: a thread that computes for less of it, with the GIL free, is asleep in a call


class GpuQueue:
    """Tells whether the GPU has unfinished work. Create it on the training thread."""

    def __init__(self, device: str) -> None:
        cuda = sys.modules["torch"].cuda
        stream = cuda.default_stream(device)
        # Asking about a stream while a CUDA graph is captured on it is an error. The default one is never captured.
        self._stream: Any = stream if stream == cuda.current_stream(device) else None
        self._relaxed = False

    def is_busy(self) -> bool | None:
        if self._stream is not None and not self._relaxed:
            # A new thread's device is 0, and its first CUDA call would open a context there, of about 500 MB.
            sys.modules["torch"].cuda.set_device(self._stream.device)
            self._relaxed = _allow_calls_during_capture()
            self._stream = self._stream if self._relaxed else None
        if self._stream is None:
            return None
        began = time.perf_counter()
        try:
            done = self._stream.query()
        except RuntimeError:  # CUDA has failed, which the training thread is told too
            self._stream = None
            return None
        # The driver may hold a query back until a copy has ended, and the answer is then not about the sampled moment.
        return None if done and time.perf_counter() - began > SLOW_QUERY_S else not done


def _allow_calls_during_capture() -> bool:
    """By default, a query from any thread spoils the capture of a CUDA graph. This exempts the calling thread."""
    if sys.platform != "linux":
        return False
    exchange = getattr(ctypes.CDLL(None), "cudaThreadExchangeStreamCaptureMode", None)
    return exchange is not None and exchange(ctypes.byref(ctypes.c_int(RELAXED_CAPTURE_MODE))) == 0


def _cpu_clock_is_fine() -> bool:
    """gVisor's CPU clock moves only every 10 ms, so every call would seem to block."""
    readings = [time.thread_time_ns() for _ in range(10)]
    return len(set(readings)) > 2  # a coarse clock moves at most once during these few readings


class CallProbe:
    """Tells a long call from a short one by the CPU clock of the thread that created this."""

    def __init__(self) -> None:
        can_probe = sys.platform == "linux" and _cpu_clock_is_fine()
        self._clock = time.pthread_getcpuclockid(threading.get_ident()) if can_probe else None
        self._libc_with_gil: Any = ctypes.PyDLL(None) if sys.platform == "linux" else None

    def blocks(self) -> bool | None:
        """Whether the thread is in a long call.

        After a short call, the thread stops while we hold the GIL, and runs again once we let go. In a long call, it
        either computes while we hold the GIL or sleeps on after we let go.
        """
        if self._clock is None:
            return None
        try:
            if self._cpu_share(self._clock, self._sleep_with_gil) > RUNNING_SHARE:
                return True
            return self._cpu_share(self._clock, time.sleep) < ASLEEP_SHARE
        except OSError:  # the thread has ended
            return None

    def _sleep_with_gil(self, seconds: float) -> None:
        self._libc_with_gil.usleep(round(seconds * 1e6))

    @staticmethod
    def _cpu_share(clock: int, sleep: Callable[[float], None]) -> float:
        began, cpu_before = time.perf_counter(), time.clock_gettime(clock)
        sleep(PROBE_S)
        return (time.clock_gettime(clock) - cpu_before) / (time.perf_counter() - began)
