"""Sets of moments in time."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from gpu_callbacks.model.tables import Floats

Mask = NDArray[np.bool_]
Indexes = NDArray[np.intp]


@dataclass(frozen=True, eq=False)
class Spans:
    """Intervals in order, of which no two touch. `|`, `&` and `-` work as they do on sets."""

    begins: Floats
    ends: Floats

    @classmethod
    def of(cls, begins: Floats, ends: Floats) -> Spans:
        """The union of intervals that come in any order."""
        begins, ends = begins[ends > begins], ends[ends > begins]
        if not len(begins):
            return cls(begins, ends)
        order = np.argsort(begins, kind="stable")
        begins, reach = begins[order], np.maximum.accumulate(ends[order])
        apart = begins[1:] > reach[:-1]
        return cls(begins[np.append(True, apart)], reach[np.append(apart, True)])

    @classmethod
    def between(cls, begin: float, end: float) -> Spans:
        return cls.of(np.array([begin]), np.array([end]))

    def __len__(self) -> int:
        return len(self.begins)

    def __or__(self, other: Spans) -> Spans:
        return Spans.of(np.append(self.begins, other.begins), np.append(self.ends, other.ends))

    def __invert__(self) -> Spans:
        return Spans.of(np.append(-np.inf, self.ends), np.append(self.begins, np.inf))

    def __and__(self, other: Spans) -> Spans:
        return ~(~self | ~other)

    def __sub__(self, other: Spans) -> Spans:
        return ~(~self | other)

    @property
    def seconds(self) -> float:
        return float((self.ends - self.begins).sum())

    def covers(self, times: Floats) -> Mask:
        return np.asarray(np.searchsorted(self.begins, times, "right") > np.searchsorted(self.ends, times, "right"))

    def holding(self, times: Floats) -> Spans:
        """The intervals in which one of these times lies."""
        held = np.unique(np.searchsorted(self.ends, times[self.covers(times)], "right"))
        return Spans(self.begins[held], self.ends[held])

    def longer_than(self, seconds: float) -> Spans:
        long = self.ends - self.begins > seconds
        return Spans(self.begins[long], self.ends[long])

    def seconds_within(self, edges: Floats) -> Floats:
        """How much is covered from each edge to the next. The intervals must be finite."""
        if not len(self):
            return np.zeros(len(edges) - 1)
        lengths = self.ends - self.begins
        so_far = np.cumsum(lengths)
        times = np.column_stack([self.begins, self.ends]).ravel()
        covered = np.column_stack([so_far - lengths, so_far]).ravel()
        return np.maximum(np.diff(np.interp(edges, times, covered)), 0)


NEVER = Spans.between(0, 0)
