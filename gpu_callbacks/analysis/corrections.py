"""Corrections to a ledger, in the order in which they are applied.

A source attributes time to whatever the host was seen to do, which is not always the cause. Each function here mends
one way in which the two differ. It moves time between entries, and never changes the total of the host's time.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import reduce, wraps

from gpu_callbacks.analysis.activity import LAUNCHING, Activity
from gpu_callbacks.analysis.calltree import Function, function_of
from gpu_callbacks.analysis.frames import calls_a_module, has_frame, is_a_hook, is_operation, lines_of
from gpu_callbacks.analysis.ledger import Entry, Ledger, host_s, idle_s
from gpu_callbacks.analysis.rollouts import steps_the_environment
from gpu_callbacks.analysis.timeline import STAGES, Timeline
from gpu_callbacks.model.assumptions import WHOLE_BATCH_MIB_PER_S
from gpu_callbacks.model.facts import Site
from gpu_callbacks.model.packages import SLICING_BATCHES, is_a_frameworks, is_installed, package_of

Correction = Callable[[Ledger, Timeline], Ledger]

NVML_ERROR = 0.1  # how far NVML's utilisation may be off, as a share of the time
BACKWARD_TO_FORWARD = 2.0  # backward launches two gradients for each operation: of its input, and of its weights
LAUNCH_TO_STACK_TRACE = 1 / 3  # launching an operation, forward and back, against taking its stack trace
LEAST_RUNNING_SHARE = 0.1  # of its time, the training thread runs however many workers crowd it
QUICKEST_STEPS = 0.1  # a quantile: the very quickest may have had a short batch
SYNC_LINE_SHARE = 1 / 3  # of a line's time: the rest of such a line only picks the value to read
LEAST_LOOPED_SHARE = 0.5  # of the forward pass: layers that happen to be as many as the slices are less of it
STALL_S = 0.25  # more than one stack sample stands for
LIKE_A_COLLECTION = 0.5  # one collection takes from half to twice as long as the usual one
FEWEST_FOR_A_ONE_OFF = 3  # among fewer steps, what is seen in one of them may well recur
TINY_SHARE = 0.1  # of the time for a batch: with less for its bytes, one ten times as large costs about the same
_ARRAY_PACKAGES = ("torch", "numpy", "pandas")
_MAY_BE_ONE_OFF = (Activity.HOST_CODE, Activity.CALLBACK, Activity.CACHE, Activity.CHECKPOINT, Activity.SYNC)


def for_each_stage(correct: Callable[[Ledger, Timeline, str], Ledger]) -> Correction:
    @wraps(correct)
    def in_turn(ledger: Ledger, fit: Timeline) -> Ledger:
        stages = [stage for stage in STAGES if len(fit.of_stage(stage))]
        return reduce(lambda corrected, stage: correct(corrected, fit, stage), stages, ledger)

    return in_turn


@for_each_stage
def find_worker_starts(ledger: Ledger, fit: Timeline, stage: str) -> Ledger:
    """The wait for an epoch's first batch is a restart, for as long as the workers took to start."""
    waits = [one for one in ledger.within(stage, "fetch") if one.per_epoch and one.cause is Activity.WORKERS]
    loader, passes = fit.loader(stage), int(fit.of_stage(stage)["first"].sum())
    if not idle_s(waits) or loader.persistent_workers:
        return ledger
    has_setup = stage in fit.worker_setup and fit.worker_setup[stage].seconds
    if loader.worker_start_ms is not None and not has_setup:
        starting_s = passes * loader.worker_start_ms / 1000
    elif loader.worker_batch_ms is not None:  # not all of the start was timed, so it is the wait less the fetching
        starting_s = idle_s(waits) - passes * loader.worker_batch_ms / 1000
    else:
        return ledger
    return ledger.moving(waits, starting_s / idle_s(waits), Activity.RESTART)


