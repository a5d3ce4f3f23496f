"""The table of epochs, from steps that may arrive a few at a time."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from math import isnan, nan
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpu_callbacks.model.facts import Fit

Arrays = dict[str, NDArray[Any]]  # a table's columns: text as objects, numbers as floats, and NaN for unknown


@dataclass
class _Epoch:
    steps: int = 0
    seconds: float = nan
    samples: float = nan
    measured_s: float = 0.0  # the time whose utilisation is known
    busy_s: float = 0.0
    trainable_pct: float = nan
    mem_used_mib: float = nan

    def add_time(self, seconds: NDArray[Any], util_pct: NDArray[Any]) -> None:
        self.seconds = _known_sum(self.seconds, seconds)
        self.measured_s += np.nansum(seconds[~np.isnan(util_pct)])
        self.busy_s += np.nansum(seconds * util_pct) / 100


class EpochTally:
    """Running totals of one fit on one rank. An epoch's time has its validation, and what is done at its end."""

    def __init__(self) -> None:
        self._epochs: defaultdict[int, _Epoch] = defaultdict(_Epoch)
        self._current: int | None = None
        self._last_step_s = 0.0
        self._later_samples = np.empty((0, 2))  # the time and utilisation of those after the last step

    def add(self, fit: Fit, steps: Arrays, samples: Arrays) -> None:
        if len(steps["epoch"]):
            starts = [0, *(np.flatnonzero(np.diff(steps["epoch"])) + 1)]
            for start, stop in zip(starts, [*starts[1:], None], strict=True):
                self._add_to_one_epoch({name: column[start:stop] for name, column in steps.items()})
            self._last_step_s = steps["time_s"][-1]
        own = np.column_stack([samples["time_s"], samples["gpu_util_pct"]])[samples["gpu"] == fit.gpu]
        known = np.concatenate([self._later_samples, own[~np.isnan(own[:, 1])]])
        self._later_samples = known[known[:, 0] > self._last_step_s]
        if fit.ended:
            self._add_time_after_the_last_step(fit.trained_s or fit.wall_s or 0)

    def take_rows(self, fit: Fit, *, with_current: bool) -> list[dict[str, float]]:
        """A row for each epoch that no earlier call gave."""
        numbers = sorted(number for number in self._epochs if with_current or number != self._current)
        return [_row(fit, number, self._epochs.pop(number)) for number in numbers]

    def _add_to_one_epoch(self, steps: Arrays) -> None:
        number, util_pct = int(steps["epoch"][0]), steps["gpu_util_pct"]
        between_s = np.nan_to_num(steps["other_ms"]) / 1000
        if self._current is not None and self._current != number:
            # The pause before an epoch's first step is the checkpoint and the logging of the epoch before.
            self._epochs[self._current].add_time(between_s[:1], util_pct[:1])
            between_s[0] = 0
        self._current = number
        epoch, train = self._epochs[number], steps["stage"] == "train"
        step_ms = np.where(np.isnan(steps["host_ms"]), steps["compute_ms"], steps["host_ms"])
        epoch.add_time(between_s + (steps["data_ms"] + step_ms) / 1000, util_pct)
        epoch.steps += int(train.sum())
        epoch.samples = _known_sum(epoch.samples, steps["batch_size"][train])
        epoch.mem_used_mib = np.fmax.reduce(steps["mem_used_mib"], initial=epoch.mem_used_mib)
        trainable = steps["trainable_pct"][train & ~np.isnan(steps["trainable_pct"])]
        if isnan(epoch.trainable_pct) and len(trainable):
            epoch.trainable_pct = trainable[0]

    def _add_time_after_the_last_step(self, end_s: float) -> None:
        if self._current in self._epochs and self._current is not None and end_s > self._last_step_s:
            readings = self._later_samples[self._later_samples[:, 0] <= end_s, 1]
            util_pct = readings.mean() if len(readings) else nan
            self._epochs[self._current].add_time(np.array([end_s - self._last_step_s]), np.array([util_pct]))


def _known_sum(total: float, values: NDArray[Any]) -> float:
    """It stays unknown until one value is known."""
    every = np.append(values, total)
    return nan if np.isnan(every).all() else float(np.nansum(every))


def _row(fit: Fit, number: int, epoch: _Epoch) -> dict[str, float]:
    figures = {
        "duration_s": epoch.seconds,
        "trainable_pct": epoch.trainable_pct,
        "gpu_util_pct": 100 * epoch.busy_s / epoch.measured_s if epoch.measured_s else nan,
        "mem_used_mib": epoch.mem_used_mib,
        "samples_per_s": epoch.samples / epoch.seconds if epoch.seconds else nan,
    }
    counts = {"fit": fit.fit, "rank": fit.rank, "epoch": number, "steps": epoch.steps}
    return {**counts, **{name: round(float(value), 3) for name, value in figures.items()}}
