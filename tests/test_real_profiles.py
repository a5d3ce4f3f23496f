"""Two profiles of ResNet-50 on a real V100, replayed on the simulator through the real callback."""

import gzip
import json
import time
from statistics import mean

import pytest
from helpers import SHARED_DATA, ids

from gpu_callbacks import GPUDiag

ROUNDS = 5


def read_profile(workers):
    """For each step: its length, its fetch, and each GPU call as (host seconds before it, is a copy, size)."""
    if not (path := SHARED_DATA / f"traces/resnet50_num_workers_{workers}.pt.trace.json.gz").exists():
        pytest.skip("the shared recordings are absent")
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
        steps.append((step["dur"] / 1e6, fetch["dur"] / 1e6, [*calls, ((end - host_at) / 1e6, False, 0)]))
    return steps


def compute_until(moment):
    while time.perf_counter() < moment:
        pass


def replay(steps, workers):
    import torch

    images = torch.zeros(max(size for *_, calls in steps for _, copies, size in calls if copies), dtype=torch.uint8)

    class Images(torch.utils.data.Dataset):
        def __len__(self):
            return ROUNDS * len(steps)

        def __getitem__(self, index):
            compute_until(time.perf_counter() + steps[index % len(steps)][1])
            return images[:1] if workers else images

    net = torch.nn.Linear(1, 1).cuda()
    with GPUDiag() as diag:
        for index, _ in enumerate(
            diag.track(torch.utils.data.DataLoader(Images(), None, num_workers=workers), model=net)
        ):
            due = time.perf_counter()
            for host_s, copies, size in steps[index % len(steps)][2]:
                compute_until(due := due + host_s)
                if copies:
                    images[:size].cuda()
                    due = time.perf_counter()
                else:
                    torch.cuda._sleep(max(0, size - 2000))  # the simulator adds 2 µs to each kernel
    return diag.report, diag.steps


@pytest.mark.timed
@pytest.mark.parametrize("workers", [0, 4])
def test_a_real_profile(gpu, workers):
    steps = read_profile(workers)
    report, rows = gpu(lambda: replay(steps, workers))
    later_s = rows.time_s.diff()[len(steps) :]  # the first round holds the start-up
    replayed_s = later_s.groupby(rows.step % len(steps)).median()
    assert replayed_s.mean() == pytest.approx(mean(length_s for length_s, _, _ in steps), rel=0.05)
    if workers:
        assert not [name for name in ids(report) if name.startswith("data.")]
    else:
        assert report.verdict == "data.cpu-bound" and report.findings[0].speedup == pytest.approx(1.25, rel=0.2)
