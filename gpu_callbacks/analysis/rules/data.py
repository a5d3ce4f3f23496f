"""The GPU waits for its data."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from gpu_callbacks.analysis.budget import PINNED_MIB_PER_S, hottest
from gpu_callbacks.analysis.pipeline import Pipeline, Plan, best_plan
from gpu_callbacks.analysis.rule import (
    WORTHWHILE,
    costly,
    need,
    need_gpu,
    need_stacks,
    need_steps,
    per_step_ms,
    rule,
    share_pct,
    waiter,
)
from gpu_callbacks.analysis.timeline import Timeline, known, weighted_mean
from gpu_callbacks.model.report import Finding
from gpu_callbacks.model.units import count, duration, memory, millis

FULL_CORES_PCT = 85
QUEUED_SHARE = 0.25  # of its fetching time: a loader that queues this long for a core is short of them
COLD_FACTOR = 2  # a first epoch that waits this much longer read from a cold cache
_CHEAPER = {
    "data.io-bound": "copy the data to a local disk, or keep it in memory",
    "data.cpu-bound": "do that work once before training, or on the GPU",
    "data.no-cores": "do that work once before training or on the GPU, or use a machine with more cores",
}


def loader_call(fit: Timeline, change: dict[str, Any]) -> str:
    """The change in the framework's own words."""
    if fit.fit.source == "fastai":
        settings = ", ".join(f"{'bs' if name == 'batch_size' else name}={value}" for name, value in change.items())
        return f"Build the DataLoaders with {settings}, as in dblock.dataloaders(..., {settings})"
    return f"DataLoader(..., {', '.join(f'{name}={value}' for name, value in change.items())})"


@rule("data.io-bound", "data.cpu-bound", "data.no-cores")
def loader_is_too_slow(fit: Timeline) -> Finding | None:
    """Batches arrive later than the GPU needs them, once copying and restarting are set aside."""
    need_steps(fit)
    budget, loader = fit.budget, fit.loader()
    copying = budget.waiting(lambda site: site.activity == "copy" and fit.fit.on_cuda)
    outside = budget.waiting(lambda site: site.activity != "loader" and site not in copying.sites)
    movable = 1 - (copying.seconds + outside.seconds) / fit.wait_s if fit.wait_s else 1
    pipeline = Pipeline(fit, movable=movable)
    cost_s = fit.wait_s - copying.seconds - pipeline.restart_s
    if not costly(fit, cost_s):
        return None
    wait_ms = per_step_ms(fit, cost_s)
    # What runs outside the DataLoader, such as batch transforms or a hand-written generator, no worker takes over.
    in_this_process = outside.seconds > cost_s / 2 or loader.num_workers is None
    if in_this_process and loader.num_workers:
        own_cpu = weighted_mean(fit.steps.wait_cpu_pct[fit.train.index], fit.train.data)
        shares = None if own_cpu is None else (own_cpu / 100, 0.0)
    else:
        shares = pipeline.shares
    cpu, queued = need(shares, "the loader is slow, but its use of the CPU was not measured")
    plan = None if in_this_process else _plan(fit, pipeline)
    name = _kind(fit, 1 if in_this_process else max(1, pipeline.workers), cpu, queued, plan)
    if name == "data.no-cores":  # the training thread queues for a core as the workers do
        plan, cost_s = None, cost_s + (budget.idle_in_step_s or 0) * queued * fit.fit.on_cuda
    in_workers = [site for site in fit.fit.sites if (site.stage, site.phase) == ("train", "worker")]
    location, library = hottest(
        outside.sites if in_this_process else in_workers if loader.num_workers else budget.fetch
    )
    change = _change(pipeline, plan)
    evidence = {
        "wait_ms": wait_ms,
        "loader_cpu_pct": round(100 * cpu, 1),
        "loader_runqueue_pct": round(100 * queued, 1),
        "num_workers": loader.num_workers,
        "cores": fit.cores,
        "library": library,
    }
    title, detail = _describe(fit, name, evidence)
    cheaper = _CHEAPER[name]
    fix = f"{loader_call(fit, change)}\nOr {cheaper}" if change else cheaper[0].upper() + cheaper[1:]
    finding = Finding(
        name,
        title,
        detail + (f" Most of the time is in {library}." if library and not location else ""),
        "\n".join([fix, *_caveats(fit, name, plan, in_this_process)]),
        evidence=evidence,
        location=location,
        change=change,
        speedup=fit.speedup(plan.saved_s if plan else cost_s + _first_wait_s(fit)),
        cost_s=cost_s + float(fit.valid.waited.sum()),
    )
    return _with_cold_epoch(fit, finding)


