"""The tables of a run. Analysis, storage and rendering all start from a `RunData`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Final

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from gpu_callbacks.model.epochs import Arrays, EpochTally
from gpu_callbacks.model.errors import InputError
from gpu_callbacks.model.facts import Fit

Floats = NDArray[np.float64]

INT: Final = "int64"
MAYBE_INT: Final = "Int64"
FLOAT: Final = "float64"
TEXT: Final = "object"

STEP_COLUMNS = {
    "fit": INT,
    "epoch": INT,
    "step": INT,
    "stage": TEXT,
    "timestamp": TEXT,
    "time_s": FLOAT,
    "data_ms": FLOAT,
    "compute_ms": FLOAT,
    "other_ms": FLOAT,
    "batch_size": MAYBE_INT,
    "device": TEXT,
    "trainable_pct": FLOAT,
    "gpu_util_pct": FLOAT,
    "mem_allocated_mib": FLOAT,
    "mem_reserved_mib": FLOAT,
    "mem_used_mib": FLOAT,
    "mem_total_mib": FLOAT,
    "cpu_pct": FLOAT,
    "num_workers": MAYBE_INT,
    "loader_cpu_pct": FLOAT,
    "loader_runqueue_pct": FLOAT,
    "rank": INT,
    "batch": MAYBE_INT,
    "host_ms": FLOAT,
    "gap_ms": FLOAT,
    "wait_cpu_pct": FLOAT,
    "cores": FLOAT,
}
RAM_COLUMNS = {"ram_mib": FLOAT, "worker_ram_gain_mib": FLOAT, "ram_free_mib": FLOAT}
SAMPLE_COLUMNS = {
    "fit": INT,
    "rank": INT,
    "time_s": FLOAT,
    "gpu": MAYBE_INT,
    "gpu_util_pct": FLOAT,
    "mem_used_mib": FLOAT,
    "mem_total_mib": FLOAT,
    "power_w": FLOAT,
    "temperature_c": FLOAT,
    "clock_mhz": FLOAT,
    "throttle_bits": MAYBE_INT,
    "other_processes": MAYBE_INT,
    "other_mem_mib": FLOAT,
    "cpu_pct": FLOAT,
    "loader_cpu_pct": FLOAT,
    "loader_runqueue_pct": FLOAT,
    **RAM_COLUMNS,
}
EPOCH_COLUMNS = {
    "fit": INT,
    "rank": INT,
    "epoch": INT,
    "steps": INT,
    "duration_s": FLOAT,
    "trainable_pct": FLOAT,
    "gpu_util_pct": FLOAT,
    "mem_used_mib": FLOAT,
    "samples_per_s": FLOAT,
}


def table(columns: Mapping[str, str], values: Mapping[str, Any] | pd.DataFrame | None = None) -> pd.DataFrame:
    """A frame with exactly these columns and types. A missing column is unknown, or 0 if it numbers the rows."""
    frame = pd.DataFrame(values).reset_index(drop=True)
    filled = {name: frame.get(name, 0 if kind == INT else np.nan) for name, kind in columns.items()}
    return pd.DataFrame(filled, index=frame.index).astype(dict(columns))


def stack(columns: Mapping[str, str], frames: Iterable[pd.DataFrame]) -> pd.DataFrame:
    filled = [frame for frame in frames if len(frame)]
    if len(filled) <= 1:
        return filled[0] if filled else table(columns)
    return pd.concat(filled, ignore_index=True)


def durations(steps: pd.DataFrame) -> pd.Series[float]:
    """Seconds from the end of the step before to the end of each step."""
    return (steps.data_ms + steps.host_ms.fillna(steps.compute_ms) + steps.other_ms.fillna(0)) / 1000


ROUNDING_MARGIN = 1e-4  # keeps a mean that is exactly 0 from coming out just below it


def mean_over(begins: Floats, ends: Floats, times: Floats, values: Floats, reach_s: float) -> Floats:
    """The mean over each span, where a sample stands for the time since the one before.

    A span with no sample within `reach_s` after it takes the latest earlier one, if that is recent.
    """
    if not len(times):
        return np.full(len(ends), np.nan)
    edges = np.append(min(begins[0], times[0]) - 1, times)
    area = np.append(0, np.cumsum(values * np.diff(edges)))
    after = np.searchsorted(times, ends)
    covered = (after < len(times)) & (times[np.minimum(after, len(times) - 1)] - ends <= reach_s)
    means = (np.interp(ends, edges, area) - np.interp(begins, edges, area)) / np.maximum(ends - begins, 1e-9)
    latest = np.maximum(after - 1, 0)
    spacing = times[latest] - times[np.maximum(latest - 1, 0)]
    recent = (after > 0) & (ends - times[latest] <= np.maximum(reach_s, 2 * spacing))
    return np.where(covered, means + ROUNDING_MARGIN, np.where(recent, values[latest], np.nan))


@dataclass(frozen=True, eq=False)
class RunData:
    """Every fit and rank of a run. `time_s` starts again with each fit."""

    fits: list[Fit]
    steps: pd.DataFrame
    samples: pd.DataFrame

    @classmethod
    def join(cls, parts: list[RunData]) -> RunData:
        return cls(
            [fit for part in parts for fit in part.fits],
            stack(STEP_COLUMNS, (part.steps for part in parts)),
            stack(SAMPLE_COLUMNS, (part.samples for part in parts)),
        )

    @cached_property
    def epochs(self) -> pd.DataFrame:
        rows = []
        for fit in sorted(self.fits, key=lambda fit: (fit.fit, fit.rank)):
            tally = EpochTally()
            tally.add(fit, *self.arrays(fit))
            rows += tally.take_rows(fit, with_current=True)
        return table(EPOCH_COLUMNS, pd.DataFrame(rows))

    @cached_property
    def numbers(self) -> list[int]:
        return sorted({fit.fit for fit in self.fits})

    def ranks(self, number: int | None = None) -> list[Fit]:
        """The ranks of one fit, by default the latest, lowest rank first."""
        if not self.fits:
            raise InputError("there is no fit yet")
        if number is not None and number not in self.numbers:
            raise InputError(f"there is no fit {number}: the fits are {self.numbers[0]} to {self.numbers[-1]}")
        wanted = self.numbers[-1] if number is None else number
        return sorted((fit for fit in self.fits if fit.fit == wanted), key=lambda fit: fit.rank)

    def rows(self, fit: Fit) -> tuple[pd.DataFrame, pd.DataFrame]:
        """The steps and the samples of one fit on one rank."""
        steps, samples = self._positions(fit)
        return self.steps.iloc[steps].reset_index(drop=True), self.samples.iloc[samples].reset_index(drop=True)

    def arrays(self, fit: Fit) -> tuple[Arrays, Arrays]:
        """The same as `rows`, for work on a few rows at a time, where pandas would be most of the cost."""
        steps, samples = self._positions(fit)
        all_steps, all_samples = self._all_arrays
        return (
            {name: column[steps] for name, column in all_steps.items()},
            {name: column[samples] for name, column in all_samples.items()},
        )

    def _positions(self, fit: Fit) -> list[Any]:
        return [positions.get((fit.fit, fit.rank), slice(0)) for positions in self._all_positions]

    @cached_property
    def _all_positions(self) -> list[dict[Any, Any]]:
        return [_positions_by_fit_and_rank(frame) for frame in (self.steps, self.samples)]

    @cached_property
    def _all_arrays(self) -> list[Arrays]:
        return [_as_arrays(STEP_COLUMNS, self.steps), _as_arrays(SAMPLE_COLUMNS, self.samples)]


def _positions_by_fit_and_rank(frame: pd.DataFrame) -> dict[Any, Any]:
    numbers, ranks = frame["fit"].to_numpy(), frame["rank"].to_numpy()
    if not len(frame):
        return {}
    if (numbers == numbers[0]).all() and (ranks == ranks[0]).all():
        return {(numbers[0], ranks[0]): slice(None)}  # A slice copies no rows.
    return frame.groupby(["fit", "rank"]).indices


def _as_arrays(columns: Mapping[str, str], frame: pd.DataFrame) -> Arrays:
    arrays = {}
    for label, column in frame.items():
        kind = columns.get(name := str(label))
        if kind == MAYBE_INT:
            arrays[name] = column.to_numpy(float, na_value=np.nan)
        elif kind:
            arrays[name] = np.asarray(column.values, object if kind == TEXT else float)
    return arrays
