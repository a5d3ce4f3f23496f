"""The training loop itself keeps the GPU waiting. No setting cures these, so each gain is an upper bound."""

from __future__ import annotations

from typing import Any

from gpu_callbacks.analysis.budget import Cost, hottest
from gpu_callbacks.analysis.rule import (
    costly,
    need_gpu,
    need_stacks,
    need_steps,
    need_util,
    per_step_ms,
    rule,
    share_pct,
    waiter,
)
from gpu_callbacks.analysis.rules.data import restart_cost_s
from gpu_callbacks.analysis.timeline import Timeline
from gpu_callbacks.model.report import Finding
from gpu_callbacks.model.units import duration, millis

VALIDATION_SHARE = 0.35  # a validation set a quarter the size of the training set takes under half of this


def _matters(fit: Timeline, cost: Cost) -> bool:
    need_stacks(fit)
    if costly(fit, cost.seconds):
        return True
    if fit.fit.device != "cpu":
        need_util(fit)  # without it, what happens inside the step is unknown
    return False


def _finding(fit: Timeline, name: str, cost: Cost, title: str, what: str, fix: str, **evidence: Any) -> Finding:
    location, library = hottest(cost.sites)
    ms, share = per_step_ms(fit, cost.seconds), share_pct(fit, cost.seconds)
    return Finding(
        name,
        title,
        f"{what} costs {millis(ms)} a step, {share:.0f}% of the fit."
        + (f" It is in {library}." if library and not location else ""),
        fix,
        evidence={"cost_ms": ms, "share_pct": share, "library": library, **evidence},
        location=location,
        speedup=fit.speedup(cost.seconds),
        cost_s=cost.seconds,
    )


@rule("loop.host-code")
def host_code_in_the_step(fit: Timeline) -> Finding | None:
    if not (_matters(fit, cost := fit.budget.host_code) and cost.recurs):
        return None
    title = f"{waiter(fit)} is waiting for Python or CPU work in the loop"
    fix = "Do it less often, on whole tensors on the GPU, or in the Dataset, where workers run it ahead of time"
    return _finding(fit, "loop.host-code", cost, title, "Work on the host", fix)


@rule("loop.sync")
def repeated_synchronisation(fit: Timeline) -> Finding | None:
    need_gpu(fit)
    if not (_matters(fit, cost := fit.budget.syncs) and cost.recurs):
        return None
    fix = "Keep the values on the GPU (total += value.detach()), and call .item() or .cpu() once, when you log them"
    return _finding(fit, "loop.sync", cost, "Reading values back drains the GPU's queue", "Waiting for them", fix)


@rule("loop.cache-clearing")
def caches_cleared_in_the_loop(fit: Timeline) -> Finding | None:
    if not (_matters(fit, cost := fit.budget.cache) and cost.recurs):
        return None
    title, fix = (
        "gc.collect() or empty_cache() runs in the loop",
        "Remove the call: PyTorch reuses freed memory by itself",
    )
    return _finding(fit, "loop.cache-clearing", cost, title, "Clearing caches", fix)


@rule("loop.callbacks")
def slow_callback(fit: Timeline) -> Finding | None:
    name, cost = max(fit.budget.callbacks.items(), key=lambda item: item[1].seconds, default=("", Cost()))
    if not _matters(fit, cost):
        return None
    fix = f"Run {name} less often, or remove it"
    if fit.fit.source == "lightning" and name.endswith(("ProgressBar", "Logger")):
        fix = (
            "Trainer(log_every_n_steps=200)"
            if name.endswith("Logger")
            else "Trainer(callbacks=[TQDMProgressBar(refresh_rate=50)])"
        )
    elif name == "ProgressCallback":
        fix = "with learn.no_bar(): ..."
    return _finding(fit, "loop.callbacks", cost, f"{name} slows the loop down", name, fix, callback=name)


@rule("loop.checkpoint")
def frequent_checkpoints(fit: Timeline) -> Finding | None:
    if not _matters(fit, cost := fit.budget.checkpoint):
        return None
    fixes = {
        "lightning": "Save less often: ModelCheckpoint(train_time_interval=timedelta(minutes=15)), or to a faster disk",
        "fastai": "Save less often: SaveModelCallback(every_epoch=10), or to a faster disk",
    }
    fix = fixes.get(fit.fit.source, "Save less often, such as every 15 minutes, or to a faster disk")
    return _finding(fit, "loop.checkpoint", cost, "Saving checkpoints takes much of the fit", "Saving", fix)


@rule("loop.anomaly-mode")
def anomaly_detection_left_on(fit: Timeline) -> Finding | None:
    need_stacks(fit)
    if not (fit.fit.model.anomaly_mode and _matters(fit, cost := fit.budget.anomaly)):
        return None
    fix = "Trainer(detect_anomaly=False)\n" * (fit.fit.source == "lightning")
    fix += "Remove torch.autograd.set_detect_anomaly(True) or detect_anomaly(): they are for debugging"
    # The sampled lines are the model's operations, not the line that turned it on.
    return _finding(fit, "loop.anomaly-mode", Cost(cost.seconds), "Autograd anomaly detection is on", "It", fix)


@rule("loop.validation")
def validation_dominates(fit: Timeline) -> Finding | None:
    need_steps(fit)
    seconds, waited = fit.budget.time["validation"] or 0, float(fit.valid.waited.sum())
    # A loader that is slow for training too is the data findings' to tell.
    theirs = waited if costly(fit, fit.wait_s) else restart_cost_s(fit, "valid")
    if seconds - theirs < VALIDATION_SHARE * fit.steady_s or not costly(fit, seconds):
        return None
    fixes = {
        "lightning": "Validate less: Trainer(check_val_every_n_epoch=5, limit_val_batches=0.25)",
        "fastai": "Use a smaller validation set, or larger validation batches: dblock.dataloaders(..., val_bs=256)",
    }
    fix = fixes.get(fit.fit.source, "Validate less often or on a subset, under torch.no_grad()")
    detail = f"It takes {duration(seconds)}, {share_pct(fit, seconds):.0f}% of the fit."
    phases: tuple[str, ...] = ("step",)
    if waited > seconds / 2:
        detail += f" {100 * waited / seconds:.0f}% of that is waiting for the validation loader."
        fix, phases = (
            f"Give the validation loader more workers\n{fix}",
            ("worker" if fit.loader("valid").num_workers else "fetch",),
        )
    return Finding(
        "loop.validation",
        "Validation takes much of the fit",
        detail,
        fix,
        evidence={"validation_s": round(seconds, 2), "wait_s": round(waited, 2), "share_pct": share_pct(fit, seconds)},
        location=hottest([site for site in fit.fit.sites if site.stage == "valid" and site.phase in phases])[0],
        speedup=fit.speedup(seconds),
        cost_s=seconds - theirs,
    )
