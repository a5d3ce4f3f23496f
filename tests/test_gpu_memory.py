import re

import pytest
from helpers import FRAMEWORKS, finding, ids

from gpu_callbacks import GPUDiag

SMALL_CARD = {"memory_mb": 4096}


def mib(size):
    import torch

    return torch.empty(size, 2**18, device="cuda")


def loop(step, steps):
    """The report, and whether the loop ran out of memory."""
    import torch

    net, ran_out = torch.nn.Linear(1, 1).cuda(), False
    try:
        with GPUDiag() as diag:
            for index, _ in enumerate(diag.track(torch.utils.data.DataLoader(range(8 * steps), 8), model=net)):
                step(index)
                torch.cuda._sleep(25 * 10**6)
                net.weight.item()
    except torch.OutOfMemoryError:
        ran_out = True
    return diag.report, ran_out


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_growth_is_told_in_time_and_the_error_reaches_the_user(gpu, framework):
    def job():
        import torch
        from jobs import Job, run

        with pytest.raises(torch.OutOfMemoryError) as caught:
            run(Job(framework, "tabular", leak_mib=30, samples=4000), diag := GPUDiag())
        return diag.report, str(caught.value)

    report, message = gpu(job, **SMALL_CARD)
    assert message.startswith("CUDA out of memory") and finding(report, "memory.oom").evidence["cause"] == "growth"
    predicted = re.search(r"runs out near step\s+(\d+)", gpu.output.partition("GPUDiag  ")[0])
    assert int(predicted[1]) == pytest.approx(report.steps, rel=0.15)


def test_a_plateau_is_not_growth_and_a_full_card_is_a_note(gpu):
    def job():
        kept = []
        return loop(lambda index: kept.append(mib(180)) if index < 20 else None, steps=50)

    report, ran_out = gpu(job, **SMALL_CARD)
    assert not ran_out and "memory.growth" not in ids(report)
    assert finding(report, "memory.near-limit").severity == "note"
