"""The batches that each kind of trial feeds to the framework, and what it learns from them."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import cycle, islice
from typing import Any, NamedTuple

import torch

from gpu_callbacks.analysis.causes.workers import DEFAULT_PREFETCH
from gpu_callbacks.model.facts import Loader
from gpu_callbacks.model.tuning import Change
from gpu_callbacks.record.data.batches import describe_batch
from gpu_callbacks.record.data.objects import batch_sizes_of, describe_loader
from gpu_callbacks.tuning.batches import copied, moved, tensors_in, with_each_tensor
from gpu_callbacks.tuning.feed import Feed
from gpu_callbacks.tuning.jobs.base import Job
from gpu_callbacks.tuning.loaders import TrialLoader, keeps_its_workers
from gpu_callbacks.tuning.speed import Rhythm, Speed, Start, speed_of
from gpu_callbacks.tuning.state.process import RandomStates
from gpu_callbacks.tuning.timing import Limits, Timing, wait_for
from gpu_callbacks.tuning.trial_instruments import TrialInstruments
from gpu_callbacks.tuning.watchdog import Watchdog

MOST_HELD = 4  # batches that are kept for replaying: several, since their shapes may differ
MOST_HELD_MIB = 256  # they are copied to the GPU, where the step needs the room
WARM_UP_STEPS = 2  # the first makes the optimiser's state, so the second is the first with all memory in use
BATCHES_OF_A_STREAM = 10_000  # where the length is unknown: so many that the start of workers hardly counts
ASSUMED_EPOCHS = 3  # where the number is unknown: so few that the one start of persistent workers still counts


class Held(NamedTuple):
    """A batch that is kept in RAM, where it takes no room from a step that needs nearly all of the GPU."""

    batch: Any
    samples: float | None
    devices: list[torch.device]  # of its tensors, as the loader gave them

    @classmethod
    def of(cls, batch: Any, samples: float | None) -> Held:
        in_ram = with_each_tensor(batch, lambda tensor: tensor.detach().to("cpu", copy=True))
        return cls(in_ram, samples, [tensor.device for tensor in tensors_in(batch)])

    def as_loaded(self) -> Any:
        devices = iter(self.devices)
        return with_each_tensor(self.batch, lambda tensor: tensor.to(next(devices), copy=True))


@dataclass
class TrialRun:
    """One trial. The framework's training loop iterates over its `batches`."""

    job: Job
    change: Change
    held: list[Held]
    limits: Limits
    loader: TrialLoader | None = field(default=None, init=False)
    samples_read: float = field(default=0.0, init=False)
    warm_up_s: float = field(default=0.0, init=False)
    speed: Speed | None = field(default=None, init=False)

    def before_training(self) -> None:
        pass

    def train(self, feed: Feed) -> None:
        self.job.train(self.change, feed)

    def batches(self, watchdog: Watchdog) -> Iterator[Any]:
        raise NotImplementedError

    def valid_batches(self, watchdog: Watchdog, has_trained: bool) -> tuple[Iterator[Any], Any] | None:
        """The batches to validate on before or after training, and their loader."""
        return None

    def close(self) -> None:
        if self.loader:
            self.loader.kill()
        self.loader = None


@dataclass
class FirstBatchesTrial(TrialRun):
    """Trains on a few batches, and keeps them for the ceiling and for warming up later trials."""

    read_before: float  # the samples that earlier trials have read

    def before_training(self) -> None:
        self.loader = _trial_loader(self.job, self.change, self.read_before)

    def batches(self, watchdog: Watchdog) -> Iterator[Any]:
        assert self.loader
        began, facts = time.perf_counter(), describe_loader(self.loader.loader)
        self.loader.time_out(watchdog)
        for batch, samples in _with_samples(self.loader.loader, self.loader.epoch()):
            self.held.append(Held.of(batch, samples))
            describe_batch(batch, facts)
            yield batch
            held_mib = len(self.held) * ((facts.batch_mib or 0) + (facts.batch_gpu_mib or 0))
            if len(self.held) == MOST_HELD or held_mib > MOST_HELD_MIB:
                break
            if time.perf_counter() - began > self.limits.longest_s:
                break
        self.samples_read = _samples_read(len(self.held), facts)
        self.loader.stop()


@dataclass
class _TimedTrial(TrialRun):
    patience_s: float  # for a step, once it has warmed up

    def _warm_up(self, watchdog: Watchdog) -> Iterator[Any]:
        """Runs before the loader starts, so that workers cannot fetch ahead during a slow first step."""
        began, accumulation = time.perf_counter(), self.job.accumulation_with(self.change)
        is_compiled = self.change.get("compile") or self.job.is_compiled()
        steps = MOST_HELD if is_compiled else WARM_UP_STEPS  # a second shape compiles again
        for held in islice(cycle(self.held), accumulation * math.ceil(steps / accumulation)):
            yield held.as_loaded()
        wait_for(self.job.device)
        self.warm_up_s = time.perf_counter() - began
        watchdog.patience_s = self.patience_s
        watchdog.start_again()


