"""Fits with a fault planted in each, sized to the card. Only the exact cause counts as a true verdict."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

from board.job import Cause, add_job
from jobs import (
    Job,
    copy_batch,
    decode,
    free_memory,
    read_back,
    read_remote,
    repeats_per_ms,
    run,
    save_weights,
    score_on_host,
    upload_metrics,
)


class Fault(NamedTuple):
    verdict: str
    function: Callable | None
    cure: dict


@dataclass
class Case:
    verdict: str
    job: Job
    function: Callable | None = None  # the planted one
    cure: dict = field(default_factory=dict)  # the settings that remove the fault
    lesser: Fault | None = None

    @property
    def faults(self):
        if self.verdict == "healthy":
            return []
        first = Fault(self.verdict, self.function, self.cure)
        return [first, self.lesser] if self.lesser else [first]


def healthy(framework, model, **settings):
    return Case("healthy", Job(framework, model, **{"gpu_ms": 30, "samples": 640, **settings}))


def io_bound(framework, model, **settings):
    return Case("data.io-bound", Job(framework, model, **settings), read_remote, {"io_ms": 0})


def cpu_bound(verdict, framework, model, **settings):
    return Case(verdict, Job(framework, model, **settings), decode, {"cpu_ms": 0})


def planted(verdict, function, framework, model, fault, **settings):
    return Case(verdict, Job(framework, model, **fault, **settings), function, dict.fromkeys(fault, 0))


def with_lesser(case, fault):
    return replace(case, lesser=fault)


SMALL = {"gpu_ms": 0, "samples": 8000, "batch_size": 8}
CASES = [
    healthy("loop", "conv"),
    healthy("loop", "transformer", io_ms=15),  # the queue hides the wait
    healthy("loop", "tabular", reads_loss=True, accumulate=4),
    healthy("loop", "conv", io_ms=40, num_workers=3, persistent_workers=True, valid_samples=160),
    healthy("loop", "tabular", host_ms=10),  # and this work
    healthy("lightning", "conv", reads_loss=True, valid_samples=160),
    healthy("lightning", "transformer", cpu_ms=15, num_workers=1, iterable=True),
    healthy("lightning", "tabular", gpu_ms=90, frozen_epochs=1, epochs=1, samples=1280),  # in two, a cache would gain
    healthy("pytorch_lightning", "conv", accumulate=2, num_workers=2, io_ms=20),
    healthy("fastai", "conv", valid_samples=160),
    healthy("fastai", "transformer", num_workers=2, io_ms=30, accumulate=2),
    healthy("fastai", "tabular", reads_loss=True),
    healthy("fastai", "conv", gpu_ms=90, frozen_epochs=2),
    io_bound("loop", "conv", io_ms=60, samples=640),
    io_bound("loop", "tabular", io_ms=12, reads_loss=True),
    io_bound("loop", "transformer", io_ms=100, num_workers=2, iterable=True, samples=640),
    io_bound("lightning", "conv", io_ms=40, valid_samples=80, samples=640),
    io_bound("lightning", "tabular", io_ms=50, num_workers=1, accumulate=4, samples=640),
    io_bound("pytorch_lightning", "transformer", io_ms=45, iterable=True, samples=640),
    io_bound("fastai", "conv", io_ms=50, valid_samples=160, samples=640),
    io_bound("fastai", "tabular", io_ms=90, num_workers=2, samples=640),
    cpu_bound("data.cpu-bound", "loop", "conv", cpu_ms=40, gpu_ms=15),
    cpu_bound("data.cpu-bound", "loop", "tabular", cpu_ms=40, gpu_ms=8, num_workers=1),
    cpu_bound("data.cpu-bound", "lightning", "transformer", cpu_ms=30, reads_loss=True, samples=640),
    cpu_bound("data.cpu-bound", "fastai", "conv", cpu_ms=20, accumulate=2),
    cpu_bound("data.no-cores", "loop", "conv", cpu_ms=35, gpu_ms=10, num_workers=4, persistent_workers=True, cores=1),
    cpu_bound("data.no-cores", "lightning", "tabular", cpu_ms=60, gpu_ms=10, num_workers=2, cores=2),
    with_lesser(  # fastai starts all three again in each epoch, on the one core
        cpu_bound("data.no-cores", "fastai", "conv", cpu_ms=30, gpu_ms=12, num_workers=3, cores=1),
        Fault("data.worker-restart", None, {}),
    ),
    planted(
        "data.worker-restart", None, "loop", "conv", {"worker_start_ms": 400}, num_workers=2, samples=240, epochs=6
    ),
    planted(
        "data.worker-restart",
        None,
        "lightning",
        "tabular",
        {"worker_start_ms": 250},
        num_workers=2,
        samples=240,
        valid_samples=48,
        epochs=5,
    ),
    planted(
        "data.worker-restart", None, "fastai", "conv", {"worker_start_ms": 400}, num_workers=1, samples=240, epochs=6
    ),
    planted("data.transfer", copy_batch, "loop", "conv", {"wide_mib": 192}, gpu_ms=12, reads_loss=True),
    planted("data.transfer", None, "lightning", "tabular", {"wide_mib": 192}, gpu_ms=12),
    planted("loop.host-code", score_on_host, "loop", "conv", {"host_ms": 45}, samples=640),
    planted("loop.host-code", score_on_host, "lightning", "transformer", {"host_ms": 30}, gpu_ms=15, accumulate=2),
    planted("loop.host-code", score_on_host, "fastai", "tabular", {"host_ms": 25}),
    planted("loop.sync", read_back, "loop", "tabular", {"syncs": 3000}),
    planted("loop.sync", read_back, "lightning", "conv", {"syncs": 4000}),
    planted("loop.sync", read_back, "fastai", "conv", {"syncs": 4000}),
    planted("loop.cache-clearing", free_memory, "loop", "conv", {"collects": True}, samples=640),
    planted("loop.cache-clearing", free_memory, "lightning", "tabular", {"collects": True}, samples=640),
    planted("loop.callbacks", upload_metrics, "lightning", "conv", {"callback_ms": 40}, samples=640),
    planted("loop.callbacks", upload_metrics, "fastai", "tabular", {"callback_ms": 35}, samples=640),
    planted("loop.checkpoint", save_weights, "loop", "transformer", {"checkpoint_ms": 20}),
    planted("loop.checkpoint", save_weights, "fastai", "conv", {"checkpoint_ms": 15}),
    planted("loop.validation", None, "lightning", "conv", {"valid_samples": 2400}, samples=480),
    planted("loop.validation", None, "loop", "tabular", {"valid_samples": 3200}, samples=480),
    planted("loop.anomaly-mode", None, "loop", "transformer", {"anomaly": True}, gpu_ms=8, samples=1600),
    planted("loop.anomaly-mode", None, "lightning", "conv", {"anomaly": True}, gpu_ms=6),
    Case("gpu.small-batches", Job("loop", "tabular", **{**SMALL, "samples": 16000})),
    Case("gpu.small-batches", Job("lightning", "tabular", **{**SMALL, "samples": 4000})),
    Case("gpu.small-batches", Job("fastai", "tabular", **{**SMALL, "samples": 4000})),
    planted("gpu.shared", None, "loop", "conv", {"neighbour_share": 0.95}, reads_loss=True),
    planted("memory.growth", None, "lightning", "conv", {"leak_mib": 16}, epochs=2),
    Case(
        "gpu.frozen-layers",
        Job("lightning", "conv", gpu_ms=36, frozen_epochs=2, io_ms=30, num_workers=1),
        read_remote,
    ),
    Case(
        "gpu.frozen-layers",
        Job("fastai", "tabular", gpu_ms=36, frozen_epochs=2, io_ms=60, num_workers=2),
        read_remote,
    ),
    # Two faults: the costlier is the verdict.
    with_lesser(
        io_bound("loop", "conv", io_ms=50, host_ms=15, reads_loss=True, samples=480),
        Fault("loop.host-code", score_on_host, {"host_ms": 0}),
    ),
    with_lesser(
        planted("loop.host-code", score_on_host, "fastai", "conv", {"host_ms": 50}, io_ms=15, samples=480),
        Fault("data.io-bound", read_remote, {"io_ms": 0}),
    ),
    with_lesser(
        cpu_bound("data.cpu-bound", "lightning", "tabular", cpu_ms=40, checkpoint_ms=15, gpu_ms=10, samples=480),
        Fault("loop.checkpoint", save_weights, {"checkpoint_ms": 0}),
    ),
]


def build(case, setup):
    cures = {name: value for fault in case.faults if setup.cured(fault.verdict) for name, value in fault.cure.items()}
    # The card is measured once, so that a job and its cure do the same work on the GPU.
    measured = setup.shared / f"repeats-per-ms-{case.job.model}"
    if not measured.exists():
        measured.write_text(str(repeats_per_ms(case.job.model)))
    return partial(run, replace(case.job, repeats_per_ms=float(measured.read_text()), **cures | setup.change))


def lines_of(function):
    lines, first = inspect.getsourcelines(function) if function else ([], 0)
    return tuple(f"jobs.py:{number}" for number in range(first, first + len(lines)))


for number, case in enumerate(CASES):
    causes = [Cause(one.verdict, (one.verdict,), lines_of(one.function), bool(one.cure)) for one in case.faults]
    name = f"{number:02}-{case.verdict}-{case.job.framework}-{case.job.model}"
    add_job(__name__, name, partial(build, case), causes, [case.verdict])
