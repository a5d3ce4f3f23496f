"""The time that a fit loses to the card itself: to other processes on it, and to a clock that is held down."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pandas as pd

from gpu_callbacks.analysis.evidence import Evidence
from gpu_callbacks.analysis.rule import IDLE_PCT, costly
from gpu_callbacks.analysis.timeline import NEIGHBOUR_UTIL_PCT, WORKING_UTIL_PCT, known
from gpu_callbacks.model.units import millis

DESKTOP_PCT = 50  # at the clocks of an idle card, a desktop shows up to 40%
TREND_PARTS = 5  # the fewest that give both a spread and a trend
BEYOND_NOISE = 3  # standard errors
BEYOND_DRIFT = 1.5  # times what the trend within each side would give
BRAKES, HEAT = 0x8 | 0x80, 0x20 | 0x40  # NVML's reasons for a low clock. 0x4, the power cap, is normal under load
THROTTLED_SHARE = 0.3  # of the busy readings: a healthy card raises these flags now and then
USUAL_CLOCK_SHARE = 0.85  # of its maximum, which a cool card need not reach: an RTX 4080 Super runs at 89%
SMALLEST_SLOWDOWN = 0.1  # boost clocks wander by this much
FEWEST_READINGS = 3  # to have a median


@dataclass(frozen=True)
class Throttling:
    share: float  # of the readings in which the card was busy
    clock_mhz: float | None
    usual_clock_mhz: float | None
    is_hot: bool
    temperature_c: float | None

    @property
    def slowdown(self) -> float | None:
        return 1 - self.clock_mhz / self.usual_clock_mhz if self.clock_mhz and self.usual_clock_mhz else None

    @property
    def lost_share(self) -> float:
        """Of the GPU's time."""
        return (self.slowdown or 0) * self.share


def lost_to_the_card_s(fit: Evidence) -> float:
    held = throttling(fit)
    return lost_to_other_processes(fit)[0] + (held.lost_share * fit.workload.train.all_gpu_s if held else 0)


def throttling(fit: Evidence) -> Throttling | None:
    samples = fit.samples.dropna(subset="throttle_bits")
    busy = samples[~(samples.gpu_util_pct < WORKING_UTIL_PCT)]
    bits = busy.throttle_bits.to_numpy(int)
    is_held = bits & (BRAKES | HEAT) > 0
    held = busy[is_held]
    if len(held) < max(FEWEST_READINGS, THROTTLED_SHARE * len(busy)):
        return None
    clocks = known(held.clock_mhz.mean()), _usual_clock_mhz(fit, busy[~is_held])
    found = Throttling(len(held) / len(busy), *clocks, bool((bits & HEAT).any()), known(held.temperature_c.max()))
    return found if found.slowdown is None or found.slowdown >= SMALLEST_SLOWDOWN else None


def lost_to_other_processes(fit: Evidence) -> tuple[float, str]:
    """The seconds, and a sentence on what shows it, which is empty if nothing does."""
    if not (others := known(fit.samples.other_processes.max())):
        return 0.0, ""
    before = fit.facts.util_before_pct or 0
    was_busy = _is_real_work(fit, before, fit.facts.clock_before_mhz)
    if not fit.has_steps:
        return 0.0, f"The card was {before:.0f}% busy before this began." if was_busy else ""
    on_gpu, listed = fit.train.on_gpu, fit.samples.dropna(subset="other_processes")
    at = np.searchsorted(listed.time_s, fit.steps.time_s[on_gpu.index]).clip(0, len(listed) - 1)
    listed_at_step = listed.other_processes.to_numpy(int)[at]
    # Processes that were seen to be idle when the fit began are no reason for slow steps, whenever they leave.
    idle_ones = listed.other_processes.iloc[0] if fit.facts.util_before_pct is not None and not was_busy else 0
    crowded = listed_at_step > max(listed_at_step.min(), idle_ones)
    alone, shared = on_gpu[~crowded], on_gpu[crowded]
    if len(fit.stretches) == 1 and _is_a_jump(alone, shared):
        lost_s = float((shared.mean() - alone.mean()) * len(shared))
        if costly(fit, lost_s):
            with_it, without = millis(1000 * shared.mean()), millis(1000 * alone.mean())
            return lost_s, f"A step takes {with_it} beside it, and {without} without."
    if not (busy_pct := before if was_busy else _busy_between_our_steps_pct(fit)):
        return 0.0, ""
    their_share = min(busy_pct / 100, others / (others + 1))  # the driver shares time evenly
    lost_s = float(on_gpu[listed_at_step > 0].sum()) * their_share
    return lost_s, f"The card was {busy_pct:.0f}% busy while this fit gave it nothing to do."


def _is_real_work(fit: Evidence, util_pct: float, clock_mhz: float | None) -> bool:
    """An idle card slows its clock tenfold, and then a desktop's few kernels fill much of its time."""
    if clock_mhz and (highest := highest_clock_mhz(fit)):
        return util_pct * clock_mhz / highest >= NEIGHBOUR_UTIL_PCT
    return util_pct >= DESKTOP_PCT


def highest_clock_mhz(fit: Evidence) -> float | None:
    """A watched command or a log may have several cards."""
    cards = fit.facts.machine.gpus if fit.facts.gpu is None else [fit.facts.card]
    return min(filter(None, (card.max_clock_mhz for card in cards)), default=None)


def _is_a_jump(alone: pd.Series[float], shared: pd.Series[float]) -> bool:
    """Whether steps are longer beside the other process by more than uneven or drifting steps would be anyway."""
    if min(len(alone), len(shared)) < TREND_PARTS:
        return False
    # Neighbouring steps may be alike, as with batches sorted by length, so each side is judged by a few long parts.
    sides = [np.array_split(side.to_numpy(), TREND_PARTS) for side in (alone, shared)]
    parts = np.array([[part.mean() for part in side] for side in sides])
    noise_s = np.sqrt(parts.var(axis=1, ddof=1).sum() / TREND_PARTS)
    drift_s = TREND_PARTS * abs(np.median(np.diff(parts, axis=1)))
    return bool(shared.mean() - alone.mean() > max(BEYOND_NOISE * noise_s, BEYOND_DRIFT * drift_s))


def _busy_between_our_steps_pct(fit: Evidence) -> float | None:
    """With nothing of ours queued, whatever NVML counts is another's work. None if there is little of it."""
    transforms_s = fit.rows.waited.sum() if fit.framework.loader_uses_gpu else 0
    own_pct = 100 * (fit.rows.on_gpu.sum() + fit.pause_s + transforms_s) / fit.steady_s
    if (beyond_pct := (fit.steady_util_pct or 0) - own_pct) < NEIGHBOUR_UTIL_PCT:
        return None
    busy_pct = float(100 * beyond_pct / (100 - own_pct))
    return busy_pct if _is_real_work(fit, busy_pct, known(fit.samples.clock_mhz.median())) else None


def _usual_clock_mhz(fit: Evidence, unthrottled: pd.DataFrame) -> float | None:
    """What the card runs at while it works and nothing holds it down: as seen, or else as most cards do."""
    working = unthrottled.clock_mhz[~(unthrottled.gpu_util_pct < IDLE_PCT)].dropna()
    if len(working) >= FEWEST_READINGS:
        return known(working.median())
    highest = highest_clock_mhz(fit)
    return known(USUAL_CLOCK_SHARE * highest) if highest else None
