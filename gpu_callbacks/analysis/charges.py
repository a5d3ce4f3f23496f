"""A charge is host time at one site, with its cause and the part of it in which the GPU stood idle."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from gpu_callbacks.analysis.activity import Activity
from gpu_callbacks.analysis.calltree import Weighted
from gpu_callbacks.model.facts import Site

LAUNCHING = (Activity.LAUNCH, Activity.BACKWARD, Activity.FRAMEWORK)
LOADING = (Activity.DATASET, Activity.WORKERS, Activity.SAMPLER, Activity.FEEDING, Activity.HANDOVER)


@dataclass(frozen=True, eq=False)
class Charge:
    """Host time at one site. Seconds are totals over the fit after start-up."""

    site: Site
    stage: str
    cause: Activity
    host_s: float
    idle_s: float = 0.0  # the part in which the GPU stood idle
    gpu_s: float = 0.0  # the GPU's time for work that was launched here, and that is not the model's
    waiting: bool = False  # the host only waited for the GPU
    per_epoch: bool = False
    once: bool = False

    def part(self, share: float, cause: Activity | None = None) -> Charge:
        host_s, idle_s, gpu_s = (seconds * share for seconds in (self.host_s, self.idle_s, self.gpu_s))
        return replace(self, cause=cause or self.cause, host_s=host_s, idle_s=idle_s, gpu_s=gpu_s)


def host_s(charges: Iterable[Charge]) -> float:
    return sum(charge.host_s for charge in charges)


def idle_s(charges: Iterable[Charge]) -> float:
    return sum(charge.idle_s for charge in charges)


def by_idle_time(charges: list[Charge]) -> Weighted:
    """To locate a cause. One that is hidden now, and would show after another fix, goes by its host time."""
    if idle_s(charges) > 0:
        return [(charge.site, charge.idle_s) for charge in charges if charge.idle_s]
    return [(charge.site, charge.host_s) for charge in charges if not charge.waiting]


def share_out(seconds: float, charges: list[Charge], *tiers: Callable[[Charge], bool]) -> list[float]:
    """Each tier takes as much as its host time allows, in proportion, before the next gets any."""
    shares, open_ones = [0.0] * len(charges), set(range(len(charges)))
    for belongs in tiers:
        members = {index for index in open_ones if belongs(charges[index])}
        room = sum(charges[index].host_s for index in members)
        taken = min(max(seconds, 0.0), room)
        for index in members:
            shares[index] = taken * charges[index].host_s / room
        seconds, open_ones = seconds - taken, open_ones - members
    return shares


def moved(charges: list[Charge], some: list[Charge], share: float, cause: Activity) -> list[Charge]:
    """With this share of some of them given to another cause."""
    share = min(1.0, max(0.0, share))
    kept = [one.part(1 - share) if one in some else one for one in charges]
    return [one for one in (*kept, *(one.part(share, cause) for one in some)) if one.host_s > 0]
