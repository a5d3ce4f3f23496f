"""GPU memory: running out of it, and misreading it."""

from __future__ import annotations

import re
from dataclasses import dataclass

import numpy as np

from gpu_callbacks.analysis.evidence import Evidence
from gpu_callbacks.analysis.rule import IDLE_PCT, MAKE_ROOM, Unknown, need, need_gpu, need_steps, need_util, rule
from gpu_callbacks.analysis.timeline import known
from gpu_callbacks.model.facts import Machine
from gpu_callbacks.model.report import Finding
from gpu_callbacks.model.units import memory

GROWTH_PARTS = 5  # the floor must rise through each, so a plateau, one jump or a sawtooth is not growth
FEWEST_GROWTH_PARTS = 3  # two rises in a row: one may be a single jump
SLOWEST_RISE = 1 / 3  # of the median rate: a part that rises more slowly shows that growth has stopped
GROWTH_MIB = 32  # less could be a list of losses
GROWTH_HORIZON = 1000  # it must run out within this many times the steps seen
NEAR_LIMIT_SHARE = 0.9  # of the card: fragmentation or one longer batch can take the rest
LARGE_SHARE = 0.1  # of the card: less cannot be blamed for running out
LOOKS_FULL_SHARE = 0.5  # of the card: below this, nobody takes its memory for a sign of work
MOST_SHRINKING = 16  # if so much smaller a batch would not fit either, the batch is probably not the cause
_UNITS = {"bytes": 2**-20, "KiB": 2**-10, "MiB": 1, "GiB": 2**10}
_ON_THE_GPU = re.compile(r"\b(CUDA|HIP|MPS|XPU)\b[\w :]{0,20}out of memory|\bCU[A-Z]+_STATUS_ALLOC_FAILED")
_KEEP_NO_GRAPH = "Look for tensors that outlive their step. Keep loss.item() or output.detach().cpu(), not the tensor"


@dataclass(frozen=True)
class Growth:
    mib_per_step: float
    grown_mib: float
    out_at_step: int | None


def _outside_mib(fit: Evidence) -> float:
    """What lies outside PyTorch's allocator: the context, and other processes."""
    return max(0, known((fit.steps.mem_used_mib - fit.steps.mem_reserved_mib).median()) or 0)


def _steady_peak_mib(fit: Evidence) -> float | None:
    """Without what `cudnn.benchmark` borrows to try its algorithms in, which is any memory that is free."""
    if fit.facts.steady_peak_mib is not None:
        return fit.facts.steady_peak_mib
    peak, reserved = fit.facts.peak_allocated_mib, known(fit.steps.mem_reserved_mib.iloc[1:].max())
    return None if peak is None or reserved is None else min(peak, reserved)


def _growth(fit: Evidence) -> Growth | None:
    steps = fit.steps[fit.steps.stage == "train"].dropna(subset="mem_allocated_mib").iloc[1:]
    parts = GROWTH_PARTS
    if fit.facts.failure:  # its last step was cut short, and a fast leak leaves few before it
        steps = steps.iloc[:-1]
        parts = max(FEWEST_GROWTH_PARTS, min(parts, len(steps)))
    if len(steps) < parts:
        return None
    number, allocated = steps.step.to_numpy(float), steps.mem_allocated_mib.to_numpy(float)
    lowest = [part[np.argmin(allocated[part])] for part in np.array_split(np.arange(len(steps)), parts)]
    rates = np.diff(allocated[lowest]) / np.diff(number[lowest])
    rate, grown = float(np.median(rates)), float(allocated[-1] - allocated[0])
    still_rising = allocated[-1] - allocated[lowest[-1]] >= SLOWEST_RISE * rate * (number[-1] - number[lowest[-1]])
    if rate <= 0 or rates.min() < SLOWEST_RISE * rate or grown < GROWTH_MIB or not still_rising:
        return None
    if not fit.total_mib:
        return Growth(rate, grown, None)
    # A step needs room above what rests between steps.
    in_step = max(0, (_steady_peak_mib(fit) or 0) - allocated.max() - rate)
    left = max(0, fit.total_mib - _outside_mib(fit) - in_step - allocated[-1]) / rate
    return Growth(rate, grown, int(number[-1] + left) + 1) if left < GROWTH_HORIZON * len(steps) else None


def _ran_out(fit: Evidence) -> bool:
    failure = fit.facts.failure
    return bool(failure and _ON_THE_GPU.search(failure.message)) and not fit.on_cpu


