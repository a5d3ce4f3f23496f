"""The GPU waits for the loader."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import pandas as pd

from gpu_callbacks.analysis.activity import LAUNCHING, LOADING, Activity
from gpu_callbacks.analysis.advice.frameworks import BOTH_LOADERS
from gpu_callbacks.analysis.causes.culprits import Culprit, how_often, mostly_per_epoch, or_else, slowing_down
from gpu_callbacks.analysis.causes.loaders import FETCHING, loader_culprits, slow_for_training, slow_stages
from gpu_callbacks.analysis.causes.workers import DEFAULT_PREFETCH, WorkerSetting, best_workers, caveats, obstacle
from gpu_callbacks.analysis.evidence import Evidence
from gpu_callbacks.analysis.frames import is_operation
from gpu_callbacks.analysis.ledger import Entry, host_s, idle_s
from gpu_callbacks.analysis.predict import fixes
from gpu_callbacks.analysis.predict.calibration import cause_of, physical_cores, workers_explain_the_wait
from gpu_callbacks.analysis.predict.plan import WORTH_A_SETTING, Offer
from gpu_callbacks.analysis.rule import HEALTHY_GAIN, need_steps, noticeable, per_step_ms, rule, waiter, worth_offering
from gpu_callbacks.analysis.timeline import known, weighted_mean
from gpu_callbacks.model.assumptions import RECEIVE_S
from gpu_callbacks.model.report import Finding
from gpu_callbacks.model.units import count, millis

QUEUED_SHARE = 0.25  # of its fetching time: a loader that queues this long for a core is short of them
COMPUTING_SHARE = 0.25  # a loader that computes this much is slow by its own work, whatever other threads add
GIL_SHARE = 0.2  # other threads that compute for this much of a fetch are worth naming
COLD_FACTOR = 2  # a first epoch that waits this much longer read from a cold cache
FAR_MORE = 1.25  # a cure that gains this much more than workers comes before them
CROWDED_STARTUP = 0.5  # of start-up, at most: the training thread gets about half of a core that it shares
WORKERS_TO_TRY = 4  # where the cores are unknown: most machines with a GPU have as many
FREE_THE_WORKERS = "Free the workers in a worker_init_fn: os.sched_setaffinity(0, os.sched_getaffinity(os.getppid()))"
_NOT_RECOGNISED = (
    "The DataLoader was not recognised, so its workers and epochs are unknown. "
    "Call iter() on it within the fit, or give the DataLoader itself to diag.track"
)
_GENERIC_CURES = {
    "data.io-bound": "Copy the data to a local disk, or keep it in memory",
    "data.cpu-bound": "Do that work once before training, or on the GPU",
    "data.no-cores": "Do that work once before training or on the GPU, or use a machine with more cores",
    "data.slow": "Time the loader alone, as in: for batch in loader: pass. Then try it without pin_memory=",
}


@dataclass(frozen=True)
class _Part:
    """A part of the loader, with what to say where its work has no name of its own."""

    causes: tuple[Activity, ...]
    name: str
    why_no_workers: str = ""
    cure: str = ""


_DATASET = _Part(FETCHING, "the dataset")
_SAMPLER = _Part(
    (Activity.SAMPLER,),
    "the sampler",
    "It is in the sampler, which runs in the training process however many workers there are.",
    "Work out once, in the sampler's __init__, whatever does not change from one epoch to the next",
)
_FEEDING = _Part(
    (Activity.FEEDING,),
    "work outside the DataLoader",
    "It is outside the DataLoader, in the training process, where no worker takes it over.",
)
_HANDOVER = _Part(
    (Activity.HANDOVER,),
    "taking batches from the workers",
    "The training process spends it taking batches from the workers.",
    "Have the collate function return a few large tensors, not many small ones or Python objects",
)
_PARTS = (_DATASET, _SAMPLER, _FEEDING, _HANDOVER)


@dataclass(frozen=True)
class _SlowLoader:
    """What the evidence shows. All but `parts` and `stages` is about the part that leads."""

    id: str
    parts: list[_Part]
    stages: tuple[str, ...]
    shares: tuple[float, float] | None
    culprits: list[Culprit]
    setting: WorkerSetting | None
    obstacle: str | None  # to more workers
    is_confined: bool  # the workers lack cores only because their affinity allows them too few

    @property
    def part(self) -> _Part:
        return self.parts[0]

    @property
    def causes(self) -> list[Activity]:
        return [cause for part in self.parts for cause in part.causes]


@rule("data.io-bound", "data.cpu-bound", "data.no-cores", "data.slow")
def loader_is_too_slow(fit: Evidence) -> Offer | None:
    """Batches arrive later than the GPU needs them.

    The id comes from how the loader spent its fetching time, by the kernel's counters: mostly neither computing nor
    waiting for a core (io-bound), computing with cores to spare (cpu-bound), or waiting for a core (no-cores).
    """
    need_steps(fit)
    if not (parts := _slow_parts(fit)):
        return None
    slow = _examine(fit, parts)
    finding = _finding(fit, slow)
    fix = slow.setting.fix if slow.setting else fixes.without(*slow.causes, stages=slow.stages)
    if slow.is_confined:
        fix = fixes.without(*FETCHING, share=_share_lost_to_affinity(fit), stages=slow.stages)
    at_best = fixes.at_no_cost(*LOADING, Activity.RESTART)
    if slow.id == "data.no-cores" and fit.loader().num_workers:  # launching and start-up are slow on full cores
        at_best = fixes.together(at_best, fixes.without(*LAUNCHING), fixes.sooner_by(fit.startup_s * CROWDED_STARTUP))
    return Offer(finding, fix, at_best, loaders=frozenset(slow.stages if _DATASET in parts else ()))


def slow_loading_without_a_setting(fit: Evidence) -> Finding | None:
    """The slow line and its cure, for `tune`, which has measured what workers can do."""
    parts = _slow_parts(fit) if fit.has_steps else []
    return _finding(fit, replace(_examine(fit, parts), setting=None)) if parts else None


def _slow_parts(fit: Evidence) -> list[_Part]:
    """The costliest first, unless the dataset's workers are what fills the cores."""
    entries = {part: fit.ledger.of(*part.causes, stage="train") for part in _PARTS}
    parts = [part for part in _PARTS if _matters(fit, part, entries[part])]
    parts.sort(key=lambda part: -idle_s(entries[part]))
    if parts and fit.loader().num_workers and _kind(fit, parts[0], _shares(fit, parts[0]), None) == "data.no-cores":
        return [_DATASET, *(part for part in parts if part is not _DATASET)]
    return parts