@for_each_stage
def credit_gpu_work_between_steps(ledger: Ledger, fit: Timeline, stage: str) -> Ledger:
    """Gaps between steps that exceed all of the idle time that NVML saw hold GPU work, such as batch transforms."""
    gaps, measured_s = ledger.within(stage, "fetch", "between"), fit.idle_s(stage)
    if measured_s is None or idle_s(gaps) <= measured_s + NVML_ERROR * float(fit.of_stage(stage).seconds.sum()):
        return ledger
    share = measured_s / idle_s(gaps)
    return ledger.replacing(
        gaps, (replace(one, idle_s=one.idle_s * share, gpu_s=one.idle_s * (1 - share)) for one in gaps)
    )


@for_each_stage
def find_overhead_of_tiny_batches(ledger: Ledger, fit: Timeline, stage: str) -> Ledger:
    """A framework's work on a whole batch, where its few bytes cannot explain the time, is paid for any batch."""
    loader = fit.loader(stage)
    on_batches = [one for one in ledger.within(stage, "fetch") if _is_array_code_of_a_framework(one)]
    if not (fit.facts.on_cuda and (mib := loader.batch_mib or loader.batch_gpu_mib)):
        return ledger
    moving_s = mib / WHOLE_BATCH_MIB_PER_S * len(fit.of_stage(stage))
    if moving_s >= TINY_SHARE * host_s(on_batches):
        return ledger
    return _with_causes(ledger, dict.fromkeys(on_batches, Activity.FRAMEWORK))


def _is_array_code_of_a_framework(entry: Entry) -> bool:
    site = entry.site
    on_whole_batches = entry.cause in (Activity.FEEDING, Activity.COPY) or has_frame(site, SLICING_BATCHES)
    calls_the_user = site.above and not is_installed(site.file or "")
    if not (on_whole_batches and site.below) or entry.per_epoch or calls_the_user:
        return False
    return all(is_a_frameworks(name) or package_of(name) in _ARRAY_PACKAGES for name in site.below)


def find_loops_in_libraries(ledger: Ledger, fit: Timeline) -> Ledger:
    """Operations that run again for each slice of the batch are a loop over it, also where no stack shows one."""
    step, share = ledger.within("train", "step"), looped_share(fit)
    if not share or any(one.is_looped_operation for one in step):
        return ledger
    launches = [one for one in step if one.cause is Activity.LAUNCH]
    looped = [replace(one.part(share, Activity.HOST_CODE), in_data_loop=True) for one in launches]
    return ledger.replacing(launches, [*looped, *(one.part(1 - share) for one in launches)])


def looped_share(fit: Timeline) -> float:
    share = fit.facts.counted_steps[-1].looped_share if fit.facts.counted_steps and fit.facts.on_cuda else 0.0
    return share if share >= LEAST_LOOPED_SHARE else 0.0


@for_each_stage
def credit_kernels_of_loops(ledger: Ledger, fit: Timeline, stage: str) -> Ledger:
    """A Python loop's kernels are so short that the queue looks empty. What NVML does not count as idle is theirs."""
    looped = [one for one in ledger.within(stage, "step") if one.site.gpu_busy is False and one.is_looped_operation]
    return ledger.replacing(looped, (replace(one, gpu_s=one.host_s - one.idle_s) for one in looped))


@for_each_stage
def explain_a_long_backward_pass(ledger: Ledger, fit: Timeline, stage: str) -> Ledger:
    """Backward takes longer than the forward pass explains if it awaits a rank, runs hooks or undoes a Python loop."""
    step = ledger.within(stage, "step")
    backward = [one for one in step if one.cause is Activity.BACKWARD]
    excess_s = host_s(backward) - BACKWARD_TO_FORWARD * host_s(one for one in step if one.cause is Activity.LAUNCH)
    if excess_s <= 0:
        return ledger
    if fit.facts.world_size > 1:
        return ledger.moving(backward, excess_s / host_s(backward), Activity.COLLECTIVE)
    if not (culprits := [one for one in step if one.is_looped_operation or _works_in_a_hook(one)]):
        return ledger
    their_s = min(excess_s, BACKWARD_TO_FORWARD * host_s(culprits))
    # The model's own backward pass keeps the GPU busy, so the idle time goes to the loop or the hook first.
    their_idle_s = min(their_s, idle_s(backward))
    rest = replace(backward[0], host_s=host_s(backward) - their_s, idle_s=idle_s(backward) - their_idle_s)
    theirs = [
        replace(one, host_s=their_s, idle_s=their_idle_s, gpu_s=0.0, waiting=False).part(one.host_s / host_s(culprits))
        for one in culprits
    ]
    return ledger.replacing(backward, [rest, *theirs])


