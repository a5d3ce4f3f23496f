"""How many workers a loader should have, and what forbids them."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

from gpu_callbacks.analysis.activity import Activity
from gpu_callbacks.analysis.causes.waits import copy_blocks
from gpu_callbacks.analysis.evidence import Evidence
from gpu_callbacks.analysis.predict import fixes
from gpu_callbacks.analysis.predict.plan import SMALLEST_GAIN
from gpu_callbacks.analysis.predict.workload import Fix, Workload
from gpu_callbacks.model.assumptions import FORK_S, FORKED_MIB, SPAWN_S, SPAWNED_MIB
from gpu_callbacks.model.facts import Loader
from gpu_callbacks.model.units import memory

MOST_WORKERS = 32  # more are rarely of use, and each holds batches in RAM
MOST_WORKERS_PER_CORE = 8  # even workers that only wait for a disk need some CPU time
SPARE_WORKER = 0.25  # one more worker is tried only if the cores have room for over this much of it
NEARLY_ALL = 0.95  # of the best speed: what the last workers add is within the model's error
MOST_OF_THE_GAIN = 0.8  # where little is to be gained, nearly all of the speed would leave most of the gain behind
START_MARGIN = 3  # new workers must gain even if they take this many times as long to start as we assume
ROOM_TO_TAKE = 0.5  # of the free memory, and of /dev/shm: the fit and other programs may still grow
DEFAULT_PREFETCH = 2  # PyTorch's prefetch_factor
STALE_DATASET = "Do not make workers persistent if you change the dataset between epochs: they would not see it"


@dataclass(frozen=True)
class WorkerSetting:
    change: dict[str, Any]
    stages: tuple[str, ...]
    fix: Fix
    start_s: float  # what starting them adds to the fit


def best_workers(fit: Evidence, stages: tuple[str, ...], other_fixes: Fix) -> WorkerSetting | None:
    """The fewest that get nearly all of the gain, with and without the other fixes. The first stage leads."""
    counts = range((fit.loader(stages[0]).num_workers or 0) + 1, _most_workers(fit, stages) + 1) if fit.cores else ()
    settings = [_setting(fit, stages, count) for count in counts]
    if not settings:
        return None
    best = settings[max(_fewest(settings, fit.workload), _fewest(settings, fit.workload.after(other_fixes)))]
    slower_start = fixes.sooner_by(-(START_MARGIN - 1) * best.start_s)
    return best if fit.workload.speedup(best.fix, slower_start) >= SMALLEST_GAIN else None


def obstacle(fit: Evidence, stage: str) -> str | None:
    """What has to be done before this loader can have more workers, if anything."""
    loader, machine, framework = fit.loader(stage), fit.facts.machine, fit.framework
    if loader.holds_cuda or any(one.waiting for one in fit.ledger.entries if one.cause is Activity.DATASET):
        return "Do not add workers: the dataset uses the GPU, so they would crash"
    if loader.open_file:
        return (
            f"Do not add workers yet: they would share the dataset's open {loader.open_file} and read wrong data. "
            "First open it in __getitem__, once in each process"
        )
    if machine.system in (
        *framework.no_workers_on,
        *(framework.no_workers_in_notebooks_on if machine.notebook else ()),
    ):
        return "The framework uses no workers on this system"
    if _workers_that_fit_shared_memory(fit, loader) <= (loader.num_workers or 0):
        return (
            f"More workers would overflow /dev/shm, which has {memory(machine.shm_free_mib or 0)} free. "
            "First enlarge it, as with docker run --shm-size=8g"
        )
    return None


def fits_shared_memory(fit: Evidence, loader: Loader, batch_factor: int) -> bool:
    """With the workers that it has, and a batch that many times as large."""
    return _workers_that_fit_shared_memory(fit, loader) >= (loader.num_workers or 0) * batch_factor


def caveats(fit: Evidence, stage: str, setting: WorkerSetting | None) -> list[str]:
    loader, notes = fit.loader(stage), []
    if loader.unsharded:
        notes.append("Before adding workers, make sure that the IterableDataset splits its data by get_worker_info()")
    if setting and "persistent_workers" in setting.change:
        notes.append(STALE_DATASET)
    if setting and not loader.num_workers and loader.start_method not in ("fork", None):
        notes.append(
            "Workers import your code again: define the dataset in a .py file, "
            'and train under if __name__ == "__main__"'
        )
    if loader.num_workers and not setting and (prefetch := _prefetch_for_an_update(fit, (stage,), loader.num_workers)):
        call = fit.framework.loader_call({"prefetch_factor": prefetch})
        notes.append(f"Have the workers keep all {fit.facts.accumulation} batches of an update ready: {call}")
    if setting and fit.why_stacks_are_off:
        notes.append("Workers take over only the dataset's work, and a light fit cannot tell that from a slow sampler")
    if setting and stage not in fit.facts.loaders:
        notes.append("The file does not describe the dataset: workers are safe only if it uses no GPU and no open file")
    return notes


def _fewest(settings: list[WorkerSetting], workload: Workload) -> int:
    speedups = [workload.speedup(setting.fix) for setting in settings]
    best = max(speedups)
    enough = max(NEARLY_ALL * best, 1 + MOST_OF_THE_GAIN * (best - 1)) if best > 1 else best
    return next(index for index, speedup in enumerate(speedups) if speedup >= enough)


def _setting(fit: Evidence, stages: tuple[str, ...], count: int) -> WorkerSetting:
    leading = fit.loader(stages[0])
    # Where workers run already, their restarts are a cause of their own.
    keep = fit.framework.keeps_workers and fit.epochs > 1 and not leading.num_workers
    stages = tuple(stage for stage in stages if (fit.loader(stage).num_workers or 0) < count)
    parts: list[Fix] = [fixes.with_a_blocking_copy] if "train" in stages and copy_blocks(fit) else []
    all_starts_s = 0.0
    for stage in stages:
        loader = fit.loader(stage)
        starts = 1 if keep or loader.persistent_workers else getattr(fit.workload, stage).passes
        start_s = starts * _added_start_s(fit, loader, count)
        all_starts_s += start_s
        cpu, queued = fit.loader_shares(stage) or (1.0, 0.0)
        parts.append(fixes.with_workers(stage, count, start_s, min(1.0, cpu + queued), _batch_mib(loader)))
    change = {"num_workers": count, "persistent_workers": True} if keep else {"num_workers": count}
    if prefetch := _prefetch_for_an_update(fit, stages, count):
        change["prefetch_factor"] = prefetch
    return WorkerSetting(change, stages, fixes.together(*parts), all_starts_s)


def _prefetch_for_an_update(fit: Evidence, stages: tuple[str, ...], count: int) -> int | None:
    """Where all of its batches are asked for at once, the GPU waits for those that workers do not keep ready."""
    loader, needed = fit.loader(), math.ceil(fit.facts.accumulation / count)
    if not fit.framework.fetches_a_whole_accumulation or "train" not in stages:
        return None
    has_room = workers_that_fit(fit, replace(loader, prefetch_factor=needed)) >= count
    return needed if has_room and needed > (loader.prefetch_factor or DEFAULT_PREFETCH) else None


def _added_start_s(fit: Evidence, loader: Loader, count: int) -> float:
    def start_s(workers: int) -> float:
        if loader.start_method in ("fork", None) or not workers:
            return FORK_S * workers
        return SPAWN_S * max(1, workers / (fit.cores or 1))

    return start_s(count) - start_s(loader.num_workers or 0)


def _batch_mib(loader: Loader) -> float:
    return loader.batch_mib or loader.batch_gpu_mib or 0.0


def _queued_mib(loader: Loader) -> float:
    """What each worker has in shared memory at most."""
    return _batch_mib(loader) * ((loader.prefetch_factor or DEFAULT_PREFETCH) + 1)


def _workers_that_fit_shared_memory(fit: Evidence, loader: Loader) -> float:
    free_mib = fit.facts.machine.shm_free_mib
    if free_mib is None or not _queued_mib(loader):
        return math.inf
    return ROOM_TO_TAKE * free_mib / fit.facts.local_ranks // _queued_mib(loader)


def workers_that_fit(fit: Evidence, loader: Loader) -> float:
    """The most that memory has room for, and that would not repeat a stream."""
    limits = [MOST_WORKERS, 1 if loader.unsharded else _workers_that_fit_shared_memory(fit, loader)]
    if free_mib := fit.facts.machine.ram_free_mib:
        each_mib = (FORKED_MIB if loader.start_method in ("fork", None) else SPAWNED_MIB) + _queued_mib(loader)
        limits.append((loader.num_workers or 0) + ROOM_TO_TAKE * free_mib / fit.facts.local_ranks / each_mib)
    return min(limits)


def workers_to_fill_the_cores(fit: Evidence, busy_share: float) -> int:
    """Where each needs a core for `busy_share` of its time."""
    return math.ceil((fit.cores or 1) / busy_share - SPARE_WORKER) if busy_share else MOST_WORKERS


def _most_workers(fit: Evidence, stages: tuple[str, ...]) -> int:
    busy_share = sum(fit.loader_shares(stages[0]) or (1.0,))
    useful = min(MOST_WORKERS_PER_CORE * (fit.cores or 1), workers_to_fill_the_cores(fit, busy_share))
    return max(1, int(min(useful, *(workers_that_fit(fit, fit.loader(stage)) for stage in stages))))
