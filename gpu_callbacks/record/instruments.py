"""Run all the instruments of one fit."""

from __future__ import annotations

import copy
import sys
import threading
import weakref
from collections.abc import Callable, Iterable
from dataclasses import replace
from math import isnan, nan
from statistics import median
from types import FrameType
from typing import Any

import torch

from gpu_callbacks.model.containment import contained, contained_quietly
from gpu_callbacks.model.facts import Failure, Fit, Gpu, Site
from gpu_callbacks.model.secrets import masked
from gpu_callbacks.model.units import MIB
from gpu_callbacks.record.background import Ticker
from gpu_callbacks.record.card.reader import PATIENCE_S, GpuReader
from gpu_callbacks.record.clock.events import allocator_mib
from gpu_callbacks.record.clock.gradients import GradientClock
from gpu_callbacks.record.clock.steps import Pass, StepTimer
from gpu_callbacks.record.data.datasets import IN_DOUBT, Datasets
from gpu_callbacks.record.data.longest import longest_inputs
from gpu_callbacks.record.data.objects import (
    batch_sizes_of,
    describe_loader,
    describe_model,
    loaders_in,
    running_workers,
)
from gpu_callbacks.record.host.ram import Ram
from gpu_callbacks.record.host.resources import Cores
from gpu_callbacks.record.memory import failure
from gpu_callbacks.record.memory.census import PART as CENSUS
from gpu_callbacks.record.recording import Recording
from gpu_callbacks.record.source.reader import ProgramReader
from gpu_callbacks.record.stacks.frames import Anchor
from gpu_callbacks.record.stacks.places import StackReader, name_callbacks
from gpu_callbacks.record.stacks.tally import Tally, make_site
from gpu_callbacks.record.stacks.training import StackSampler
from gpu_callbacks.record.stacks.workers import WorkerSamplers

# The time between samples of the GPU and the CPU. NVML has a new figure about every 0.2 s. Longer fits are sampled less
# often, to cost less, but so that a sample still comes within `SETTLED_AFTER_S` of each step, with NVML's lag.
SHORTEST_INTERVAL_S, LONGEST_INTERVAL_S = 0.2, 0.7
INTERVAL_PER_S = 1 / 25  # the interval grows with the fit, so that one of 5 s or more has at least 25 samples
LONGEST_MESSAGE = 1000  # characters of an exception: enough for all the figures in PyTorch's out-of-memory error
_KEPT_OVER_PASSES = (
    *("batch_mib", "batch_dtype", "batch_pinned", "batch_gpu_mib", "token_batch", "shutdown_s", "queued_s"),
)


