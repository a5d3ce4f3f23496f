"""How much work the GPU is given, and of what kind."""

from __future__ import annotations

from gpu_callbacks.analysis.budget import total
from gpu_callbacks.analysis.rule import (
    BUSY_PCT,
    IDLE_PCT,
    WORTHWHILE,
    costly,
    need,
    need_stacks,
    need_steps,
    need_util,
    per_step_ms,
    rule,
)
from gpu_callbacks.analysis.rules.data import loader_call
from gpu_callbacks.analysis.timeline import Timeline, known
from gpu_callbacks.model.report import Finding
from gpu_callbacks.model.units import millis, percent

FROZEN_PCT = 50  # fewer trainable parameters than this is "most layers are frozen"
LAUNCH_BOUND_SHARE = 0.6  # of a step: with more kernel time than this, a larger batch has little to gain
BATCH_FACTORS = (2, 4, 8, 16)
FEWEST_BATCHES = 8  # in an epoch, after the batch has grown
PLUMBING_S, PLUMBING_PER_BATCH = 0.001, 2 / 3  # beyond a millisecond, collating is copying data
MEMORY_TO_PLAN_WITH = 0.8  # of the card, leaving room for fragmentation


@rule("gpu.frozen-layers")
def frozen_layers_leave_little_to_do(fit: Timeline) -> Finding | None:
    """The GPU is under-used, and the same job unfrozen would keep it busy."""
    need_util(fit)
    need_steps(fit)
    need(known(fit.train.trainable_pct.max()), "which layers are frozen is unknown: pass model= to track()")
    frozen = [one for one in fit.stretches if (one.trainable_pct or 0) < FROZEN_PCT and one.gpu_util_pct is not None]
    stretch = min(frozen, key=lambda one: one.gpu_util_pct or 0, default=None)
    if stretch is None or (util := stretch.gpu_util_pct or 0) >= BUSY_PCT:
        return None
    same_job = [
        other
        for other in fit.siblings
        if other.fit.model.parameters == fit.fit.model.parameters
        and other.loader().num_workers == fit.loader().num_workers
        and other.loader().batch_size == fit.loader().batch_size
    ]
    unfrozen = [one for other in (fit, *same_job) for one in other.stretches if (one.trainable_pct or 0) >= FROZEN_PCT]
    measured = max((one.gpu_util_pct for one in unfrozen if one.gpu_util_pct is not None), default=None)
    trainable = stretch.trainable_pct or 0
    if (unfrozen_util := _util_unfrozen(fit, trainable) if measured is None else measured) < BUSY_PCT:
        return None
    verb = "would be about" if measured is None else "is"
    return Finding(
        "gpu.frozen-layers",
        "Low utilisation is normal here: most layers are frozen",
        f"With {percent(trainable)} of the parameters trainable the GPU is {util:.0f}% busy. "
        f"Unfrozen, it {verb} {unfrozen_util:.0f}% busy.",
        "Nothing is broken",
        severity="note",
        evidence={
            "trainable_pct": trainable,
            "frozen_util_pct": util,
            "unfrozen_util_pct": round(unfrozen_util, 1),
            "unfrozen": "estimated" if measured is None else "measured",
        },
        cost_s=float(fit.train.seconds[fit.train.trainable_pct < FROZEN_PCT].sum()) * (1 - util / 100),
    )


def _util_unfrozen(fit: Timeline, trainable_pct: float) -> float:
    """A step is three equal parts: forward, the gradients of the activations, and those of the weights."""
    train, budget, busy = fit.train, fit.budget, fit.busy_s or 0
    backward_pct = fit.fit.model.backward_pct
    growth = 3 / (1 + (trainable_pct if backward_pct is None else backward_pct) / 100 + trainable_pct / 100)
    idle = budget.idle_in_step_s or 0
    launching = min(budget.launch_s, busy + idle)
    steps = max(busy, launching) * growth + max(0, idle - launching) + min(idle, budget.framework_s)
    # Workers fetch while the GPU works. Without them, the wait shrinks only if the queue hides some of it already.
    overlaps = fit.loader().num_workers or (train.data.sum() - fit.wait_s) > busy / 4
    wait = max(0, fit.wait_s - (steps - busy - idle)) if overlaps else fit.wait_s
    return float(100 * busy * growth / (steps + wait + train.paused.sum()))


@rule("gpu.small-batches")
def steps_too_small(fit: Timeline) -> Finding | None:
    """The host takes longer to launch a step than the GPU takes to run it."""
    util = need_util(fit)
    need_stacks(fit)
    budget, train, busy = fit.budget, fit.train, fit.busy_s or 0
    fills_its_steps = busy > LAUNCH_BOUND_SHARE * train.on_gpu.sum()
    if util >= BUSY_PCT or fills_its_steps or not costly(fit, budget.launches.seconds / 2):
        return None
    size, factor, saved_s = fit.loader().batch_size or known(fit.steps.batch_size.max()), 1, budget.launches.seconds
    savings = {factor: _saved_by_batches(fit, factor) for factor in BATCH_FACTORS if size and _room_for(fit, factor)}
    best = max(map(fit.speedup, savings.values()), default=0)
    if best >= WORTHWHILE:
        factor, saved_s = next(item for item in savings.items() if fit.speedup(item[1]) >= 0.9 * best)
    change = {"batch_size": int(size * factor)} if size and factor > 1 else {}
    fix = "No larger batch is known to fit and to help. torch.compile(model) launches fewer kernels"
    if change:
        fix = (
            f"{loader_call(fit, change)}\nThis changes the optimisation: "
            "there are fewer updates, so tune the learning rate again"
        )
    step_ms, busy_ms = per_step_ms(fit, train.on_gpu.sum()), per_step_ms(fit, busy)
    return Finding(
        "gpu.small-batches",
        "Steps are too small to fill the GPU",
        f"The host takes {millis(step_ms)} to launch a step, and the GPU {millis(busy_ms)} to run it.",
        fix,
        evidence={"step_ms": step_ms, "gpu_ms": busy_ms, "batch_size": size},
        change=change,
        speedup=fit.speedup(saved_s) if change else None,
        cost_s=budget.launches.seconds,
    )


