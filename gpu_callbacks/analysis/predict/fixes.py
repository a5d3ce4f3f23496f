"""What each kind of fix does to a workload. A rule offers one of these, and the workload gives its gain."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from gpu_callbacks.analysis.activity import LAUNCHING, LOADING, Activity
from gpu_callbacks.analysis.predict.workload import Cause, Fix, Stage, Work, Workers, Workload
from gpu_callbacks.analysis.timeline import STAGES
from gpu_callbacks.model.assumptions import (
    HANDOVER_S,
    HANDOVER_S_PER_MIB,
    OVERHEAD_PER_SAMPLE,
    PAGEABLE_MIB_PER_S,
    RECEIVE_S,
    STEP_OVERHEAD_S,
)

_ONCE_A_STEP = (*LAUNCHING, Activity.HANDOVER, Activity.SYNC)


def together(*fixes: Fix) -> Fix:
    return lambda workload: workload.after(*fixes)


def without(*causes: Cause, share: float = 1.0, stages: tuple[str, ...] = STAGES) -> Fix:
    """This share of their work is gone."""
    return lambda workload: workload.changing(stages, lambda stage: _scaled(stage, causes, 1 - share))


def without_a_loop(*causes: Cause, share: float) -> Fix:
    """Their work is gone, and with it the cost of starting this share of a step's kernels."""

    def change(stage: Stage) -> Stage:
        left, saved_s = _scaled(stage, causes, 0), share * stage.fixed_gpu_s
        return replace(left, gpu_s=min(left.gpu_s, stage.gpu_s - saved_s), fixed_gpu_s=stage.fixed_gpu_s - saved_s)

    return lambda workload: workload.changing(STAGES, change)


def at_no_cost(*causes: Cause, stages: tuple[str, ...] = STAGES) -> Fix:
    """The most that removing them can give: serial work also moves into the time in which they overlapped the GPU.

    A host that never waits uses the rest of that time to run ahead, and its work between epochs then overlaps too.
    """

    def change(stage: Stage) -> Stage:
        freed_s = sum(stage.host[cause].overlapped_s for cause in causes if cause in stage.host)
        stage = _scaled(stage, causes, 0)
        exposed_s = sum(work.idle_s for cause, work in stage.host.items() if cause in stage.serial)
        share = min(1.0, freed_s / exposed_s) if exposed_s else 0.0
        moved = {cause: _partly_overlapped(work, share) for cause, work in stage.host.items() if cause in stage.serial}
        ahead_s = 0.0 if Activity.LAUNCH in stage.serial else stage.steps * (freed_s - share * exposed_s)
        hidden = min(1.0, ahead_s / all_s) if (all_s := sum(stage.per_epoch_s.values())) > 0 else 0.0
        per_epoch_s = {cause: seconds * (1 - hidden) for cause, seconds in stage.per_epoch_s.items()}
        return replace(stage, host={**stage.host, **moved}, per_epoch_s=per_epoch_s)

    return lambda workload: workload.changing(stages, change)


def without_waits(overlapping: Collection[Cause]) -> Fix:
    """The host no longer waits for the GPU in a step, so it does this work while the GPU is busy."""
    return lambda workload: workload.changing(
        ("train",), lambda stage: replace(stage, serial=stage.serial - set(overlapping))
    )


def with_workers(stage_name: str, count: int, start_s: float, cpu_share: float, batch_mib: float) -> Fix:
    """`start_s` is what starting and stopping them adds to the whole fit."""

    def change(stage: Stage) -> Stage:
        host, per_epoch = dict(stage.host), dict(stage.per_epoch_s)
        if stage.workers:
            workers, first_before_s = replace(stage.workers, count=count), stage.workers.first_batch_s(stage.cores)
        else:
            dataset, handover_s = host.pop(Activity.DATASET, Work()), HANDOVER_S + HANDOVER_S_PER_MIB * batch_mib
            batch_s = dataset.seconds / stage.fetched_share
            workers = Workers(count, batch_s + handover_s, batch_s * cpu_share + handover_s)
            first_before_s, per_epoch[Activity.DATASET] = 0.0, 0.0
            overlapped_s = min(RECEIVE_S, dataset.overlapped_s)
            host[Activity.HANDOVER] = Work(RECEIVE_S - overlapped_s, overlapped_s)
        first_s = stage.passes * (workers.first_batch_s(stage.cores) - first_before_s)
        per_epoch[Activity.WORKERS] = per_epoch.get(Activity.WORKERS, 0.0) + first_s
        per_epoch[Activity.RESTART] = per_epoch.get(Activity.RESTART, 0.0) + start_s
        return replace(stage, host=host, per_epoch_s=per_epoch, workers=workers)

    return lambda workload: workload.changing((stage_name,), change)


def with_a_blocking_copy(workload: Workload) -> Workload:
    """A step that starts by waiting for the GPU keeps its own idle time, however soon its batch comes."""

    def change(stage: Stage) -> Stage:
        return replace(stage, serial=stage.serial | {cause for cause in stage.host if cause not in LOADING})

    return workload.changing(("train",), change)