class Instruments:
    def __init__(
        self,
        recording: Recording,
        interval: float | None,
        callbacks: Iterable[Any] = (),
        top: FrameType | None = None,
        user_file: str | None = None,
        stage: Callable[[], str] | None = None,
    ) -> None:
        """`top` is the frame of the framework's fit. `stage` tells which stage a starting worker loads for."""
        self.recording, self._fit, self._interval = recording, recording.fit, interval
        self.timer = timer = StepTimer(recording)
        self._tally, self._reader = Tally(), StackReader(name_callbacks(callbacks), user_file)
        self.stacks = StackSampler(timer, recording, self._tally, self._reader, top and Anchor.at(top))
        timer.on_first_batch = self.stacks.note_training_loop
        self._thread = threading.current_thread()
        self.gradients = GradientClock(self._fit)
        self.census = timer.census
        self._cores = Cores()
        self.ram = Ram()
        self._datasets = Datasets(self._fit.faults)
        self._program = ProgramReader(self._fit)
        self._gpus: GpuReader | None = None
        self._workers: WorkerSamplers | None = None
        self._tickers: list[Ticker] = []
        self._rows_before_training = 0
        self._before_training_mib: float | None = None
        self._loaders: list[weakref.ref[Any]] = []  # of the latest pass
        if not self._fit.light:
            with contained(self._fit.faults, "sampling in loader workers"):
                self._workers = WorkerSamplers(
                    self._tally, stage or (lambda: timer.stage), user_file, self.stacks.restore_interval
                )

    def start(self) -> None:
        self._tickers = [Ticker("sampling", self._fit.faults, self._sample)]
        if not self._fit.light:
            self._tickers.append(Ticker("stack sampling", self._fit.faults, self.stacks.tick))

    def device_in_use(self) -> str | None:
        """The device on which this process holds tensors."""
        if torch.cuda.is_initialized():
            held = [torch.cuda.memory_allocated(index) for index in range(torch.cuda.device_count())]
            return f"cuda:{held.index(max(held))}" if any(held) else None
        on_apple_gpu = self._fit.cuda and self._fit.cuda.other_gpu == "mps" and torch.mps.current_allocated_memory()
        return "mps" if on_apple_gpu else None

    def use_device(self, device: str) -> None:
        fit = self._fit
        fit.device = device
        if not fit.on_cuda:
            self.timer.use_device(device)
            return
        index = torch.device(device).index
        fit.gpu = own = torch.cuda.current_device() if index is None else index
        fit.device = f"cuda:{own}"
        self.timer.use_device(fit.device)
        self.stacks.use_gpu(fit.device)
        # Read the other cards too, unless other ranks on this machine do that.
        others = [other for other in range(torch.cuda.device_count()) if other != own and fit.local_ranks == 1]
        cards = [torch.cuda.get_device_properties(one) for one in (own, *others)]
        fit.machine.gpus = [Gpu(own, cards[0].name, cards[0].total_memory / MIB, f"{cards[0].major}.{cards[0].minor}")]
        gpus = GpuReader(fit, [str(card.uuid) for card in cards], lambda: self.timer.memory.reserved)
        if not self.timer.counts["train"]:
            gpus.measure_other_processes(torch.cuda.current_stream(own).query)
        self._gpus = gpus

    def begin_pass(self, stage: str, epoch: int, source: Any, model: Any, in_doubt: bool = False) -> Pass:
        """`in_doubt`: the pass may be training or validation. It adds to neither's facts until `settle_pass`."""
        self.timer.pass_began(stage)
        self._loaders = [weakref.ref(one) for one in loaders_in(source)]
        if self._before_training_mib is None and torch.cuda.is_initialized():  # a plain loop's device is not known yet
            held_mib = allocator_mib(self._fit.device or "cuda").allocated
            self._before_training_mib = None if isnan(held_mib) else round(held_mib, 1)
            self.timer.keepers.training_begins(held_mib)
        current = Pass(stage, epoch, describe_loader(source), sizes=batch_sizes_of(source), in_doubt=in_doubt)
        current.first_row = self.recording.step_count
        if in_doubt:
            self._datasets.examine(IN_DOUBT, source)
            self.recording.in_doubt_from = current.first_row
        else:
            self._note_facts(current, stage, source, model)
        return current

    def settle_pass(self, current: Pass, stage: str, epoch: int, source: Any, model: Any) -> None:
        """Give a pass that was in doubt its stage."""
        first_batch = {name: getattr(current.loader, name) for name in _KEPT_OVER_PASSES}
        current.loader, current.sizes = replace(describe_loader(source), **first_batch), batch_sizes_of(source)
        self._note_facts(current, stage, source, model)
        if stage == "train":
            self.timer.turn_to_training(current, epoch)
        current.in_doubt, self.recording.in_doubt_from = False, None

    def _note_facts(self, current: Pass, stage: str, source: Any, model: Any) -> None:
        self._datasets.examine(stage, source)
        self._program.look(stage, source, model)
        if known := self._fit.loaders.get(stage):
            shutdown_s = known.shutdown_s + current.loader.shutdown_s
            current.loader = replace(current.loader, **{name: getattr(known, name) for name in _KEPT_OVER_PASSES})
            current.loader.shutdown_s = shutdown_s
        elif self._workers and stage == "train":
            self._workers.adopt(running_workers(source))
            self._rows_before_training = current.first_row
            if self._rows_before_training:  # validation before the first training step is start-up
                self._workers.forget_samples()
        if self._workers and current.loader.persistent_workers:
            self._workers.settle_stage(running_workers(source), stage)
        self._fit.loaders = {**self._fit.loaders, stage: current.loader}
        if stage == "train":
            self.gradients.follow(model)
        trainable_pct = describe_model(model, self._fit.model)
        current.trainable_pct = nan if trainable_pct is None else trainable_pct
        self.census.pass_began(stage, model, trainable_pct or 0.0)
        if stage == "train":
            self.timer.operations.training_began(model, trainable_pct)

    def _sample(self, fresh_processes: bool = False) -> float:
        began = self.recording.now()
        readings = []
        if self._gpus and "reading the GPU" not in self._fit.faults:
            with contained(self._fit.faults, "reading the GPU"):
                readings = [vars(reading) for reading in self._gpus.read(fresh_processes)]
        host = {"cpu_pct": self._cores.busy_pct()}
        if "reading RAM" not in self._fit.faults:
            with contained(self._fit.faults, "reading RAM"):
                host |= self.ram.read(self.recording.size_bytes)
        if self._workers and "sampling in loader workers" not in self._fit.faults:
            with contained(self._fit.faults, "sampling in loader workers"):
                host["loader_cpu_pct"], host["loader_runqueue_pct"] = self._workers.collect()
        now = self.recording.now()
        for reading in readings or [{}]:
            self.recording.add_sample({"time_s": now, **host, **reading})
        interval = self._interval or min(LONGEST_INTERVAL_S, max(SHORTEST_INTERVAL_S, now * INTERVAL_PER_S))
        return max(interval - (now - began), interval / 2)  # rest even after a slow sample

    def waiting_at(self) -> Site:
        """The line on which the awaited batch is stuck, in a worker or in the training thread."""
        loader = self._fit.loaders.get(self.timer.stage)
        in_worker = self._workers.latest if self._workers and loader and loader.num_workers else None
        return make_site(self.timer.stage, "fetch", in_worker or self.stacks.place())

    def facts(self) -> Fit:
        """A copy of what is known now."""
        fit = copy.deepcopy(replace(self._fit, faults=self._fit.faults.copy()))
        fit.wall_s, fit.sites = round(self.recording.now(), 4), self.stacks.sites()
        fit.copies, fit.gradients_ms = self.stacks.copies(), self.gradients.usual_ms()
        self._datasets.fill(fit.loaders)
        fit.program = self._program.facts(self._datasets.image_files(), fit.sites)
        if "train" in fit.loaders:
            self.timer.other_threads.fill(fit.loaders["train"])
        fit.model.anomaly_mode = self.stacks.saw_anomaly_mode
        for stage, loader in fit.loaders.items():
            loader.shutdown_s = round(loader.shutdown_s, 4)
            batches = self.timer.counts[stage] - (self._rows_before_training if stage == "valid" else 0)
            if self._workers and self._workers.fetch_s[stage] and batches > 0:
                loader.worker_batch_ms = round(1000 * self._workers.fetch_s[stage] / batches, 3)
            if self._workers:
                loader.worker_cores = len(self._workers.cpus[stage]) or None
            if self._workers and (starts := self._workers.start_s[stage].copy()):
                loader.worker_start_ms = round(1000 * median(starts), 3)
        return fit

    def finish(self, error: BaseException | None) -> Fit:
        on_training_thread = threading.current_thread() is self._thread
        if on_training_thread and error is None:
            with contained(self._fit.faults, "recording steps"):
                self.timer.end_step()  # a step stays open if the program left the loop and kept its iterator
        wall_s = round(self.recording.now(), 4)
        try:
            if on_training_thread and "CUDA error" not in str(error):
                self.timer.read_gpu(last=True)
            if error is not None:
                held_mib = self.timer.memory.allocated, self.timer.memory.reserved
                allocated, reserved = (None if isnan(mib) else round(mib, 1) for mib in held_mib)
                message = masked(" ".join(str(error).split()))[:LONGEST_MESSAGE]
                self._fit.failure = Failure(type(error).__name__, message, self.timer.stage, allocated, reserved)
                if on_training_thread and isinstance(error, torch.OutOfMemoryError):
                    with contained(self._fit.faults, CENSUS):
                        self._look_at_the_failed_step(error, self._fit.failure)
            stopped = [ticker.stop(2 * PATIENCE_S) for ticker in self._tickers]  # a sample may be waiting for NVML
            if stopped and all(stopped):
                with contained(self._fit.faults, "sampling"):
                    self._sample(fresh_processes=True)
            if error and self._fit.failure and self._fit.failure.forward_share and not self._fit.light:
                self._measure_the_whole_step(error, self._fit.failure)
            return replace(self.facts(), wall_s=wall_s, finished=True)
        finally:
            self.close()

    def _look_at_the_failed_step(self, error: BaseException, facts: Failure) -> None:
        facts.phase, facts.batch_size = failure.phase_of(error), self.timer.batch_size
        facts.in_half_precision = failure.ran_in_half_precision(error, bool(self._fit.model.reduced_precision))
        facts.before_training_mib = self._before_training_mib
        facts.also_imported = [name for name in ("jax", "tensorflow") if name in sys.modules]
        trainee = self.census.trainee(or_model=failure.model_in(error))
        if trainee and trainee.is_readable:
            self._fit.holders = trainee.holders()
            facts.forward_share = failure.forward_share(error, trainee.model) if facts.phase == "forward" else 1.0
        if trainee and trainee.is_readable and self._fit.loaders:
            self.timer.keepers.memory_ran_out(error, trainee.model, trainee.optimizers)
        elif not self._fit.loaders and (model := failure.model_in(error)) is not None:  # in moving it to the GPU
            self.timer.keepers.training_begins(allocator_mib(self.device_in_use() or "").allocated)
            self.timer.keepers.memory_ran_out(error, model, [])

    def _measure_the_whole_step(self, error: BaseException, facts: Failure) -> None:
        """It takes seconds, so it comes after the last sample."""
        trainee = self.census.trainee(or_model=failure.model_in(error))
        if not (trainee and trainee.is_readable and facts.stage == "train" and "train" in self._fit.loaders):
            return
        with contained_quietly("measuring the failed step"):
            from gpu_callbacks.record.memory.rehearsal.cures import Rehearser

            self._datasets.fill(self._fit.loaders)
            if len(self._loaders) == 1:
                facts.longest_inputs = longest_inputs(
                    self._loaders[0](), self._fit.loaders["train"], self.timer.outline
                )
            Rehearser(trainee, facts, self._fit.source).fill(error, self.timer.outline)

    def close(self) -> None:
        for ticker in self._tickers:
            ticker.stop(0)
        self.stacks.restore_interval()
        for instrument in (self.timer, self.gradients, self.census, self._workers, self._gpus):
            if instrument:
                instrument.close()