def _room_for(fit: Timeline, factor: int) -> bool:
    steps = fit.steps[fit.steps.stage == "train"]
    reserved, resting = known(steps.mem_reserved_mib.max()), known(steps.mem_allocated_mib.min())
    if not (fit.total_mib and reserved) or steps.groupby("epoch").size().max() < FEWEST_BATCHES * factor:
        return False
    per_batch = (fit.fit.peak_allocated_mib or reserved) - (resting or 0) + (fit.loader().batch_mib or 0)
    return (fit.used_mib or reserved) + per_batch * (factor - 1) <= MEMORY_TO_PLAN_WITH * fit.total_mib


def _saved_by_batches(fit: Timeline, factor: int) -> float:
    """What is paid once a step shrinks. The GPU's work and the loader's are paid once a sample."""
    train, budget, loader = fit.train, fit.budget, fit.loader()
    later = train[~train["first"]]
    on_gpu = (fit.busy_s or 0) + budget.transfer.seconds
    steps = max(train.on_gpu.sum() / factor, on_gpu + budget.framework_s / factor) + later.paused.sum() / factor
    if loader.num_workers:
        steps = max(
            steps + later.waited.sum() / factor, (loader.worker_batch_ms or 0) / 1000 * len(train) / loader.num_workers
        )
    else:
        steps += later.data.sum() - _fetching_per_batch_s(fit) * (1 - 1 / factor)
    saved = train.on_gpu.sum() + later.paused.sum() + later.waited.sum() - steps
    if fit.fit.source == "fastai":  # where `bs` sets the validation batches too
        saved *= 1 + fit.valid.seconds.sum() / train.seconds.sum()
    return float(saved)


def _fetching_per_batch_s(fit: Timeline) -> float:
    """The loader's own plumbing, whose calls take about as long for a few samples as for many."""
    plumbing = [site for site in fit.budget.fetch if (site.library or "").startswith(("torch.utils.data", "fastai."))]
    return min(total(plumbing), PLUMBING_S * len(fit.train)) * PLUMBING_PER_BATCH


@rule("gpu.fp32")
def full_precision_on_tensor_cores(fit: Timeline) -> Finding | None:
    util, card = need_util(fit), fit.fit.card
    need_steps(fit)
    reduced = need(fit.fit.model.reduced_precision, "the precision is unknown without the model")
    generation = int(need(card.capability, "the card's generation is unknown").split(".")[0])
    if reduced or util < BUSY_PCT or fit.has_neighbours or generation < 7 or "GTX" in (card.name or ""):
        return None
    bf16 = generation >= 8
    fixes = {
        "fastai": "learn.to_bf16()" if bf16 else "learn.to_fp16()",
        "lightning": f'Trainer(precision="{"bf16" if bf16 else "16"}-mixed")',
    }
    plain = (
        'with torch.autocast("cuda", dtype=torch.bfloat16):'
        if bf16
        else 'with torch.autocast("cuda"):, with a GradScaler,'
    )
    return Finding(
        "gpu.fp32",
        "Mixed precision may be faster",
        "The GPU is busy and has tensor cores, and no autocast was seen. How much it gains depends on the model.",
        fixes.get(fit.fit.source, f"{plain} around the forward pass"),
        severity="note",
        evidence={"dtype": fit.fit.model.dtype, "capability": card.capability},
        change={"precision": "bf16-mixed" if bf16 else "16-mixed"},
    )


@rule("gpu.underused")
def idle_without_a_named_cause(fit: Timeline) -> Finding | None:
    """Dropped from the report when another finding names the cause."""
    if (util := need_util(fit)) >= IDLE_PCT:
        return None
    fix = "torch.profiler shows each operation of a step: https://docs.pytorch.org/docs/stable/profiler.html"
    detail = f"It is busy {util:.0f}% of the time, and the evidence names no cause."
    if fit.fit.command and (cpu_pct := known(fit.active_samples.cpu_pct.mean())) is not None:
        cores = cpu_pct / 100 * (fit.cores or 1)
        host = (
            "computing: the input pipeline, or steps too small for the GPU"
            if cores >= 0.5
            else "waiting too: on disk, network or a lock"
        )
        detail = (
            f"Once the command is on it, it is busy {util:.0f}% of the time. "
            f"With {cores:.1f} cores busy, the host is {host}."
        )
    if fit.from_outside or fit.fit.source == "csv":
        fix = 'With PyTorch, add GPUDiag(out="run") to the fit: it sees the steps, and names the cause and the line'
    return Finding(
        "gpu.underused",
        "The GPU is idle much of the time",
        detail,
        fix,
        evidence={"gpu_util_pct": round(util, 1)},
        cost_s=0.0,
    )