def _works_in_a_hook(entry: Entry) -> bool:
    return entry.cause is Activity.HOST_CODE and is_a_hook(entry.site) and not entry.waiting


@for_each_stage
def find_anomaly_checks(ledger: Ledger, fit: Timeline, stage: str) -> Ledger:
    """Anomaly detection checks each gradient, which looks like launching. Only its stack traces show as such."""
    step = ledger.within(stage, "step")
    launches = [one for one in step if one.cause in (Activity.LAUNCH, Activity.BACKWARD)]
    if not (fit.facts.model.anomaly_mode and fit.facts.on_cuda and host_s(launches)):
        return ledger
    launching_s = host_s(one for one in step if one.cause is Activity.ANOMALY) * LAUNCH_TO_STACK_TRACE
    return ledger.moving(launches, 1 - launching_s / host_s(launches), Activity.ANOMALY)


@for_each_stage
def blame_busy_workers_for_slow_handovers(ledger: Ledger, fit: Timeline, stage: str) -> Ledger:
    """A busy worker is slow to hand a batch over. What a free handover would not save is a wait for the workers."""
    loader, rows = fit.loader(stage), fit.of_stage(stage)
    gaps = ledger.within(stage, "fetch", "between")
    handovers = [one for one in gaps if one.cause is Activity.HANDOVER and not one.per_epoch]
    if not (loader.num_workers and loader.worker_batch_ms and idle_s(handovers)):
        return ledger
    fetching_s = loader.worker_batch_ms / 1000 * len(rows) / loader.num_workers
    unsaved_s = fetching_s - (float(rows.seconds.sum()) - idle_s(handovers))
    return ledger.moving(handovers, unsaved_s / idle_s(handovers), Activity.WORKERS)


@for_each_stage
def blame_workers_for_taking_every_core(ledger: Ledger, fit: Timeline, stage: str) -> Ledger:
    """Host time for which the workers left no core was spent waiting for them, wherever the samples found it.

    It is what their computing leaves no room for, or else what steps take beyond the quickest, which had a core.
    """
    rows, batch_ms, shares = fit.of_stage(stage), fit.loader(stage).worker_batch_ms, fit.loader_shares(stage)
    if not (batch_ms and fit.cores and shares and fit.cores_are_full):
        return ledger
    entries = ledger.within(stage, "fetch", "between", "step")
    working = [one for one in entries if not one.waiting and one.cause not in (Activity.WORKERS, Activity.RESTART)]
    computing_s = shares[0] * batch_ms / 1000 * len(rows)
    running_s = max(fit.cores * float(rows.seconds.sum()) - computing_s, LEAST_RUNNING_SHARE * host_s(working))
    beyond_the_quickest_s = float(rows.host.sum()) - len(rows) * float(rows.host.quantile(QUICKEST_STEPS))
    # Other work than launching may well come in some steps only.
    slower_s = min(beyond_the_quickest_s, computing_s, idle_s(ledger.of(*LAUNCHING, stage=stage)))
    if (displaced_s := min(max(host_s(working) - running_s, slower_s), idle_s(working))) <= 0:
        return ledger
    share = displaced_s / idle_s(working)
    kept = [replace(one, host_s=one.host_s - one.idle_s * share, idle_s=one.idle_s * (1 - share)) for one in working]
    return ledger.replacing(working, [*kept, Entry(Site(stage, "fetch"), Activity.WORKERS, displaced_s, displaced_s)])


