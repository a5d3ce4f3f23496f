"""The cards themselves: shared, throttled or left idle."""

from __future__ import annotations

import numpy as np
import pandas as pd

from gpu_callbacks.analysis.activity import LOADING
from gpu_callbacks.analysis.evidence import Evidence
from gpu_callbacks.analysis.ledger import idle_s
from gpu_callbacks.analysis.predict import fixes
from gpu_callbacks.analysis.predict.plan import Offer
from gpu_callbacks.analysis.rule import (
    IDLE_PCT,
    MAKE_ROOM,
    Unknown,
    costly,
    need,
    need_gpu,
    rule,
)
from gpu_callbacks.analysis.timeline import NEIGHBOUR_UTIL_PCT, known
from gpu_callbacks.model.report import Finding
from gpu_callbacks.model.units import memory, millis

NEIGHBOUR_MEMORY_SHARE = 0.25
DESKTOP_PCT = 50  # at the clocks of an idle card, a desktop shows up to 40%
TREND_PARTS = 5
BEYOND_NOISE = 3  # standard errors
BEYOND_DRIFT = 1.5  # times what the trend within each side would give
UNUSED_PCT = 5
BRAKES, HEAT = 0x8 | 0x80, 0x20 | 0x40  # 0x4, the power cap, is normal under load
THROTTLED_SHARE = 0.3  # of the busy samples
USUAL_CLOCK_SHARE = 0.85  # of its maximum, which a cool card need not reach: an RTX 4080 Super runs at 89%
SMALLEST_SLOWDOWN = 0.1
FEWEST_SAMPLES = 3


@rule("gpu.shared")
def another_process_on_the_card(fit: Evidence) -> Offer | None:
    need_gpu(fit)
    reason = fit.facts.faults.get("NVML", "the card's processes were not listed")
    others = int(need(known(fit.samples.other_processes.max()), reason))
    if not others:
        return None
    held, (lost_s, how) = known(fit.samples.other_mem_mib.max()), _time_lost_to_neighbours(fit, others)
    hogs_memory = held is not None and held >= NEIGHBOUR_MEMORY_SHARE * (fit.total_mib or np.inf)
    if not (how or hogs_memory):
        return None
    listed = "one other process" if others == 1 else f"{others} other processes"
    holding = f", holding {memory(held)}" if held else ""
    finding = Finding(
        "gpu.shared",
        f"Another process takes the GPU's {'time' if how else 'memory'}",
        f"NVML lists {listed} on the card{holding}. {how}".strip(),
        MAKE_ROOM,
        evidence={"other_processes": others, "other_mem_mib": held, "util_before_pct": fit.facts.util_before_pct},
        cost_s=lost_s,
    )
    if not lost_s:
        return Offer(finding, needs_gain=False)
    # How much of a step is our own work is not known, so there is no true bound.
    gpu_s = fit.workload.train.gpu_s * fit.workload.train.steps
    return Offer(finding, fixes.with_gpu_time(1 - min(1.0, lost_s / gpu_s)) if gpu_s else None, needs_gain=False)


