"""After a job has run out of memory through its own size: the cause, and advice that fits at the first try."""

import contextlib

import pytest
import torch
from helpers import finding
from synthetic import report_of
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, SequentialSampler, TensorDataset

from gpu_callbacks import GPUDiag, last
from gpu_callbacks.model.facts import Gpu, Loader, Machine, Site

FAST = {"tflops": 10_000, "pcie_generation": 6}
FRAMEWORKS = ["loop", "fastai", "lightning", "transformers"]


def outcome(model, framework, size, **settings):
    import memory_jobs

    with contextlib.suppress(torch.OutOfMemoryError):
        memory_jobs.train(memory_jobs.Job(model, framework, size, 0, **settings), diag := GPUDiag(verbose=False))
    return diag.report


def plain_loop(net, loader, inputs, make_optimizer=torch.optim.AdamW):
    optimizer = make_optimizer(net.parameters())
    with contextlib.suppress(torch.OutOfMemoryError), GPUDiag(verbose=False) as diag:
        for batch in loader:
            net(inputs(batch)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    return diag.report


def wide_layers(width, count):
    with torch.device("cuda"):
        return nn.Sequential(*(one for _ in range(count) for one in (nn.Linear(width, width, bias=False), nn.GELU())))


@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.parametrize(("model", "size"), [("resnet18", 1024), ("llama", 128)])
def test_a_batch_ten_times_too_large_gets_one_that_fits(gpu, framework, model, size):
    card = {"memory_mb": 4096, **FAST}
    found = finding(report := gpu(lambda: outcome(model, framework, size), **card), "memory.oom")
    assert "fastest settings that fit: gpu_callbacks.tune(" in str(report) and "allow=" not in str(report)
    smaller = found.change["batch_size"]
    assert found.evidence["cause"] == "batch" and size % smaller == 0
    assert f"{size if framework == 'fastai' else size // smaller}" in found.fix
    assert gpu(lambda: outcome(model, framework, smaller, accumulation=2), **card).ended_by is None


def test_where_no_batch_fits_it_says_so_and_what_would(gpu):
    def job(make_optimizer):
        loader = DataLoader(torch.zeros(40, 8192), 8)
        return plain_loop(wide_layers(8192, 28), loader, torch.Tensor.cuda, make_optimizer)  # 7 GiB of weights

    card = {"memory_mb": 24 * 1024, **FAST}
    found = finding(gpu(lambda: job(torch.optim.AdamW), **card), "memory.oom")
    assert (found.evidence["cause"], found.change) == ("model", {}) and "no batch size will fit" in found.title
    assert "the weights 7.0 GiB + their gradients 7.0 GiB + AdamW's state 14.0 GiB" in found.detail
    assert "Adafactor" in found.fix and "14.0 GiB before any batch" in found.fix and "foreach" not in found.fix
    assert gpu(lambda: job(torch.optim.Adafactor), **card).ended_by is None


def test_where_only_the_optimisers_scratch_is_too_much_the_same_updates_fit(gpu):
    def job(**settings):
        loader = DataLoader(torch.zeros(40, 8192), 8)
        net = wide_layers(8192, 20)
        return plain_loop(net, loader, torch.Tensor.cuda, lambda weights: torch.optim.AdamW(weights, **settings))

    card = {"memory_mb": 24 * 1024, **FAST}
    assert finding(gpu(job, **card), "memory.oom").fix.startswith("Use foreach=False")
    assert gpu(lambda: job(foreach=False), **card).ended_by is None


def test_the_optimisers_state_is_blamed_where_precision_is_already_mixed(gpu):
    report = gpu(lambda: outcome("t5", "transformers", 1, half=True), memory_mb=3072, **FAST)
    found = finding(report, "memory.oom")
    assert found.evidence["cause"] == "model" and "AdamW's state" in found.detail
    assert 'optim="adafactor"' in found.fix and "precision" not in found.fix


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_no_cure_is_offered_that_is_already_on(gpu, framework):
    def fix(**settings):
        return finding(
            gpu(lambda: outcome("llama", framework, 256, **settings), memory_mb=4096, **FAST), "memory.oom"
        ).fix

    plain, thrifty = fix(), fix(half=True, checkpointing=True)
    assert "Mixed precision" in plain and "gradient_checkpointing_enable" in plain
    assert "precision" not in thrifty and "heckpointing" not in thrifty


def test_a_batch_samplers_batch_is_made_smaller_in_the_sampler(gpu):
    def job(size):
        data = TensorDataset(torch.zeros(5 * size, 1, 1))
        loader = DataLoader(data, batch_sampler=BatchSampler(SequentialSampler(data), size, drop_last=False))
        return plain_loop(wide_layers(1024, 6), loader, lambda batch: batch[0].cuda().expand(-1, 256, 1024))

    card = {"memory_mb": 4096, **FAST}
    found = finding(gpu(lambda: job(512), **card), "memory.oom")
    assert not found.change and "from your sampler" in found.fix and "smaller model" not in found.fix
    advised = int(found.fix.split("batches of ")[1].split()[0])
    assert gpu(lambda: job(advised), **card).ended_by is None


def test_the_advice_keeps_within_the_programs_own_fraction_of_the_card(gpu):
    def job(size):
        torch.cuda.set_per_process_memory_fraction(0.15)
        return outcome("llama", "loop", size)

    advised = finding(gpu(lambda: job(32), **FAST), "memory.oom").change["batch_size"]
    assert gpu(lambda: job(advised), **FAST).ended_by is None


def test_a_program_that_catches_the_error_can_free_its_tensors(gpu):
    def job():
        net, kept = wide_layers(1024, 2), torch.empty(2**28, device="cuda")
        with contextlib.suppress(torch.OutOfMemoryError), GPUDiag(verbose=False):
            for size in DataLoader([2**30], batch_size=None):
                net(torch.zeros(size, 1024, device="cuda"))
        before = torch.cuda.memory_allocated()
        del kept
        return before - torch.cuda.memory_allocated()

    assert gpu(job, **FAST) == 2**30


def test_a_batch_much_larger_than_the_earlier_ones_is_named(gpu):
    def job():
        lengths = DataLoader([100] * 10 + [10_000], batch_size=None)
        return plain_loop(wide_layers(1024, 6), lengths, lambda length: torch.zeros(16, length, 1024, device="cuda"))

    found = finding(gpu(job, memory_mb=4096, **FAST), "memory.oom")
    assert found.evidence["cause"] == "large-input" and "max_length" in found.fix


def test_t5_at_a_batch_of_one_is_told_sixteen(gpu):
    """On a real RTX 3090 that was 14 times as fast (transformers#14608).

    The census is a real fit's. The times are written down, since Python's depend on this machine: the simulated GPU
    takes 19 ms for one sample and 178 for 16, so that gain means 160 ms of Python in a step.
    """

    def census():
        outcome("t5", "transformers", 1)
        return last()._data.fits[-1].census

    card_mib = 24 * 1024
    counted = gpu(census, memory_mb=card_mib, **FAST)
    memory = {"mem_total_mib": card_mib, "mem_used_mib": 5100}
    report = report_of(
        gpu_ms=19,
        host_ms=160,
        loader=Loader(0, 1),
        sites=[Site(activity="launch", seconds=200 * 0.16)],
        census=counted,
        machine=Machine(cores=8, gpus=[Gpu(0, "GeForce RTX 3090", card_mib, "8.6")]),
        columns=memory | {"mem_allocated_mib": counted.resting_mib, "mem_reserved_mib": 4800},
        samples=memory,
    )
    assert finding(report, "gpu.small-batches").change == {"batch_size": 16}