def give_stalls_to_the_collector(ledger: Ledger, fit: Timeline) -> Ledger:
    """The sample of a `gc.collect()` may come a moment late. It shows as a stall of that length in the next line."""
    clearing = max(ledger.of(Activity.CACHE), key=_held_s, default=None)
    if not (clearing and clearing.site.steps >= FEWEST_FOR_A_ONE_OFF and _held_s(clearing)):
        return ledger
    each_s = _held_s(clearing) / clearing.site.steps
    # Any other call may be slow by itself.
    quick = [one for one in ledger.entries if one.cause in LAUNCHING or one.site.call == "python"]
    late = [
        one
        for one in quick
        if not one.per_epoch and one.site.steps < clearing.site.steps / FEWEST_FOR_A_ONE_OFF
        if LIKE_A_COLLECTION * each_s <= _held_s(one) <= one.site.steps * each_s / LIKE_A_COLLECTION
    ]
    shares = [(one, _held_s(one) / one.host_s) for one in late]
    theirs = [replace(one.part(share, Activity.CACHE), site=clearing.site) for one, share in shares]
    return ledger.replacing(late, [*theirs, *(one.part(1 - share) for one, share in shares)])


def _held_s(entry: Entry) -> float:
    return entry.host_s * (entry.site.held_pct or 0) / 100


def join_lines_that_read_back(ledger: Ledger, fit: Timeline) -> Ledger:
    """All of a line such as `total += losses[i].item()` is a read-back, also the indexing and the addition."""
    joined = set()
    for on_line in _users_code_by(ledger, lambda site: (site.file, site.function, site.line)):
        if _working_s([one for one in on_line if one.cause is Activity.SYNC]) > SYNC_LINE_SHARE * _working_s(on_line):
            joined |= {one for one in on_line if not one.site.below}
    return _with_causes(ledger, dict.fromkeys(joined, Activity.SYNC))


def join_lines_that_copy_their_result(ledger: Ledger, fit: Timeline) -> Ledger:
    """In `table[rows].to(device)`, the copy goes when the work on the CPU does."""
    computing_s: defaultdict[object, float] = defaultdict(float)
    copies: defaultdict[object, list[Entry]] = defaultdict(list)
    for one in ledger.entries:
        if one.site.file and one.phase == "step" and one.cause is Activity.HOST_CODE:
            computing_s[one.site.file, one.site.line] += one.idle_s
        elif one.site.file and one.phase == "step" and one.cause is Activity.COPY:
            copies[one.site.file, one.site.line].append(one)
    joined = [one for line, on_it in copies.items() if 0 < idle_s(on_it) < computing_s[line] for one in on_it]
    working = [replace(one, cause=Activity.HOST_CODE, host_s=_working_s([one]), waiting=False) for one in joined]
    waiting = [replace(one, host_s=one.host_s - _working_s([one]), idle_s=0.0) for one in joined]
    return ledger.replacing(joined, [*working, *waiting])


def join_helper_functions(ledger: Ledger, fit: Timeline) -> Ledger:
    """A helper function of the user's has one cause, its largest, whatever each of its lines does."""
    runs_the_model: set[Function] = {
        function_of(line)
        for one in ledger.entries
        if one.cause is Activity.BACKWARD or (one.cause is Activity.LAUNCH and calls_a_module(one.site))
        for line in lines_of(one.site)
    }
    causes: dict[Entry, Activity] = {}
    for in_function in _users_code_by(ledger, lambda site: (site.file, site.function)):
        seconds: defaultdict[Activity, float] = defaultdict(float)
        for one in in_function:
            seconds[one.cause] += _working_s([one])
        largest = max(seconds, key=seconds.__getitem__)
        if largest is not Activity.LAUNCH and function_of(lines_of(in_function[0].site)[0]) not in runs_the_model:
            causes |= dict.fromkeys(in_function, largest)
    return _with_causes(ledger, causes)


def _users_code_by(ledger: Ledger, key: Callable[[Site], object]) -> list[list[Entry]]:
    groups: defaultdict[object, list[Entry]] = defaultdict(list)
    for one in ledger.entries:
        if one.site.file and one.cause in (Activity.HOST_CODE, Activity.SYNC, Activity.LAUNCH):
            groups[key(one.site)].append(one)
    return list(groups.values())


