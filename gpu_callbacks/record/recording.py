"""One fit's raw numbers, packed in arrays, and the tables made from them."""

from __future__ import annotations

import copy
import sys
import time
from array import array
from bisect import bisect_left
from collections.abc import Mapping
from math import inf, nan

import numpy as np
import pandas as pd

from gpu_callbacks.model.facts import Fit
from gpu_callbacks.model.tables import NVML_LAG_S, SAMPLE_COLUMNS, STEP_COLUMNS, Floats, RunData, mean_over, table

STEP_FIELDS = (
    *("valid", "epoch", "step", "batch", "time_s", "fetch_s", "host_s", "other_s", "batch_size", "trainable_pct"),
    *("num_workers", "fetch_cpu_s", "fetch_queued_s", "mem_allocated_mib", "mem_reserved_mib"),
)
SAMPLE_FIELDS = tuple(name for name in SAMPLE_COLUMNS if name not in ("fit", "rank"))
# Windows counts CPU time in ticks. There a step's share may pass 100%, so that the mean over steps is right.
CPU_TICK_S = 1 / 64 if sys.platform == "win32" else 0.0
SETTLED_AFTER_S = 1.0  # a step's row takes nothing from samples later than this, so it can be written for good


def _columns(rows: array[float], fields: tuple[str, ...], start: int, stop: int | None) -> dict[str, Floats]:
    # Slicing copies: a view would stop the training thread from growing the array.
    width = len(fields)
    values = np.frombuffer(rows[start * width : None if stop is None else stop * width]).reshape(-1, width)
    return dict(zip(fields, values.T, strict=True))


class Recording:
    """Holds no model, loader or thread, so it may outlive the fit."""

    def __init__(self, fit: Fit) -> None:
        self.fit = fit
        self.step_rows = array("d")
        self.gpu_times = array("d")  # the gap and the step, in ms, for the steps that the GPU has finished
        self.sample_rows = array("d")
        self.other_ranks: list[Recording] = []
        self.origin, fit.started = time.perf_counter(), round(time.time(), 4)

    def now(self) -> float:
        return time.perf_counter() - self.origin

    @property
    def step_count(self) -> int:
        return len(self.step_rows) // len(STEP_FIELDS)

    @property
    def sample_count(self) -> int:
        return len(self.sample_rows) // len(SAMPLE_FIELDS)

    def add_sample(self, values: Mapping[str, float | None]) -> None:
        self.sample_rows.extend([nan if (value := values.get(name)) is None else value for name in SAMPLE_FIELDS])

    def settled_steps(self) -> int:
        """How many step rows will not change any more."""
        width, column = len(STEP_FIELDS), STEP_FIELDS.index("time_s")
        limit = self.now() - SETTLED_AFTER_S - 0.1
        old = bisect_left(range(self.step_count), limit, key=lambda row: self.step_rows[row * width + column])
        timed_on_gpu = self.fit.on_cuda and "step timing on the GPU" not in self.fit.faults
        return min(old, len(self.gpu_times) // 2) if timed_on_gpu else old

    def latest(self, steps: int) -> Recording:
        """A copy cut to its last steps."""
        cut, first = copy.copy(self), max(0, self.step_count - steps)
        cut.step_rows, cut.gpu_times = self.step_rows[first * len(STEP_FIELDS) :], self.gpu_times[first * 2 :]
        if first:
            began_s = cut.step_rows[STEP_FIELDS.index("time_s")]
            cut.sample_rows = self.sample_rows[self.sample_at(began_s) * len(SAMPLE_FIELDS) :]
        return cut

    def sample_at(self, seconds: float) -> int:
        width = len(SAMPLE_FIELDS)
        return bisect_left(range(self.sample_count), seconds, key=lambda row: self.sample_rows[row * width])

    def own_samples(self, since_s: float = -inf) -> dict[str, Floats]:
        """Those of the training device."""
        samples = _columns(self.sample_rows, SAMPLE_FIELDS, self.sample_at(since_s), None)
        own = np.isnan(samples["gpu"]) | (samples["gpu"] == self.fit.gpu)
        return {name: values[own] for name, values in samples.items()}

    def data(self) -> RunData:
        return RunData([self.fit], self.steps(), self.samples())

    def samples(self, start: int = 0, stop: int | None = None) -> pd.DataFrame:
        values = {
            name: column.round(3) for name, column in _columns(self.sample_rows, SAMPLE_FIELDS, start, stop).items()
        }
        return table(SAMPLE_COLUMNS, {**values, "fit": self.fit.fit, "rank": self.fit.rank})

    def steps(self, start: int = 0, stop: int | None = None) -> pd.DataFrame:
        raw = _columns(self.step_rows, STEP_FIELDS, start, stop)
        if not (count := len(raw["time_s"])):
            return table(STEP_COLUMNS)
        timed = _columns(self.gpu_times, ("gap", "step"), start, start + count)
        gap, on_gpu = (np.append(times, np.full(count - len(times), nan)) for times in timed.values())
        fetch = np.where(raw["fetch_s"] > 0, raw["fetch_s"], nan)
        cpu, queued = (
            100 * np.clip(raw[name], 0, fetch + CPU_TICK_S) / fetch for name in ("fetch_cpu_s", "fetch_queued_s")
        )
        sampled = self._sampled(raw["time_s"] - raw["fetch_s"] - raw["host_s"] - raw["other_s"], raw["time_s"])
        for name, in_this_thread in (("loader_cpu_pct", cpu), ("loader_runqueue_pct", queued)):
            sampled[name] = np.where(raw["num_workers"] > 0, np.where(raw["valid"], nan, sampled[name]), in_this_thread)
        numbers = {
            **raw,
            **sampled,
            "data_ms": raw["fetch_s"] * 1000,
            "host_ms": raw["host_s"] * 1000,
            "other_ms": np.maximum(raw["other_s"], 0) * 1000,
            "compute_ms": np.where(np.isnan(on_gpu), raw["host_s"] * 1000, on_gpu),
            "gap_ms": gap,
            "wait_cpu_pct": cpu,
        }
        milliseconds = ((raw["time_s"] + (self.fit.started or 0)) * 1000).astype("datetime64[ms]")
        return table(
            STEP_COLUMNS,
            {
                **{name: values.round(4) for name, values in numbers.items() if name in STEP_COLUMNS},
                "stage": pd.Series(np.array(["train", "valid"], object)[raw["valid"].astype(int)], dtype=object),
                "timestamp": pd.Series(np.datetime_as_string(milliseconds, timezone="UTC"), dtype=object),
                "fit": self.fit.fit,
                "rank": self.fit.rank,
                "device": self.fit.device,
                "cores": self.fit.machine.cores,
            },
        )

    def _sampled(self, begins: Floats, ends: Floats) -> dict[str, Floats]:
        """The samples' values over each step."""
        samples = self.own_samples(begins[0] - 60)
        names = ("gpu_util_pct", "mem_used_mib", "mem_total_mib", "cpu_pct", "loader_cpu_pct", "loader_runqueue_pct")
        found = {}
        for name in names:
            known = ~np.isnan(samples[name])
            lag = NVML_LAG_S if name == "gpu_util_pct" else 0
            times, values = samples["time_s"][known] - lag, samples[name][known]
            found[name] = mean_over(begins, ends, times, values, SETTLED_AFTER_S - lag).round(1)
        return found
