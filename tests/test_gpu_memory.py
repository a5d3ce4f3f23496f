import re
import threading

import pytest
import torch
from helpers import FRAMEWORKS, finding, ids

from gpu_callbacks import GPUDiag

SMALL_CARD = {"memory_mb": 4096}


@pytest.mark.timed
@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_growth_is_told_in_time_and_the_error_reaches_the_user(gpu, framework):
    def job():
        from jobs import Faults, Job, run

        from gpu_callbacks.live import alerts

        leak, say, told = Faults.in_step, alerts.say, threading.Event()

        def leak_slowly_until_told(faults, *arguments):
            """However slow the machine, the diagnosis has time before memory runs out."""
            told.wait(0.5 if faults.steps > 60 else 0)
            leak(faults, *arguments)

        def tell(text, stream):
            say(text, stream)
            if "memory.growth" in text:
                told.set()

        Faults.in_step, alerts.say = leak_slowly_until_told, tell
        with pytest.raises(torch.OutOfMemoryError) as caught:
            # A fixed size, since the leak fragments the cache at some of those that timing the card would give.
            run(Job(framework, "tabular", leak_mib=30, samples=4000, repeats_per_ms=23.5), diag := GPUDiag())
        return diag.report, str(caught.value)

    report, message = gpu(job, **SMALL_CARD)
    assert message.startswith("CUDA out of memory") and finding(report, "memory.oom").evidence["cause"] == "growth"
    predicted = re.search(r"runs out near step\s+(\d+)", gpu.output.partition("GPUDiag  ")[0])
    assert int(predicted[1]) == pytest.approx(report.steps, rel=0.15)
    assert "runs out" not in finding(report, "memory.growth").detail


def test_a_plateau_is_not_growth_and_a_full_card_is_a_note(replayed):
    def job():
        net, kept = torch.nn.Linear(1, 1).cuda(), []
        with GPUDiag() as diag:
            for step, _ in enumerate(diag.track(torch.utils.data.DataLoader(range(400), 8), model=net)):
                if step < 20:
                    kept.append(torch.empty(180, 2**18, device="cuda"))
                torch.cuda._sleep(25 * 10**6)
                net.weight.item()

    report = replayed(job, **SMALL_CARD).report
    assert report.ended_by is None and "memory.growth" not in ids(report)
    assert finding(report, "memory.near-limit").severity == "note"
