"""Trials that are not timed: one finds the largest sample, and one shows whether a whole fit would have room."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import islice, pairwise
from typing import Any

import torch

from gpu_callbacks.record.data.objects import describe_loader
from gpu_callbacks.tuning.batches import bytes_of
from gpu_callbacks.tuning.feed import Feed
from gpu_callbacks.tuning.loaders import TrialLoader, is_indexed
from gpu_callbacks.tuning.trials import TrialRun
from gpu_callbacks.tuning.watchdog import Watchdog

PROBED_ACCUMULATION = 2  # the second batch runs with gradients held, and later ones need no more than that
STEPS_AFTER_AN_UPDATE = 3  # a whole update with the optimiser's state in place, and gradients left for validation
MOST_STEPS = 70  # to wait for an update: a step may accumulate 64 batches itself, and fp16 skips its first updates
VALID_BATCHES = 5  # the last three show what each leaves behind: until then, the first outputs are not copied


@dataclass
class Samples:
    """What is known of a loader's samples."""

    batch_size: int | None = None
    count: int | None = None
    drops_last: bool = False
    read: int = 0
    largest: Any = None  # its index, if they differ in size


@dataclass
class Scan(TrialRun):
    """Reads samples one at a time, and does not train."""

    of_validation: bool
    seconds: float
    samples: Samples = field(default_factory=Samples, init=False)

    def before_training(self) -> None:
        job = self.job
        present = job.valid_loader_with({}) if self.of_validation else job.loader
        if present is None or not (self.of_validation or job.can_change_batch_size()):
            return
        self.samples.batch_size = describe_loader(present).batch_size
        single = {"valid_batch_size": 1} if self.of_validation else {"batch_size": 1}
        loader = job.valid_loader_with(single) if self.of_validation else job.loader_with(single)
        if is_indexed(loader):
            self.loader = TrialLoader(loader, skipped=-1)  # sorted samples have their largest at one of the ends
            self.samples.count, self.samples.drops_last = self.loader.length, self.loader.drops_last

    def train(self, feed: Feed) -> None:
        for _ in feed:
            pass

    def batches(self, watchdog: Watchdog) -> Iterator[Any]:
        if not self.loader:
            return
        self.loader.time_out(watchdog)
        order, sizes, began = self.loader.note_the_order(), [], time.perf_counter()
        for batch in self.loader.epoch():
            sizes.append(bytes_of(batch))
            yield batch
            if time.perf_counter() - began > self.seconds:
                break
        self.loader.stop()
        self.samples.read = len(sizes)
        if len(set(sizes)) > 1:
            self.samples.largest = order[sizes.index(max(sizes))]


@dataclass
class Probe(TrialRun):
    """Trains, and may then validate, with the largest sample in each batch and a `margin` of the GPU set aside.

    Its `change` accumulates two batches at most, so that it is short whatever the real `accumulation`.
    """

    accumulation: int
    margin: float
    training: Samples
    validation: Samples | None
    waits_for_an_update: bool
    is_validating: bool = field(default=False, init=False)
    _updates: int = field(default=0, init=False)
    _set_aside: list[torch.Tensor] = field(default_factory=list, init=False)
    _exit: ExitStack = field(default_factory=ExitStack, init=False)

    def before_training(self) -> None:
        if self.job.device.type == "cuda":
            self._take(self.margin * torch.cuda.mem_get_info(self.job.device)[1])
        self._exit.enter_context(self.job.telling_of_updates(self._note_an_update))
        self.loader = TrialLoader(self.job.loader_with(self.change), 0, self.training.largest)

    def batches(self, watchdog: Watchdog) -> Iterator[Any]:
        batches = self._endless(watchdog)
        for step, batch in enumerate(islice(batches, MOST_STEPS)):
            if step == 0 and self.job.framework.fetches_a_whole_accumulation:
                # It still holds one update's batches while it fetches those of the next.
                self._take(2 * max(0, self.accumulation - PROBED_ACCUMULATION) * bytes_of(batch))
            yield batch
            if self._updates or not self.waits_for_an_update:
                break
        batch = None
        yield from islice(batches, STEPS_AFTER_AN_UPDATE)
        assert self.loader
        self.loader.stop()

    def valid_batches(self, watchdog: Watchdog, has_trained: bool) -> tuple[Iterator[Any], Any] | None:
        """Validating first matters too: the optimiser's state then lands in its blocks, and splits them for good."""
        if self.validation is None or not (has_trained or self.job.validates_first):
            return None
        self.is_validating = True
        loader = TrialLoader(self.job.valid_loader_with(self.change), 0, self.validation.largest)
        self._exit.callback(loader.kill)
        return self._validate(loader, watchdog, has_trained), loader.loader

    def _validate(self, loader: TrialLoader, watchdog: Watchdog, is_whole: bool) -> Iterator[Any]:
        """Outputs that are kept for a metric pile up over the whole set, and are copied once when they are joined."""
        loader.time_out(watchdog)
        in_use = []
        for batch in islice(loader.epoch(), VALID_BATCHES):
            yield batch
            in_use.append(self._bytes_in_use())
        loader.stop()
        if is_whole and len(in_use) == VALID_BATCHES:
            kept = min(after - before for before, after in pairwise(in_use[1:]))
            self._take(kept * max(0, 2 * self.job.valid_batches(loader.length or 0) - VALID_BATCHES))
        self.is_validating = False

    def _bytes_in_use(self) -> int:
        """As they were asked for. The allocator's blocks are larger by an amount that varies."""
        stats = torch.cuda.memory_stats(self.job.device) if self.job.device.type == "cuda" else {}
        return int(stats.get("requested_bytes.all.current", 0))

    def _endless(self, watchdog: Watchdog) -> Iterator[Any]:
        assert self.loader
        self.loader.time_out(watchdog)
        for _ in range(MOST_STEPS + STEPS_AFTER_AN_UPDATE):  # an epoch may be one batch
            yield from self.loader.epoch()

    def _note_an_update(self) -> None:
        self._updates += 1

    def _take(self, size: float) -> None:
        if size > 0 and self.job.device.type == "cuda":
            self._set_aside.append(torch.empty(int(size), dtype=torch.uint8, device=self.job.device))

    def close(self) -> None:
        self._set_aside.clear()
        self._exit.close()
        super().close()
