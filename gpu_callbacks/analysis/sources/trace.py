"""A fit that PyTorch's profiler recorded. Each kernel and call was timed, so each site has its own idle time."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import pandas as pd

from gpu_callbacks.analysis.activity import Activity
from gpu_callbacks.analysis.corrections import OF_ANY_LEDGER
from gpu_callbacks.analysis.evidence import Evidence, Flaw
from gpu_callbacks.analysis.frames import Loops, in_a_host_library, in_launching_code, is_in_backward, landmark_of
from gpu_callbacks.analysis.ledger import Entry, Ledger, idle_s
from gpu_callbacks.analysis.timeline import known, mean_reading, weighted_mean
from gpu_callbacks.model.facts import Site, Trace
from gpu_callbacks.model.packages import is_a_frameworks

UNSEEN_SHARE = 0.15  # of the time: with more of it unaccounted for, the utilisation says little
_BOTH_ACTIVITIES = "activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]"
_SCHEDULE = "schedule=schedule(wait=1, warmup=3, active=10), and prof.step() after each batch"
_BY_OPERATION = {
    "full queue": Activity.LAUNCH,
    "copy": Activity.COPY,
    "blocking copy": Activity.COPY,
    "read-back": Activity.SYNC,
    "synchronize": Activity.SYNC,
    "collective": Activity.COLLECTIVE,
    "workers": Activity.WORKERS,
    "fetch": Activity.DATASET,
    "cpu operator": Activity.HOST_CODE,
    "free": Activity.CACHE,
    "compile": Activity.COMPILE,
}
_WAITS = ("full queue", "blocking copy", "read-back", "synchronize", "collective", "allocate")


class TracedFit(Evidence):
    is_exact = True
    smallest_cost_s = 0.0
    corrections = OF_ANY_LEDGER
    never_shows = ("memory", "gpu.frozen-layers", "gpu.shared", "gpu.throttled", "gpu.unused")
    knows_place_in_epoch = False
    distortion = "The profiler itself slows Python down, so the gap is smaller without it."
    why_no_other_ranks = "give a folder with each rank's trace"

    @property
    def _trace(self) -> Trace:
        return self.facts.trace or Trace()

    @cached_property
    def uncorrected_ledger(self) -> Ledger:
        sites, loops = self.sites_after_startup, Loops(self.facts.sites)
        fetches_were_seen = any(site.phase == "fetch" for site in self.facts.sites)
        entries = [
            Entry(
                site,
                _activity_of(site, fetches_were_seen),
                site.seconds,
                site.idle_s or 0.0,
                waiting=site.operation in _WAITS,
                in_data_loop=loops.run_over_data(site),
            )
            for site in sites
        ]
        if self.tail_s > 0:
            entries.append(Entry(Site("train", "end"), Activity.UNKNOWN, self.tail_s, self.tail_s, per_epoch=True))
        return Ledger(entries, {"train": self._trace.copying_s})

    @property
    def sees_steps(self) -> bool:
        return not self.steps.empty

    @property
    def has_steps(self) -> bool:
        """However few: their times are exact."""
        return self.flaw is None

    @cached_property
    def startup_steps(self) -> int:
        return min(max(self._trace.startup_steps, 0), len(self.steps))

    @cached_property
    def tail_s(self) -> float:
        return max(0.0, (self.wall_s or 0) - float(self.steps.time_s.iloc[-1])) if len(self.rows) else self.steady_s

    @property
    def judged_s(self) -> float:
        """What follows the last step is the profiler's own work."""
        return self.steady_s - self.tail_s if len(self.rows) else self.wall_s or 0.0

    def util_of_steps(self, ends: pd.Series[float], seconds: pd.Series[float]) -> Any:
        return self.steps.gpu_util_pct

    def can_measure_util_over(self, seconds: float) -> bool:
        return True

    @cached_property
    def util_pct(self) -> float | None:
        return None if self.on_cpu else known(self.samples.gpu_util_pct.mean(), 2)

    @cached_property
    def steady_util_pct(self) -> float | None:
        if not self.sees_steps:
            return mean_reading(self.samples)
        return weighted_mean(self.rows.util, self.rows.data + self.rows.host)

    @property
    def collectives_s(self) -> float:
        return self._trace.collectives_s + idle_s(self.ledger.of(Activity.COLLECTIVE))

    @property
    def flaw(self) -> Flaw | None:
        if not self._trace.has_cpu_events:
            return Flaw("the trace has no CPU events", f"Record with {_BOTH_ACTIVITIES}")
        if self.facts.device is None:
            return Flaw("the trace has no GPU events", f"Record with {_BOTH_ACTIVITIES}")
        if not len(self.train):
            return Flaw("the trace shows no steps after start-up", f"Record with {_SCHEDULE}")
        return None

    @property
    def why_no_steps(self) -> str | None:
        return self.flaw.reason if self.flaw else None

    @property
    def why_distrust_utilisation(self) -> str | None:
        if self._trace.unseen_s <= UNSEEN_SHARE * self.judged_s:
            return None
        unseen_pct = 100 * self._trace.unseen_s / self.judged_s
        return f"the GPU had work to do but shows none running for {unseen_pct:.0f}% of the time"

    @property
    def why_inconclusive(self) -> str | None:
        if reason := self.why_distrust_utilisation:
            return (
                f"The GPU is busier than it looks. In this trace {reason}: "
                "the kernels of CUDA graphs may be missing, or another process had the card. "
                "Record without CUDA graphs, on a card of your own"
            )
        if not self.facts.on_cuda:
            return f"The trace shows no work on a GPU. If training uses one, record with {_BOTH_ACTIVITIES}"
        return None

    @property
    def how_to_see_more(self) -> str:
        if self.flaw:
            return f"{self.flaw.remedy}, since {self.flaw.reason}"
        allocating_s = sum(site.idle_s or 0 for site in self.facts.sites if site.operation == "allocate")
        if allocating_s > sum(site.idle_s or 0 for site in self.facts.sites) / 2:
            return (
                "Most of the idle time is in cudaMalloc and cudaFree, which PyTorch's cache should make rare. "
                "Unset PYTORCH_NO_CUDA_MEMORY_CACHING, or if the card is nearly full, use a smaller batch"
            )
        if not self._trace.has_stacks:
            return "Record with with_stack=True, so that the trace shows which of your lines ran meanwhile"
        return super().how_to_see_more


def _activity_of(site: Site, fetches_were_seen: bool) -> Activity:
    if landmark := landmark_of(site):
        return landmark
    if site.operation in ("launch", "pause", "lone pause"):
        return _activity_in_python(site, fetches_were_seen)
    activity = _BY_OPERATION.get(site.operation or "", Activity.UNKNOWN)
    return Activity.DATASET if site.phase == "fetch" and activity is Activity.SYNC else activity


def _activity_in_python(site: Site, fetches_were_seen: bool) -> Activity:
    """Within or between operators. A pause between them is the user's own work, unless its stack shows otherwise."""
    if is_in_backward(site):
        return Activity.BACKWARD
    if site.below and site.below[0].startswith("torch.profiler."):
        return Activity.UNKNOWN
    if site.file and in_a_host_library(site):
        return Activity.HOST_CODE
    if site.operation == "launch" or in_launching_code(site):
        return Activity.LAUNCH
    if site.below and (not site.file or is_a_frameworks(site.below[-1])):
        return Activity.FRAMEWORK
    # With no stack, label or DataLoader, a pause may as well be the wait for a batch.
    return Activity.HOST_CODE if site.file or site.library or fetches_were_seen else Activity.UNKNOWN
