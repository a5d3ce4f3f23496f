"""Put what a search found into figures and words."""

from __future__ import annotations

import torch

from gpu_callbacks.analysis.advice.frameworks import Framework
from gpu_callbacks.analysis.rules.data import slow_loading_without_a_setting
from gpu_callbacks.model.packages import package_of
from gpu_callbacks.model.report import Finding
from gpu_callbacks.model.secrets import masked
from gpu_callbacks.model.tuning import LOADER_SETTINGS, Change, Measured, Trial
from gpu_callbacks.model.units import count, duration, times
from gpu_callbacks.tuning.bench import Bench, Result
from gpu_callbacks.tuning.jobs.base import BF16
from gpu_callbacks.tuning.search import SMALLEST_GAIN, Search
from gpu_callbacks.tuning.state.objects import SavedState

STILL_LOADING = 1.15  # times the ceiling's step. Up to here, receiving and copying the batch can explain the difference
OUT_OF_TIME = "The time ran out before the search was over: raise budget_s="
_WHAT_IT_CHANGES = {
    "num_workers": "Another number of workers draws other random augmentations, from the same distribution",
    "persistent_workers": "Persistent workers do not see what you change in the dataset between epochs",
    "float32_matmul_precision": "TF32 rounds the inputs of matrix products to 10 bits, so results differ slightly",
    "precision": "Mixed precision computes in 16 bits and keeps the weights in 32. Compare the validation metric",
    "batch_size": "Larger batches make fewer updates an epoch: tune the learning rate and its schedule again",
    "compile": "torch.compile fuses operations, which changes rounding and the random numbers of dropout",
}


def conclude(bench: Bench, search: Search, allow: tuple[str, ...], seconds: float) -> Measured:
    device, present_rate = bench.job.device, search.fastest_present.rate
    change = search.winner.change if search.winner else {}
    ceiling, compiling = search.ceiling_for({}), search.compiling
    slow_loading = _slow_loading(search)
    return Measured(
        device_name=name_of(device),
        seconds=round(seconds, 2),
        rows=[row_of(result, present_rate, bench.counts_samples) for result in bench.results],
        summary=_summary(search, allow),
        change=change,
        speedup=round(search.winner.rate / present_rate, 3) if search.winner else 1.0,
        ceiling=round(max(1.0, ceiling.rate / present_rate), 3) if ceiling and ceiling.speed else None,
        fix="\n".join(fix_lines(bench.job.framework, change)),
        notes=_notes(search, change, slow_loading),
        slow_loading=slow_loading,
        compile_s=round(compiling.seconds, 2) if compiling else None,
        compile_repaid_steps=compiling.repaid_steps if compiling else None,
    )


def name_of(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else str(device)


def what_was_not_restored(states: list[SavedState], appended_files: set[str]) -> list[str]:
    notes = []
    if logs := sorted({name for state in states for name in state.grown_logs}):
        notes.append(f"What the trials added to {', '.join(logs)} is still there. Clear it before you train")
    if appended_files:
        notes.append(masked(f"What the trials appended to {', '.join(sorted(appended_files))} is still there"))
    if not all(state.has_all_data for state in states):
        notes.append(
            "RAM had no room for a copy of all the samples. "
            "If your code changes them in place, build the dataset again before you train"
        )
    return notes


def row_of(result: Result, present_rate: float, counts_samples: bool) -> Trial:
    speed = result.speed
    return Trial(
        kind=result.kind,
        change=result.change,
        samples_per_s=round(speed.samples_per_s, 3) if speed and counts_samples else None,
        speedup=round(result.rate / present_rate, 3) if speed and present_rate else None,
        noise_pct=round(100 * speed.noise, 1) if speed and speed.noise is not None else None,
        seconds=round(result.seconds, 2),
        outcome=result.outcome,
    )


def _summary(search: Search, allow: tuple[str, ...]) -> str:
    if not search.present.speed:
        return f"The present settings could not be timed ({search.present.outcome})"
    if search.winner:
        return f"{times(search.winner.rate / search.fastest_present.rate)} faster with these settings"
    ceiling = search.ceiling_for({})
    if ceiling and ceiling.speed and ceiling.rate < SMALLEST_GAIN * search.fastest_present.rate and not allow:
        return "The loader keeps up, so none of its settings can make this faster"
    if search.unconfirmed:
        return "Keep the present settings: measured again, the best trial did not beat them by more than the noise"
    return "Keep the present settings: no trial beat them by more than the noise"


def fix_lines(framework: Framework, change: Change) -> list[str]:
    lines = []
    if of_the_loader := {name: value for name, value in change.items() if name in (*LOADER_SETTINGS, "batch_size")}:
        lines.append(framework.loader_call(of_the_loader))
    if precision := change.get("float32_matmul_precision"):
        lines.append(f'torch.set_float32_matmul_precision("{precision}")')
    if "precision" in change:
        lines.append(framework.bf16 if change["precision"] == BF16 else framework.fp16)
    if "compile" in change:
        lines.append(framework.compile)
    return lines


def _slow_loading(search: Search) -> Finding | None:
    final = search.winner or search.fastest_present
    ceiling = search.ceiling_for(final.change)
    if not (final.speed and ceiling and ceiling.speed) or final.speed.step_s < STILL_LOADING * ceiling.speed.step_s:
        return None
    finding = slow_loading_without_a_setting(search.recorded) if search.recorded else None
    library = finding.location.library if finding and finding.location else None
    is_our_own_cost = library and package_of(library) == "gpu_callbacks"
    return None if is_our_own_cost else finding


def what_it_changes(change: Change) -> list[str]:
    return [text for name, text in _WHAT_IT_CHANGES.items() if name in change and change[name] is not False]


def _notes(search: Search, change: Change, slow_loading: Finding | None) -> list[str]:
    notes = what_it_changes(change)
    if compiling := search.compiling:
        repaid = f"Compiling takes {duration(compiling.seconds)}, which {count(compiling.repaid_steps, 'step')} repay"
        notes.append(f"{repaid}. " + ("The speedup leaves it out" if "compile" in change else "It is not advised"))
    if search.obstacle and not (slow_loading and search.obstacle in slow_loading.fix):
        notes.append(search.obstacle)
    notes += search.notes
    if search.ran_out_of_time:
        notes.append(OUT_OF_TIME)
    return notes
