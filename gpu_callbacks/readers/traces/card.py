"""What the card did at each moment of a trace, and what was queued for it."""

from __future__ import annotations

import re
from functools import cached_property

import numpy as np
import pandas as pd

from gpu_callbacks.model.tables import Floats
from gpu_callbacks.readers.traces.events import NO_CORRELATION, Events, Kind
from gpu_callbacks.readers.traces.spans import NEVER, Mask, Spans

LATENCY_S = 20e-6  # an idle GPU starts a kernel within this time of its launch
UNSEEN_S = 500e-6  # a GPU that leaves queued work waiting for this long is running something that the trace lacks
FULL_QUEUE = 900  # CUDA blocks a launch once about 1,024 are waiting
SYNCHRONISES = r"(cuda|cu|hip)(Stream|Device|Event|Ctx)Synchronize"
_LAUNCHES = r"(cuda|cu|hip)\w*(LaunchKernel|LaunchCooperativeKernel|GraphLaunch)"
_COLLECTIVES = r"(?i).*(nccl|rccl)"
_TO_GPU, _TO_HOST = r".*(HtoD|HostToDevice)", r".*(DtoH|DeviceToHost)"
_HALF_OR_TF32 = r"(?i).*(f16|fp16|tf32|fp8|e4m3|half|bfloat|[hs](884|1688|16816)|hgemm)"
_SINGLE_PRECISION = r".*(sgemm|scudnn)"
_DEVICE_NUMBER = re.compile(r"\d{1,4}")


class Card:
    """The card that ran kernels for longest. Without any, every set of times is empty."""

    def __init__(self, events: Events) -> None:
        self._calls, self._all_work = events.of_kind(Kind.CUDA_CALL), events.of_kind(Kind.KERNEL, Kind.COPY, Kind.FILL)
        self._end_s = float(events.ends.max())
        devices = _devices(self._all_work)
        is_kernel = self._all_work.kinds == Kind.KERNEL
        self.kernels_by_card = {int(one): self._all_work[is_kernel & (devices == one)].spans() for one in set(devices)}
        self.index = max(self.kernels_by_card, key=lambda one: self.kernels_by_card[one].seconds, default=None)
        self._work = self._all_work[np.asarray(devices == self.index)]
        self._kernels, copies = self._work.of_kind(Kind.KERNEL), self._work.of_kind(Kind.COPY)
        self.kernels = self._kernels.spans()
        self.uploads, self.downloads = copies.named(_TO_GPU), copies.named(_TO_HOST)

    def calls_of(self, work: Events) -> Events:
        """The host's calls that launched this work."""
        numbers = work.correlations()
        return self._calls[np.isin(self._call_numbers, numbers[numbers != NO_CORRELATION])]

    @cached_property
    def launches(self) -> Events:
        """The calls that gave any card work, whether or not the trace has that work."""
        return self._calls[self._has_its_work | self._calls.match(_LAUNCHES)]

    @cached_property
    def collectives_alone(self) -> Spans:
        is_collective = self._kernels.match(_COLLECTIVES)
        return self._kernels[is_collective].spans() - self._kernels[~is_collective].spans()

    @cached_property
    def unseen(self) -> Spans:
        """Where the card shows nothing, although work is queued or the host is waiting for it."""
        expected = self._queued | self._after_lost_launches() | self._calls.named(SYNCHRONISES).spans()
        return (expected - self._all_work.spans()).longer_than(UNSEEN_S)

    @cached_property
    def occupied(self) -> Spans:
        """Where the card is not waiting for the host or for a copy across the bus."""
        crossing = (self.uploads.spans() | self.downloads.spans()) - self.kernels
        return (self._work.spans() | self._queued | self.unseen) - crossing

    @cached_property
    def blocked_launches(self) -> Spans:
        launched_s = np.sort(self._launched_s[np.isfinite(self._launched_s)])
        started_s = self._work.begins[np.isfinite(self._launched_s)]
        depth = np.searchsorted(launched_s, self.launches.begins) - np.searchsorted(started_s, self.launches.begins)
        return self.launches[depth >= FULL_QUEUE].spans()

    @cached_property
    def reduced_precision(self) -> bool | None:
        """Libraries name their kernels after the type that they compute in."""
        if self._kernels.match(_HALF_OR_TF32).any():
            return True
        return False if self._kernels.match(_SINGLE_PRECISION).any() else None

    def reached_at(self, times: Floats) -> Floats:
        """When the card had done all that was launched before each time, as a CUDA event would tell."""
        launched_s = np.fmin(self._launched_s, self._work.begins)
        order = np.argsort(launched_s, kind="stable")
        done_s = np.append(-np.inf, np.maximum.accumulate(self._work.ends[order]))
        return np.asarray(np.maximum(times, done_s[np.searchsorted(launched_s[order], times)]))

    @cached_property
    def _call_numbers(self) -> Floats:
        return self._calls.correlations()

    @cached_property
    def _has_its_work(self) -> Mask:
        numbers = self._all_work.correlations()
        return np.isin(self._call_numbers, numbers[numbers != NO_CORRELATION])

    @cached_property
    def _launched_s(self) -> Floats:
        """For each piece of work, when its launch returned. NaN where the trace lacks the launch."""
        returned_s = pd.Series(self._calls.ends, self._call_numbers)[self._has_its_work]
        return np.asarray(returned_s[~returned_s.index.duplicated()].reindex(self._work.correlations()), float)

    @cached_property
    def _queued(self) -> Spans:
        return Spans.of(self._launched_s + LATENCY_S, self._work.begins)

    def _after_lost_launches(self) -> Spans:
        """What a launch started may run until the next launch whose work the trace has."""
        if not self._has_its_work.any():
            return NEVER
        numbered = self._call_numbers != NO_CORRELATION
        lost_s = self._calls.ends[numbered & ~self._has_its_work & self._calls.match(_LAUNCHES)]
        known_s = np.sort(self._calls.ends[self._has_its_work])
        return Spans.of(lost_s, np.append(known_s, self._end_s)[np.searchsorted(known_s, lost_s)])


def _devices(work: Events) -> Floats:
    written = [one.device for one in work.arguments]
    numbers = {device: int(str(device)) if _DEVICE_NUMBER.fullmatch(str(device)) else 0 for device in set(written)}
    return np.array([numbers[device] for device in written], float)
