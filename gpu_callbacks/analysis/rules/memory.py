"""GPU memory: growth, a card that is nearly full, and a cache that looks like work."""

from __future__ import annotations

import numpy as np

from gpu_callbacks.analysis.causes.growth import growth_of, ran_out, steady_peak_mib
from gpu_callbacks.analysis.causes.keepers import leak_of
from gpu_callbacks.analysis.evidence import Evidence
from gpu_callbacks.analysis.predict.memory import outside_mib
from gpu_callbacks.analysis.rule import IDLE_PCT, need, need_gpu, need_steps, need_util, rule
from gpu_callbacks.analysis.timeline import known
from gpu_callbacks.model.report import Finding
from gpu_callbacks.model.units import memory

NEAR_LIMIT_SHARE = 0.9  # of the card: fragmentation or one longer batch can take the rest
LOOKS_FULL_SHARE = 0.5  # of the card: below this, nobody takes its memory for a sign of work


@rule("memory.growth")
def allocated_memory_keeps_rising(fit: Evidence) -> Finding | None:
    need_steps(fit)
    need(
        known(fit.steps.mem_allocated_mib.max()),
        "no NVIDIA GPU was in use" if fit.facts.device == "cpu" else "memory was not read",
    )
    if not (growth := growth_of(fit)):
        return None
    out_at, planned = growth.out_at_step, fit.facts.planned_steps
    leak = leak_of(fit, growth)
    detail = f"It grows by {leak.pace}, {memory(growth.grown_mib)} so far.{leak.keepers.sentence}"
    if out_at and not ran_out(fit):
        detail += f" At this rate it runs out near step {out_at:,}" + (
            f"; the fit has {planned:,}." if planned else "."
        )
    evidence = {"mib_per_step": round(growth.mib_per_step, 3), "oom_step": out_at, "planned_steps": planned}
    title = f"GPU memory rises {'with each validation' if leak.stage == 'valid' else 'step after step'}"
    return Finding("memory.growth", title, detail, "\n".join(leak.fix), evidence=evidence | leak.evidence)


@rule("memory.near-limit")
def peak_close_to_the_limit(fit: Evidence) -> Finding | None:
    need_gpu(fit)
    need_steps(fit)
    reserved = need(known(fit.steps.mem_reserved_mib.max()), "PyTorch's own count of memory is not in the file")
    total = need(fit.total_mib, "the card's size is unknown")
    outside, steady_peak = (outside_mib(fit) or 0), steady_peak_mib(fit)
    if max(reserved, steady_peak or 0) + outside < NEAR_LIMIT_SHARE * total:
        return None
    peak = need(steady_peak, "the peak of allocated memory is not known for this fit alone")
    if peak + outside < NEAR_LIMIT_SHARE * total:
        return None
    spills = fit.facts.machine.system == "Windows" or fit.facts.machine.wsl
    risk = (
        "Beyond it this driver spills into system memory, and training crawls at 100% instead of failing."
        if spills
        else "A slightly larger batch or input will not fit."
    )
    return Finding(
        "memory.near-limit",
        "GPU memory is nearly full",
        f"At its peak the card holds {memory(peak + outside)} of {memory(total)}. {risk}",
        "Leave some room: a smaller batch, or mixed precision",
        severity="note",
        evidence={"peak_mib": round(peak + outside, 1), "total_mib": total},
    )


@rule("memory.cached")
def cache_looks_like_work(fit: Evidence) -> Finding | None:
    """It answers a likely question only where the card looks full and yet idle."""
    util = need_util(fit)
    need_steps(fit)
    reserved = need(known(fit.steps.mem_reserved_mib.median()), "PyTorch's own count of memory is not in the file")
    allocated = known(fit.steps.mem_allocated_mib.median()) or 0
    looks_full = (fit.used_mib or reserved) >= LOOKS_FULL_SHARE * (fit.total_mib or np.inf)
    if util >= IDLE_PCT or not looks_full or reserved - allocated < max(allocated, (fit.used_mib or 0) / 2):
        return None
    return Finding(
        "memory.cached",
        "Memory in use is not work being done",
        f"nvidia-smi shows {memory(fit.used_mib or reserved)}, "
        f"but between steps tensors hold {memory(allocated)}. Most of the rest is PyTorch's cache.",
        "Nothing to do: judge the GPU by its utilisation",
        severity="note",
        evidence={"allocated_mib": allocated, "reserved_mib": reserved},
    )
