"""Make the tables of steps and samples from a recording's raw columns."""

from __future__ import annotations

from math import nan
from typing import Any

import numpy as np
import pandas as pd

from gpu_callbacks.model.assumptions import NVML_LAG_S
from gpu_callbacks.model.epochs import Arrays
from gpu_callbacks.model.facts import Fit
from gpu_callbacks.model.tables import MAYBE_INT, SAMPLE_COLUMNS, STEP_COLUMNS, TEXT, Floats, mean_over

Columns = dict[str, Floats]
CLOCKS_AGREE_S = 0.001  # a fine CPU clock never runs this far ahead of the wall clock
_SAMPLED = ("gpu_util_pct", "mem_used_mib", "mem_total_mib", "cpu_pct", "loader_cpu_pct", "loader_runqueue_pct")


def sample_arrays(fit: Fit, raw: Columns) -> Arrays:
    values = {name: column.round(3) for name, column in raw.items()}
    return _arrays(SAMPLE_COLUMNS, {**values, "fit": fit.fit, "rank": fit.rank}, len(raw["time_s"]))


def step_arrays(fit: Fit, raw: Columns, on_gpu: Columns, samples: Columns, reach_s: float) -> Arrays:
    """`on_gpu` lacks the steps that the GPU has not finished. A step uses no sample taken over `reach_s` after it."""
    if not (count := len(raw["time_s"])):
        return _arrays(STEP_COLUMNS, dict.fromkeys(STEP_COLUMNS), 0)
    gap_ms, step_ms = (np.append(times, np.full(count - len(times), nan)) for times in on_gpu.values())
    numbers = {
        **raw,
        **_sampled(raw, samples, reach_s),
        "data_ms": raw["fetch_s"] * 1000,
        "host_ms": raw["host_s"] * 1000,
        "other_ms": np.maximum(raw["other_s"], 0) * 1000,
        "compute_ms": np.where(np.isnan(step_ms), raw["host_s"] * 1000, step_ms),
        "gap_ms": gap_ms,
        "wait_cpu_pct": _share_of_fetch(raw, "fetch_cpu_s"),
    }
    # With no workers, the loader runs in the training thread. Only the training loader's workers are sampled.
    for name, own_time in (("loader_cpu_pct", "fetch_cpu_s"), ("loader_runqueue_pct", "fetch_queued_s")):
        in_workers = np.where(raw["valid"], nan, numbers[name])
        numbers[name] = np.where(raw["num_workers"] > 0, in_workers, _share_of_fetch(raw, own_time))
    ended = ((raw["time_s"] + (fit.started or 0)) * 1000).astype("datetime64[ms]")
    values = {
        **{name: column.round(4) for name, column in numbers.items() if name in STEP_COLUMNS},
        "stage": np.array(["train", "valid"], object)[raw["valid"].astype(int)],
        "timestamp": np.datetime_as_string(ended, timezone="UTC").astype(object),
        "fit": fit.fit,
        "rank": fit.rank,
        "device": fit.device,
        "cores": fit.machine.cores,
    }
    return _arrays(STEP_COLUMNS, values, count)


def _share_of_fetch(raw: Columns, name: str) -> Floats:
    """Windows and gVisor count CPU time in ticks. There a step's share may pass 100%, so that the mean is right."""
    fetch_s, spent_s = np.where(raw["fetch_s"] > 0, raw["fetch_s"], nan), raw[name]
    holds_a_tick = spent_s > fetch_s + CLOCKS_AGREE_S
    return np.asarray(100 * np.where(holds_a_tick, spent_s, np.clip(spent_s, 0, fetch_s)) / fetch_s)


def _sampled(raw: Columns, samples: Columns, reach_s: float) -> Columns:
    """The mean of each sampled column over each step."""
    ends = raw["time_s"]
    begins = ends - raw["fetch_s"] - raw["host_s"] - raw["other_s"]
    found = {}
    for name in _SAMPLED:
        known = ~np.isnan(samples[name])
        lag = NVML_LAG_S if name == "gpu_util_pct" else 0
        times, values = samples["time_s"][known] - lag, samples[name][known]
        found[name] = mean_over(begins, ends, times, values, reach_s - lag).round(1)
    return found


def _arrays(kinds: dict[str, str], values: dict[str, Any], count: int) -> Arrays:
    """A value that is not an array is repeated for every row."""
    return {
        name: values[name] if isinstance(values[name], np.ndarray) else _repeated(values[name], kind, count)
        for name, kind in kinds.items()
    }


def as_frame(kinds: dict[str, str], arrays: Arrays) -> pd.DataFrame:
    """The same as `model.tables.table` gives, in a tenth of the time, since NumPy converts the columns."""
    index = pd.RangeIndex(len(arrays["fit"]))
    columns: dict[str, Any] = {}
    for name, kind in kinds.items():
        column = arrays[name]
        if kind == MAYBE_INT:
            unknown = np.isnan(column)
            columns[name] = pd.arrays.IntegerArray(np.where(unknown, 0, column).astype(np.int64), unknown)
        elif kind == TEXT:
            columns[name] = pd.Series(column, index, dtype=object)
        else:
            columns[name] = column.astype(kind, copy=False)
    return pd.DataFrame(columns, index)


def _repeated(value: Any, kind: str, count: int) -> Any:
    column = np.empty(count, object if kind == TEXT else float)
    column.fill(value)  # np.full would make a new string for each row
    return column
