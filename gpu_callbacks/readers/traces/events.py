"""A trace's events as arrays, to be picked by kind, name and thread."""

from __future__ import annotations

import re
from collections.abc import Hashable
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from gpu_callbacks.model.tables import Floats
from gpu_callbacks.readers.traces.file import Arguments, Event
from gpu_callbacks.readers.traces.spans import Indexes, Mask, Spans

NO_CORRELATION = -1  # real correlation ids are never negative
LONGEST_US = 1e18  # far beyond any clock's reading, and small enough that sums of times stay finite
_NO_ARGUMENTS = Arguments()


class Kind(IntEnum):
    OPERATOR = 0
    ANNOTATION = 1
    PYTHON = 2
    CUDA_CALL = 3
    KERNEL = 4
    COPY = 5
    FILL = 6
    RECORDING = 7  # from the profiler's start to its stop


# By category, in lower case. The first of each row is today's name. gpu_user_annotation repeats the host's annotations.
_CATEGORIES = {
    Kind.OPERATOR: ("cpu_op", "operator"),
    Kind.ANNOTATION: ("user_annotation",),
    Kind.PYTHON: ("python_function",),
    Kind.CUDA_CALL: ("cuda_runtime", "cuda_driver", "runtime"),
    Kind.KERNEL: ("kernel",),
    Kind.COPY: ("gpu_memcpy", "memcpy"),
    Kind.FILL: ("gpu_memset", "memset"),
    Kind.RECORDING: ("trace",),
}
_KINDS = {category: kind for kind, categories in _CATEGORIES.items() for category in categories}
TORCH_LABELS = r"ProfilerStep#|enumerate\(DataLoader\)|Optimizer\.|DistributedDataParallel\.|nccl:|gloo:"
# Older releases file annotations under operators, whose own names have a namespace or are those of autograd's nodes.
_LABELS = rf"{TORCH_LABELS}|(?!.*::|.*Backward|record_param_comms)"


@dataclass(frozen=True, eq=False)
class Events:
    """In the order in which they begin, the outer one first. Times are seconds since the first event."""

    kinds: Indexes
    name_codes: Indexes
    threads: Indexes
    begins: Floats
    ends: Floats
    arguments: NDArray[Any]
    names: list[str]  # by code

    @classmethod
    def of(cls, parsed: list[Event]) -> Events:
        timed = [one for one in parsed if one.ph == "X"]
        category_codes, categories = _numbered([one.cat or "" for one in timed])
        kinds = np.array([_KINDS.get(name.lower(), -1) for name in categories], np.intp)[category_codes]
        name_codes, names = _numbered([one.name or "" for one in timed])
        threads, _ = _numbered([one.tid or 0 for one in timed])
        begins, lengths = np.array([one.ts for one in timed], float), np.array([one.dur for one in timed], float)
        arguments = np.fromiter((one.args or _NO_ARGUMENTS for one in timed), object, len(timed))
        usable = np.flatnonzero((kinds >= 0) & (lengths >= 0) & (lengths < LONGEST_US) & (abs(begins) < LONGEST_US))
        order = usable[np.lexsort((-lengths[usable], begins[usable]))]
        begins = begins - (begins[order[0]] if len(order) else 0)
        events = cls(kinds, name_codes, threads, begins / 1e6, (begins + lengths) / 1e6, arguments, names)[order]
        labels = TORCH_LABELS if Kind.ANNOTATION in events.kinds else _LABELS
        misfiled = (events.kinds == Kind.OPERATOR) & events.match(labels)
        return replace(events, kinds=np.where(misfiled, Kind.ANNOTATION, events.kinds))

    def __len__(self) -> int:
        return len(self.kinds)

    def __getitem__(self, chosen: Mask | Indexes) -> Events:
        rows = np.flatnonzero(chosen) if chosen.dtype == bool else chosen
        columns: dict[str, Any] = {name: column[rows] for name, column in vars(self).items() if name != "names"}
        return Events(names=self.names, **columns)

    def of_kind(self, *kinds: Kind) -> Events:
        return self[np.isin(self.kinds, kinds)]

    def on(self, threads: Indexes | int) -> Events:
        return self[np.isin(self.threads, threads)]

    def named(self, pattern: str) -> Events:
        return self[self.match(pattern)]

    def match(self, pattern: str) -> Mask:
        """Which names begin with this regular expression."""
        matches, found = re.compile(pattern).match, np.zeros(len(self.names), bool)
        present = np.flatnonzero(np.bincount(self.name_codes, minlength=len(self.names)))
        found[present] = [matches(self.names[code]) is not None for code in present.tolist()]
        return found[self.name_codes]

    def spans(self) -> Spans:
        return Spans.of(self.begins, self.ends)

    def middles(self) -> Floats:
        return (self.begins + self.ends) / 2

    def correlations(self) -> Floats:
        numbers = [NO_CORRELATION if one.correlation is None else one.correlation for one in self.arguments]
        return np.array(numbers, float)

    def mib(self) -> Floats:
        """Of copies. An unknown size counts as none."""
        sizes = np.array([one.size for one in self.arguments], float)
        return np.asarray(np.nan_to_num(sizes, posinf=0).clip(0) / 2**20)

    def busiest_thread(self) -> int:
        return int(np.bincount(self.threads).argmax())


def _numbered(values: list[Hashable]) -> tuple[Indexes, list[Any]]:
    codes, distinct = pd.factorize(np.array(values, object))
    return codes, list(distinct)
