"""Work out the speed of a whole fit from the first steps of an epoch, or from a few short epochs."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import fmean, stdev

from gpu_callbacks.analysis.causes.workers import DEFAULT_PREFETCH

BLOCKS = 6  # of steps, whose spread gives the noise. Single steps are too uneven, as workers deliver in bursts
LONGEST_PERIOD = 64  # steps. A trial has no time for several longer periods, so it then ignores the workers' rounds
LARGEST_RESTART_SHARE = 0.9  # of an epoch: a restart is estimated, and must leave the steps some time
FEWEST_WHOLE_EPOCHS = 3  # after the first, whose spread then gives the noise. That of two says little


@dataclass
class Epoch:
    step_ends_s: list[float] = field(default_factory=list)  # when the device finished each, from the epoch's start
    samples: float = 0.0
    whole_s: float | None = None  # if the loader ran out


@dataclass(frozen=True)
class Rhythm:
    """The period in which a loop's step times repeat. Only whole periods may be timed.

    Four workers deliver four batches at once, which is a round. If the optimiser steps after every sixth batch, the
    period is 12 steps.
    """

    workers: int = 0
    prefetch_factor: int = DEFAULT_PREFETCH
    accumulation: int = 1

    @property
    def period(self) -> int:
        both = math.lcm(max(1, self.workers), self.accumulation)
        return both if both <= LONGEST_PERIOD else self.accumulation

    @property
    def settling_periods(self) -> int:
        """The periods at an epoch's start that are not timed, since they use batches that were fetched ahead."""
        return math.ceil(max(1, self.workers * self.prefetch_factor) / self.period)


@dataclass(frozen=True)
class SteadySteps:
    """The timing of the steps that follow an epoch's settling periods."""

    step_s: float
    noise: float | None  # the standard error, as a share
    timed_s: float
    steps: int  # from the epoch's start to the last that was timed


@dataclass(frozen=True)
class Start:
    """What an epoch pays before its first batch and after its last."""

    first_batch_s: float = 0.0
    forking_s: float = 0.0  # the part of `first_batch_s` in which workers are started
    stopping_s: float = 0.0


@dataclass(frozen=True)
class Speed:
    samples_per_s: float  # over the whole fit, with the start of workers
    step_s: float
    noise: float | None
    longest_step_s: float
    restart_share: float  # of an epoch, what persistent workers save


def steady_steps(step_ends_s: list[float], rhythm: Rhythm) -> SteadySteps | None:
    period = rhythm.period
    period_ends_s = step_ends_s[period - 1 :: period]
    if len(period_ends_s) < 2:
        return None
    marks = period_ends_s[min(rhythm.settling_periods, len(period_ends_s) // 2) - 1 :]
    periods, timed_s = len(marks) - 1, marks[-1] - marks[0]
    edges = marks[:: max(1, periods // BLOCKS)]
    blocks = [end - start for start, end in pairwise(edges)]
    return SteadySteps(timed_s / (periods * period), _noise(blocks), timed_s, len(period_ends_s) * period)


def speed_of(
    epochs: list[Epoch], rhythm: Rhythm, start: Start, persistent: bool, batches: int, fit_epochs: float
) -> Speed | None:
    """For a fit of `fit_epochs` epochs of `batches` each. None if too few steps ran."""
    first, whole = epochs[0], [epoch.whole_s for epoch in epochs if epoch.whole_s]
    ends_s = first.step_ends_s
    steady = steady_steps(ends_s, rhythm) or _steps_within_a_round(first, rhythm, start)
    if steady is None:
        return None
    if first.whole_s:
        first_s, samples = first.whole_s, first.samples
    else:
        first_s = ends_s[steady.steps - 1] + (batches - steady.steps) * steady.step_s + start.stopping_s
        samples = batches * first.samples / len(ends_s)
    # Persistent workers save their start and their stop, but not the loading of an epoch's first batch.
    restart_s = start.stopping_s + max(start.forking_s, start.first_batch_s - rhythm.workers * steady.step_s)
    restart_s = min(restart_s, LARGEST_RESTART_SHARE * first_s) if rhythm.workers else 0.0
    if persistent:
        later_s = fmean(whole[1:] or [first_s - restart_s])
    else:
        first_s = later_s = fmean(whole or [first_s])
    return Speed(
        samples_per_s=fit_epochs * samples / (first_s + (fit_epochs - 1) * later_s),
        step_s=steady.step_s,
        noise=_noise(whole[1:]) if len(whole) > FEWEST_WHOLE_EPOCHS else steady.noise,
        longest_step_s=max(end - before for before, end in pairwise([0.0, *ends_s])),
        restart_share=restart_s / first_s,
    )


def _steps_within_a_round(epoch: Epoch, rhythm: Rhythm, start: Start) -> SteadySteps | None:
    """For a trial with too few periods. Its batches arrived at once, so the wait for them gives the workers' speed."""
    if epoch.whole_s:
        steps = len(epoch.step_ends_s)
        return SteadySteps(epoch.whole_s / steps, None, epoch.whole_s, steps)
    if (steady := steady_steps(epoch.step_ends_s, Rhythm(accumulation=rhythm.accumulation))) is None:
        return None
    supply_s = (start.first_batch_s - start.forking_s) / max(1, rhythm.workers)
    return SteadySteps(max(steady.step_s, supply_s), steady.noise, steady.timed_s, steady.steps)


def _noise(blocks: list[float]) -> float | None:
    return stdev(blocks) / math.sqrt(len(blocks)) / fmean(blocks) if len(blocks) > 1 and fmean(blocks) else None
