"""Step times on the GPU's own clock, and allocator memory. Training thread only, and never a synchronisation."""

from __future__ import annotations

from array import array
from collections import deque
from math import nan
from typing import Any

import torch

MIB = 2**20
MAX_PENDING = 4096  # steps that the host may run ahead before we stop marking them


class GpuClock:
    """A CUDA event at each end of a step, read once the GPU has passed it."""

    def __init__(self, device: str, times: array[float]) -> None:
        self._device, self._times = device, times
        self._spare: list[Any] = []
        self._pending: deque[tuple[Any, Any]] = deque()
        self._start = self._last_end = None
        self.follow_stream()

    def follow_stream(self) -> None:
        self._stream = torch.cuda.current_stream(self._device)

    def _mark(self) -> Any:
        if len(self._pending) > MAX_PENDING or torch.cuda.is_current_stream_capturing():
            return None
        event = self._spare.pop() if self._spare else torch.cuda.Event(enable_timing=True)
        event.record(self._stream)
        return event

    def step_began(self) -> None:
        self._start = self._mark()

    def step_ended(self) -> None:
        self._pending.append((self._start, self._mark()))
        self._start = None

    def collect(self) -> None:
        """Append the gap before each finished step, and its length, in ms."""
        if torch.cuda.is_current_stream_capturing():
            return
        while self._pending:
            start, end = self._pending[0]
            if (latest := end or start) and not latest.query():
                return
            self._pending.popleft()
            before, self._last_end = self._last_end, end
            gap = before.elapsed_time(start) if before and start else nan
            self._times.extend((gap, start.elapsed_time(end) if start and end else nan))
            self._spare += filter(None, (before, start))


def allocator_mib(device: str) -> tuple[float, float, float]:
    """Allocated, reserved, and the peak of allocated since the user last reset it."""
    if device.startswith("mps"):
        return torch.mps.current_allocated_memory() / MIB, torch.mps.driver_allocated_memory() / MIB, nan
    stats = torch.cuda.memory_stats_as_nested_dict(device) if device.startswith("cuda") else None
    if not stats:
        return nan, nan, nan
    allocated, reserved = stats["allocated_bytes"]["all"], stats["reserved_bytes"]["all"]
    return allocated["current"] / MIB, reserved["current"] / MIB, allocated["peak"] / MIB