def _time_lost_to_neighbours(fit: Evidence, others: int) -> tuple[float, str]:
    """The seconds, and a sentence on what shows it, which is empty if nothing does."""
    before = fit.facts.util_before_pct or 0
    was_busy = _is_real_work(fit, before, fit.facts.clock_before_mhz)
    if not fit.has_steps:
        return 0.0, f"The card was {before:.0f}% busy before this began." if was_busy else ""
    on_gpu, listed = fit.train.on_gpu, fit.samples.dropna(subset="other_processes")
    at = np.searchsorted(listed.time_s, fit.steps.time_s[on_gpu.index]).clip(0, len(listed) - 1)
    company = listed.other_processes.to_numpy(int)[at]
    # Processes that were seen to be idle when the fit began are no reason for slow steps, whenever they leave.
    idle_ones = listed.other_processes.iloc[0] if fit.facts.util_before_pct is not None and not was_busy else 0
    crowded = company > max(company.min(), idle_ones)
    alone, shared = on_gpu[~crowded], on_gpu[crowded]
    if len(fit.stretches) == 1 and _is_a_jump(alone, shared):
        lost_s = float((shared.mean() - alone.mean()) * len(shared))
        if costly(fit, lost_s):
            with_it, without = millis(1000 * shared.mean()), millis(1000 * alone.mean())
            return lost_s, f"A step takes {with_it} beside it, and {without} without."
    if not (busy_pct := before if was_busy else _busy_between_our_steps_pct(fit)):
        return 0.0, ""
    their_share = min(busy_pct / 100, others / (others + 1))  # the driver shares time evenly
    lost_s = float(on_gpu[company > 0].sum()) * their_share
    return lost_s, f"The card was {busy_pct:.0f}% busy while this fit gave it nothing to do."


def _is_real_work(fit: Evidence, util_pct: float, clock_mhz: float | None) -> bool:
    """An idle card slows its clock tenfold, and then a desktop's few kernels fill much of its time."""
    if clock_mhz and (highest := _highest_clock_mhz(fit)):
        return util_pct * clock_mhz / highest >= NEIGHBOUR_UTIL_PCT
    return util_pct >= DESKTOP_PCT


def _highest_clock_mhz(fit: Evidence) -> float | None:
    """A watched command or a log may have several cards."""
    cards = fit.facts.machine.gpus if fit.facts.gpu is None else [fit.facts.card]
    return min(filter(None, (card.max_clock_mhz for card in cards)), default=None)


def _is_a_jump(alone: pd.Series[float], shared: pd.Series[float]) -> bool:
    """Whether steps are longer in company by more than uneven or drifting steps would be anyway."""
    if min(len(alone), len(shared)) < TREND_PARTS:
        return False
    # Neighbouring steps may be alike, as with batches sorted by length, so each side is judged by a few long parts.
    sides = [np.array_split(side.to_numpy(), TREND_PARTS) for side in (alone, shared)]
    parts = np.array([[part.mean() for part in side] for side in sides])
    noise_s = np.sqrt(parts.var(axis=1, ddof=1).sum() / TREND_PARTS)
    drift_s = TREND_PARTS * abs(np.median(np.diff(parts, axis=1)))
    return bool(shared.mean() - alone.mean() > max(BEYOND_NOISE * noise_s, BEYOND_DRIFT * drift_s))


def _busy_between_our_steps_pct(fit: Evidence) -> float | None:
    """With nothing of ours queued, whatever NVML counts is another's work. None if there is little of it."""
    transforms_s = fit.rows.waited.sum() if fit.framework.loader_uses_gpu else 0
    own_pct = 100 * (fit.rows.on_gpu.sum() + fit.pause_s + transforms_s) / fit.steady_s
    if (beyond_pct := (fit.steady_util_pct or 0) - own_pct) < NEIGHBOUR_UTIL_PCT:
        return None
    busy_pct = float(100 * beyond_pct / (100 - own_pct))
    return busy_pct if _is_real_work(fit, busy_pct, known(fit.samples.clock_mhz.median())) else None


