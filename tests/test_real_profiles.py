"""Two profiles of ResNet-50 on a real V100, replayed on the simulator through the real callback.

A profile knows every kernel. The callback sees only the replay's step times, stack samples and NVML, and has to come to
the same figures.
"""

import gzip
import json
import time

import pytest
from helpers import SHARED_DATA, ids

import gpu_callbacks
from gpu_callbacks import GPUDiag
from gpu_callbacks.record.host.resources import Cores

ROUNDS = 5


def profile_with(workers):
    if not (path := SHARED_DATA / f"traces/resnet50_num_workers_{workers}.pt.trace.json.gz").exists():
        pytest.skip("the shared recordings are absent")
    return path


def read_steps(path):
    """For each step: its fetch, and each GPU call as (host seconds before it, is a copy, size)."""
    with gzip.open(path) as file:
        events = sorted(
            (event for event in json.load(file)["traceEvents"] if event.get("ph") == "X"), key=lambda event: event["ts"]
        )
    on_gpu = {event["args"]["correlation"]: event for event in events if event["cat"] in ("Kernel", "Memcpy")}
    fetches = [event for event in events if "DataLoader" in event["name"]]
    steps = []
    for step, fetch in zip(
        (event for event in events if event["name"].startswith("ProfilerStep")), fetches, strict=True
    ):
        end, host_at, calls = step["ts"] + step["dur"], fetch["ts"] + fetch["dur"], []
        for call in (event for event in events if event["cat"] == "Runtime" and step["ts"] <= event["ts"] < end):
            if work := on_gpu.get(call["args"]["correlation"]):
                copies = work["cat"] == "Memcpy"
                calls.append(
                    ((call["ts"] - host_at) / 1e6, copies, work["args"]["bytes"] if copies else work["dur"] * 1000)
                )
                host_at = call["ts"] + call["dur"] * copies  # how long a copy blocks is for the simulator to say
        steps.append((fetch["dur"] / 1e6, [*calls, ((end - host_at) / 1e6, False, 0)]))
    return steps


def compute_until(moment):
    while time.perf_counter() < moment:
        pass


def replay(steps, workers):
    import torch

    # The real machine had cores to spare, so other programs on this one must not count as filling them.
    Cores._busy_and_total = lambda cores: (time.process_time(), time.perf_counter() * cores.count)
    images = torch.zeros(max(size for _, calls in steps for _, copies, size in calls if copies), dtype=torch.uint8)

    class Images(torch.utils.data.Dataset):
        def __len__(self):
            return ROUNDS * len(steps)

        def __getitem__(self, index):
            compute_until(time.perf_counter() + steps[index % len(steps)][0])
            return images[:1] if workers else images

    net = torch.nn.Linear(1, 1).cuda()
    with GPUDiag() as diag:
        for index, _ in enumerate(
            diag.track(torch.utils.data.DataLoader(Images(), None, num_workers=workers), model=net)
        ):
            due = time.perf_counter()
            for host_s, copies, size in steps[index % len(steps)][1]:
                compute_until(due := due + host_s)
                if copies:
                    images[:size].cuda()
                    due = time.perf_counter()
                else:
                    torch.cuda._sleep(max(0, size - 2000))  # the simulator adds 2 µs to each kernel


@pytest.mark.parametrize("workers", [0, 4])
def test_a_real_profile(replayed, workers):
    path = profile_with(workers)
    real, ours = gpu_callbacks.load(path).report, replayed(lambda: replay(read_steps(path), workers)).report
    assert ours.gpu_util_pct == pytest.approx(real.gpu_util_pct, abs=5)
    assert ours.time["data"] / ours.wall_s == pytest.approx(real.time["data"] / real.wall_s, abs=0.05)
    if workers:
        assert not [name for name in ids(ours) if name.startswith("data.")]
    else:
        real_gain = real.wall_s / gpu_callbacks.load(profile_with(4)).report.wall_s
        assert ours.verdict == "data.cpu-bound" and ours.findings[0].speedup == pytest.approx(real_gain, rel=0.2)