def _examine(fit: Evidence, parts: list[_Part]) -> _SlowLoader:
    part, stages = parts[0], slow_stages(fit)
    setting = blocked = None
    if part is _DATASET:
        setting = _worthwhile_workers(fit, stages)
        blocked = next(filter(None, (obstacle(fit, stage) for stage in stages)), None)
    shares = _shares(fit, part)
    name = _kind(fit, part, shares, setting)
    if blocked or name in ("data.no-cores", "data.slow"):
        setting = None
    culprits = loader_culprits(fit, part.causes, "train")
    if _is_held_up(fit, part):  # then no line that the workers run is at fault
        culprits, blocked = [Culprit(remedy=None, location=None, library=None, share=1.0)], None
    is_confined = name == "data.no-cores" and _share_lost_to_affinity(fit) > 0
    return _SlowLoader(name, parts, stages, shares, culprits, setting, blocked, is_confined)


def _share_lost_to_affinity(fit: Evidence) -> float:
    """Of the cores that the workers could keep busy, the share that their CPU affinity denies them."""
    allowed, usable = fit.loader().worker_cores, min(fit.loader().num_workers or 0, fit.cores or 0)
    return 1 - allowed / usable if allowed and allowed < usable else 0.0


def _finding(fit: Evidence, slow: _SlowLoader) -> Finding:
    culprit, waited = slow.culprits[0], fit.ledger.of(*slow.causes, stage="train")
    evidence: dict[str, Any] = {
        "wait_ms": per_step_ms(fit, idle_s(waited)),
        "loader_cpu_pct": known(100 * slow.shares[0]) if slow.shares else None,
        "loader_runqueue_pct": known(100 * slow.shares[1]) if slow.shares else None,
        "num_workers": fit.loader().num_workers,
        "cores": fit.cores,
        "library": culprit.library,
        "work": culprit.remedy.name if culprit.remedy else None,
    }
    if slow.id == "data.io-bound" and _cold_epoch(fit):
        evidence["cold_first_epoch"] = True
    return Finding(
        slow.id,
        _title(fit, slow.id, culprit),
        " ".join(_detail(fit, slow, waited)),
        "\n".join(_advice(fit, slow)),
        evidence=evidence,
        location=culprit.location,
        change=slow.setting.change if slow.setting else {},
        cost_s=sum(idle_s(fit.ledger.of(*slow.causes, stage=stage)) for stage in slow.stages),
    )


