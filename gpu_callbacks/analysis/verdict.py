"""What to say where no finding leads: `healthy` only if the evidence shows it."""

from __future__ import annotations

from gpu_callbacks.analysis.charges import idle_s
from gpu_callbacks.analysis.evidence import Evidence
from gpu_callbacks.analysis.rule import BUSY_PCT, costly
from gpu_callbacks.analysis.timeline import ENOUGH_S
from gpu_callbacks.analysis.traced import BOTH_ACTIVITIES, how_to_see_more
from gpu_callbacks.model.ids import matches
from gpu_callbacks.model.report import NotChecked
from gpu_callbacks.model.units import count, duration

HEALTHY_GAIN = 1.15  # a plan that gains less is within what a sound job loses here and there
_EXPLAIN_IDLE_TIME = ("data", "loop", "gpu.small-batches", "ranks")
_NEED_A_GPU = ("data.transfer", "loop.sync", "gpu.small-batches")


def without_findings(fit: Evidence, not_checked: list[NotChecked], ignored: list[str]) -> tuple[str, str]:
    """The verdict and its sentence. `ignored` are the problems that ignore= left out."""
    facts = fit.facts
    if fit.framework.only_checks_the_machine:
        return "healthy", f"PyTorch will use {facts.device}"
    if reason := _beyond_a_trace(fit) or _too_little_seen(fit):
        return "inconclusive", reason
    if ignored:
        return "inconclusive", f"Nothing found but what ignore= leaves out: {', '.join(ignored)}"
    unchecked = [one.id for one in not_checked if matches(one.id, _EXPLAIN_IDLE_TIME)]
    if fit.is_exact:  # A slower rank would show as time in collectives.
        unchecked = [name for name in unchecked if name != "ranks.straggler"]
    if fit.on_cpu and not fit.from_outside:
        return _on_the_cpu(fit, [name for name in unchecked if name not in _NEED_A_GPU])
    if (util := _busy_pct(fit)) is None:
        return "inconclusive", "Too little is known of the GPU's utilisation to judge"
    busy = f"The GPU is busy {util:.0f}% of the time"
    if util < BUSY_PCT and fit.lack:
        return "inconclusive", f"{busy}. {how_to_see_more(facts, len(fit.train))}"
    if util < BUSY_PCT:
        return "inconclusive", f"{busy}, and the evidence does not show why not more"
    if "ranks.communication" in unchecked and not fit.is_exact:
        return "inconclusive", (
            f"{busy}, but waiting for other ranks counts as busy. "
            "To see that wait, record a few steps of each rank with torch.profiler, and give gpudiag report the folder"
        )
    # Where too little is idle for any cause to be worth a plan, no rule is needed to show it.
    if unchecked and util * HEALTHY_GAIN < 100:
        return "inconclusive", f"{busy}, and some causes of the rest could not be checked"
    if not fit.from_outside and costly(fit, once_s := idle_s(one for one in fit.idle.charges if one.once)):
        return "healthy", f"The GPU is kept busy, but for {duration(once_s)} spent on what is done only once"
    return "healthy", "The GPU is kept busy"


def _beyond_a_trace(fit: Evidence) -> str | None:
    if fit.unseen_work:
        return (
            f"The GPU is busier than it looks. In this trace {fit.unseen_work}: "
            "the kernels of CUDA graphs may be missing, or another process had the card. "
            "Record without CUDA graphs, on a card of your own"
        )
    if fit.is_exact and not fit.facts.on_cuda:
        return f"The trace shows no work on a GPU. If training uses one, record with {BOTH_ACTIVITIES}"
    return None


def _too_little_seen(fit: Evidence) -> str | None:
    if fit.facts.command and not fit.facts.command.gpus:
        if fit.facts.failure:
            return f"The command ended with {fit.facts.failure.type} before it was seen on a GPU"
        return "The command was not seen on a GPU, but NVML cannot show that it never used one"
    if fit.from_outside or fit.is_exact:
        return None
    steps = count(int((fit.steps.stage == "train").sum()), "step")
    if len(fit.steps) and not (fit.steps.stage == "train").any():
        return "Too little to judge: no backward pass was seen, and every batch counts as validation"
    if fit.has_steps and fit.tail_s > max(ENOUGH_S, fit.steady_s / 2):
        return (
            f"Only {steps} were seen, and {100 * fit.tail_s / (fit.wall_s or 1):.0f}% of the time came after the last. "
            "Batches that are kept and used again, as by itertools.cycle, are not seen: track the outermost iterable"
        )
    if not fit.has_steps:
        return f"Too little to judge: {steps} ran"
    if fit.steady_s - fit.tail_s < ENOUGH_S:
        return f"Too little to judge: {steps} ran, in under {duration(ENOUGH_S)} after start-up"
    return None


def _on_the_cpu(fit: Evidence, unchecked: list[str]) -> tuple[str, str]:
    if fit.facts.cuda is None:
        return "inconclusive", "Training ran on the CPU, and the file does not say why"
    if unchecked:
        return "inconclusive", "Training ran on the CPU, and some causes of lost time could not be checked"
    return "healthy", "Little time is lost to the loader or between steps"


def _busy_pct(fit: Evidence) -> float | None:
    """While training. Without NVML, readings of the GPU's queue stand in for it."""
    if fit.steady_util_pct is not None or fit.from_outside:
        return fit.training_util_pct
    return fit.workload.busy_pct() if fit.facts.on_cuda and fit.idle.steps_are_known else None
