"""Ranks wait for a slow one, or for their exchanges."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from statistics import median

from gpu_callbacks.analysis.activity import LAUNCHING, LOADING, Activity
from gpu_callbacks.analysis.calltree import locate, total
from gpu_callbacks.analysis.causes.card import lost_to_the_card_s
from gpu_callbacks.analysis.evidence import Evidence
from gpu_callbacks.analysis.ledger import Entry, idle_s
from gpu_callbacks.analysis.predict import fixes
from gpu_callbacks.analysis.predict.plan import Offer
from gpu_callbacks.analysis.rule import Unknown, costly, need_a_full_fit, need_steps, per_step_ms, rule
from gpu_callbacks.model.report import Finding
from gpu_callbacks.model.units import millis

_MAY_WAIT_FOR_A_RANK = (Activity.BACKWARD, Activity.COLLECTIVE, Activity.SYNC, Activity.COPY, Activity.UNKNOWN)
_WAITING_LOOKS_BUSY = "a GPU that waits for other ranks counts as busy, and only a profiler's trace shows that wait"


@dataclass(frozen=True)
class _Lag:
    """How much longer the slowest rank takes in each step than the median of the others."""

    rank: Evidence
    extra_ms: float
    usual_ms: float


def _own_work(rank: Evidence) -> list[Entry]:
    """On a GPU any launch may block on a queue that a collective holds up."""
    not_own = (*_MAY_WAIT_FOR_A_RANK, *(LAUNCHING if rank.facts.on_cuda else ()))
    entries = [one for one in rank.ledger.entries if one.stage == "train" and not (one.waiting or one.once)]
    return [one for one in entries if one.cause not in not_own]


def _own_ms(rank: Evidence) -> float:
    """A step's time that is this rank's own doing. Only a trace shows the GPU's part of that."""
    if rank.collectives_s is not None:
        return per_step_ms(rank, rank.judged_s - rank.one_off_s - rank.collectives_s)
    on_the_host_s = sum(one.idle_s if one.cause in LOADING else one.host_s for one in _own_work(rank))
    return per_step_ms(rank, on_the_host_s + lost_to_the_card_s(rank))


def _timed_ranks(fit: Evidence) -> list[Evidence]:
    return [rank for rank in (fit, *fit.other_ranks) if rank.has_steps]


def _slowest(ranks: list[Evidence], ms_of: Callable[[Evidence], float]) -> _Lag:
    times = {rank: ms_of(rank) for rank in ranks}
    slow = max(times, key=times.__getitem__)
    usual_ms = median(ms for rank, ms in times.items() if rank is not slow)
    return _Lag(slow, times[slow] - usual_ms, usual_ms)


def _cost_s(fit: Evidence, lag: _Lag) -> float:
    return lag.extra_ms * len(fit.train) / 1000


def _lag_in_own_work(fit: Evidence) -> _Lag | None:
    if len(ranks := _timed_ranks(fit)) < 2:
        return None
    lag = _slowest(ranks, _own_ms)
    is_beyond_sampling_error = lag.extra_ms >= fit.sampling_error * lag.usual_ms
    return lag if costly(fit, _cost_s(fit, lag)) and is_beyond_sampling_error else None


def _lag_on_the_gpu(fit: Evidence) -> _Lag | None:
    """Steps take as long on every rank, since each ends with an exchange. What comes before that need not."""
    ranks = _timed_ranks(fit)
    if any(rank.facts.gradients_ms is None for rank in ranks):
        raise Unknown(_WAITING_LOOKS_BUSY)
    lag = _slowest(ranks, lambda rank: rank.facts.gradients_ms or 0.0)
    # A forward pass is also longer if it waits for a rank whose batch came late, and then both end together.
    ended = _slowest(ranks, lambda rank: (rank.facts.gradients_ms or 0.0) + _usual_gap_ms(rank))
    lag = replace(lag, extra_ms=min(lag.extra_ms, ended.extra_ms))
    return lag if ended.rank is lag.rank and costly(fit, _cost_s(fit, lag)) else None


