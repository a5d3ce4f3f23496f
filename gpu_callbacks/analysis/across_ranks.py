"""What the other ranks add to a fit's findings. The same rules judge them."""

from __future__ import annotations

from dataclasses import replace

from gpu_callbacks.analysis.evidence import Evidence
from gpu_callbacks.analysis.predict import fixes
from gpu_callbacks.analysis.predict.plan import Offer
from gpu_callbacks.analysis.rule import apply_rules, costly
from gpu_callbacks.analysis.rules.cpu import why_no_gpu
from gpu_callbacks.analysis.rules.oom import why_memory_ran_out
from gpu_callbacks.model.ids import FINDING_IDS, matches
from gpu_callbacks.model.report import NotChecked

MOST_RANKS_NAMED = 8  # to keep the message to one line
# Not read-backs or validation: in those, a rank that is on time waits for the slow one.
_MAY_SLOW_A_RANK = [
    name
    for name in FINDING_IDS
    if matches(name, ("data", "loop", "gpu.shared", "gpu.throttled")) and name not in ("loop.sync", "loop.validation")
]


def with_other_ranks(fit: Evidence, offers: list[Offer]) -> list[Offer]:
    offers = [_with_its_cause(fit, one) if one.finding.id == "ranks.straggler" else one for one in offers]
    for rank in fit.other_ranks:  # any rank can end the fit
        fatal = why_no_gpu(rank.facts) or (why_memory_ran_out(rank) if rank.facts.failure else None)
        if fatal and fatal.id not in [offer.finding.id for offer in offers]:
            offers.append(Offer(replace(fatal, title=f"{fatal.title} (rank {rank.facts.rank})"), needs_gain=False))
    return offers


def missing_ranks(fit: Evidence) -> list[NotChecked]:
    missing = sorted(set(range(fit.facts.world_size)) - {rank.facts.rank for rank in (fit, *fit.other_ranks)})
    if not (missing and fit.other_ranks):
        return []
    return [
        NotChecked("ranks.straggler", f"no record came from rank {', '.join(map(str, missing[:MOST_RANKS_NAMED]))}")
    ]


def _with_its_cause(fit: Evidence, straggler: Offer) -> Offer:
    """The slow rank's costliest finding, if it costs half of what a straggler has to."""
    finding = straggler.finding
    slow = next(rank for rank in (fit, *fit.other_ranks) if rank.facts.rank == finding.evidence["rank"])
    offers, _ = apply_rules(slow, only=_MAY_SLOW_A_RANK)
    offer = max((one for one in offers if one.fix), key=lambda one: one.cost_s, default=None)
    if not (offer and offer.fix and costly(fit, 2 * offer.cost_s)):
        return replace(
            straggler, finding=replace(finding, detail=f"{finding.detail} Its own work on the model takes longer.")
        )
    cause = offer.finding
    finding = replace(
        finding,
        detail=f"{finding.detail} {cause.title}.",
        fix=cause.fix,
        evidence={**finding.evidence, "cause": cause.id},
        location=cause.location,
        change=cause.change,
    )
    saved_s = min(straggler.cost_s, slow.workload.wall_s() - slow.workload.after(offer.fix).wall_s())
    return replace(straggler, finding=finding, fix=fixes.sooner_by(saved_s), includes=cause.id if slow is fit else None)