def _first_wait_s(fit: Timeline) -> float:
    return float(fit.steps.data_ms.fillna(0).iloc[0]) / 1000


def _plan(fit: Timeline, train: Pipeline) -> Plan | None:
    machine, pipelines = fit.fit.machine, [train]
    if fit.fit.source == "fastai":
        if machine.system == "Darwin" or (machine.system == "Windows" and machine.notebook):
            return None  # fastai turns workers off there
        pipelines += [Pipeline(fit, "valid")] if len(fit.valid) else []  # one argument sets both loaders
    plan = best_plan(fit, pipelines, fit.cores) if fit.cores else None
    return plan if plan and fit.speedup(plan.saved_s) >= WORTHWHILE else None


def _kind(fit: Timeline, fetchers: int, cpu: float, queued: float, plan: Plan | None) -> str:
    cores = fit.cores
    in_use = weighted_mean(fit.steps.cpu_pct[fit.train.index], fit.train.seconds)
    full = in_use is not None and in_use >= FULL_CORES_PCT
    # Time that a cgroup's quota takes away shows neither as computing nor as queueing.
    at_quota = full and cores is not None and fetchers * cpu >= cores / 2
    if cpu + queued < 0.5 and not at_quota:
        return "data.io-bound"
    crowded = queued >= QUEUED_SHARE and (in_use is None or full)
    no_core_left = full or (cores is not None and fetchers >= cores)
    return "data.no-cores" if crowded or (plan is None and no_core_left) else "data.cpu-bound"


def _change(pipeline: Pipeline, plan: Plan | None) -> dict[str, Any]:
    if plan is None:
        return {}
    newly_persistent = plan.persistent and not pipeline.loader.persistent_workers
    return {"num_workers": plan.workers} | ({"persistent_workers": True} if newly_persistent else {})


def _describe(fit: Timeline, name: str, evidence: dict[str, Any]) -> tuple[str, str]:
    waits, cpu = f"Each step waits {millis(evidence['wait_ms'])} for its batch", evidence["loader_cpu_pct"]
    if name == "data.io-bound":
        idle = max(0, 100 - cpu - evidence["loader_runqueue_pct"])
        return (
            f"{waiter(fit)} is waiting for data that is slow to fetch",
            f"{waits}, and the loader itself waits {idle:.0f}% of its time.",
        )
    if name == "data.cpu-bound":
        workers = count(evidence["num_workers"], "worker") if evidence["num_workers"] else "no workers"
        return (
            f"{waiter(fit)} is waiting for data that is slow to prepare",
            f"{waits}. The loader has {workers}, and computes {cpu:.0f}% of its time.",
        )
    cores = count(round(fit.cores, 1), "core") if fit.cores else "cores"
    return (
        "The loader has run out of CPU cores",
        f"{waits}. With the {cores} that it may use, more workers will not help.",
    )


def _caveats(fit: Timeline, name: str, plan: Plan | None, in_this_process: bool) -> list[str]:
    loader, notes = fit.loader(), []
    if loader.unsharded:
        notes.append("Before adding workers, make sure that the IterableDataset splits its data by get_worker_info()")
    if plan and not loader.num_workers and loader.start_method not in ("fork", None):
        notes.append(
            "Workers import your code again: define the dataset in a .py file, "
            'and train under if __name__ == "__main__"'
        )
    if in_this_process:
        notes.append(
            "This runs in the training process. In the Dataset of a DataLoader, workers could do it ahead of time"
        )
    if name == "data.no-cores" and fit.cores and (loader.num_workers or 0) > fit.cores:
        notes.append(
            f"Keep to about {count(max(1, round(fit.cores)), 'worker')}, "
            "and set OMP_NUM_THREADS=1 so that each uses one core"
        )
    return notes


def _with_cold_epoch(fit: Timeline, finding: Finding) -> Finding:
    waits = fit.train.data[~fit.train["first"]].groupby(fit.steps.epoch).mean()
    if finding.id != "data.io-bound" or len(waits) < 2 or waits.iloc[0] < COLD_FACTOR * waits.iloc[1:].mean():
        return finding
    first, later = 1000 * waits.iloc[0], 1000 * waits.iloc[1:].mean()
    return replace(
        finding,
        detail=(
            f"{finding.detail} The first epoch waited {millis(first)} a step and later ones {millis(later)}, "
            "as with a cold cache."
        ),
        evidence={**finding.evidence, "cold_first_epoch": True},
    )


