"""The one call."""

from __future__ import annotations

import gc
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from gpu_callbacks.adapters.unwatched import unwatched
from gpu_callbacks.live import console
from gpu_callbacks.model.tuning import Measured
from gpu_callbacks.record.data.objects import loaders_in
from gpu_callbacks.tuning import hazards
from gpu_callbacks.tuning.arguments import checked_allow, checked_budget, job_of
from gpu_callbacks.tuning.bench import Bench
from gpu_callbacks.tuning.conclusion import conclude
from gpu_callbacks.tuning.jobs.base import Job
from gpu_callbacks.tuning.loaders import with_settings
from gpu_callbacks.tuning.progress import Progress
from gpu_callbacks.tuning.result import Tuning
from gpu_callbacks.tuning.search import Search
from gpu_callbacks.tuning.state.objects import SavedState
from gpu_callbacks.tuning.state.process import process_kept, quiet, uninterrupted


def tune(
    *job: Any,
    budget_s: float = 60,
    allow: Iterable[str] = (),
    restore: Any = None,
    verbose: bool = True,
    **misplaced: Any,
) -> Tuning:
    """Measure which settings make your training faster on this machine. It changes nothing and writes nothing.

        tune(learn)                                     # fastai
        tune(trainer, module, loader)                   # Lightning; or a datamodule, or the module's own loader
        tune(trainer)                                   # Hugging Face
        tune(step, loader, restore=[model, optimizer])  # step(batch) trains on one batch, and may return the loss

    Args:
        budget_s: It returns in about this time, and sooner when it has its answer.
        allow: Changes that alter the arithmetic, tried only when named: "precision", "batch_size", "compile".
        restore: For a plain step, what it changes: anything with `state_dict()`.
        verbose: Show a progress bar, and then the table.
    """
    budget_s, allow = checked_budget(budget_s), checked_allow(allow)
    if verbose not in (True, False):
        raise TypeError(f"verbose must be True or False, not {verbose!r}")
    found = job_of(job, restore, misplaced)
    hazards.refuse_other_processes(found.models)
    if found.loader is not None:
        hazards.refuse_unusable_data(found.loader)
    with unwatched(), quiet():
        measured = _measure(found, budget_s, allow, verbose)
    loader = with_settings(found.loader, measured.change) if found.was_given_the_loader else None
    tuning = Tuning(**vars(measured), loader=loader, _apply=found.apply if found.can_apply else None)
    if verbose:
        console.show(tuning)
    return tuning


def _measure(job: Job, budget_s: float, allow: tuple[str, ...], verbose: bool) -> Measured:
    began = time.perf_counter()
    with ExitStack() as stack:
        stack.callback(_free_gpu_memory, job.device)
        progress = Progress(budget_s, verbose)
        stack.callback(progress.close)
        stack.enter_context(process_kept(job.device))
        saved = stack.enter_context(_restored(job, None))
        job.prepare()
        stack.callback(job.tear_down)
        hazards.refuse_unusable_data(job.loader)
        if "compile" in allow and not job.is_compiled():
            stack.enter_context(_fresh_compiler())
        # Each trial starts from the prepared job, and only the end goes back further.
        saved = stack.enter_context(_restored(job, saved))
        bench = Bench(job, saved, budget_s, began, progress.announce)
        stack.callback(bench.close)
        search = Search(bench, allow)
        search.run()
        return conclude(bench, search, allow, time.perf_counter() - began)


@contextmanager
def _restored(job: Job, earlier: SavedState | None) -> Iterator[SavedState]:
    saved = SavedState(job.trained, job.data, earlier)
    saved.note_what_code_reaches([job.step, *job.models])
    saved.note_what_code_reaches([*loaders_in(job.loader), *job.data])
    try:
        yield saved
    finally:
        with uninterrupted():
            saved.restore()


@contextmanager
def _fresh_compiler() -> Iterator[None]:
    """A cache of its own makes the compile time that of a first run, and is removed afterwards."""
    from torch._inductor.async_compile import shutdown_compile_workers
    from torch._inductor.utils import fresh_inductor_cache

    with fresh_inductor_cache():
        try:
            yield
        finally:
            torch.compiler.reset()
            shutdown_compile_workers()


def _free_gpu_memory(device: torch.device) -> None:
    if device.type == "cuda":
        gc.collect()
        torch._C._cuda_clearCublasWorkspaces()
        torch.cuda.empty_cache()
