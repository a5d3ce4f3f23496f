"""A model of a loader feeding a step, to predict what another number of workers would give."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from gpu_callbacks.analysis.timeline import Timeline, weighted_mean
from gpu_callbacks.model.tables import Floats

FORK_S = 0.035  # to start and to stop one worker
SPAWN_S = 3.0  # a spawned worker imports torch and the user's script again
HANDOVER_S, HANDOVER_S_PER_MIB = 0.001, 0.0007  # a worker puts a batch into shared memory
RECEIVE_S = 0.0015  # and the training thread maps it
WORKER_MIB = {"fork": 150.0, "spawn": 700.0}
MOST_WORKERS, MOST_WORKERS_PER_CORE = 32, 8
NEARLY_ALL = 0.95  # of the best speed


@dataclass(frozen=True)
class Plan:
    workers: int
    persistent: bool
    saved_s: float


class Pipeline:
    """Arrays have an element per pass over the loader."""

    def __init__(self, timeline: Timeline, stage: str = "train", movable: float = 1.0) -> None:
        """`movable` is the share of the wait that is the dataset's, and that workers can take over."""
        self._timeline, self.loader = timeline, timeline.loader(stage)
        self.workers = self.loader.num_workers or 0
        self._rows = rows = timeline.train if stage == "train" else timeline.valid
        sums = rows.assign(batches=1, first_wait=rows.waited * rows["first"], rest=rows.seconds - rows.waited)
        sums["rest"] -= rows.paused * rows["first"]
        passes = sums.groupby(rows["first"].cumsum())[
            ["batches", "first", "first_wait", "waited", "data", "rest"]
        ].sum()
        self._timed: Floats = passes.batches.to_numpy(float)
        self._starts = passes["first"].to_numpy(float)  # 0 for the pass whose first batch was start-up
        self._batches: Floats = self._timed + 1 - self._starts
        self._first_wait = passes.first_wait.to_numpy(float)
        self._waited = passes.waited.to_numpy(float) * movable
        self._fetched: Floats = passes.data.to_numpy(float) * movable
        self._step: Floats = (passes.rest + passes.waited * (1 - movable)).to_numpy(float) / self._timed

    @cached_property
    def shares(self) -> tuple[float, float] | None:
        """Of its fetching time, what the loader spent computing, and waiting for a core."""
        steps, weights = self._timeline.steps.loc[self._rows.index], self._rows.data
        if self.workers:
            weights = self._rows.seconds
        if (cpu := weighted_mean(steps.loader_cpu_pct, weights)) is None:
            return None
        return min(cpu, 100) / 100, (weighted_mean(steps.loader_runqueue_pct, weights) or 0) / 100

    def _later_wait(self, batch_s: Floats, workers: int, core_bound_s: Floats) -> Floats:
        """Batches come in rounds, one from each worker, and the last round still has to be trained on."""
        rounds = np.ceil(self._batches / workers)
        supply = np.maximum((rounds - 1) * batch_s, (self._batches - workers) * core_bound_s)
        return np.asarray(np.maximum(0, supply - (rounds - 1) * workers * self._step))

    @cached_property
    def batch_s(self) -> Floats:
        """What one worker takes for one batch: the figure that makes the model wait as long as the fit did."""
        if not self.workers:
            return self._fetched / self._timed
        later_rounds = np.ceil(self._batches / self.workers) - 1
        later_wait = np.maximum(0, self._waited - self._first_wait)
        implied = self.workers * self._step + later_wait / np.maximum(later_rounds, 1)
        starved = (later_wait > 0.1 * self._timed * self._step) & (later_rounds > 0)
        measured = (self.loader.worker_batch_ms or 0) / 1000
        return np.where(starved, implied, np.minimum(measured, implied) if later_rounds.any() else measured)

    @cached_property
    def restart_s(self) -> float:
        """What first batches waited for beyond their own fetching."""
        if not self.workers or self.loader.persistent_workers:
            return 0.0
        return float(np.maximum(0, self._first_wait - self.batch_s)[1:].sum())

    @cached_property
    def _host_cpu_s(self) -> float:
        """Core time that the training process needs for a step."""
        timeline = self._timeline
        if timeline.fit.device == "cpu":
            return float(self._step.mean()) * min(timeline.fit.model.threads or 1, timeline.cores or 1)
        return float(timeline.train.host.mean() + timeline.train.other.median())  # waiting for the GPU spins

    def _start_s(self, workers: int, cores: float) -> float:
        if self.workers and self._starts.any() and not self.loader.persistent_workers:
            measured = np.maximum(0, self._first_wait - self.batch_s)[self._starts > 0].mean()
            return float(max(measured, FORK_S * workers))
        return FORK_S * workers if self.loader.start_method in ("fork", None) else SPAWN_S * max(1, workers / cores)

    def wait_with(self, workers: int, persistent: bool, cores: float) -> float:
        """The whole wait for batches, with what starting workers adds to start-up."""
        cpu_share, queued_share = self.shares or (1.0, 0.0)
        handover = 0.0 if self.workers else HANDOVER_S + HANDOVER_S_PER_MIB * (self.loader.batch_mib or 0)
        cpu, alone = self.batch_s * cpu_share + handover, self.batch_s * (1 - queued_share) + handover
        first = alone + cpu * max(0, workers / cores - 1)
        # Receiving a batch is hidden only by work that is still queued.
        receiving = self._timed * max(0, RECEIVE_S - self._rows.lag_after.median())
        later = np.maximum(receiving, self._later_wait(alone, workers, (cpu + self._host_cpu_s + RECEIVE_S) / cores))
        start = self._start_s(workers, cores)
        at_startup = start - (self._start_s(self.workers, cores) if self.workers else 0) + (first - self.batch_s)[0]
        restarts = 0 if persistent else start * self._starts[1:].sum()
        return float((first * self._starts + later).sum() + restarts + max(0, at_startup))

    @property
    def wait_s(self) -> float:
        return float(self._waited.sum())

    @property
    def passes(self) -> int:
        return len(self._timed)

    def most_workers(self, cores: float) -> int:
        if self.loader.unsharded:
            return max(1, self.workers)
        cpu_share = sum(self.shares or (1.0,))
        limit = min(MOST_WORKERS, MOST_WORKERS_PER_CORE * cores, np.ceil(cores / max(cpu_share, 0.01) - 0.25))
        if free := self._timeline.fit.machine.ram_free_mib:
            each = WORKER_MIB.get(self.loader.start_method or "fork", WORKER_MIB["spawn"])
            each += (self.loader.batch_mib or 0) * ((self.loader.prefetch_factor or 2) + 1)
            limit = min(limit, self.workers + free / 2 / self._timeline.fit.local_ranks / each)
        return max(1, int(limit))


def best_plan(timeline: Timeline, pipelines: list[Pipeline], cores: float) -> Plan | None:
    """The fewest workers that get nearly all of the gain. The first pipeline is the training loader's."""
    train = pipelines[0]
    persistent = timeline.fit.source != "fastai" and (train.loader.persistent_workers or train.passes > 1)
    plans = [
        Plan(workers, persistent, sum(one.wait_s - one.wait_with(workers, persistent, cores) for one in pipelines))
        for workers in range(train.workers + 1, train.most_workers(cores) + 1)
    ]
    best = max((timeline.speedup(plan.saved_s) for plan in plans), default=0)
    return next((plan for plan in plans if timeline.speedup(plan.saved_s) >= NEARLY_ALL * best), None)
