"""Work that keeps the GPU busy and need not be done, or not so slowly."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from gpu_callbacks.analysis.advice.wheels import FIRST_WITH_BF16, FIRST_WITH_TENSOR_CORES
from gpu_callbacks.analysis.causes.batches import (
    batched_stages,
    best_factor,
    effect_on_updates,
    factor_for_less_accumulation,
    inputs_vary,
    is_launch_bound,
    settable_batch_size,
)
from gpu_callbacks.analysis.causes.growth import growth_of
from gpu_callbacks.analysis.evidence import Evidence
from gpu_callbacks.analysis.predict import fixes
from gpu_callbacks.analysis.predict.memory import batch_size_of, measured_demand, room_mib
from gpu_callbacks.analysis.predict.plan import WORTH_A_SETTING, Offer
from gpu_callbacks.analysis.predict.step_parts import Change, StepParts, without
from gpu_callbacks.analysis.predict.workload import Fix
from gpu_callbacks.analysis.rule import (
    BUSY_PCT,
    need,
    need_operations,
    need_steps,
    need_util,
    rule,
    rule_after_the_plan,
)
from gpu_callbacks.model.facts import CountedStep, Operations
from gpu_callbacks.model.report import Finding
from gpu_callbacks.model.units import memory, millis

LEAST_RECOMPUTED = 0.25  # of the forward pass: less is an activation function that saves memory in its own way
LARGE_OPTIMIZER_SHARE = 0.3  # of the GPU's work; in a sound job it is a tenth or so
MOSTLY = 0.5
NEEDS_BOTH = 1.5  # for less, the next report can advise the larger batch, and this one stays simple
FUSED_SHARE = 1 / 3  # a fused Adam passes over the weights' memory 7 times, and the default one 21 times
CASTS_PER_PRODUCT = 2  # autocast converts a weight and an input, or their gradients


@rule("gpu.recompute")
def checkpointing_with_room_to_spare(fit: Evidence) -> Offer | None:
    parts = need_operations(fit)
    if not parts or fit.facts.failure or parts.seconds("recomputed") < LEAST_RECOMPUTED * parts.seconds("forward"):
        return None
    fix = parts.fix(without("recomputed"))
    if fit.workload.steady_speedup(fix) < WORTH_A_SETTING or not (peak_mib := _peak_if_it_fits(fit, parts.counted)):
        return None
    recomputed_ms = 1000 * parts.seconds("recomputed")
    finding = Finding(
        "gpu.recompute",
        "Gradient checkpointing saves memory that is not needed",
        f"It repeats the forward pass, for {millis(recomputed_ms)} of each step's {millis(1000 * parts.total_s)}. "
        f"Without it a step needs about {memory(peak_mib)}, and the card has {memory(fit.total_mib or 0)}.",
        fit.framework.no_checkpointing,
        evidence={"recomputed_ms": round(recomputed_ms, 2), "peak_without_mib": round(peak_mib, 1)},
        change={"gradient_checkpointing": False},
        cost_s=parts.seconds("recomputed") * len(fit.train) * parts.share_of_steps,
    )
    return Offer(finding, fix, fix)


def _peak_if_it_fits(fit: Evidence, counted: CountedStep) -> float | None:
    """All that is recomputed would be held as the backward pass begins, when the activations are at their most."""
    unknown = f"the memory that it saves is unknown, as {fit.facts.why_no_census or 'too few training steps have run'}"
    demand, census = need(measured_demand(fit), unknown), need(fit.facts.census, unknown)
    room, size = need(room_mib(fit), "the size of the card is unknown"), batch_size_of(fit) or 1
    if growth_of(fit):
        return None
    # The counted step may have had shorter inputs than the fit's heaviest, and another set of layers may save more.
    fixed_mib, growing_mib = census.allocated_in_a_step_mib
    heavier = max(1.0, growing_mib / max(counted.allocated_mib - fixed_mib, 1.0)) if census.inputs_vary else 1.0
    saved_mib = heavier * census.longest_inputs * max(one.recomputed_mib for one in fit.facts.counted_steps)
    fixed, each = max(demand.moments, key=lambda moment: moment[1])
    demand = replace(demand, moments=(*demand.moments, (fixed, each + saved_mib / size)))
    return demand.peak_mib(size) if demand.largest_batch(room) >= size else None


@rule_after_the_plan("gpu.optimizer")
def optimizer_does_much_of_the_work(fit: Evidence, gpu_is_the_limit: bool) -> Offer | Finding | None:
    parts = need_operations(fit)
    if not (parts and gpu_is_the_limit):
        return None
    holders, embeddings, share = fit.facts.holders, parts.counted.embedding_share, parts.share("optimizer")
    can_be_fused = holders and holders.can_be_fused
    if share < LARGE_OPTIMIZER_SHARE and not can_be_fused:  # fusing changes no update, so any gain is worth a note
        return None
    detail = f"Updating the weights takes {millis(1000 * parts.seconds('optimizer'))}, {share:.0%} of a step's work."
    left, advice = (
        None,
        "Use a larger batch, or accumulate gradients. There are then fewer updates, so tune the learning rate again",
    )
    if embeddings >= MOSTLY and share >= LARGE_OPTIMIZER_SHARE:
        detail += f" Embeddings are {embeddings:.0%} of the weights, and every row is updated at each step."
        left = 1 - embeddings
        advice = (
            "Make them nn.Embedding(..., sparse=True), and give their weights a torch.optim.SparseAdam of their own\n"
            "Only the rows in a batch are then updated, with no weight decay, so check the loss"
        )
    elif can_be_fused:
        left, advice = FUSED_SHARE, fit.framework.fused_optimizer
    finding = Finding(
        "gpu.optimizer",
        "The optimiser is much of the GPU's work",
        detail,
        advice,
        severity="note",
        evidence={"optimizer_pct": round(100 * share, 1), "wasteful": left is not None and share >= MOSTLY},
    )
    if left is None:
        return _with_fewer_updates(fit, finding)
    return Offer(finding, parts.fix(lambda one: _scaled(one, left) if one.part == "optimizer" else one))


def _with_fewer_updates(fit: Evidence, finding: Finding) -> Offer | Finding:
    size = settable_batch_size(fit)
    if not (size and _may_take_free_memory(fit) and fit.facts.accumulation == 1 and (factor := best_factor(fit))):
        return finding
    change = {"batch_size": size * factor}
    fix = f"{fit.framework.loader_call(change)}\n{effect_on_updates(fit, size, factor)}"
    return Offer(replace(finding, fix=fix, change=change), fixes.with_larger_batches(factor, batched_stages(fit)))


def _may_take_free_memory(fit: Evidence) -> bool:
    """A fit that is idle, recomputes or accumulates may have other findings that need it."""
    if fit.loader().batch_size == 1 and inputs_vary(fit):  # nothing shows that such samples can be put together
        return False
    recomputes = any(one.part == "recomputed" for one in fit.facts.operations)
    return need_util(fit) >= BUSY_PCT and not (recomputes or is_launch_bound(fit) or factor_for_less_accumulation(fit))


def _scaled(operations: Operations, factor: float) -> Operations:
    return replace(operations, bytes=operations.bytes * factor, fixed_bytes=operations.fixed_bytes * factor)


@rule_after_the_plan("gpu.fp32")
def full_precision_on_tensor_cores(fit: Evidence, gpu_is_the_limit: bool) -> Offer | Finding | None:
    """Faster kernels help only where the GPU is the limit, now or once the plan is carried out."""
    util, card = need_util(fit), fit.facts.card
    need_steps(fit)
    generation = int(need(card.capability, "the card's generation is unknown").split(".")[0])
    has_bf16, parts = generation >= FIRST_WITH_BF16, fit.step_parts
    slow_types = ("float32", "tf32") if has_bf16 else ("float32", "bfloat16")
    slow_type = _main_type(parts) if parts and parts.is_explained else _type_of_the_model(fit)
    # The GTX 16 series has the generation, and no tensor cores.
    has_tensor_cores = generation >= FIRST_WITH_TENSOR_CORES and "GTX" not in (card.name or "")
    if slow_type not in slow_types or not (gpu_is_the_limit and has_tensor_cores):
        return None
    state = "is busy" if util >= BUSY_PCT else "would be busy after these fixes"
    cause = "It has no hardware for bfloat16, and emulates it" if slow_type == "bfloat16" else "It computes in 32 bits"
    finding = Finding(
        "gpu.fp32",
        "Mixed precision may be faster",
        f"The GPU {state}. {cause}, while its tensor cores are faster in {'16 bits' if has_bf16 else 'float16'}.",
        fit.framework.bf16 if has_bf16 else fit.framework.fp16,
        severity="note",
        evidence={
            "dtype": "bfloat16" if slow_type == "bfloat16" else fit.facts.model.dtype,
            "capability": card.capability,
        },
        change={"precision": "bf16-mixed" if has_bf16 else "16-mixed"},
    )
    if not (parts and parts.is_explained):
        return finding
    in_half = parts.fix(_under_autocast(parts), in_validation_too=True)
    return _with_a_larger_batch(fit, finding, in_half) or Offer(finding, in_half)


def _with_a_larger_batch(fit: Evidence, finding: Finding, in_half: Fix) -> Offer | None:
    """Where Python could not send the quicker kernels fast enough, neither change gains much without the other."""
    size = settable_batch_size(fit)
    if not (size and _may_take_free_memory(fit) and (factor := best_factor(fit, in_half))):
        return None
    both = fixes.together(fixes.with_larger_batches(factor, batched_stages(fit)), in_half)
    if fit.workload.speedup(both) < NEEDS_BOTH * fit.workload.speedup(in_half):
        return None
    larger = {"batch_size": size * factor}
    fix = (
        f"{finding.fix}\nPython could not send steps that quickly, so this also needs {fit.framework.spelled(larger)}\n"
        f"{effect_on_updates(fit, size, factor)}"
    )
    return Offer(replace(finding, fix=fix, change=finding.change | larger), both)


def _main_type(parts: StepParts) -> str:
    """That of most of the arithmetic."""
    flops: Counter[str] = Counter()
    for one in parts.counted.operations:
        flops[one.dtype] += int(one.flops)
    return flops.most_common(1)[0][0]


def _type_of_the_model(fit: Evidence) -> str:
    reduced = need(fit.facts.model.reduced_precision, "the types that ran are unknown")
    return "float16" if reduced else fit.facts.model.dtype or "float32"


def _under_autocast(parts: StepParts) -> Change:
    """Between convolutions all stays in 16 bits. Between a transformer's products the casts cost what halving saves."""
    flops = sum(one.flops for one in parts.counted.operations)
    convolves = sum(one.flops for one in parts.counted.operations if one.kind == "convolution") >= MOSTLY * flops

    def change(one: Operations) -> Operations:
        if one.part == "optimizer" or one.dtype == "float16":
            return one
        if one.dtype == "bfloat16":
            return replace(one, dtype="float16")
        if one.dtype:
            halved = _scaled(one, 1 / 2)
            # A cast reads 4 bytes of each weight, and writes 2.
            casts = 3 * halved.fixed_bytes
            count = one.count * (1 + CASTS_PER_PRODUCT)
            return replace(halved, dtype="float16", count=count, bytes=halved.bytes + casts)
        return _scaled(one, 1 / 2) if convolves and not is_half_already else one

    is_half_already = any(one.dtype == "bfloat16" for one in parts.counted.operations)
    return change