def _matters(fit: Evidence, part: _Part, entries: list[Entry]) -> bool:
    """Whether this part costs enough to name. Taking batches from workers counts only beyond twice its usual cost."""
    if part is _HANDOVER:
        return noticeable(fit, idle_s(entries) - 2 * RECEIVE_S * len(fit.train))
    if part is _DATASET:
        return slow_for_training(fit)
    if part is _FEEDING and _may_be_work_on_the_gpu(fit, entries):
        return False
    return worth_offering(fit, entries)


def _may_be_work_on_the_gpu(fit: Evidence, entries: list[Entry]) -> bool:
    """Where batch transforms run on the GPU, the time between two steps is idle only if something shows it to be."""
    if not (fit.framework.loader_uses_gpu and fit.facts.on_cuda):
        return False
    if (fit.training_util_pct or 0) * HEALTHY_GAIN >= 100:
        return True
    if fit.idle_s("train") is not None:
        return False
    unread = [one for one in entries if one.site.gpu_busy is None and is_operation(one.site)]
    return idle_s(unread) > idle_s(entries) / 2


def _worthwhile_workers(fit: Evidence, stages: tuple[str, ...]) -> WorkerSetting | None:
    """A small gain is enough if it is half of all that a loader without any cost would give."""
    unavoidable = (*LOADING, *LAUNCHING, Activity.RESTART, Activity.UNKNOWN, Activity.COPY, Activity.COLLECTIVE)
    other_fixes = fixes.without(*{cause_of(one) for one in fit.ledger.entries if one.cause not in unavoidable})
    if not (setting := best_workers(fit, stages, other_fixes)):
        return None
    gain, possible = (fit.workload.speedup(fix) for fix in (setting.fix, fixes.without(*FETCHING, stages=stages)))
    return setting if gain >= min(WORTH_A_SETTING, 1 + (possible - 1) / 2) else None


def _shares(fit: Evidence, part: _Part) -> tuple[float, float] | None:
    """Of its time, what this part spent computing, and waiting for a core. None where that is not known."""
    if not fit.loader().num_workers:
        return fit.loader_shares("train")
    if part is _DATASET:
        return None if _is_held_up(fit, part) else fit.loader_shares("train")
    cpu_pct = weighted_mean(fit.steps.wait_cpu_pct[fit.train.index], fit.train.data)
    working_s = host_s(one for one in fit.ledger.entries if one.stage == "train" and _works_in_a_fetch(one))
    if cpu_pct is None or not working_s:
        return None
    cpu = min(1.0, cpu_pct / 100 * float(fit.train.data.sum()) / working_s)
    if (queued_s := fit.loader().queued_s) is None:
        return None if cpu < 0.5 and fit.cores_are_full else (cpu, 0.0)
    return cpu, min(1 - cpu, queued_s / working_s)


def _works_in_a_fetch(entry: Entry) -> bool:
    return entry.phase == "fetch" and entry.cause not in (Activity.WORKERS, Activity.RESTART)


def _kind(fit: Evidence, part: _Part, shares: tuple[float, float] | None, setting: WorkerSetting | None) -> str:
    if shares is None:
        return "data.slow"
    (cpu, queued), cores, full = shares, physical_cores(fit), fit.cores_are_full
    fetchers = max(1, fit.loader().num_workers or 0) if part is _DATASET else 1
    # Time that a cgroup's quota takes away shows neither as computing nor as queueing. gVisor shows no queueing at all.
    may_lack_cores = fit.cores is not None and fetchers * cpu >= fit.cores / 2
    if cpu + queued < 0.5 <= cpu + queued + _gil_share(fit, part):
        return "data.cpu-bound" if cpu >= COMPUTING_SHARE else "data.slow"
    if cpu + queued < 0.5 and not (may_lack_cores and full):
        is_unclear = part is _HANDOVER or (may_lack_cores and full is None) or _may_wait_for_pinning(fit, part)
        return "data.slow" if is_unclear else "data.io-bound"
    crowded = queued >= QUEUED_SHARE and (full is not False or _share_lost_to_affinity(fit) > 0)
    no_core_left = full or (cores is not None and fetchers >= cores)
    if part is _DATASET:
        return "data.no-cores" if crowded or (not setting and no_core_left) else "data.cpu-bound"
    return "data.no-cores" if crowded and part is not _SAMPLER else "data.cpu-bound"


