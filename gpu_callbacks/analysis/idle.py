"""The one place where the GPU's idle time is given to causes, so that the parts add up.

The table of steps says exactly how long each phase was, and how long the GPU stood idle in it. Stack samples say how
the host spent that phase, and at which of them the GPU had nothing to do. What no sample explains stays unknown.
A profiler's trace needs none of this, since each of its sites has its own idle time.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import pandas as pd

from gpu_callbacks.analysis.activity import Activities, Activity, is_a_hook
from gpu_callbacks.analysis.calltree import Weighted
from gpu_callbacks.analysis.charges import LAUNCHING, Charge, host_s, idle_s, moved, share_out
from gpu_callbacks.analysis.regrouping import by_function, mark_one_offs
from gpu_callbacks.analysis.timeline import STAGES, Timeline
from gpu_callbacks.model.facts import Site

SLOWEST_MIB_PER_S = 3_000  # pageable copies on real cards move at least this
MOST_SCALING = 3.0  # a short phase that a few samples caught must not be blown up to all of its time
BACKWARD_TO_FORWARD = 2.0  # the host's time, when backward only launches the model's own work
LAUNCH_TO_TRACE = 1 / 3  # launching an operation, forward and back, beside taking its stack trace
FEWEST_FOR_A_ONE_OFF = 3  # among fewer steps, what is seen in one of them may well recur
LEAST_RUNNING_SHARE = 0.1  # of its time, the training thread runs however many workers crowd it


class IdleTime:
    def __init__(self, timeline: Timeline) -> None:
        self._timeline, self._facts = timeline, timeline.facts
        self.activities = Activities(timeline.facts, timeline.framework)
        # Warm-up was sampled, but is not among the rows.
        first_row = timeline.startup_steps
        self._sites = [site for site in self._facts.sites if site.last_step is None or site.last_step >= first_row]
        self.steps_are_known = True  # False where nothing shows how busy the GPU was within a step
        self.unblocked_copy_s = dict.fromkeys(STAGES, 0.0)  # idle time while the GPU copies and the host goes on
        if self._facts.trace:
            self.unblocked_copy_s["train"] = self._facts.trace.copying_s
            charges = [self._as_measured(site) for site in self._sites]
        else:
            charges = [charge for stage in STAGES for charge in self._of_stage(stage)]
        self.charges = by_function(charges + self._after_the_last_step())
        if not timeline.is_exact or len(timeline.rows) >= FEWEST_FOR_A_ONE_OFF:
            self.charges = mark_one_offs(self.charges)

    def of(self, *causes: Activity, stage: str | None = None) -> list[Charge]:
        """What recurs, without the waits for the GPU."""
        charges = [one for one in self.charges if one.cause in causes and stage in (None, one.stage)]
        return [one for one in charges if not one.once and (one.idle_s or not one.waiting)]

    def waits(self, stage: str = "train") -> list[Charge]:
        return [one for one in self.charges if one.waiting and one.stage == stage and not (one.per_epoch or one.once)]

    def in_workers(self, stage: str) -> Weighted:
        return [(site, site.seconds) for site in self._facts.sites if (site.stage, site.phase) == (stage, "worker")]

    def _as_measured(self, site: Site) -> Charge:
        cause, waiting = self.activities.of(site), self.activities.waits_for_gpu(site)
        return Charge(site, site.stage, cause, site.seconds, site.idle_s or 0.0, waiting=waiting)

    def _of_stage(self, stage: str) -> list[Charge]:
        rows = self._timeline.of_stage(stage)
        if rows.empty:
            return []
        usual, turns = rows[~rows.turn], rows[rows.turn]
        gaps = [
            *self._gap(stage, "fetch", usual.data, usual.waited, per_epoch=False),
            *self._gap(stage, "between", usual.other, usual.paused, per_epoch=False),
            *self._with_worker_starts(self._gap(stage, "fetch", turns.data, turns.waited, per_epoch=True), turns),
            *self._gap(stage, "between", turns.other, turns.paused, per_epoch=True),
        ]
        measured = self._timeline.idle_s(stage)
        if measured is not None:
            measured = min(measured, self._most_idle_s(stage, rows))
        if measured is not None and idle_s(gaps) > measured + self._timeline.nvml_error_s(stage):
            share = measured / idle_s(gaps)  # the loader itself gives the GPU work
            gaps = [replace(one, idle_s=one.idle_s * share, gpu_s=one.idle_s * (1 - share)) for one in gaps]
        steps = self._step(stage, rows, None if measured is None else max(0.0, measured - idle_s(gaps)))
        return self._with_crowding(stage, rows, self._at_the_workers_pace(stage, rows, gaps) + steps)

    def _most_idle_s(self, stage: str, rows: pd.DataFrame) -> float:
        """The GPU works for as long as events show it behind. NVML goes unread while a long call holds the GIL."""
        behind_s = float(rows.on_gpu.clip(upper=rows.lag_after).sum())
        copying_s = (self._timeline.loader(stage).batch_mib or 0) * len(rows) / self._facts.card.pinned_mib_per_s
        return float(rows.seconds.sum()) - max(0.0, behind_s - copying_s)

    def _at_the_workers_pace(self, stage: str, rows: pd.DataFrame, charges: list[Charge]) -> list[Charge]:
        """A busy worker is slow to hand a batch over. What a free handover would not save is a wait for the workers."""
        loader = self._timeline.loader(stage)
        handovers = [one for one in charges if one.cause is Activity.HANDOVER and not one.per_epoch]
        if not (loader.num_workers and loader.worker_batch_ms and idle_s(handovers)):
            return charges
        fetching_s = loader.worker_batch_ms / 1000 * len(rows) / loader.num_workers
        unsaved_s = fetching_s - (float(rows.seconds.sum()) - idle_s(handovers))
        return moved(charges, handovers, unsaved_s / idle_s(handovers), Activity.WORKERS)

    def _with_crowding(self, stage: str, rows: pd.DataFrame, charges: list[Charge]) -> list[Charge]:
        """Host time for which the workers left no core was spent waiting for them, wherever samples found it."""
        batch_ms, cores = self._timeline.loader(stage).worker_batch_ms, self._timeline.cores
        shares = self._timeline.loader_shares(stage)
        if not (batch_ms and cores and shares and self._timeline.cores_are_full):
            return charges
        working = [one for one in charges if not one.waiting and one.cause not in (Activity.WORKERS, Activity.RESTART)]
        left_s = cores * float(rows.seconds.sum()) - shares[0] * batch_ms / 1000 * len(rows)
        displaced_s = min(host_s(working) - max(left_s, LEAST_RUNNING_SHARE * host_s(working)), idle_s(working))
        if displaced_s <= 0:
            return charges
        share = displaced_s / idle_s(working)
        kept = [
            replace(one, host_s=one.host_s - one.idle_s * share, idle_s=one.idle_s * (1 - share)) for one in working
        ]
        crowding = Charge(Site(stage, "fetch"), stage, Activity.WORKERS, displaced_s, displaced_s)
        return [*(one for one in charges if one not in working), *kept, crowding]

    def _sampled(self, stage: str, phase: str, seconds: float, per_epoch: bool) -> list[Charge]:
        """The sites of one phase, scaled to its measured length."""
        charges = []
        for site in self._sites:
            if site.stage != stage or site.phase == "worker" or site.between_epochs not in (None, per_epoch):
                continue
            cause = self.activities.of(site)
            # Workers are stopped in a fetch that gives no batch, which the table counts as time between steps.
            stopping = site.phase == "fetch" and any(name.endswith("._shutdown_workers") for name in site.below)
            # accelerate's loader fetches one batch ahead, and so stops them in the fetch of its last.
            stopping = stopping and not any(name.startswith("accelerate.data_loader.") for name in site.below)
            if phase == ("between" if stopping else site.phase):
                waiting = cause is Activity.COLLECTIVE or self.activities.waits_for_gpu(site)
                charges.append(Charge(site, stage, cause, site.seconds, waiting=waiting, per_epoch=per_epoch))
        scale = min(seconds / host_s(charges), MOST_SCALING) if host_s(charges) else 0.0
        charges = [charge.part(scale) for charge in charges]
        cause = Activity.UNKNOWN if phase != "fetch" else self._fetching_cause(stage)
        rest = Charge(Site(stage, phase), stage, cause, seconds - host_s(charges), per_epoch=per_epoch)
        return [charge for charge in (*charges, rest) if charge.host_s > 1e-9]

    def _fetching_cause(self, stage: str) -> Activity:
        workers = self._timeline.loader(stage).num_workers
        if workers is None:
            return Activity.FEEDING
        return Activity.WORKERS if workers else Activity.DATASET

    def _gap(
        self, stage: str, phase: str, host: pd.Series[float], exposed: pd.Series[float], per_epoch: bool
    ) -> list[Charge]:
        """Between two steps, events show how much of the host's time the GPU's queue hid."""
        charges = self._sampled(stage, phase, float(host.sum()), per_epoch)
        hidden = share_out(
            float(host.sum() - exposed.sum()),
            charges,
            lambda one: bool(one.site.gpu_busy) and not one.waiting,
            lambda one: one.waiting,
            lambda one: True,
        )
        return [
            replace(one, idle_s=0.0 if self._gpu_works_during(one) else max(0.0, one.host_s - hidden_s))
            for one, hidden_s in zip(charges, hidden, strict=True)
        ]

    def _gpu_works_during(self, charge: Charge) -> bool:
        """Transforms and callbacks may give the GPU work between two steps."""
        if charge.cause in (Activity.COPY, Activity.CHECKPOINT) or not charge.site.gpu_busy:
            return False
        return charge.waiting or (charge.cause is Activity.FEEDING and self.activities.is_operation(charge.site))

    def _with_worker_starts(self, charges: list[Charge], turns: pd.DataFrame) -> list[Charge]:
        """The wait for an epoch's first batch is a restart for as long as the workers say that they took to start."""
        waits = [one for one in charges if one.cause is Activity.WORKERS]
        if not idle_s(waits) or (loader := self._timeline.loader(waits[0].stage)).persistent_workers:
            return charges
        passes = int(turns["first"].sum())
        if loader.worker_start_ms is not None:
            starting_s = passes * loader.worker_start_ms / 1000
        elif loader.worker_batch_ms is not None:  # older releases timed only the fetching
            starting_s = idle_s(waits) - passes * loader.worker_batch_ms / 1000
        else:
            return charges
        return moved(charges, waits, starting_s / idle_s(waits), Activity.RESTART)

    def _step(self, stage: str, rows: pd.DataFrame, measured_s: float | None) -> list[Charge]:
        charges = self._sampled(stage, "step", float(rows.host.sum()), per_epoch=False)
        if self._facts.device == "cpu":  # nothing hides the host's work
            charges = [replace(one, idle_s=one.host_s, waiting=False) for one in charges]
        else:
            charges = self._idle_within_steps(stage, rows, charges, measured_s)
        return self._with_anomaly_checks(self._with_backward_explained(charges))

    def _idle_within_steps(
        self, stage: str, rows: pd.DataFrame, charges: list[Charge], measured_s: float | None
    ) -> list[Charge]:
        seen_s = host_s(one for one in charges if one.site.gpu_busy is False)
        queue_was_read = any(one.site.gpu_busy is not None for one in charges)
        if measured_s is None and not queue_was_read:
            self.steps_are_known = self.steps_are_known and stage != "train"
            return charges
        left_s = seen_s if measured_s is None else measured_s
        # NVML counts a copy as idle time, and the queue counts it as work.
        beyond_s = left_s - (seen_s if queue_was_read else host_s(one for one in charges if _is_plain_work(one)))
        copy_s = min(max(0.0, beyond_s), self._longest_copying_s(stage, rows, charges))
        copying = share_out(copy_s, charges, lambda one: one.cause is Activity.COPY and one.waiting)
        self.unblocked_copy_s[stage] = copy_s - sum(copying)
        idle = share_out(left_s - copy_s, charges, *(_BY_THE_QUEUE if queue_was_read else _BY_LIKELIHOOD))
        charges = [replace(one, idle_s=a + b) for one, a, b in zip(charges, copying, idle, strict=True)]
        # Kernels so short that the queue always looks empty show as the time that NVML does not count as idle.
        return [
            replace(one, gpu_s=one.host_s - one.idle_s) if one.site.gpu_busy is False and self.is_looped(one) else one
            for one in charges
        ]

    def _longest_copying_s(self, stage: str, rows: pd.DataFrame, charges: list[Charge]) -> float:
        mib = (self._timeline.loader(stage).batch_mib or 0) * len(rows)
        # A blocking copy first waits for the work that is queued before it.
        in_calls_s = host_s(one for one in charges if one.cause is Activity.COPY) - float(rows.lag_before.sum())
        return max(min(in_calls_s, mib / SLOWEST_MIB_PER_S), mib / self._facts.card.pinned_mib_per_s)

    def _with_backward_explained(self, charges: list[Charge]) -> list[Charge]:
        """Backward takes longer than the forward pass explains if it runs hooks, undoes a loop or awaits a rank."""
        backward = [one for one in charges if one.cause is Activity.BACKWARD]
        forward_s = host_s(one for one in charges if one.cause is Activity.LAUNCH)
        excess_s = host_s(backward) - BACKWARD_TO_FORWARD * forward_s
        if excess_s <= 0:
            return charges
        if self._facts.world_size > 1:
            return moved(charges, backward, excess_s / host_s(backward), Activity.COLLECTIVE)
        if not (loop := [one for one in charges if self.is_looped(one) or _works_in_a_hook(one)]):
            return charges
        # The model's own backward pass keeps the GPU busy, so the idle time is theirs first.
        undoing_s = min(excess_s, BACKWARD_TO_FORWARD * host_s(loop))
        undoing = Charge(Site(), backward[0].stage, Activity.HOST_CODE, undoing_s, min(undoing_s, idle_s(backward)))
        rest = replace(backward[0], host_s=host_s(backward) - undoing_s, idle_s=idle_s(backward) - undoing.idle_s)
        in_the_loop = [replace(undoing.part(one.host_s / host_s(loop)), site=one.site) for one in loop]
        return [*(one for one in charges if one.cause is not Activity.BACKWARD), rest, *in_the_loop]

    def is_looped(self, charge: Charge) -> bool:
        """Whether it is a tensor operation in a Python loop over data."""
        in_a_loop = charge.cause is Activity.HOST_CODE and self.activities.loops_over_data(charge.site)
        return in_a_loop and self.activities.is_operation(charge.site)

    def _with_anomaly_checks(self, charges: list[Charge]) -> list[Charge]:
        """Anomaly detection takes a stack trace for each operation going forward, and checks each gradient."""
        launches = [one for one in charges if one.cause in (Activity.LAUNCH, Activity.BACKWARD)]
        if not (self._facts.model.anomaly_mode and self._facts.on_cuda and host_s(launches)):
            return charges
        launching_s = host_s(one for one in charges if one.cause is Activity.ANOMALY) * LAUNCH_TO_TRACE
        return moved(charges, launches, 1 - launching_s / host_s(launches), Activity.ANOMALY)

    def _after_the_last_step(self) -> list[Charge]:
        sites = [site for site in self._sites if site.phase == "end" and not site.gpu_busy]
        if self._facts.trained_s is not None:  # most of them may be from the teardown, which is not part of the fit
            sites = [site for site in sites if self.activities.of(site) not in (*LAUNCHING, Activity.COPY)]
        charges = [Charge(site, "train", self.activities.of(site), site.seconds, per_epoch=True) for site in sites]
        charges = [one for one in charges if one.cause is not Activity.SYNC]
        tail_s = self._timeline.tail_s
        charges = [one.part(min(1.0, tail_s / host_s(charges))) for one in charges if one.host_s]
        rest = Charge(Site("train", "end"), "train", Activity.UNKNOWN, tail_s - host_s(charges), per_epoch=True)
        return [replace(one, idle_s=one.host_s) for one in (*charges, rest) if one.host_s > 1e-9]


def _works_in_a_hook(charge: Charge) -> bool:
    """A sample that a hook keeps waiting to its end finds only the backward pass."""
    return charge.cause is Activity.HOST_CODE and is_a_hook(charge.site) and not charge.waiting


def _is_plain_work(charge: Charge) -> bool:
    return not charge.waiting and charge.cause not in (*LAUNCHING, Activity.UNKNOWN)


_BY_THE_QUEUE: tuple[Callable[[Charge], bool], ...] = (
    lambda one: one.site.gpu_busy is False,
    lambda one: one.site.gpu_busy is None and not one.waiting,
    lambda one: one.cause in LAUNCHING,  # the queue may have been empty until just before we asked
)
_BY_LIKELIHOOD: tuple[Callable[[Charge], bool], ...] = (
    _is_plain_work,
    lambda one: not one.waiting,
    lambda one: one.cause is Activity.SYNC,
)