def _working_s(entries: list[Entry]) -> float:
    return sum(one.idle_s if one.waiting else one.host_s for one in entries)


def _with_causes(ledger: Ledger, causes: dict[Entry, Activity]) -> Ledger:
    return replace(ledger, entries=[replace(one, cause=causes.get(one, one.cause)) for one in ledger.entries])


def split_rollouts(ledger: Ledger, fit: Timeline) -> Ledger:
    """A rollout cannot do without its copies and read-backs: they are a part of asking the model for an action."""
    asking = [one for one in ledger.entries if one.site in fit.rollouts and _asks_the_model(one)]
    return _with_causes(ledger, dict.fromkeys(asking, Activity.LAUNCH))


def _asks_the_model(entry: Entry) -> bool:
    site = entry.site
    if entry.cause is not Activity.HOST_CODE:
        return entry.cause in (Activity.SYNC, Activity.COPY)
    return (
        package_of(site.below[-1]) == "torch" if site.below else is_operation(site) and not steps_the_environment(site)
    )


def mark_one_offs(ledger: Ledger, fit: Timeline) -> Ledger:
    """A lazy import, a fit's only save, or compiling for the first validation batch is nothing to mend."""
    if len(fit.rows) < FEWEST_FOR_A_ONE_OFF:
        return ledger
    steps_seen: defaultdict[object, set[int | None]] = defaultdict(set)
    for one in ledger.entries:
        steps_seen[_kind_of_work(one)] |= {one.site.first_step, one.site.last_step}

    def is_one_off(entry: Entry) -> bool:
        if _is_a_lone_stall(entry) or is_a_pause_of_our_own(entry):
            return True
        if entry.phase == "end" and entry.cause not in (Activity.HOST_CODE, Activity.CALLBACK):
            return entry.cause not in (Activity.CACHE, Activity.RESTART)
        if entry.cause in _MAY_BE_ONE_OFF or (entry.cause is Activity.COMPILE and entry.stage == "valid"):
            return len(steps_seen[_kind_of_work(entry)]) == 1 and entry.site.steps <= 1
        return False

    return replace(ledger, entries=[replace(one, once=is_one_off(one)) for one in ledger.entries])


def _is_a_lone_stall(entry: Entry) -> bool:
    """A full garbage collection holds the GIL once, in whichever call it happens to strike."""
    site = entry.site
    if site.operation == "lone pause":
        return True
    if entry.cause in (Activity.CACHE, Activity.CHECKPOINT, Activity.COMPILE) or entry.per_epoch:
        return False
    return site.steps == 1 and site.seconds * (site.held_pct or 0) / 100 > STALL_S


def is_a_pause_of_our_own(entry: Entry) -> bool:
    """Such as our import of pandas before the first early diagnosis."""
    site = entry.site
    is_ours = not site.file and package_of("".join(site.below[:1])) == "gpu_callbacks"
    return is_ours and site.phase == "between" and site.steps == 1


def _kind_of_work(entry: Entry) -> object:
    lines = lines_of(entry.site)
    by_line = entry.phase == "end" or entry.per_epoch  # a program's last lines are in the same function as its loop
    place = (lines[0].file, lines[0].line if by_line else lines[0].function) if lines else None
    return entry.cause, entry.site.callback or place, entry.stage if entry.cause is Activity.COMPILE else None


# Stack samples miss what a profiler's trace shows, so only a ledger that was built from samples needs these.
OF_SAMPLING: tuple[Correction, ...] = (
    find_worker_starts,
    credit_gpu_work_between_steps,
    find_overhead_of_tiny_batches,
    find_loops_in_libraries,
    credit_kernels_of_loops,
    explain_a_long_backward_pass,
    find_anomaly_checks,
    blame_busy_workers_for_slow_handovers,
    blame_workers_for_taking_every_core,
    give_stalls_to_the_collector,
)
OF_ANY_LEDGER: tuple[Correction, ...] = (
    join_lines_that_read_back,
    join_lines_that_copy_their_result,
    join_helper_functions,
    split_rollouts,
    mark_one_offs,
)
