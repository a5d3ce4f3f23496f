"""What to say where no finding leads: `healthy` only if the evidence shows it."""

from __future__ import annotations

from gpu_callbacks.analysis.activity import LAUNCHING
from gpu_callbacks.analysis.evidence import Evidence
from gpu_callbacks.analysis.ledger import idle_s
from gpu_callbacks.analysis.rule import BUSY_PCT, HEALTHY_GAIN, costly
from gpu_callbacks.model.ids import matches
from gpu_callbacks.model.report import NotChecked
from gpu_callbacks.model.units import duration

_EXPLAIN_IDLE_TIME = ("data", "loop", "gpu.small-batches", "ranks")
_NEED_A_GPU = ("data.transfer", "loop.sync", "gpu.small-batches")


def without_findings(fit: Evidence, not_checked: list[NotChecked], ignored: list[str]) -> tuple[str, str]:
    """The verdict and its sentence. `ignored` are the problems that ignore= left out."""
    facts = fit.facts
    if fit.only_checks_the_machine:
        return "healthy", f"PyTorch will use {facts.device}"
    if reason := fit.why_inconclusive:
        return "inconclusive", reason
    if ignored:
        return "inconclusive", f"Nothing found but what ignore= leaves out: {', '.join(ignored)}"
    unchecked = [one.id for one in not_checked if matches(one.id, _EXPLAIN_IDLE_TIME)]
    if fit.collectives_s is not None:  # A slower rank would show as time in collectives.
        unchecked = [name for name in unchecked if name != "ranks.straggler"]
    if fit.on_cpu and fit.sees_steps:
        return _on_the_cpu(fit, [name for name in unchecked if name not in _NEED_A_GPU])
    if (util := _busy_pct(fit)) is None:
        return "inconclusive", "Too little is known of the GPU's utilisation to judge"
    busy = f"The GPU is busy {util:.0f}% of the time"
    if util < BUSY_PCT and fit.flaw:
        return "inconclusive", f"{busy}. {fit.how_to_see_more}"
    if util < BUSY_PCT:
        return "inconclusive", f"{busy}. {_next_step(fit)}"
    if "ranks.communication" in unchecked and fit.collectives_s is None:
        return "inconclusive", (
            f"{busy}, but waiting for other ranks counts as busy. "
            "To see that wait, record a few steps of each rank with torch.profiler, and give gpudiag report the folder"
        )
    # Where too little is idle for any cause to be worth a plan, no rule is needed to show it.
    if unchecked and util * HEALTHY_GAIN < 100:
        return "inconclusive", f"{busy}, and some causes of the rest could not be checked"
    if fit.sees_steps and costly(fit, once_s := idle_s(one for one in fit.ledger.entries if one.once)):
        return "healthy", f"The GPU is kept busy, but for {duration(once_s)} spent on what is done only once"
    if fit.sees_steps and (fit.util_pct or 100) < BUSY_PCT and costly(fit, fit.startup_s):  # as the headline shows
        return "healthy", f"The GPU is kept busy, but for {duration(fit.startup_s)} of start-up"
    return "healthy", "The GPU is kept busy"


def _next_step(fit: Evidence) -> str:
    """For idle time in which no cause is large enough for a finding."""
    recurring = [one for one in fit.ledger.entries if not one.once]
    if idle_s(fit.ledger.of(*LAUNCHING)) > idle_s(recurring) / 2 and fit.ledger.steps_are_known:
        return (
            "For most of the rest it waits while Python sends it the model's many small operations. "
            f"Try {fit.framework.compile}, which merges them, or a larger batch with the learning rate tuned again"
        )
    return f"No one cause was found for the rest. {fit.how_to_see_more}"


def _on_the_cpu(fit: Evidence, unchecked: list[str]) -> tuple[str, str]:
    if fit.facts.cuda is None:
        return "inconclusive", "Training ran on the CPU, and the file does not say why"
    if unchecked:
        return "inconclusive", "Training ran on the CPU, and some causes of lost time could not be checked"
    return "healthy", "Little time is lost to the loader or between steps"


def _busy_pct(fit: Evidence) -> float | None:
    """While training. Without NVML, readings of the GPU's queue stand in for it."""
    if fit.steady_util_pct is not None or not fit.sees_steps:
        return fit.training_util_pct
    return fit.workload.busy_pct() if fit.facts.on_cuda and fit.ledger.steps_are_known else None