@rule("memory.growth")
def allocated_memory_keeps_rising(fit: Evidence) -> Finding | None:
    need_steps(fit)
    need(
        known(fit.steps.mem_allocated_mib.max()),
        "no NVIDIA GPU was in use" if fit.facts.device == "cpu" else "memory was not read",
    )
    if not (growth := _growth(fit)):
        return None
    out_at, planned = growth.out_at_step, fit.facts.planned_steps
    detail = f"It grows by {memory(growth.mib_per_step)} a step, {memory(growth.grown_mib)} so far."
    if out_at and not _ran_out(fit):
        detail += f" At this rate it runs out near step {out_at:,}" + (
            f"; the fit has {planned:,}." if planned else "."
        )
    evidence = {"mib_per_step": round(growth.mib_per_step, 3), "oom_step": out_at, "planned_steps": planned}
    return Finding("memory.growth", "GPU memory rises step after step", detail, _KEEP_NO_GRAPH, evidence=evidence)


def _mib(pattern: str, message: str) -> float | None:
    found = re.search(pattern.format(r"([\d.]+) (bytes|[KMG]iB)"), message)
    return float(found[1]) * _UNITS[found[2]] if found else None


@rule("memory.oom")
def why_memory_ran_out(fit: Evidence) -> Finding | None:
    if fit.facts.callback is None and not fit.facts.failure:  # a log, or a table without its facts
        raise Unknown("the file does not say how the run ended")
    failure = fit.facts.failure
    if not failure or not _ran_out(fit):
        return None
    message = failure.message
    wanted, free = _mib("Tried to allocate {}", message), _mib("of which {} is free", message) or 0
    total = _mib("total capaci?ty of {}", message) or fit.total_mib or np.inf
    held = _mib("{} is allocated by PyTorch", message) or failure.allocated_mib or 0
    scattered = _mib("{} is reserved by PyTorch but unallocated", message) or 0
    others = known(fit.samples.other_mem_mib.tail(3).max()) or 0
    growth, short_by = _growth(fit), (wanted or 0) - free
    if growth and growth.grown_mib >= max(short_by, others, LARGE_SHARE * total):
        cause, why, fix = "growth", f"memory had grown by {memory(growth.mib_per_step)} a step", _KEEP_NO_GRAPH
    elif others >= max(short_by, LARGE_SHARE * total):
        cause, why = "other-process", f"another process holds {memory(others)}"
        fix = MAKE_ROOM
    elif wanted and scattered >= max(short_by, LARGE_SHARE * total):
        cause, why = "fragmentation", f"{memory(scattered)} is free in PyTorch's cache, but in pieces too small"
        fix = f"Before starting Python: {_against_fragmentation(fit.facts.machine)}"
    elif failure.stage == "valid":
        cause, why = "validation", "it happened in validation"
        fix = "Validate under torch.no_grad(), keep no outputs on the GPU, and use smaller validation batches"
    else:
        cause, why = "batch", f"the model and one step already hold {memory(held)}"
        fix = "Use a smaller model, or mixed precision"
    change = {}
    if cause == "batch" and (size := fit.loader().batch_size) and size > 1:
        change = {"batch_size": _smaller_batch(size, wanted, total - held)}
        factor = fit.facts.accumulation * (size // change["batch_size"])
        keep = fit.framework.accumulation.format(samples=size, factor=factor)
        fix = f"Try {fit.framework.spelled(change)}, with {keep} to keep the effective batch"
    asked = f"PyTorch asked for {memory(wanted)} more" if wanted else "An allocation failed"
    evidence = {
        "cause": cause,
        "requested_mib": known(wanted),
        "allocated_mib": known(held),
        "other_mem_mib": others or None,
    }
    return Finding(
        "memory.oom", "The GPU ran out of memory", f"{asked}, and {why}.", fix, evidence=evidence, change=change
    )


def _against_fragmentation(machine: Machine) -> str:
    """Windows has no expandable segments, and under WSL2 they fail on some cards (pytorch#192330)."""
    if machine.system == "Windows":
        return '$env:PYTORCH_CUDA_ALLOC_CONF="max_split_size_mb:128"'
    return f"export PYTORCH_CUDA_ALLOC_CONF={'max_split_size_mb:128' if machine.wsl else 'expandable_segments:True'}"


def _smaller_batch(size: int, wanted_mib: float | None, room_mib: float) -> int:
    """Half, or less if the allocation that failed would fail again."""
    factor = 2
    while wanted_mib and factor < size and wanted_mib / factor > max(room_mib, wanted_mib / MOST_SHRINKING):
        factor *= 2
    return max(1, size // factor)


@rule("memory.near-limit")
def peak_close_to_the_limit(fit: Evidence) -> Finding | None:
    need_gpu(fit)
    need_steps(fit)
    reserved = need(known(fit.steps.mem_reserved_mib.max()), "PyTorch's own count of memory is not in the file")
    total = need(fit.total_mib, "the card's size is unknown")
    outside, steady_peak = _outside_mib(fit), _steady_peak_mib(fit)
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
