"""Put a cause into words: the work that was seen, its line, its cure, and what it costs."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pandas as pd

from gpu_callbacks.analysis.advice.remedies import Remedy, Where, remedy_for
from gpu_callbacks.analysis.calltree import Weighted, grouped, hottest_library, locate, total
from gpu_callbacks.analysis.evidence import Evidence
from gpu_callbacks.analysis.ledger import Entry, idle_s
from gpu_callbacks.model.packages import transform_in
from gpu_callbacks.model.report import Location
from gpu_callbacks.model.units import millis

NAMED_SHARE = 0.25  # of a cause's time: work with less does not give the cause its name
MOST_NAMED = 3  # kinds of work in one finding: more cures are not read
SLOWING = 1.25  # the last third of an epoch against the first: more than the noise between steps
FEWEST_FOR_A_TREND = 12  # steps in an epoch: four for the median of each third


@dataclass(frozen=True)
class Culprit:
    """One kind of work within a cause."""

    remedy: Remedy | None
    location: Location | None
    library: str | None
    share: float  # of the cause's time

    @property
    def cure(self) -> list[str]:
        return [self.remedy.cure, *self.remedy.code.splitlines()] if self.remedy else []

    def also(self, generic: str) -> list[str]:
        """For one that does not lead its finding."""
        work = self.remedy.work if self.remedy else generic
        return [f"Time also goes to {work}" + (f", at {self.location}" if self.location else ""), *self.cure]


def culprits(fit: Evidence, weighted: Weighted, where: Where, named_share: float = NAMED_SHARE) -> list[Culprit]:
    """The largest first, and never none."""
    whole = total(weighted) or 1.0
    groups = grouped(weighted, lambda site: remedy_for(site, where, fit.facts))
    found = [_culprit(fit, remedy, sites, total(sites) / whole) for remedy, sites in groups.items()]
    named = [one for one in found if one.remedy and one.share >= named_share][:MOST_NAMED]
    unnamed = [one for one in found if not one.remedy and one.share > 0.5]
    return (unnamed + named) or [_culprit(fit, None, weighted, 1.0)]


def _culprit(fit: Evidence, remedy: Remedy | None, weighted: Weighted, share: float) -> Culprit:
    """Where no line of the user's runs a library's transform, its place is the line that made it."""
    library, calls = hottest_library(weighted), fit.facts.program.calls if fit.facts.program else []
    made = (one.start for one in calls if one.role == "transform" and one.name == transform_in(library or ""))
    return Culprit(remedy, locate(weighted) or next((span.location(library) for span in made), None), library, share)


def or_else(setting: str, cure: list[str]) -> list[str]:
    """The lines of a fix that leads with a setting, and offers a cure in its place."""
    sentence, *code = cure
    return [setting, f"Or {sentence[0].lower()}{sentence[1:]}", *code]


def how_often(fit: Evidence, entries: list[Entry]) -> str:
    """As in "12 ms a step" or "1.5 s an epoch"."""
    seconds = idle_s(entries)
    if mostly_per_epoch(entries):
        return f"{millis(1000 * seconds / times_paid(fit, entries))} an epoch"
    return f"{millis(1000 * seconds / max(1, len(fit.train)))} a step"


def mostly_per_epoch(entries: list[Entry]) -> bool:
    return idle_s(one for one in entries if one.per_epoch) > idle_s(entries) / 2


def times_paid(fit: Evidence, entries: list[Entry]) -> int:
    """How often a cost at the epoch boundary was seen. One that comes as an epoch begins is start-up at first."""
    in_every_epoch = any(one.phase == "end" or one.stage == "valid" for one in entries if one.idle_s)
    return max(1, fit.epochs - int(not in_every_epoch))


def slowing_down(fit: Evidence, seconds: pd.Series[float], rest: pd.Series[float], cost_s: float) -> str | None:
    """A sentence if this part of a step grows through each epoch, and a cause of this cost can account for it."""
    if not fit.knows_place_in_epoch:
        return None
    usual = ~fit.train.boundary & seconds.notna()
    epochs = [epoch for _, epoch in seconds[usual].groupby(fit.train["first"].cumsum()[usual])]
    thirds = [
        [np.median(part) for part in np.array_split(epoch.to_numpy(), 3)]
        for epoch in epochs
        if len(epoch) >= FEWEST_FOR_A_TREND
    ]
    if not thirds:
        return None
    early, middle, late = np.median(thirds, axis=0)
    rest_s = float(rest[usual].median())
    growth = late - early
    steady = early + growth / 5 < middle < late - growth / 5
    if not steady or rest_s + late < SLOWING * (rest_s + early) or cost_s / len(fit.train) < growth / 3:
        return None
    start, end = (millis(1000 * (rest_s + part)) for part in (early, late))
    return f"Steps get slower as the epoch goes on: {start} in its first third, and {end} in its last."
