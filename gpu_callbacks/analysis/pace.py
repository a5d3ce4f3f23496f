"""The time that a fit takes per sample once it is under way, and how sure that figure is."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd

from gpu_callbacks.analysis.timeline import ENOUGH_STEPS, Timeline

BLOCKS = 10  # neighbouring steps are alike, so the spread is taken between long blocks of them
STALL_FACTOR = 5  # a step that takes this many times the median has stalled
RARE_SHARE = 0.05  # more stalls than this are the fit's usual rhythm, as when workers deliver in bursts
RECURRING_BLOCKS = 3  # stalls in fewer blocks than this are one-off costs
OUTLIER_FACTOR = 2  # what one epoch pays is one-off where it is this many times what any other pays
ONCE_AN_EPOCH = ("validation", "checkpoint")
BETWEEN_STEPS = ("checkpoint", "callbacks", "other")
WITHIN_STEPS = ("compute", *BETWEEN_STEPS)


@dataclass(frozen=True)
class Pace:
    """Milliseconds per unit of work."""

    parts: dict[str, float]
    standard_error: float = 0.0
    one_off_s: float | None = None  # what is in neither of them, apart from the start-up

    @property
    def total(self) -> float:
        return sum(self.parts.values())


def pace_of(fit: Timeline, time: dict[str, float | None], work: pd.Series[float], with_epoch_costs: bool) -> Pace:
    """`time` is the report's, and `work` has the units of each training step.

    What is paid once an epoch is shared among all of the epoch's work, so a short run equals a long one.
    """
    account = _Account({name: seconds or 0.0 for name, seconds in time.items() if name != "startup"})
    after_last_step_s = max(sum(account.seconds.values()) - fit.rows.seconds.sum(), 0)
    firsts, usual = _firsts_and_others(fit.train, ENOUGH_STEPS - 1)
    valid_firsts, valid_usual = _firsts_and_others(fit.valid, 1)

    account.add_steps(usual, work[usual.index], validation=False)
    account.add_steps(valid_usual, pd.Series(1.0, valid_usual.index), validation=True)
    pauses = pd.Series([*firsts.paused, after_last_step_s])
    account.add_occasional(pauses, BETWEEN_STEPS, with_epoch_costs)
    validation_starts = (valid_firsts.seconds - valid_usual.seconds.median()).clip(lower=0)
    account.add_occasional(validation_starts, ("validation",), with_epoch_costs)
    restarts = (firsts.waited - usual.waited.mean()).clip(lower=0)
    if len(restarts) == 1:  # The first epoch's restart is in the start-up, so this is the second time that it is paid.
        restarts_s = float(restarts.sum())
    else:
        restarts_s = account.add_occasional(restarts, ("data",), with_epoch_costs)
    restarts_s = min(restarts_s, account.seconds["data"])
    account.seconds["data"] -= restarts_s

    steady_work = work[fit.train.index].sum()
    parts = {
        name: seconds / (work.sum() if name in ONCE_AN_EPOCH else steady_work)
        for name, seconds in account.seconds.items()
    }
    if with_epoch_costs and len(firsts):  # The later epochs' restarts stand in for that of the first.
        parts["data"] += restarts_s * (1 + 1 / len(firsts)) / work.sum()
    return Pace(
        {name: float(1000 * part) for name, part in parts.items()},
        float(1000 * math.hypot(*account.errors_s) / steady_work),
        round(account.one_off_s, 4),
    )


class _Account:
    """The seconds of each part, from which one-off costs are taken out, and the errors of what stays."""

    def __init__(self, seconds: dict[str, float]) -> None:
        self.seconds = seconds
        self.errors_s: list[float] = []
        self.one_off_s = 0.0

    def add_steps(self, rows: pd.DataFrame, work: pd.Series[float], *, validation: bool) -> None:
        """Rare stalls, such as checkpoints, are judged against each other: among the steps they look like noise."""
        if rows.empty:
            return
        blocks = pd.Series(np.arange(len(rows)) * BLOCKS // len(rows), rows.index)
        stalled = rows.seconds > STALL_FACTOR * rows.seconds.median()
        if stalled.mean() > RARE_SHARE:
            stalled[:] = False
        stalls = (rows.seconds - rows.seconds.median()).where(stalled, 0.0)
        self.errors_s.append(_error_of_sum((rows.seconds - stalls).groupby(blocks).sum(), work.groupby(blocks).sum()))
        if blocks[stalled].nunique() >= RECURRING_BLOCKS:
            self.add_occasional(stalls[stalled], ("validation",) if validation else (*WITHIN_STEPS, "data"), True)
        elif validation:
            self._leave_out(stalls.sum(), ("validation",))
        else:
            waits, pauses = np.minimum(stalls, rows.waited).sum(), np.minimum(stalls, rows.paused).sum()
            self._leave_out(waits, ("data",))
            self._leave_out(min(pauses, stalls.sum() - waits), BETWEEN_STEPS)
            self._leave_out(stalls.sum() - waits - pauses, WITHIN_STEPS)

    def add_occasional(self, costs: pd.Series[float], parts: tuple[str, ...], counted: bool) -> float:
        """A cost that comes now and then, such as once an epoch. Returns the seconds of it that recur."""
        if not counted or len(costs) < 2:
            self._leave_out(costs.sum(), parts)
            return 0.0
        largest, second = costs.nlargest(2)
        if largest > OUTLIER_FACTOR * second:
            self._leave_out(largest - second, parts)
            costs = costs.clip(upper=second)
        self.errors_s.append(_error_of_sum(costs, pd.Series(1.0, costs.index)))
        return float(costs.sum())

    def _leave_out(self, seconds: float, parts: tuple[str, ...]) -> None:
        """From the largest of the parts that may hold it, and then from the others."""
        for name in sorted(self.seconds, key=lambda name: (name not in parts, -self.seconds[name])):
            taken = min(max(float(seconds), 0), self.seconds[name])
            self.seconds[name] -= taken
            self.one_off_s += taken
            seconds -= taken


def _firsts_and_others(rows: pd.DataFrame, fewest_others: int) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The first steps of passes, and the rest. In passes of one step, none stands out."""
    others = rows[~rows["first"]]
    return (rows[rows["first"]], others) if len(others) >= fewest_others else (rows.iloc[:0], rows)


def _error_of_sum(seconds: pd.Series[float], work: pd.Series[float]) -> float:
    """The standard error, from how far each value is off the mean pace."""
    if len(seconds) < 2:
        return 0.0
    off_pace = seconds - work * seconds.sum() / work.sum()
    return float(off_pace.std() * math.sqrt(len(seconds)))