@dataclass
class CeilingTrial(_TimedTrial):
    """Replays batches that are loaded already."""

    on_the_device: bool

    def batches(self, watchdog: Watchdog) -> Iterator[Any]:
        device = self.job.device
        loaded = [
            (moved(one.batch, device) if self.on_the_device else one.as_loaded(), one.samples) for one in self.held
        ]
        yield from self._warm_up(watchdog)
        rhythm = Rhythm(accumulation=self.job.accumulation_with(self.change))
        timing = Timing(self.job.device, rhythm, self.limits)
        yield from timing.batches(lambda: ((copied(batch), samples or 1) for batch, samples in cycle(loaded)))
        self.speed = speed_of(timing.epochs, rhythm, Start(), False, BATCHES_OF_A_STREAM, 1)


@dataclass
class LoadingTrial(_TimedTrial):
    """Runs the start of a real epoch."""

    read_before: float  # the samples that earlier trials have read
    instruments: TrialInstruments | None = None

    def before_training(self) -> None:
        self.loader = _trial_loader(self.job, self.change, self.read_before)
        self._random_states = RandomStates(self.job.device)

    def batches(self, watchdog: Watchdog) -> Iterator[Any]:
        assert self.loader
        job, loader = self.job, self.loader
        yield from self._warm_up(watchdog)
        self._random_states.restore()  # each trial shuffles alike, so it skips just what earlier trials have read
        loader.time_out(watchdog)
        facts = describe_loader(loader.loader)
        accumulation = job.accumulation_with(self.change)
        rhythm = Rhythm(facts.num_workers or 0, facts.prefetch_factor or DEFAULT_PREFETCH, accumulation)
        timing = Timing(job.device, rhythm, self.limits)
        batches, epochs = size_of_the_fit(job, loader.length)
        if self.instruments:
            self.instruments.start()
        yield from timing.batches(lambda: self._epoch(loader, batches))
        if self.instruments:
            self.instruments.finish()
        began = time.perf_counter()
        loader.stop()
        # Workers that are stopped early first finish their batch, which they need not at the real end of an epoch.
        # There, stopping them takes about as long as starting them: if that is unknown, half of the first wait.
        stopping_s = min(time.perf_counter() - began, loader.forking_s or loader.first_batch_s / 2)
        start = Start(loader.first_batch_s, loader.forking_s, stopping_s)
        self.speed = speed_of(timing.epochs, rhythm, start, keeps_its_workers(loader.loader), batches, epochs)
        self.samples_read = _samples_read(len(timing.epochs[0].step_ends_s), facts)

    def _epoch(self, loader: TrialLoader, most_batches: int) -> Iterator[tuple[Any, float]]:
        batches = loader.epoch()
        if most_batches != loader.length:
            batches = islice(batches, most_batches)
        if self.instruments:
            batches = self.instruments.epoch(loader.loader, batches)
        return ((batch, samples or 1) for batch, samples in _with_samples(loader.loader, batches))

    def close(self) -> None:
        super().close()
        if self.instruments:
            self.instruments.close()


def size_of_the_fit(job: Job, length: int | None) -> tuple[int, float]:
    """The batches in an epoch, and the epochs."""
    batches = job.batches_in_an_epoch(length) or BATCHES_OF_A_STREAM
    planned = job.planned_batches(batches) or ASSUMED_EPOCHS * batches
    batches = min(batches, math.ceil(planned))
    return batches, max(1.0, planned / batches)


def _trial_loader(job: Job, change: Change, samples_read: float) -> TrialLoader:
    loader = job.loader_with(change)
    batches_read = math.ceil(samples_read / (describe_loader(loader).batch_size or 1))
    return TrialLoader(loader, skipped=batches_read)


def _samples_read(steps: int, facts: Loader) -> float:
    fetched_ahead = 1 + (facts.num_workers or 0) * (facts.prefetch_factor or DEFAULT_PREFETCH)
    return (steps + fetched_ahead) * (facts.batch_size or 1)


def _with_samples(loader: Any, batches: Iterator[Any]) -> Iterator[tuple[Any, float | None]]:
    sizes, usual = batch_sizes_of(loader), describe_loader(loader).batch_size
    for index, batch in enumerate(batches):
        samples = sizes.of(batch, index)
        yield batch, usual if math.isnan(samples) else samples