def restart_cost_s(fit: Timeline, stage: str) -> float:
    loader = fit.loader(stage)
    if not loader.num_workers or loader.persistent_workers or not len(fit.train if stage == "train" else fit.valid):
        return 0.0
    pipeline = Pipeline(fit, stage)
    return pipeline.restart_s + loader.shutdown_s * (1 - 1 / pipeline.passes)


@rule("data.worker-restart")
def workers_restart_every_epoch(fit: Timeline) -> Finding | None:
    """The first batch of each epoch waits for new worker processes."""
    need_steps(fit)
    costs = {stage: restart_cost_s(fit, stage) for stage in ("train", "valid")}
    cost_s = sum(costs.values())
    if cost_s:  # Lightning starts the validation workers before any hook
        cost_s += fit.budget.cost(lambda site: site.activity == "loader" and site.phase == "between").seconds
    if not costly(fit, cost_s):
        return None
    change: dict[str, Any] = {"persistent_workers": True}
    fix, saved_s = loader_call(fit, change) + (", for the validation loader too" if costs["valid"] else ""), cost_s
    if fit.fit.source == "fastai":  # it ignores persistent_workers
        fetching = [
            (fit.loader(stage).worker_batch_ms or 0) * len(rows) / 1000
            for stage, rows in (("train", fit.train), ("valid", fit.valid))
        ]
        without_workers_s = float(fit.rows.waited.sum()) + _first_wait_s(fit) + fit.budget.shutdown_s - sum(fetching)
        change, fix = (
            {},
            "fastai cannot keep its workers. Make epochs longer and fewer, or make workers cheaper to start",
        )
        if fit.speedup(without_workers_s) >= WORTHWHILE:
            change, saved_s = {"num_workers": 0}, without_workers_s
            fix = loader_call(fit, change)
    epochs = max(1, fit.steps.epoch.nunique() - 1)
    return Finding(
        "data.worker-restart",
        "Loader workers start afresh in every epoch",
        f"Starting and stopping them takes {millis(1000 * cost_s / epochs)} an epoch, {duration(cost_s)} in all.",
        fix,
        evidence={"restart_ms": round(1000 * cost_s / epochs, 1), "share_pct": share_pct(fit, cost_s)},
        change=change,
        speedup=fit.speedup(saved_s),
        cost_s=cost_s,
    )


@rule("data.transfer")
def copying_batches_is_slow(fit: Timeline) -> Finding | None:
    """No kernel runs while a batch crosses the bus."""
    need_gpu(fit)
    need_stacks(fit)
    cost, loader = fit.budget.transfer, fit.loader()
    if not costly(fit, cost.seconds):
        return None
    pinned = loader.pin_memory or loader.batch_pinned
    on_the_wire_s = loader.batch_mib * len(fit.train) / PINNED_MIB_PER_S if loader.batch_mib else cost.seconds / 2
    # Without workers, pinning is one more copy on the training thread.
    pin = not pinned and bool(loader.num_workers) and fit.speedup(cost.seconds - on_the_wire_s) >= WORTHWHILE
    change = {"pin_memory": True} if pin else {}
    narrower = {
        "float64": "Make the batch float32",
        "int64": "Send the batch as uint8 or int32 and widen it on the GPU",
    }
    fixes = [
        narrower.get(
            loader.batch_dtype or "", "Send images as uint8 and convert them on the GPU, or keep the data there"
        )
    ]
    if not pinned:
        copy = ", and x.to(device, non_blocking=True)" * (fit.fit.source == "loop")
        fixes.insert(
            1 - pin, loader_call(fit, change) + copy if pin else "With workers, pin_memory=True speeds the copy up"
        )
    what = f"a batch ({memory(loader.batch_mib)} of {loader.batch_dtype})" if loader.batch_mib else "a batch"
    return Finding(
        "data.transfer",
        "Copying batches to the GPU takes much of each step",
        f"Copying {what} from {'pinned' if pinned else 'pageable'} memory keeps "
        f"the GPU idle for {millis(per_step_ms(fit, cost.seconds))}.",
        "\n".join(fixes),
        evidence={
            "copy_ms": per_step_ms(fit, cost.seconds),
            "batch_mib": known(loader.batch_mib),
            "pinned": bool(pinned),
        },
        location=hottest(cost.sites)[0],
        change=change,
        speedup=fit.speedup(cost.seconds - on_the_wire_s * pin),
        cost_s=cost.seconds,
    )
