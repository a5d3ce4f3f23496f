"""What would fit, after a job has run out of memory through its own size."""

from __future__ import annotations

import math
from typing import Any

from gpu_callbacks.analysis.advice.wheels import FIRST_WITH_BF16
from gpu_callbacks.analysis.causes.full_card import FullCard
from gpu_callbacks.analysis.evidence import Evidence
from gpu_callbacks.analysis.predict.memory import FailedStep, batch_size_of
from gpu_callbacks.model.assumptions import FRAGMENTATION
from gpu_callbacks.model.facts import Failure
from gpu_callbacks.model.units import memory

MOST_SHRINKING = 16  # if so much smaller a batch would not fit either, the batch is probably not the cause


def lighter_training(fit: Evidence, card: FullCard, step: FailedStep) -> list[str]:
    adafactor, adapters = step.weights + step.gradients, step.weights
    cures = [
        (
            step.scratch,
            step.model - step.scratch,
            "Give the optimiser fused=True or foreach=False, for the same updates",
        ),
        (step.state, adafactor, f"Use {fit.framework.adafactor}. It is another optimiser, so check the loss"),
        (step.gradients > step.weights / 2, adapters, "Freeze most layers, or train LoRA adapters"),
    ]
    usable_mib = (card.room - step.leftovers) / (1 + FRAGMENTATION)
    fix = [f"{cure} ({memory(mib)} before any batch)" for helps, mib, cure in cures if helps and mib < usable_mib]
    fix = [*fix[:1], *(f"Or {line[0].lower()}{line[1:]}" for line in fix[1:])]
    return fix or ["Use a smaller or a quantised model, or a larger card"]


def smaller_batches(
    fit: Evidence, failure: Failure, card: FullCard, step: FailedStep | None
) -> tuple[list[str], dict[str, Any]]:
    loader = fit.loader()
    size = loader.batch_size or failure.batch_size or batch_size_of(fit)
    if not size or size == 1:
        return [], {}
    if step:
        most = min(step.demand(size).largest_batch(card.room), size // 2)
    else:
        most = size // _factor_by_the_request(size, card.wanted, card.total - card.held)
    smaller = _nearest_divisor(size, max(1, most))
    factor = fit.facts.accumulation * math.ceil(size / smaller)
    keep = fit.framework.accumulation.format(samples=size * fit.facts.accumulation, factor=factor)
    change = {"batch_size": smaller} if loader.batch_size and not loader.has_batch_sampler else {}
    setting = fit.framework.spelled(change) if change else f"batches of {smaller} from your sampler or dataset"
    lines = [f"Try {setting}, with {keep} to keep the effective batch"]
    return ([f"{lines[0]}. Even that may not fit"], {}) if most < 1 else (lines, change)


def _nearest_divisor(size: int, most: int) -> int:
    """So that accumulating gives the same batch again. Of a prime, it is `most` itself."""
    return next((one for one in range(most, most // 2, -1) if size % one == 0), most)


def _factor_by_the_request(size: int, wanted_mib: float | None, room_mib: float) -> int:
    """Where the model was not seen: half, or less if the allocation that failed would fail again."""
    factor = 2
    while wanted_mib and factor < size and wanted_mib / factor > max(room_mib, wanted_mib / MOST_SHRINKING):
        factor *= 2
    return min(factor, size)


def fewer_activations(fit: Evidence) -> list[str]:
    """Only what is known to be off."""
    cures, holders = [], fit.facts.holders
    if fit.facts.model.reduced_precision is False:
        has_bf16 = int((fit.facts.card.capability or "0").split(".")[0]) >= FIRST_WITH_BF16
        cures.append(f"Mixed precision saves memory too: {fit.framework.bf16 if has_bf16 else fit.framework.fp16}")
    if holders and holders.can_checkpoint:
        cures.append(f"Checkpointing saves much more, and makes steps about a third longer: {fit.framework.recompute}")
    return cures
