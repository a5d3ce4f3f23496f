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
    """The cures that shrink what no batch size changes, each only if that then fits."""
    framework, cures = fit.framework, {}
    if step.scratch:
        cures[f"use {framework.lean_optimizer}, which gives the same updates"] = step.model - step.scratch
    if step.state > step.gradients / 2:
        cures[f"use {framework.adafactor}, and check the loss, as it is another optimiser"] = (
            step.weights + step.gradients
        )
    if step.gradients > step.weights / 2:
        cures["freeze most layers, or train LoRA adapters"] = step.weights
    usable_mib = (card.room - step.leftovers) / (1 + FRAGMENTATION)
    fitting = [f"{cure}: {memory(mib)} before any batch" for cure, mib in cures.items() if mib < usable_mib]
    return _as_choices(fitting or ["use a smaller or a quantised model, or a larger card"])


def _as_choices(cures: list[str]) -> list[str]:
    return [cures[0][0].upper() + cures[0][1:], *(f"Or {cure}" for cure in cures[1:])]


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
    advice = f"Try {setting}, with {keep} to keep the effective batch"
    if most < 1:
        return [f"{advice}. Even that may not fit: then use shorter inputs"], {}
    if not step:
        return [advice], change
    needs = memory(step.demand(size).peak_mib(smaller))
    return [advice, f"With inputs of this size, that needs up to {needs}"], change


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
    """Only what is known to be off. What each saves is the median of `make memory`."""
    cures, holders = [], fit.facts.holders
    if fit.facts.failure and fit.facts.failure.in_half_precision is False:
        has_bf16 = int((fit.facts.card.capability or "0").split(".")[0]) >= FIRST_WITH_BF16
        setting = fit.framework.bf16 if has_bf16 else fit.framework.fp16
        cures += ["Mixed precision saves about a quarter of what a batch needs:", setting]
    if holders and holders.can_checkpoint:
        cures += ["Checkpointing saves about half of what a batch needs, and makes steps about a third longer:"]
        cures += ['gradient_checkpointing_enable({"use_reentrant": False}) on your Hugging Face model']
    return cures
