"""One rank keeps the others waiting."""

from __future__ import annotations

from contextlib import suppress
from statistics import median

from gpu_callbacks.analysis.budget import WAITS, hottest
from gpu_callbacks.analysis.rule import Unknown, costly, need_steps, per_step_ms, rule
from gpu_callbacks.analysis.rules import data, hardware, loop
from gpu_callbacks.analysis.timeline import Timeline
from gpu_callbacks.model.report import Finding
from gpu_callbacks.model.units import millis

_OWN_CAUSES = (
    data.loader_is_too_slow,
    data.workers_restart_every_epoch,
    data.copying_batches_is_slow,
    loop.host_code_in_the_step,
    loop.caches_cleared_in_the_loop,
    loop.slow_callback,
    loop.frequent_checkpoints,
    loop.anomaly_detection_left_on,
    hardware.clock_held_down,
    hardware.another_process_on_the_card,
)


def own_ms(rank: Timeline) -> float:
    """A step's time that is this rank's own doing. Waiting for the others happens in backward and in collectives."""
    budget = rank.budget
    if rank.fit.on_cuda and not rank.fit.sites:
        own_s = 0.0
    elif rank.fit.on_cuda:  # where any call may block on a queue that a collective holds up
        own_s = sum(
            cost.host_s for cost in (budget.host_code, budget.cache, budget.checkpoint, *budget.callbacks.values())
        )
        for cause in (hardware.clock_held_down, hardware.another_process_on_the_card):
            with suppress(Unknown):
                own_s += (finding.cost_s or 0) if (finding := cause(rank)) else 0
    else:
        own_s = sum(site.seconds for site in budget.step + budget.between if site.activity not in (*WAITS, "backward"))
    return per_step_ms(rank, own_s + rank.wait_s)


@rule("ranks.straggler")
def one_rank_is_slower(fit: Timeline) -> Finding | None:
    if fit.fit.world_size == 1:
        return None
    need_steps(fit)
    ranks = {rank: own_ms(rank) for rank in (fit, *fit.other_ranks) if rank.has_steps}
    if len(ranks) < 2:
        raise Unknown(fit.fit.faults.get("ranks", "no other rank's record has arrived"))
    slow = max(ranks, key=ranks.__getitem__)
    extra_ms = ranks[slow] - (usual_ms := median(ms for rank, ms in ranks.items() if rank is not slow))
    if not costly(fit, cost_s := extra_ms * len(fit.train) / 1000) or extra_ms < usual_ms / 2:
        return None
    causes: list[Finding] = []
    for find in _OWN_CAUSES:
        with suppress(Unknown):
            causes += filter(None, [find(slow)])
    cause = max(causes, key=lambda finding: finding.cost_s or 0, default=None)
    own_sites = [site for site in slow.budget.step if site.activity not in (*WAITS, "backward")]
    return Finding(
        "ranks.straggler",
        f"Rank {slow.fit.rank} keeps the other ranks waiting",
        f"It needs {millis(extra_ms)} more for each step than they do. "
        + (f"{cause.title}." if cause else "Its forward pass is slower."),
        cause.fix if cause else "Give every rank the same amount of work, such as the same number of tokens in a batch",
        evidence={"rank": slow.fit.rank, "extra_ms": round(extra_ms, 2), "cause": cause.id if cause else None},
        location=cause.location if cause else hottest(own_sites)[0],
        change=cause.change if cause else {},
        speedup=min(fit.speedup(cost_s), (cause and cause.speedup) or float("inf")),
        cost_s=cost_s,
    )
