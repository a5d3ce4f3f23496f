"""One fit on one rank, with the figures that several rules need."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from gpu_callbacks.analysis.budget import Budget
from gpu_callbacks.model.facts import Fit, Loader
from gpu_callbacks.model.report import Stretch
from gpu_callbacks.model.tables import NVML_LAG_S, RunData, durations, mean_over

ENOUGH_STEPS = 5
ENOUGH_S = 1.0  # NVML averages over up to a second, so it says little about less
NEIGHBOUR_UTIL_PCT = 20  # a desktop stays below this
WARM_UP_STEPS = 4
NVML_ERROR = 0.1  # how far its utilisation may be off, as a share of the time


def known(value: Any, digits: int = 1) -> float | None:
    """A plain rounded float, or None for whatever was not measured."""
    return None if value is None or pd.isna(value) or np.isinf(value) else round(float(value), digits)


def weighted_mean(values: pd.Series[float], weights: pd.Series[float]) -> float | None:
    total = weights[values.notna()].sum()
    return float((values * weights).sum() / total) if total > 0 else None


class Timeline:
    def __init__(self, run: RunData, fit: Fit) -> None:
        self.run, self.fit = run, fit
        self.steps, self.all_samples = run.rows(fit)

    @cached_property
    def samples(self) -> pd.DataFrame:
        """Of the training device. A log or a watched command has no such device: there, of the cards that work."""
        samples = self.all_samples
        if self.fit.gpu is not None:
            return samples[samples.gpu.fillna(self.fit.gpu) == self.fit.gpu]
        if self.fit.command and self.fit.command.gpus:
            samples = samples[samples.gpu.isin(self.fit.command.gpus)]
        elif self.fit.command:
            return samples
        means = samples.groupby("gpu").gpu_util_pct.mean()
        working = means[(means >= 5) | (means == means.max())].index if means.max() > 0 else means.index
        return samples[samples.gpu.isin(working)] if len(working) else samples

    @property
    def from_outside(self) -> bool:
        return self.fit.source in ("nvidia-smi", "watch")

    @cached_property
    def wall_s(self) -> float | None:
        last = known(self.steps.time_s.max(), 4)
        return self.fit.wall_s if last is None else max(last, self.fit.wall_s or 0)

    @cached_property
    def startup_steps(self) -> int:
        """The first pays for starting workers, autotuning and compiling. Compiling may go on for a few more."""
        ms = self.steps.compute_ms
        slow = np.flatnonzero(ms[: min(WARM_UP_STEPS, len(ms) // 4)] > max(1000 * ENOUGH_S, 20 * ms.median()))
        return int(slow[-1]) + 1 if len(slow) else 1

    @cached_property
    def startup_s(self) -> float:
        return float(self.steps.time_s.iloc[self.startup_steps - 1]) if len(self.steps) else self.wall_s or 0.0

    @property
    def steady_s(self) -> float:
        return (self.wall_s or 0) - self.startup_s

    @cached_property
    def rows(self) -> pd.DataFrame:
        """The steps after start-up, in seconds. `waited` and `paused` are what the GPU's queue did not hide."""
        steps = self.steps
        data, other, on_gpu = steps.data_ms.fillna(0) / 1000, steps.other_ms.fillna(0) / 1000, steps.compute_ms / 1000
        host = (steps.host_ms / 1000).fillna(on_gpu)
        if steps.gap_ms.notna().any():  # a step without a gap was still queued when the fit ended
            gap = steps.gap_ms.fillna(0) / 1000
        else:
            gap = (steps.time_s.diff() - on_gpu).fillna(data + other)
        exposed = gap.clip(0, data + other)
        waited = np.minimum(exposed, data)
        # How far the GPU ran behind the host at the end of each step. It is zero whenever the queue drains.
        ahead = (gap + on_gpu - (data + other + host)).cumsum()
        floor = ahead.clip(upper=ahead - (on_gpu - host)).rolling(200, min_periods=1).min()
        stage_epoch = steps.epoch.groupby(steps.stage).diff().fillna(1)
        rows = pd.DataFrame(
            {
                "train": steps.stage == "train",
                "first": (steps.batch == 0).fillna(stage_epoch != 0).astype(bool),
                "data": data,
                "other": other,
                "host": host,
                "on_gpu": on_gpu,
                "waited": waited,
                "paused": exposed - waited,
                "seconds": gap + on_gpu,
                "lag_before": ahead - (on_gpu - host) - floor,
                "lag_after": ahead - floor,
                "util": self._util_on_gpu_clock(steps.time_s + ahead - floor, gap + on_gpu),
                "trainable_pct": steps.trainable_pct,
            }
        )
        return rows.iloc[self.startup_steps :]

    def _util_on_gpu_clock(self, ends: pd.Series[float], seconds: pd.Series[float]) -> Any:
        """The table's column follows the host, which may be many steps ahead."""
        samples = self.samples.dropna(subset=["time_s", "gpu_util_pct"])
        if not (len(samples) and len(ends)):
            return self.steps.gpu_util_pct
        times, util = samples.time_s.to_numpy(float) - NVML_LAG_S, samples.gpu_util_pct.to_numpy(float)
        return mean_over(np.asarray(ends - seconds), np.asarray(ends), times, util, 2 * ENOUGH_S)

    @cached_property
    def train(self) -> pd.DataFrame:
        return self.rows[self.rows.train]

    @cached_property
    def valid(self) -> pd.DataFrame:
        return self.rows[~self.rows.train]

    @property
    def has_steps(self) -> bool:
        return len(self.train) + 1 >= ENOUGH_STEPS and "recording steps" not in self.fit.faults

    def util_between(self, begin_s: float, end_s: float) -> float | None:
        """The mean utilisation. A sample stands for the time since the one before."""
        if self.samples.gpu_util_pct.notna().any():
            samples = self.samples.dropna(subset="gpu_util_pct")
            util, ends = samples.gpu_util_pct, samples.time_s - NVML_LAG_S
            begins = ends.shift(fill_value=begin_s)
        else:
            util, ends = self.steps.gpu_util_pct, self.steps.time_s
            begins = ends - durations(self.steps)
        return weighted_mean(util, ends.clip(begin_s, end_s) - begins.clip(begin_s, end_s))

    @cached_property
    def util_pct(self) -> float | None:
        if self.from_outside:
            return None if self.fit.device == "cpu" else known(self.samples.gpu_util_pct.mean(), 2)
        return known(self.util_between(0, self.wall_s or 0))

    @cached_property
    def active_samples(self) -> pd.DataFrame:
        """A watched command's first and last seconds are imports and clean-up, if its work is seen between them."""
        if self.fit.command and not self.fit.command.gpus:
            return self.samples.iloc[:0]
        working = self.samples.index[self.samples.gpu_util_pct > 0]
        return self.samples.loc[working[0] : working[-1]] if self.fit.command and len(working) else self.samples

    @cached_property
    def steady_util_pct(self) -> float | None:
        """After start-up, and None unless there is enough of it to judge by."""
        if self.from_outside:
            util = self.active_samples.gpu_util_pct
            return float(util.mean()) if util.count() >= ENOUGH_STEPS else None
        measured_s = self.rows.seconds[self.rows.util.notna()].sum()
        if not self.has_steps or self.steady_s < ENOUGH_S or measured_s < self.rows.seconds.sum() / 2:
            return None
        return self.util_between(self.startup_s, self.wall_s or 0)

    @cached_property
    def busy_s(self) -> float | None:
        """How long kernels ran during the training steps after start-up."""
        if self.steady_util_pct is None:
            return None
        in_validation = min((self.valid.util * self.valid.seconds).sum() / 100, self.valid.on_gpu.sum())
        return float(np.clip(self.steady_util_pct / 100 * self.steady_s - in_validation, 0, self.train.on_gpu.sum()))

    @cached_property
    def has_neighbours(self) -> bool:
        """Other processes that may be in the utilisation. Those that were idle when the fit began are not."""
        listed, before = self.samples.other_processes.dropna(), self.fit.util_before_pct
        idle = listed.iloc[0] if len(listed) and before is not None and before < NEIGHBOUR_UTIL_PCT else 0
        return bool((listed > idle).any())

    @cached_property
    def wait_s(self) -> float:
        """Waiting for training batches that cost time. Transforms on the GPU run in the wait, and are not idle."""
        waited = float(self.train.waited.sum())
        if self.steady_util_pct is None or self.has_neighbours:
            return waited
        return min(waited, self.steady_s * (1 - self.steady_util_pct / 100 + NVML_ERROR))

    @cached_property
    def pause_s(self) -> float:
        """Time between steps, and after the last, that the GPU's queue did not hide."""
        if not len(self.rows):
            return self.steady_s
        still_queued = self.steps.gap_ms.notna().any() and pd.isna(self.steps.gap_ms.iloc[-1])
        tail = (self.wall_s or 0) - self.steps.time_s.iloc[-1] - self.rows.lag_after.iloc[-1]
        return float(self.rows.paused.sum() + (0 if still_queued else max(0, tail)))

    def loader(self, stage: str = "train") -> Loader:
        """From the table where the facts are missing, as in a flat CSV."""
        if stage in self.fit.loaders:
            return self.fit.loaders[stage]
        steps = self.steps[self.steps.stage == stage]
        workers, size = known(steps.num_workers.max()), known(steps.batch_size.max())
        return Loader(None if workers is None else int(workers), None if size is None else int(size))

    @property
    def cores(self) -> float | None:
        """This rank's share of the machine's."""
        return self.fit.machine.cores and self.fit.machine.cores / (1 if self.fit.own_cores else self.fit.local_ranks)

    @property
    def total_mib(self) -> float | None:
        return (
            known(self.samples.mem_total_mib.max()) or known(self.steps.mem_total_mib.max()) or self.fit.card.memory_mib
        )

    @property
    def used_mib(self) -> float | None:
        return known(self.samples.mem_used_mib.max()) or known(self.steps.mem_used_mib.max())

    @property
    def samples_per_s(self) -> float | None:
        samples = known(self.steps.batch_size[self.steps.stage == "train"].sum(min_count=1))
        return samples / self.wall_s if samples and self.wall_s else None

    def speedup(self, saved_s: float) -> float:
        wall_s = self.wall_s or 0
        return round(wall_s / max(wall_s - saved_s, wall_s / 100), 2)

    @cached_property
    def stretches(self) -> list[Stretch]:
        """Training steps alone, so that start-up and validation do not blur the comparison."""
        train, found = self.train, []
        trainable = train.trainable_pct.round(2).fillna(-1)
        for _, rows in train.groupby((trainable != trainable.shift()).cumsum()):
            steps, seconds = self.steps.loc[rows.index, ["epoch", "batch_size"]], rows.seconds.sum()
            samples = known(steps.batch_size.sum(min_count=1))
            found.append(
                Stretch(
                    self.fit.fit,
                    int(steps.epoch.iloc[0]),
                    int(steps.epoch.iloc[-1]),
                    known(rows.trainable_pct.iloc[0], 2),
                    known(weighted_mean(rows.util, rows.seconds)) if seconds >= ENOUGH_S / 2 else None,
                    known(samples / seconds) if samples and seconds > 0 else None,
                )
            )
        return found or [Stretch(self.fit.fit, 0, 0, known(self.steps.trainable_pct.max(), 2), None, None)]

    @cached_property
    def siblings(self) -> list[Timeline]:
        """The other fits of the same callback."""
        own = self.fit
        fits = [fit for fit in self.run.fits if (fit.callback, fit.rank) == (own.callback, own.rank) and fit is not own]
        return [Timeline(self.run, fit) for fit in fits]

    @cached_property
    def other_ranks(self) -> list[Timeline]:
        return [Timeline(self.run, fit) for fit in self.run.ranks(self.fit.fit) if fit is not self.fit]

    @cached_property
    def budget(self) -> Budget:
        return Budget(self)
