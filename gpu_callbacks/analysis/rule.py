"""What a rule is, and the thresholds that rules share."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from gpu_callbacks.analysis.timeline import ENOUGH_S, ENOUGH_STEPS, Timeline
from gpu_callbacks.model.report import Finding

COSTLY_SHARE = 0.15  # of the fit after start-up: less is within what a sound job loses here and there
COSTLY_S = 0.2  # less cannot be told from one hiccup of the machine
WORTHWHILE = 1.1  # a smaller predicted speedup is within the model's error, so the setting is not advised
BUSY_PCT = 70  # well-fed real jobs reach this and no more, between launches and copies
IDLE_PCT = 50  # below this, "idle much of the time" is plainly true

Rule = Callable[[Timeline], Finding | None]
RULES: dict[Rule, tuple[str, ...]] = {}
T = TypeVar("T")


class Unknown(Exception):
    """Raised by a rule that lacks its evidence. The text goes into `not_checked`."""


def rule(*ids: str) -> Callable[[Rule], Rule]:
    """Register a function that gives a finding with one of these ids, or None."""

    def register(function: Rule) -> Rule:
        RULES[function] = ids
        return function

    return register


def costly(fit: Timeline, seconds: float) -> bool:
    return seconds >= max(COSTLY_SHARE * fit.steady_s, COSTLY_S)


def need(value: T | None, reason: str) -> T:
    if value is None:
        raise Unknown(reason)
    return value


def need_steps(fit: Timeline) -> None:
    if fit.from_outside:
        raise Unknown("training steps cannot be seen from outside the program")
    if not fit.has_steps:
        failure = fit.fit.faults.get("recording steps")
        raise Unknown(f"recording steps failed: {failure}" if failure else f"fewer than {ENOUGH_STEPS} steps ran")


def need_stacks(fit: Timeline) -> None:
    need_steps(fit)
    if not fit.fit.sites or "stack sampling" in fit.fit.faults:
        raise Unknown("a flat CSV has no stack samples" if fit.fit.source == "csv" else "there are no stack samples")


def need_gpu(fit: Timeline) -> None:
    if not (fit.fit.on_cuda or (fit.from_outside and fit.fit.device != "cpu" and len(fit.all_samples.gpu.dropna()))):
        raise Unknown("no NVIDIA GPU was in use")


def need_util(fit: Timeline) -> float:
    """The utilisation after start-up."""
    need_gpu(fit)
    if not fit.from_outside:
        need_steps(fit)
    too_short = fit.util_pct is not None or (not fit.from_outside and fit.steady_s < ENOUGH_S)
    reason = "too few readings of utilisation" if too_short else "the GPU gave no utilisation"
    return need(fit.steady_util_pct, fit.fit.faults.get("NVML", reason))


def waiter(fit: Timeline) -> str:
    return "Training" if fit.fit.device == "cpu" else "The GPU"


def per_step_ms(fit: Timeline, seconds: float) -> float:
    return round(1000 * seconds / max(1, len(fit.train)), 2)


def share_pct(fit: Timeline, seconds: float) -> float:
    return round(100 * seconds / (fit.wall_s or 1), 1)