def _gil_share(fit: Evidence, part: _Part) -> float:
    """Of this part's time, the most that it can have waited for another thread of the training process."""
    in_workers = part is _DATASET and fit.loader().num_workers
    return 0.0 if in_workers else (fit.loader().other_threads_pct or 0) / 100


def _may_wait_for_pinning(fit: Evidence, part: _Part) -> bool:
    """Workers that are older than the fit are seen from outside, where having no work looks like waiting for a disk."""
    loader = fit.loader()
    return part is _DATASET and bool(loader.num_workers) and loader.pin_memory and loader.worker_batch_ms is None


def _is_held_up(fit: Evidence, part: _Part) -> bool:
    """Whether batches are late although the workers have time to spare."""
    return (
        part is _DATASET and bool(fit.loader().num_workers) and not workers_explain_the_wait(fit, fit.ledger, "train")
    )


def _advice(fit: Evidence, slow: _SlowLoader) -> list[str]:
    leading, *others = slow.culprits
    lines = leading.cure or [_general_cure(fit, slow)]
    if slow.is_confined:
        lines = or_else(FREE_THE_WORKERS, lines)
    elif slow.setting:
        lines = _with_workers(fit, slow, slow.setting, lines)
    elif slow.part is _DATASET and not (slow.shares or fit.cores or slow.obstacle):
        lines = _with_uncounted_workers(fit, leading)
    lines += [line for culprit in others for line in culprit.also(slow.part.name)]
    lines += [line for part in slow.parts[1:] for line in _also(fit, part)]
    return lines + ([slow.obstacle] if slow.obstacle else _caveats(fit, slow))


def _general_cure(fit: Evidence, slow: _SlowLoader) -> str:
    """Moving work out of the training process cures only work that computes there, with cores to spare."""
    if slow.part is _FEEDING and slow.id != "data.cpu-bound":
        return _GENERIC_CURES[slow.id]
    return _cure_of(fit, slow.part) or _GENERIC_CURES[slow.id]


def _cure_of(fit: Evidence, part: _Part) -> str:
    return fit.framework.feeding_cure if part is _FEEDING else part.cure


def _also(fit: Evidence, part: _Part) -> list[str]:
    culprit, cure = loader_culprits(fit, part.causes, "train")[0], _cure_of(fit, part)
    return culprit.also(part.name) + ([cure] if cure and not culprit.remedy else [])


def _with_workers(fit: Evidence, slow: _SlowLoader, setting: WorkerSetting, cure: list[str]) -> list[str]:
    call, culprit = fit.framework.loader_call(setting.change), slow.culprits[0]
    if "valid" in setting.stages and not fit.framework.one_call_makes_both_loaders:
        call += BOTH_LOADERS
    is_shrinking = culprit.remedy and culprit.remedy.name == "large-images"  # that cuts all work on their pixels
    share = 1.0 if is_shrinking else culprit.share
    removed = fit.workload.speedup(fixes.without(*FETCHING, share=share, stages=slow.stages))
    if culprit.remedy and removed >= FAR_MORE * fit.workload.speedup(setting.fix):
        return [f"{cure[0]} (up to {removed:.1f}× faster)", *cure[1:], f"Or, for the gain below: {call}"]
    return or_else(call, cure)


def _with_uncounted_workers(fit: Evidence, culprit: Culprit) -> list[str]:
    """Workers help whether the loader computes or waits, but without the machine's cores there is no best number."""
    cure = culprit.cure or ["Prepare the data once before training, and keep it on a local disk or in memory"]
    if fit.loader().num_workers != 0:
        return or_else("Raise the DataLoader's num_workers=, up to the number of cores", cure)
    call = fit.framework.loader_call({"num_workers": WORKERS_TO_TRY})
    return or_else(f"Try {call}, if the dataset uses no GPU and keeps no file open", cure)


def _caveats(fit: Evidence, slow: _SlowLoader) -> list[str]:
    notes = caveats(fit, "train", slow.setting) if slow.part is _DATASET else []
    if slow.part is _DATASET and fit.has_no_loader:
        notes.append(_NOT_RECOGNISED)
    if slow.setting and (allowed := fit.loader().worker_cores) and allowed < (fit.cores or 0):
        notes.append(
            f"More will help only if they may use more than the {count(allowed, 'core')} of their CPU affinity"
        )
    if slow.id == "data.no-cores" and fit.cores and (fit.loader().num_workers or 0) > fit.cores:
        workers = count(max(1, round(fit.cores)), "worker")
        notes.append(f"Keep to about {workers}, and set OMP_NUM_THREADS=1 so that each uses one core")
    return notes


