"""The one model of a fit: it knows how long the fit takes, and so what any set of fixes gains.

The host launches work and runs ahead of the GPU. Where it must wait for the GPU in each step, some of its work falls
after that wait and before the next launch, and is serial: the GPU idles for all of it. The rest overlaps the GPU, so

    a step = the serial host work + max(the overlapped host work, the GPU's work)

Workers fetch beside all this, and add a wait if they cannot keep up. What is paid once an epoch comes on top.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from gpu_callbacks.analysis.activity import Activity
from gpu_callbacks.model.assumptions import SHARED_CORE_YIELD

Cause = Activity | str  # a callback goes by its name
LARGEST_SPEEDUP = 100  # keeps a fix that removes all of the time from dividing by zero


@dataclass(frozen=True)
class Work:
    """The host's seconds in one step, with the GPU idle and with the GPU busy."""

    idle_s: float = 0.0
    overlapped_s: float = 0.0

    @property
    def seconds(self) -> float:
        return self.idle_s + self.overlapped_s

    def times(self, factor: float) -> Work:
        return Work(self.idle_s * factor, self.overlapped_s * factor)


@dataclass(frozen=True)
class Workers:
    count: int
    batch_s: float  # what one of them takes for a batch when it has a core to itself
    cpu_s: float  # the part of that in which it computes
    least_s: float = 0.0  # from one batch to the next, where the cores were seen to have no time to spare

    def times(self, factor: float) -> Workers:
        return Workers(self.count, self.batch_s * factor, self.cpu_s * factor, self.least_s * factor)

    def first_batch_s(self, cores: float) -> float:
        """The wait for a pass's first batch. All workers fetch theirs at once, and may share cores."""
        return self.batch_s + self.cpu_s * max(0.0, self.count / cores - 1)

    def wait_s(self, batches: float, step_s: float, host_cpu_s: float, cores: float, capacity: float) -> float:
        """How long training waits for them in one pass, after its first batch.

        Batches come in rounds, one from each worker, and the last round still has to be trained on. With 2 workers that
        take 50 ms each and steps of 10 ms, each round after the first is waited for 50 - 2 * 10 = 30 ms.
        """
        later_rounds = math.ceil(batches / self.count) - 1
        crowded_s = self.cpu_s / SHARED_CORE_YIELD if self.count + 1 > cores else self.cpu_s
        each_s = max((crowded_s + host_cpu_s) / cores, (self.cpu_s + host_cpu_s) / capacity)
        computing_s = (batches - self.count) * each_s
        supply_s = max(later_rounds * self.batch_s, computing_s, later_rounds * self.count * self.least_s)
        return max(0.0, supply_s - later_rounds * self.count * step_s)


@dataclass(frozen=True)
class Stage:
    """All passes over the training loader, or over the validation loader."""

    steps: float = 0
    passes: int = 1
    gpu_s: float = 0.0  # in one step, like `copy_s` and `host`
    fixed_gpu_s: float = 0.0  # the part of `gpu_s` that a batch of any size takes
    copy_s: float = 0.0
    batch_mib: float | None = None
    host: Mapping[Cause, Work] = field(default_factory=dict)
    launched_s: Mapping[Cause, float] = field(default_factory=dict)  # the parts of `gpu_s` that are not the model's
    serial: frozenset[Cause] = frozenset()
    per_epoch_s: Mapping[Cause, float] = field(default_factory=dict)  # over all passes
    fetched_share: float = 1.0  # of the batches, those whose fetch is in `host`: a pass's first is in `per_epoch_s`
    workers: Workers | None = None
    cores: float = math.inf
    cpu_capacity: float = math.inf  # in cores: less than `cores` where two of them are hyperthreads of one
    host_threads: float = 1  # the cores that the training process keeps busy while it runs

    @property
    def step_s(self) -> float:
        serial_s = sum(work.idle_s for cause, work in self.host.items() if cause in self.serial)
        return serial_s + max(self.host_s - serial_s, self.gpu_s + self.copy_s)

    @property
    def all_gpu_s(self) -> float:
        return self.steps * self.gpu_s

    @property
    def host_s(self) -> float:
        return sum(work.seconds for work in self.host.values())

    @property
    def wait_for_workers_s(self) -> float:
        if not self.workers:
            return 0.0
        # A host that waits for the GPU spins, so it needs its core for the whole step.
        host_cpu_s = self.host_threads * (self.step_s if Activity.LAUNCH in self.serial else self.host_s)
        batches = self.steps / self.passes
        return self.passes * self.workers.wait_s(batches, self.step_s, host_cpu_s, self.cores, self.cpu_capacity)

    @property
    def seconds(self) -> float:
        return self.steps * self.step_s + self.wait_for_workers_s + sum(self.per_epoch_s.values())


@dataclass(frozen=True)
class Workload:
    train: Stage
    valid: Stage = Stage()
    fixed_s: float = 0.0  # start-up, and what else happens once
    one_off_s: float = 0.0  # `fixed_s` as it was measured

    def wall_s(self) -> float:
        return self.fixed_s + self.train.seconds + self.valid.seconds

    def after(self, *fixes: Fix) -> Workload:
        workload = self
        for fix in fixes:
            workload = fix(workload)
        return workload

    def speedup(self, *fixes: Fix) -> float:
        return self.wall_s() / max(self.after(*fixes).wall_s(), self.wall_s() / LARGEST_SPEEDUP)

    def steady_speedup(self, *fixes: Fix) -> float:
        """As in a longer fit, where what happens once would not count."""
        steady_s = self.wall_s() - self.one_off_s
        return steady_s / max(self.after(*fixes).wall_s() - self.one_off_s, steady_s / LARGEST_SPEEDUP)

    def busy_pct(self) -> float:
        """Of the training steps."""
        return 100 * self.train.all_gpu_s / self.train.seconds if self.train.seconds else 0.0

    def busy_within_epochs_pct(self) -> float:
        """Without what is paid once an epoch, so that it is the same however many epochs were run."""
        return replace(self, train=replace(self.train, per_epoch_s={})).busy_pct()

    def changing(self, stages: tuple[str, ...], change: Callable[[Stage], Stage]) -> Workload:
        train, valid = self.train, self.valid
        return replace(
            self,
            train=change(train) if "train" in stages else train,
            valid=change(valid) if "valid" in stages and valid.steps else valid,
        )


Fix = Callable[[Workload], Workload]
