"""The ledger: all of the host's time after start-up, by cause and site, with the part in which the GPU stood idle.

Every source of evidence builds one, and rules and predictions read it. For 100 steps of 30 ms it might hold

    stage  phase  cause    site         host_s  idle_s
    train  fetch  DATASET  train.py:12     2.0     1.8   0.2 s overlapped the GPU's work on the step before
    train  step   LAUNCH   train.py:30     0.3     0.1
    train  step   SYNC     train.py:33     0.7     0.0   waiting: the GPU was busy all along
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from gpu_callbacks.analysis.activity import Activity
from gpu_callbacks.analysis.frames import is_operation
from gpu_callbacks.model.facts import Site


@dataclass(frozen=True, eq=False)
class Entry:
    """The host's time at one site. Seconds are totals over the fit."""

    site: Site
    cause: Activity
    host_s: float
    idle_s: float = 0.0  # the part of `host_s` in which the GPU stood idle
    gpu_s: float = 0.0  # the GPU's time for work that was launched here, and that is not the model's
    waiting: bool = False  # the host only waited for the GPU
    in_data_loop: bool = False  # within a Python loop whose length may grow with the batch
    per_epoch: bool = False  # at an epoch boundary, and not in each step
    once: bool = False  # a longer fit would not pay it again

    @property
    def stage(self) -> str:
        return self.site.stage

    @property
    def phase(self) -> str:
        return self.site.phase

    @property
    def is_inferred(self) -> bool:
        """Whether its idle time is only a share of NVML's total. Else events, an empty queue or a trace showed it."""
        was_seen = self.site.gpu_busy is False or self.site.idle_s is not None or self.cause is Activity.COPY
        return self.phase == "step" and not was_seen

    @property
    def is_looped_operation(self) -> bool:
        """Whether it is a tensor operation in a Python loop over data."""
        return self.cause is Activity.HOST_CODE and self.in_data_loop and is_operation(self.site)

    def part(self, share: float, cause: Activity | None = None) -> Entry:
        host_s, idle_s, gpu_s = (seconds * share for seconds in (self.host_s, self.idle_s, self.gpu_s))
        return replace(self, cause=cause or self.cause, host_s=host_s, idle_s=idle_s, gpu_s=gpu_s)


@dataclass(frozen=True)
class Ledger:
    entries: list[Entry] = field(default_factory=list)
    unblocked_copy_s: Mapping[str, float] = field(default_factory=dict)  # by stage: the GPU copies, the host goes on
    steps_are_known: bool = True  # False where nothing shows how busy the GPU was within a step

    def of(self, *causes: Activity, stage: str | None = None) -> list[Entry]:
        """What recurs, without the waits for a busy GPU."""
        entries = [one for one in self.entries if one.cause in causes and stage in (None, one.stage)]
        return [one for one in entries if not one.once and (one.idle_s or not one.waiting)]

    def waits(self, stage: str = "train") -> list[Entry]:
        """The waits for the GPU that come with each step."""
        return [one for one in self.entries if one.waiting and one.stage == stage and not (one.per_epoch or one.once)]

    def within(self, stage: str, *phases: str) -> list[Entry]:
        return [one for one in self.entries if one.stage == stage and one.phase in phases]

    def replacing(self, old: Iterable[Entry], new: Iterable[Entry]) -> Ledger:
        gone = set(old)
        kept = [one for one in self.entries if one not in gone]
        return replace(self, entries=kept + [one for one in new if one.host_s > 0])

    def moving(self, entries: list[Entry], share: float, cause: Activity) -> Ledger:
        """With this share of these entries attributed to another cause."""
        share = min(1.0, max(0.0, share))
        kept, moved = [one.part(1 - share) for one in entries], [one.part(share, cause) for one in entries]
        return self.replacing(entries, kept + moved)


def host_s(entries: Iterable[Entry]) -> float:
    return sum(one.host_s for one in entries)


def idle_s(entries: Iterable[Entry]) -> float:
    return sum(one.idle_s for one in entries)