def without_workers() -> Fix:
    """The training process fetches each batch itself, and the GPU waits for all of that."""

    def change(stage: Stage) -> Stage:
        if not stage.workers:
            return stage
        fetching = Work(idle_s=stage.workers.batch_s)
        stage = _scaled(stage, (Activity.WORKERS, Activity.HANDOVER, Activity.RESTART), 0)
        host = {**stage.host, Activity.DATASET: fetching}
        return replace(stage, host=host, serial=stage.serial | {Activity.DATASET}, workers=None)

    return lambda workload: workload.changing(STAGES, change)


def with_larger_batches(factor: float, stages: tuple[str, ...], for_free: bool = False) -> Fix:
    """Launching and starting each kernel are paid once a step. All else grows with the batch, unless `for_free`."""

    def change(stage: Stage) -> Stage:
        growth, gpu_s = 1 if for_free else factor, stage.gpu_s
        growing_gpu_s = max(0.0, gpu_s - stage.fixed_gpu_s)
        growing = {*stage.host, *Activity} - set(_ONCE_A_STEP)
        copy_s = stage.copy_s * growth
        for cause in growing:
            stage = _scaled(stage, (cause,), 1 + (growth - 1) * _growing_share(stage, cause), per_epoch=False)
        return replace(stage, steps=stage.steps / factor, gpu_s=gpu_s + growing_gpu_s * (growth - 1), copy_s=copy_s)

    return lambda workload: workload.changing(stages, change)


def _growing_share(stage: Stage, cause: Cause) -> float:
    """Of the host's work for this cause, what is not the cost of its calls."""
    seconds = stage.host.get(cause, Work()).seconds
    if not seconds or cause is Activity.WORKERS:
        return 1.0
    calls_s = min(seconds, STEP_OVERHEAD_S)
    growing_s = OVERHEAD_PER_SAMPLE * calls_s
    if cause is Activity.COPY and stage.batch_mib:
        growing_s = min(calls_s, stage.batch_mib / PAGEABLE_MIB_PER_S)
    return (seconds - calls_s + growing_s) / seconds


def with_gpu_time(factor: float) -> Fix:
    """The same kernels take this many times as long."""
    return lambda workload: workload.changing(STAGES, lambda stage: replace(stage, gpu_s=stage.gpu_s * factor))


def with_other_operations(gpu_factor: float, launch_factor: float, in_validation_too: bool) -> Fix:
    """The model's kernels take `gpu_factor` times as long, and launching them `launch_factor` times."""

    def change(stage: Stage) -> Stage:
        stage = _scaled(stage, (Activity.LAUNCH, Activity.BACKWARD), launch_factor, per_epoch=False)
        return replace(stage, gpu_s=stage.gpu_s * gpu_factor)

    return lambda workload: workload.changing(STAGES if in_validation_too else ("train",), change)


def without_collectives(share: float, on_the_gpu_s: float, all_gpu_s: float) -> Fix:
    """This share of the exchanges between ranks is gone, on the host and on the GPU."""
    gpu_share = on_the_gpu_s / max(all_gpu_s, on_the_gpu_s) if on_the_gpu_s else 0.0
    return together(with_gpu_time(1 - share * gpu_share), without(Activity.COLLECTIVE, share=share))


def with_more_to_train(factor: float) -> Fix:
    """More layers take part in the backward pass. A fetch that hardly overlaps the GPU now is taken to stay so."""

    def change(stage: Stage) -> Stage:
        fetching = {cause: stage.host.get(cause, Work()) for cause in (Activity.DATASET, Activity.FEEDING)}
        exposed = {cause for cause, work in fetching.items() if work.overlapped_s < stage.gpu_s / 4}
        stage = _scaled(stage, (Activity.LAUNCH, Activity.BACKWARD), factor)
        return replace(stage, gpu_s=stage.gpu_s * factor, serial=stage.serial | exposed)

    return lambda workload: workload.changing(("train",), change)


def without_validation(workload: Workload) -> Workload:
    """A checkpoint that is saved just before validation counts among its steps, and is still saved without it."""
    saving_s = workload.valid.per_epoch_s.get(Activity.CHECKPOINT, 0.0)
    return replace(workload, valid=Stage(per_epoch_s={Activity.CHECKPOINT: saving_s}))


def sooner_by(seconds: float) -> Fix:
    """For what lies outside this rank's steps: a part of start-up, the last save, or the wait for another rank."""
    return lambda workload: replace(workload, fixed_s=workload.fixed_s - seconds)


def _scaled(stage: Stage, causes: Collection[Cause], factor: float, per_epoch: bool = True) -> Stage:
    def factor_of(cause: Cause) -> float:
        return factor if cause in causes else 1.0

    once_an_epoch = {cause: seconds * factor_of(cause) for cause, seconds in stage.per_epoch_s.items()}
    launched = {cause: seconds * factor_of(cause) for cause, seconds in stage.launched_s.items()}
    return replace(
        stage,
        gpu_s=max(0.0, stage.gpu_s + sum(launched.values()) - sum(stage.launched_s.values())),
        launched_s=launched,
        host={cause: work.times(factor_of(cause)) for cause, work in stage.host.items()},
        per_epoch_s=once_an_epoch if per_epoch else stage.per_epoch_s,
        copy_s=stage.copy_s * factor_of(Activity.COPY),
        workers=stage.workers and stage.workers.times(factor_of(Activity.WORKERS)),
    )


def _partly_overlapped(work: Work, share: float) -> Work:
    return Work(work.idle_s * (1 - share), work.overlapped_s + work.idle_s * share)
