"""Who held the card at the moment when its memory ran out."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass

from gpu_callbacks.analysis.evidence import Evidence
from gpu_callbacks.analysis.timeline import known
from gpu_callbacks.model.facts import Failure

LAST_READINGS = 3  # of the card: the very last may be from after another process has let go
_UNITS = {"bytes": 2**-20, "KiB": 2**-10, "MiB": 1, "GiB": 2**10}


@dataclass(frozen=True)
class FullCard:
    """The card at the moment of the error, in MiB, mostly from PyTorch's own message."""

    total: float
    free: float
    wanted: float | None
    held: float  # by tensors
    scattered: float  # free within PyTorch's cache
    others: float  # held by other processes
    outside: float  # held by this process outside PyTorch's allocator; 0 where that cannot be told from `others`

    @property
    def room(self) -> float:
        """All that PyTorch could have had."""
        return self.held + self.scattered + self.free


def full_card(fit: Evidence, failure: Failure) -> FullCard:
    def mib(pattern: str) -> float | None:
        found = re.search(pattern.format(r"([\d.]+) (bytes|[KMG]iB)"), failure.message)
        return float(found[1]) * _UNITS[found[2]] if found else None

    total, free = mib("total capaci?ty of {}") or fit.total_mib or math.inf, mib("of which {} is free")
    held = mib("{} is allocated by PyTorch") or failure.allocated_mib or 0
    scattered = mib("{} is reserved by PyTorch but unallocated") or 0
    last = fit.samples.tail(LAST_READINGS)
    others = known(last.other_mem_mib.max()) or 0
    others_are_known = others or known(last.other_processes.max()) == 0
    outside = total - free - held - scattered - others if free is not None and others_are_known else 0
    if allowed := mib("{} allowed"):  # the program has limited PyTorch to a fraction of the card
        free = max(0.0, min(free or 0, allowed - held - scattered))
    return FullCard(total, free or 0, mib("Tried to allocate {}"), held, scattered, others, outside)
