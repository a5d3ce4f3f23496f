"""Time each step. This is the hot path: every line here runs between the user's batches."""

from __future__ import annotations

from dataclasses import dataclass
from math import isnan, nan
from time import perf_counter, thread_time
from typing import Any

from gpu_callbacks.model.containment import tell
from gpu_callbacks.model.facts import Fit, Loader
from gpu_callbacks.record.device import GpuClock, allocator_mib
from gpu_callbacks.record.objects import batch_size, describe_batch
from gpu_callbacks.record.recording import Recording
from gpu_callbacks.record.schedstat import RunQueue

READ_GPU_EVERY_S = 0.02  # memory and finished events; shorter steps share a reading
SHORT_FETCH_S = 0.001  # after a fetch this short, reading the run queue is not worth its cost


@dataclass(slots=True)
class Pass:
    """One pass over a loader."""

    stage: str
    epoch: int
    loader: Loader
    trainable_pct: float = nan
    batch: int = 0


class StepTimer:
    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._fit: Fit = recording.fit
        self._clock: GpuClock | None = None
        self._runqueue = RunQueue()
        self._open: Pass | None = None
        self._last_end = self._began = self._read_at = recording.origin
        self._fetch_s = self._fetch_cpu = self._fetch_queued = self._size = nan
        self._cpu_mark = self._queued_mark = self._peak_before = nan
        self.counts = {"train": 0, "valid": 0}
        self.step_s = 0.0  # a running mean
        self.memory = (nan, nan, nan)
        self.fetching_since: float | None = None
        self.stage, self.phase = "train", "between"  # the stack sampler reads these

    def use_device(self, device: str) -> None:
        if device.startswith("cuda"):
            self._recording.gpu_times.extend([nan] * 2 * self._recording.step_count)
            self._clock = GpuClock(device, self._recording.gpu_times)
        self.memory = allocator_mib(device)
        self._peak_before = self.memory[2]

    @property
    def in_step(self) -> bool:
        return self._open is not None

    def pass_began(self, stage: str) -> None:
        if self._open:
            self.step_ended(self._open)
        self.stage = stage
        if self._clock:
            self._clock.follow_stream()

    def fetch_began(self, current: Pass) -> None:
        if self._open:
            self.step_ended(self._open)
        if self.fetching_since is None:
            self.stage, self.phase = current.stage, "fetch"
            self.fetching_since = perf_counter()
            self._cpu_mark = thread_time()
            self._queued_mark = nan if self._fetch_s < SHORT_FETCH_S and current.batch else self._runqueue.seconds()

    def step_began(self, current: Pass, batch: Any) -> None:
        self._began = now = perf_counter()
        self._fetch_s = now - (self.fetching_since or now)
        self._fetch_cpu = thread_time() - self._cpu_mark
        self._fetch_queued = nan if isnan(self._queued_mark) else self._runqueue.seconds() - self._queued_mark
        self._cpu_mark = self._queued_mark = nan
        self.fetching_since, self._open = None, current
        self.stage, self.phase = current.stage, "step"
        if self._clock:
            try:
                self._clock.step_began()
            except Exception as error:
                self._drop_clock(error)
        self._size = batch_size(batch)
        if not self.counts[current.stage]:
            describe_batch(batch, current.loader)

    def step_ended(self, current: Pass) -> None:
        if self._open is not current:
            return
        now = perf_counter()
        self._open, self.phase = None, "between"
        if self._clock:
            try:
                self._clock.step_ended()
            except Exception as error:
                self._drop_clock(error)
        stage, workers = current.stage, current.loader.num_workers
        if now - self._read_at > READ_GPU_EVERY_S or not current.batch:
            self._read_at = now
            self.read_gpu()
        self._recording.step_rows.extend(  # in the order of recording.STEP_FIELDS
            (
                stage == "valid",
                current.epoch,
                self.counts[stage],
                current.batch,
                now - self._recording.origin,
                self._fetch_s,
                now - self._began,
                self._began - self._fetch_s - self._last_end,
                self._size,
                current.trainable_pct,
                nan if workers is None else workers,
                self._fetch_cpu,
                self._fetch_queued,
                self.memory[0],
                self.memory[1],
            )
        )
        self.step_s += (now - self._last_end - self.step_s) / 8
        self._last_end = now
        self.counts[stage] += 1
        current.batch += 1

    def pass_ended(self, current: Pass) -> None:
        self.step_ended(current)
        if self.fetching_since is not None:
            current.loader.shutdown_s += perf_counter() - self.fetching_since
            self.fetching_since, self.phase, self._cpu_mark = None, "between", nan

    def read_gpu(self) -> None:
        if self._fit.device in (None, "cpu") or "step timing on the GPU" in self._fit.faults:
            return
        try:
            if self._clock:
                self._clock.collect()
            self.memory = _, reserved, peak = allocator_mib(self._fit.device or "")
        except Exception as error:
            self._drop_clock(error)
            return
        if peak > self._peak_before or peak <= reserved:  # otherwise it dates from before this fit
            self._fit.peak_allocated_mib = max(self._fit.peak_allocated_mib or 0, round(peak, 1))

    def _drop_clock(self, error: Exception) -> None:
        self._clock, self.memory = None, (nan, nan, nan)
        tell(self._fit.faults, "step timing on the GPU", error)

    def close(self) -> None:
        self._clock = self._open = self.fetching_since = None
        self._runqueue.close()
