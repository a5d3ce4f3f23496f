"""Choose among the fixes that rules offer, and put them in order."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from gpu_callbacks.analysis.predict.workload import Fix, Workload
from gpu_callbacks.model.report import Finding

SMALLEST_GAIN = 1.03  # that a fix must add: stack samples cannot tell less from nothing


@dataclass(frozen=True)
class Offer:
    """A finding, with what its fix does to the workload."""

    finding: Finding
    fix: Fix | None = None
    at_best: Fix | None = None  # the cause costs nothing
    needs_gain: bool = True  # False: it is reported even if no plan takes it
    replaces: tuple[str, ...] = ()  # the ids of findings that this one explains
    fix_from: str | None = None  # it takes over the best setting among those, with these words before it
    given_the_plan: Callable[[list[Fix]], Finding | None] | None = None  # for a note on what the plan's fixes leave


def without_the_explained(offers: list[Offer]) -> list[Offer]:
    by_id = {offer.finding.id: offer for offer in offers}
    # A finding that explains one of these, such as a slow rank, has its turn first.
    for offer in sorted(offers, key=lambda offer: offer.fix_from is not None):
        if offer.finding.id in by_id:
            explained = [by_id.pop(name) for name in offer.replaces if name in by_id]
            with_a_setting = [one for one in explained if one.finding.change]
            if offer.fix_from and with_a_setting:
                by_id[offer.finding.id] = _taking_over(offer, max(with_a_setting, key=_cost_s))
    return list(by_id.values())


def _taking_over(offer: Offer, other: Offer) -> Offer:
    text = f"{offer.finding.fix}. {offer.fix_from}\n{other.finding.fix}"
    finding = replace(offer.finding, fix=text, change=other.finding.change, location=other.finding.location)
    return replace(offer, finding=finding, fix=other.fix, at_best=other.at_best)


def _cost_s(offer: Offer) -> float:
    return offer.finding.cost_s or 0.0


def make_plan(workload: Workload, offers: list[Offer]) -> list[Offer]:
    """The costliest cause first. A fix stays if it adds to those before it, or, with a later one, to all others."""
    plan = sorted((offer for offer in offers if offer.fix), key=_cost_s, reverse=True)
    for offer in plan[::-1]:
        at = plan.index(offer)
        if not (_adds_to(workload, offer, plan[:at]) or _adds_to(workload, offer, plan[:at] + plan[at + 1 :])):
            del plan[at]
    return plan


def _adds_to(workload: Workload, offer: Offer, others: list[Offer]) -> bool:
    return steady_gain(workload, [*others, offer]) >= SMALLEST_GAIN * steady_gain(workload, others)


def gain(workload: Workload, offers: list[Offer]) -> float:
    return workload.speedup(*(offer.fix for offer in offers if offer.fix))


def steady_gain(workload: Workload, offers: list[Offer]) -> float:
    return workload.steady_speedup(*(offer.fix for offer in offers if offer.fix))