def _usual_gap_ms(rank: Evidence) -> float:
    return 1000 * float((rank.train.seconds - rank.train.on_gpu).mean())


@rule("ranks.straggler")
def one_rank_is_slower(fit: Evidence) -> Offer | None:
    """One rank's own work in a step, without its waits for the others, takes much longer than the median rank's."""
    if fit.facts.world_size == 1:
        return None
    need_steps(fit)
    if len(_timed_ranks(fit)) < 2:
        raise Unknown(fit.facts.faults.get("ranks", fit.why_no_other_ranks))
    if fit.why_distrust_utilisation:
        raise Unknown(fit.why_distrust_utilisation)
    lag = _lag_in_own_work(fit)
    if lag is None and fit.facts.on_cuda and fit.collectives_s is None:
        lag = _lag_on_the_gpu(fit)
    if lag is None:
        need_a_full_fit(fit)
    return _straggler(fit, lag) if lag else None


def _straggler(fit: Evidence, lag: _Lag) -> Offer:
    slow, cost_s = lag.rank, _cost_s(fit, lag)
    on_the_host = [(one.site, one.host_s) for one in _own_work(slow)]
    finding = Finding(
        "ranks.straggler",
        f"Rank {slow.facts.rank} keeps the other ranks waiting",
        f"It needs {millis(lag.extra_ms)} more for each step than they do.",
        "Give every rank the same amount of work, such as the same number of tokens in a batch",
        evidence={"rank": slow.facts.rank, "extra_ms": round(lag.extra_ms, 2), "cause": None},
        location=locate(on_the_host) if total(on_the_host) > cost_s / 2 else None,
        cost_s=cost_s,
    )
    return Offer(finding, fixes.sooner_by(cost_s), fixes.sooner_by(cost_s), needs_gain=False)


@rule("ranks.communication")
def collectives_take_much_of_the_step(fit: Evidence) -> Offer | None:
    """Without the wait for a rank that is always the slowest, which is a finding of its own."""
    if (all_s := fit.collectives_s) is None:
        if fit.facts.world_size > 1 and fit.facts.on_cuda:
            raise Unknown(_WAITING_LOOKS_BUSY)
        return None
    if fit.facts.device is None:
        need_steps(fit)
    lag = _lag_in_own_work(fit)
    cost_s = min(all_s, lag.rank.collectives_s or 0.0) if lag else all_s
    if not costly(fit, cost_s):
        return None
    if fit.why_distrust_utilisation:
        raise Unknown(fit.why_distrust_utilisation)
    finding = _communication(fit, cost_s)
    if not fit.has_steps:
        return Offer(finding, needs_gain=False)
    on_the_gpu_s = all_s - idle_s(fit.ledger.of(Activity.COLLECTIVE))
    fix = fixes.without_collectives(cost_s / all_s, on_the_gpu_s, fit.workload.train.all_gpu_s)
    return Offer(finding, fix, fixes.sooner_by(cost_s), needs_gain=False)


def _communication(fit: Evidence, cost_s: float) -> Finding:
    share_pct, step_ms = 100 * cost_s / fit.judged_s, per_step_ms(fit, cost_s) if len(fit.train) else None
    each_step = f"{millis(step_ms)} a step, " if step_ms else ""
    detail = f"They run with no other work beside them for {each_step}{share_pct:.0f}% of the time. "
    if fit.other_ranks:
        detail += "That includes the wait for whichever rank comes last to each."
    else:
        detail += "That includes any wait for a slower rank, which a folder with each rank's trace would show."
    fix = ["Do more work for each exchange: use a larger batch, or accumulate gradients under model.no_sync()"]
    if fit.facts.on_cuda:
        fix.append("With NCCL_DEBUG=INFO, check that the ranks use NVLink or InfiniBand where the machines have them")
    return Finding(
        "ranks.communication",
        "Exchanges between ranks take much of the step",
        detail,
        "\n".join(fix),
        evidence={"collectives_ms": step_ms, "share_pct": round(share_pct, 1)},
        cost_s=cost_s,
    )
