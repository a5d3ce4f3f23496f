"""The cards themselves: shared, throttled or left idle."""

from __future__ import annotations

import numpy as np
import pandas as pd

from gpu_callbacks.analysis import fixes
from gpu_callbacks.analysis.charges import LOADING, idle_s
from gpu_callbacks.analysis.evidence import Evidence
from gpu_callbacks.analysis.plan import Offer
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
UNUSED_PCT = 5
BRAKES, HEAT = 0x8 | 0x80, 0x20 | 0x40  # 0x4, the power cap, is normal under load
THROTTLED_SHARE = 0.3  # of the busy samples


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
    before = fit.facts.util_before_pct or 0
    if fit.from_outside or not fit.has_steps:
        return 0.0, f"The card was {before:.0f}% busy before this began." if before >= NEIGHBOUR_UTIL_PCT else ""
    rows, listed = fit.train, fit.samples.dropna(subset="other_processes")
    at = np.searchsorted(listed.time_s, fit.steps.time_s[rows.index]).clip(0, len(listed) - 1)
    company = listed.other_processes.to_numpy(int)[at]
    crowded = company > company.min()
    if min(crowded.sum(), (~crowded).sum()) >= 5 and len(fit.stretches) == 1:
        alone, shared = rows.on_gpu[~crowded].mean(), rows.on_gpu[crowded].mean()
        if costly(fit, lost_s := float((shared - alone) * crowded.sum())):
            return lost_s, f"A step takes {millis(1000 * shared)} beside it, and {millis(1000 * alone)} without."
    # With nothing of ours queued, whatever NVML counts beyond our steps is theirs.
    transforms_s = fit.rows.waited.sum() if fit.framework.loader_uses_gpu else 0
    ours_pct = 100 * (fit.rows.on_gpu.sum() + fit.pause_s + transforms_s) / fit.steady_s
    beyond = (fit.steady_util_pct or 0) - ours_pct
    if max(before, beyond) < NEIGHBOUR_UTIL_PCT:
        return 0.0, ""
    theirs_pct = before if before >= NEIGHBOUR_UTIL_PCT else 100 * beyond / (100 - ours_pct)
    their_share = min(theirs_pct / 100, others / (others + 1))  # the driver shares time evenly
    lost_s = float(rows.on_gpu[company > 0].sum()) * their_share
    return lost_s, f"The card was {theirs_pct:.0f}% busy while this fit gave it nothing to do."


@rule("gpu.throttled")
def clock_held_down(fit: Evidence) -> Offer | None:
    need_gpu(fit)
    samples = fit.samples.dropna(subset="throttle_bits")
    if not len(samples):
        raise Unknown(fit.facts.faults.get("NVML", "the reasons for the GPU's clock were not read"))
    busy = samples[~(samples.gpu_util_pct < UNUSED_PCT)]
    bits = busy.throttle_bits.to_numpy(int)
    held = busy[bits & (BRAKES | HEAT) > 0]
    clock, highest = known(held.clock_mhz.mean()), fit.facts.card.max_clock_mhz
    slowdown = 1 - clock / highest if clock and highest else None
    if len(held) < max(3, THROTTLED_SHARE * len(busy)) or (slowdown is not None and slowdown < 0.1):
        return None
    lost_share = (slowdown or 0) * len(held) / len(busy)
    hot, celsius = bool((bits & HEAT).any()), known(held.temperature_c.max())
    detail = (
        f"NVML reports {'heat' if hot else 'a hardware brake'} in "
        f"{100 * len(held) / len(busy):.0f}% of the busy samples"
    )
    detail += (f", with the clock at {clock:.0f} of {highest:.0f} MHz" if slowdown else "") + (
        f", at {celsius:.0f} C." if celsius else "."
    )
    finding = Finding(
        "gpu.throttled",
        "Heat holds the GPU's clock down" if hot else "A hardware brake holds the GPU's clock down",
        detail,
        f"Check the {'fans and airflow' if hot else 'power supply, its cables and the cooling'}. "
        "If it is rented, take another machine",
        evidence={
            "clock_mhz": clock,
            "max_clock_mhz": highest,
            "temperature_c": celsius,
            "reason": "heat" if hot else "brake",
        },
        cost_s=lost_share * fit.workload.train.gpu_s * fit.workload.train.steps,
    )
    # A card need not reach its highest clock even when cool, so the gain is a bound.
    cooled = fixes.with_gpu_time(1 - lost_share) if lost_share and fit.has_steps else None
    return Offer(finding, cooled, cooled, needs_gain=False)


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
    if fit.has_steps and costly(fit, idle_s(fit.idle.of(*LOADING, stage="train"))):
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
