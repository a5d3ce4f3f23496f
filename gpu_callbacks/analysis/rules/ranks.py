"""One rank keeps the others waiting."""

from __future__ import annotations

from contextlib import suppress
from statistics import median

from gpu_callbacks.analysis import fixes
from gpu_callbacks.analysis.activity import Activity
from gpu_callbacks.analysis.calltree import locate
from gpu_callbacks.analysis.charges import LAUNCHING, LOADING, Charge
from gpu_callbacks.analysis.evidence import Evidence
from gpu_callbacks.analysis.plan import Offer
from gpu_callbacks.analysis.rule import RULES, Unknown, costly, need_steps, per_step_ms, rule
from gpu_callbacks.model.report import Finding
from gpu_callbacks.model.units import millis

_MAY_WAIT_FOR_A_RANK = (Activity.BACKWARD, Activity.COLLECTIVE, Activity.SYNC, Activity.COPY, Activity.UNKNOWN)
_LOOKS_LIKE_WAITING = ("gpu.small-batches", "gpu.frozen-layers", "loop.sync", "data.transfer")
_ON_THE_CARD = ("gpu.shared", "gpu.throttled")


def _own_work(rank: Evidence) -> list[Charge]:
    """On a GPU any launch may block on a queue that a collective holds up."""
    not_own = (*_MAY_WAIT_FOR_A_RANK, *(LAUNCHING if rank.facts.on_cuda else ()))
    charges = [one for one in rank.idle.charges if one.stage == "train" and not (one.waiting or one.once)]
    return [one for one in charges if one.cause not in not_own]


def _offers(rank: Evidence, ids: tuple[str, ...]) -> list[Offer]:
    """What the rules whose ids start so say of one rank."""
    found = []
    for find, names in RULES.items():
        if names[0].startswith(ids) and names[0] not in ("loop.sync", "loop.validation"):
            with suppress(Unknown):
                found.append(find(rank))
    return [offer for offer in found if isinstance(offer, Offer) and offer.fix]


def _own_ms(rank: Evidence) -> float:
    """A step's time that is this rank's own doing."""
    on_the_host_s = sum(one.idle_s if one.cause in LOADING else one.host_s for one in _own_work(rank))
    on_the_card_s = sum(offer.finding.cost_s or 0 for offer in _offers(rank, _ON_THE_CARD))
    return per_step_ms(rank, on_the_host_s + on_the_card_s)


@rule("ranks.straggler")
def one_rank_is_slower(fit: Evidence) -> Offer | None:
    if fit.facts.world_size == 1:
        return None
    need_steps(fit)
    ranks = {rank: _own_ms(rank) for rank in (fit, *fit.other_ranks) if rank.has_steps}
    if len(ranks) < 2:
        raise Unknown(fit.facts.faults.get("ranks", "no other rank's record has arrived"))
    slow = max(ranks, key=ranks.__getitem__)
    usual_ms = median(ms for rank, ms in ranks.items() if rank is not slow)
    extra_ms = ranks[slow] - usual_ms
    cost_s = saved_s = extra_ms * len(fit.train) / 1000
    if not costly(fit, cost_s) or extra_ms < usual_ms / 2:
        return None
    offers = _offers(slow, ("data.", "loop.", *_ON_THE_CARD))
    offer = max(offers, key=lambda offer: offer.finding.cost_s or 0, default=None)
    cause = offer.finding if offer and costly(fit, 2 * (offer.finding.cost_s or 0)) else None
    if cause and offer and offer.fix:
        saved_s = min(cost_s, slow.workload.wall_s() - slow.workload.after(offer.fix).wall_s())
    finding = Finding(
        "ranks.straggler",
        f"Rank {slow.facts.rank} keeps the other ranks waiting",
        f"It needs {millis(extra_ms)} more for each step than they do. "
        + (f"{cause.title}." if cause else "Its forward pass is slower."),
        cause.fix if cause else "Give every rank the same amount of work, such as the same number of tokens in a batch",
        evidence={"rank": slow.facts.rank, "extra_ms": round(extra_ms, 2), "cause": cause.id if cause else None},
        location=cause.location if cause else locate([(one.site, one.host_s) for one in _own_work(slow)]),
        change=cause.change if cause else {},
        cost_s=cost_s,
    )
    told_here = (cause.id,) if cause and slow is fit else ()
    return Offer(
        finding,
        fixes.sooner_by(saved_s),
        fixes.sooner_by(cost_s),
        needs_gain=False,
        replaces=(*_LOOKS_LIKE_WAITING, *told_here),
    )
