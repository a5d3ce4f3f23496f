"""Judge charges together: a helper function is one cause, and what happened once is none."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from gpu_callbacks.analysis.activity import Activity, calls_a_module, lines_of
from gpu_callbacks.analysis.calltree import Function, function_of
from gpu_callbacks.analysis.charges import Charge
from gpu_callbacks.model.packages import package_of

STALL_S = 0.25  # more than one sample stands for
SYNC_LINE_SHARE = 1 / 3  # of a line's time: the rest of such a line only picks the value to read
_MAY_BE_ONE_OFF = (Activity.HOST_CODE, Activity.CALLBACK, Activity.CACHE, Activity.CHECKPOINT, Activity.SYNC)


def by_function(charges: list[Charge]) -> list[Charge]:
    """A helper function of the user's is one cause, whatever each of its lines does."""
    runs_the_model = {
        function_of(line)
        for one in charges
        if one.cause is Activity.BACKWARD or (one.cause is Activity.LAUNCH and calls_a_module(one.site))
        for line in lines_of(one.site)
    }
    lines: defaultdict[tuple[Function, int], list[int]] = defaultdict(list)
    for index, one in enumerate(charges):
        if one.site.file and one.cause in (Activity.HOST_CODE, Activity.SYNC, Activity.LAUNCH):
            lines[function_of(lines_of(one.site)[0]), one.site.line or 0].append(index)
    charges = list(charges)
    functions: defaultdict[Function, list[int]] = defaultdict(list)
    for (function, _), indexes in lines.items():
        _join_a_line_that_reads_back(charges, indexes)
        if function not in runs_the_model:
            functions[function] += indexes
    for indexes in functions.values():
        _join_under_the_leading_cause(charges, indexes)
    return charges


def mark_one_offs(charges: list[Charge]) -> list[Charge]:
    """A lazy import, a fit's only save, or compiling for the first validation batch is nothing to mend."""
    steps: defaultdict[object, set[int | None]] = defaultdict(set)
    for one in charges:
        steps[_kind_of_work(one)] |= {one.site.first_step, one.site.last_step}

    def is_one_off(charge: Charge) -> bool:
        if _is_a_lone_stall(charge) or _is_a_pause_of_our_own(charge):
            return True
        if charge.site.phase == "end" and charge.cause not in (Activity.HOST_CODE, Activity.CALLBACK):
            return charge.cause not in (Activity.CACHE, Activity.RESTART)
        if charge.cause in _MAY_BE_ONE_OFF or (charge.cause is Activity.COMPILE and charge.stage == "valid"):
            return len(steps[_kind_of_work(charge)]) == 1 and charge.site.steps <= 1
        return False

    return [replace(one, once=True) if is_one_off(one) else one for one in charges]


def _is_a_lone_stall(charge: Charge) -> bool:
    """A full garbage collection holds the GIL once, in whichever call it happens to strike."""
    site = charge.site
    if site.operation == "lone pause":
        return True
    if charge.cause in (Activity.CACHE, Activity.CHECKPOINT, Activity.COMPILE) or charge.per_epoch:
        return False
    return site.steps == 1 and site.seconds * (site.held_pct or 0) / 100 > STALL_S


def _is_a_pause_of_our_own(charge: Charge) -> bool:
    """Such as our import of pandas before the first early diagnosis."""
    site = charge.site
    is_ours = not site.file and package_of("".join(site.below[:1])) == "gpu_callbacks"
    return is_ours and site.phase == "between" and site.steps == 1


def _kind_of_work(charge: Charge) -> object:
    lines = lines_of(charge.site)
    by_line = charge.site.phase == "end" or charge.per_epoch  # a script's last lines share the function of its loop
    place = (lines[0].file, lines[0].line if by_line else lines[0].function) if lines else None
    return charge.cause, charge.site.callback or place, charge.stage if charge.cause is Activity.COMPILE else None


def _working_s(charge: Charge) -> float:
    return charge.idle_s if charge.waiting else charge.host_s


def _join_a_line_that_reads_back(charges: list[Charge], indexes: list[int]) -> None:
    reading_s = sum(_working_s(charges[index]) for index in indexes if charges[index].cause is Activity.SYNC)
    if reading_s > SYNC_LINE_SHARE * sum(_working_s(charges[index]) for index in indexes):
        for index in indexes:
            if not charges[index].site.below:
                charges[index] = replace(charges[index], cause=Activity.SYNC)


def _join_under_the_leading_cause(charges: list[Charge], indexes: list[int]) -> None:
    seconds: defaultdict[Activity, float] = defaultdict(float)
    for index in indexes:
        seconds[charges[index].cause] += _working_s(charges[index])
    leading = max(seconds, key=seconds.__getitem__)
    if leading is not Activity.LAUNCH:
        for index in indexes:
            charges[index] = replace(charges[index], cause=leading)