def _title(fit: Evidence, name: str, culprit: Culprit) -> str:
    if culprit.remedy and name != "data.slow":
        return f"{waiter(fit)} is waiting for data: {culprit.remedy.work}"
    return {
        "data.io-bound": f"{waiter(fit)} is waiting for data that is slow to fetch",
        "data.cpu-bound": f"{waiter(fit)} is waiting for data that is slow to prepare",
        "data.no-cores": "The loader has run out of CPU cores",
        "data.slow": f"{waiter(fit)} is waiting for data",
    }[name]


def _detail(fit: Evidence, slow: _SlowLoader, waited: list[Entry]) -> list[str]:
    name, part, shares, culprit = slow.id, slow.part, slow.shares, slow.culprits[0]
    sentences = [f"It waits {how_often(fit, waited)}."]
    if not idle_s(waited):
        sentences = ["It does not wait yet, but would once the other causes are fixed."]
    if (fetching_s := fit.workload.train.launched_s.get(Activity.DATASET, 0)) * len(fit.train) > idle_s(waited):
        sentences = [f"Fetching runs on the GPU, and takes {millis(1000 * fetching_s)} of each step."]
    if part.why_no_workers:
        sentences.append(part.why_no_workers)
    if _is_held_up(fit, part):
        where = "perhaps by the one thread that pins them" if fit.loader().pin_memory else "on their way"
        sentences.append(f"The workers are idle for much of that time, so batches are held up {where}.")
    elif shares is None or name == "data.slow":
        sentences.append("The evidence does not show whether the loader computes or waits.")
    elif name == "data.io-bound":
        sentences.append(f"The loader itself waits {100 * max(0, 1 - sum(shares)):.0f}% of its time.")
        sentences += filter(None, [_cold_epoch(fit)])
    elif slow.is_confined:
        workers, allowed = count(fit.loader().num_workers or 0, "worker"), count(fit.loader().worker_cores or 0, "core")
        sentences.append(f"The CPU affinity of its {workers} confines them to {allowed}, so more will not help.")
    elif name == "data.no-cores":
        sentences.append(f"With the {_cores_in_words(fit)} that the loader may use, more workers will not help.")
    elif part is _DATASET:
        workers = count(number, "worker") if (number := fit.loader().num_workers) else "no workers"
        sentences.append(f"The loader has {workers}, and computes {100 * shares[0]:.0f}% of its time.")
    if (gil_share := _gil_share(fit, part)) >= GIL_SHARE:
        thread = f"The thread {fit.loader().busiest_thread} computes for {100 * gil_share:.0f}% of that time"
        sentences.append(f"{thread}, and may hold the loader up: only one thread runs Python at a time.")
    if culprit.library and not culprit.location:
        sentences.append(f"Most of the time is in {culprit.library}.")
    if not mostly_per_epoch(waited):
        working = fit.train.seconds - fit.train.waited
        sentences += filter(None, [slowing_down(fit, _steady_waits(fit), working, idle_s(waited))])
    return sentences


def _steady_waits(fit: Evidence) -> pd.Series[float]:
    """Batches come in rounds, one from each worker. An epoch's first may be ready beforehand, and are left out."""
    if not (workers := fit.loader().num_workers):
        return fit.train.waited
    ready = workers * (fit.loader().prefetch_factor or DEFAULT_PREFETCH)
    place_in_epoch = fit.train.groupby(fit.train["first"].cumsum()).cumcount()
    return fit.train.waited.rolling(workers).mean().where(place_in_epoch >= ready + workers - 1)


def _cores_in_words(fit: Evidence) -> str:
    threads, physical = fit.cores, physical_cores(fit)
    if not (threads and physical):
        return "cores"
    cores = count(round(physical, 1), "core")
    return f"{cores} ({count(round(threads, 1), 'vCPU')})" if physical < threads else cores


def _cold_epoch(fit: Evidence) -> str | None:
    waits = 1000 * fit.train.data[~fit.train["first"]].groupby(fit.steps.epoch).mean()
    if len(waits) < 2 or waits.iloc[0] < COLD_FACTOR * waits.iloc[1:].mean():
        return None
    first, later = millis(waits.iloc[0]), millis(waits.iloc[1:].mean())
    return f"The first epoch waited {first} a step and later ones {later}, as with a cold cache."