@rule("gpu.throttled")
def clock_held_down(fit: Evidence) -> Offer | None:
    need_gpu(fit)
    samples = fit.samples.dropna(subset="throttle_bits")
    if not len(samples):
        raise Unknown(fit.facts.faults.get("NVML", "the reasons for the GPU's clock were not read"))
    busy = samples[~(samples.gpu_util_pct < UNUSED_PCT)]
    bits = busy.throttle_bits.to_numpy(int)
    is_held = bits & (BRAKES | HEAT) > 0
    held = busy[is_held]
    if len(held) < max(FEWEST_SAMPLES, THROTTLED_SHARE * len(busy)):
        return None
    clock, usual = known(held.clock_mhz.mean()), _usual_clock_mhz(fit, busy[~is_held])
    slowdown = 1 - clock / usual if clock and usual else None
    if slowdown is not None and slowdown < SMALLEST_SLOWDOWN:
        return None
    held_share, highest = len(held) / len(busy), _highest_clock_mhz(fit)
    hot, celsius = bool((bits & HEAT).any()), known(held.temperature_c.max())
    facts = [f"NVML reports {'heat' if hot else 'a hardware brake'} in {100 * held_share:.0f}% of the busy samples"]
    if slowdown:
        facts.append(f"with the clock at {clock:.0f} MHz instead of about {usual:.0f}")
    if celsius:
        facts.append(f"at {celsius:.0f} C")
    lost_share = (slowdown or 0) * held_share
    finding = Finding(
        "gpu.throttled",
        "Heat holds the GPU's clock down" if hot else "A hardware brake holds the GPU's clock down",
        f"{', '.join(facts)}.",
        f"Check the {'fans and airflow' if hot else 'power supply, its cables and the cooling'}. "
        "If it is rented, take another machine",
        evidence={
            "clock_mhz": clock,
            "usual_clock_mhz": usual,
            "max_clock_mhz": highest,
            "temperature_c": celsius,
            "reason": "heat" if hot else "brake",
        },
        cost_s=lost_share * fit.workload.train.gpu_s * fit.workload.train.steps,
    )
    if not (lost_share and clock and fit.has_steps):
        return Offer(finding, needs_gain=False)
    at_best = fixes.with_gpu_time(1 - (1 - clock / highest) * held_share) if highest else None
    return Offer(finding, fixes.with_gpu_time(1 - lost_share), at_best, needs_gain=False)


def _usual_clock_mhz(fit: Evidence, unthrottled: pd.DataFrame) -> float | None:
    """What the card runs at while it works and nothing holds it down: as seen, or else as most cards do."""
    working = unthrottled.clock_mhz[~(unthrottled.gpu_util_pct < IDLE_PCT)].dropna()
    if len(working) >= FEWEST_SAMPLES:
        return known(working.median())
    highest = _highest_clock_mhz(fit)
    return known(USUAL_CLOCK_SHARE * highest) if highest else None


@rule("gpu.unused")
def other_gpus_sit_idle(fit: Evidence) -> Finding | None:
    need_gpu(fit)
    if fit.facts.local_ranks > 1:
        raise Unknown("each rank reads only its own GPU")
    cards: pd.Series[float] = fit.all_samples.groupby("gpu").gpu_util_pct.mean().dropna()
    if not len(cards):
        raise Unknown(fit.facts.faults.get("NVML", "the other GPUs were not read"))
    idle = [int(gpu) for gpu in cards[cards < UNUSED_PCT].index if not (fit.samples.gpu == gpu).any()]
    if not idle:
        return None
    fix = _recipe(fit, len(idle) + 1)
    if fit.has_steps and costly(fit, idle_s(fit.ledger.of(*LOADING, stage="train"))):
        fix = "More GPUs will not help while this one waits for the loader"
    elif fit.steady_util_pct is not None and fit.steady_util_pct < IDLE_PCT:
        fix = "More GPUs will not help until this one is busy"
    return Finding(
        "gpu.unused",
        f"{len(idle)} of {len(cards)} GPUs {'is' if len(idle) == 1 else 'are'} idle",
        f"Nothing ran on GPU {', '.join(map(str, idle))}."
        if cards[idle].max() == 0
        else f"Next to nothing ran on GPU {', '.join(map(str, idle))}.",
        fix,
        severity="note",
        evidence={"idle_gpus": idle, "gpus": len(cards)},
    )


def _recipe(fit: Evidence, gpus: int) -> str:
    in_notebook = fit.framework.several_gpus_in_notebook if fit.facts.machine.notebook else None
    return (in_notebook or fit.framework.several_gpus).format(gpus=gpus)
