"""Whether the lowest readings of some memory keep rising."""

from __future__ import annotations

import numpy as np

from gpu_callbacks.model.tables import Floats

GROWTH_PARTS = 5  # the floor must rise through each, so a plateau, one jump or a sawtooth is not growth
SLOWEST_RISE = 1 / 3  # of the median rate: a part that rises more slowly shows that growth has stopped
GROWTH_HORIZON = 1000  # it must run out within this many times the steps seen


def rise_per_step(number: Floats, mib: Floats, parts: int = GROWTH_PARTS) -> float | None:
    """`number` has the step of each reading. None unless the floor rises throughout, and still does at the end."""
    lowest = [part[np.argmin(mib[part])] for part in np.array_split(np.arange(len(mib)), parts)]
    rates = np.diff(mib[lowest]) / np.diff(number[lowest])
    rate = float(np.median(rates))
    still_rising = mib[-1] - mib[lowest[-1]] >= SLOWEST_RISE * rate * (number[-1] - number[lowest[-1]])
    return rate if rate > 0 and rates.min() >= SLOWEST_RISE * rate and still_rising else None
