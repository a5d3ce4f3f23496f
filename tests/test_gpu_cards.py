"""What real cards and machines do, in fits on the simulator."""

import sys
import time
import zlib

import pytest
import torch
from helpers import finding, ids, problems
from torch import nn
from torch.utils.data import DataLoader

import gpu_callbacks
from gpu_callbacks import GPUDiag


def fit(step, batches):
    """The callback, after a plain loop on the GPU."""
    net = nn.Linear(1, 1).cuda()
    with GPUDiag() as diag:
        for batch in diag.track(batches, model=net):
            step(batch)
    return diag


def work(ms):
    torch.cuda._sleep(int(ms * 10**6))
    torch.cuda.synchronize()


def test_a_torchvision_that_is_not_imported_is_reinstalled_with_torch(gpu):
    def job():
        del sys.modules["torchvision"]
        return gpu_callbacks.check().findings[0].fix, "torchvision" in sys.modules

    fix, was_imported = gpu(job, cuda=12.2, driver="535.104.05")
    assert " torchvision " in fix.splitlines()[-1] and not was_imported


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"SLURM_JOB_ID": 7, "gpus": 0}, "--gres=gpu:1"),
        ({"SLURM_JOB_ID": 7, "SLURM_JOB_GPUS": 0, "CUDA_VISIBLE_DEVICES": 3}, "Slurm sets it"),
        ({"init_error": 802}, "nvidia-fabricmanager"),
        ({"init_error": 804}, "/usr/local/cuda/compat"),
    ],
)
def test_the_check_reads_slurm_and_torchs_own_errors(gpu, settings, said):
    assert said in gpu(gpu_callbacks.check, **settings).findings[0].fix


def test_the_link_is_read_from_a_card_that_is_still_idle(gpu):
    def job():
        return fit(lambda _: None, range(2))._history.recordings[-1].fit.card

    card = gpu(job, pcie_generation=5, pcie_lanes=8)
    assert (card.pcie_generation, card.pcie_lanes, card.pinned_mib_per_s) == (5, 8, 23_000)


@pytest.mark.parametrize("workspace", ["cudnn", "kept-in-the-cache", "in-every-step"])
def test_only_memory_that_steps_need_is_near_the_limit(gpu, workspace):
    def job():
        from torch.backends import cudnn

        cudnn.benchmark = True
        conv = nn.Conv2d(3, 8, 3).cuda()

        def step(index):
            last_batch_is_smaller = 4 if index == 7 else 8
            conv(torch.zeros(last_batch_is_smaller, 3, 32, 32, device="cuda"))
            borrows = workspace == "in-every-step" or (workspace == "kept-in-the-cache" and index == 0)
            torch.empty(15000 if borrows else 1024, 2**18, device="cuda")
            work(25)

        return fit(step, range(10)).report, torch.cuda.max_memory_allocated() / 2**20

    report, peak_mib = gpu(job, workspace_mb=15000 if workspace == "cudnn" else 0)
    assert peak_mib >= 15000 and ("memory.near-limit" in ids(report)) == (workspace == "in-every-step")


def test_a_desktop_at_idle_clocks_is_no_neighbour(gpu):
    def job():
        diag = fit(lambda _: work(25), range(12))
        return diag.report, diag._history.recordings[-1].fit

    report, facts = gpu(job, desktop_pct=60)
    assert (facts.util_before_pct, facts.clock_before_mhz) == (60, 210) and "gpu.shared" not in ids(report)


def compute(rows):
    """For 2 ms."""
    end = time.perf_counter() + 0.002
    while time.perf_counter() < end:
        zlib.compress(bytes(4096))
    return rows


@pytest.mark.timed
def test_short_fetches_that_compute_are_seen_by_a_clock_that_ticks(gpu):
    report = gpu(lambda: fit(lambda _: work(1), DataLoader(range(600), collate_fn=compute)).report, cpu_tick_ms=10)
    # Both say that the loader computes. Which of them it is depends on whether the machine has a core to spare.
    assert {"data.cpu-bound", "data.no-cores"} & set(problems(report)) and "data.io-bound" not in ids(report)


class SlowToPin:
    def __init__(self, rows):
        time.sleep(0.02)

    def pin_memory(self):
        time.sleep(0.025)
        return self


@pytest.mark.any_gpu
def test_a_slow_pinning_thread_is_not_taken_for_a_slow_disk(replayed):
    def job():
        fit(lambda _: work(2), DataLoader(range(40), num_workers=2, collate_fn=SlowToPin, pin_memory=True))

    found = finding(replayed(job).report, "data.slow")
    assert "thread that pins" in found.detail and (found.change, found.location) == ({}, None)


def fit_with_batch_transforms():
    from fastai.basics import SGD, DataLoader, DataLoaders, Learner

    def augment(batch):
        for _ in range(3):  # aug_transforms reads back as often
            work(10)
        return batch

    def loss(output, target):
        work(20)
        return output.sum()

    rows = [(torch.zeros(4, 1), torch.zeros(4))] * 25
    loaders = DataLoaders(DataLoader(rows, after_batch=augment), DataLoader([]), device=torch.device("cuda"))
    Learner(loaders, nn.Linear(1, 1), loss, opt_func=SGD).fit(1, cbs=GPUDiag(ignore=["gpu.fp32"]))


def test_fastais_transforms_on_a_busy_gpu_are_healthy(replayed):
    report = replayed(fit_with_batch_transforms).report
    assert (report.verdict, ids(report)) == ("healthy", [])
