"""What a profiler's trace cannot tell, and how to record one that can."""

from __future__ import annotations

from gpu_callbacks.model.facts import Fit

UNSEEN_SHARE = 0.15  # of the time: with more of it unaccounted for, the utilisation says little
BOTH_ACTIVITIES = "activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]"
_SCHEDULE = "schedule=schedule(wait=1, warmup=3, active=10), and prof.step() after each batch"
_IN_A_FIT = "With PyTorch, GPUDiag() or gpudiag run train.py sees the steps, and names the cause and the line"


def what_a_trace_lacks(fit: Fit, steps: int) -> tuple[str, str] | None:
    """Why its steps cannot be judged, and the remedy. None where they can, or where this is no trace."""
    if fit.trace is None:
        return None
    if not fit.trace.has_cpu_events:
        return "the trace has no CPU events", f"Record with {BOTH_ACTIVITIES}"
    if fit.device is None:
        return "the trace has no GPU events", f"Record with {BOTH_ACTIVITIES}"
    if not steps:
        return "the trace shows no steps after start-up", f"Record with {_SCHEDULE}"
    return None


def unseen_work(fit: Fit, seconds: float) -> str | None:
    """A reason to distrust the utilisation over these seconds, if there is one."""
    if fit.trace is None or fit.trace.unseen_s <= UNSEEN_SHARE * seconds:
        return None
    return f"work was queued but no kernel shows for {100 * fit.trace.unseen_s / seconds:.0f}% of the time"


def how_to_see_more(fit: Fit, steps: int) -> str:
    """For idle time that the evidence gives to no cause."""
    if fit.light:
        return "Run without light mode, so that stack samples show what the loop does while the GPU is idle"
    if lack := what_a_trace_lacks(fit, steps):
        return f"{lack[1]}, since {lack[0]}"
    allocating_s = sum(site.idle_s or 0 for site in fit.sites if site.operation == "allocate")
    if allocating_s > sum(site.idle_s or 0 for site in fit.sites) / 2:
        return (
            "Most of the idle time is in cudaMalloc and cudaFree, which PyTorch's cache should make rare. "
            "Unset PYTORCH_NO_CUDA_MEMORY_CACHING, or if the card is nearly full, use a smaller batch"
        )
    if fit.trace and not fit.trace.has_stacks:
        return "Record with with_stack=True, so that the trace shows which of your lines ran meanwhile"
    if fit.trace or not fit.sites:
        return _IN_A_FIT
    return "Record a few steps with torch.profiler, which sees each operation, and give the trace to gpudiag report"
