"""Live fits on several GPUs, where a rank that waits for another looks as busy as one that works."""

import copy
import pickle

import pytest
from helpers import problems, unchecked
from synthetic import steady_run
from test_distributed import run_two_ranks

import gpu_callbacks
from gpu_callbacks.model.tables import RunData
from gpu_callbacks.render.report import report_on


def report_of_ranks(*settings):
    """Each rank's GPU is busy for all of a step of 20 ms."""
    return report_on(RunData.join([steady_run(rank=rank, world_size=2, **own) for rank, own in enumerate(settings)]))


def test_ranks_that_look_busy_are_not_called_healthy():
    report = report_of_ranks({}, {})
    assert (report.verdict, report.gpu_util_pct) == ("inconclusive", 100) and "other ranks" in report.summary
    assert {"ranks.straggler", "ranks.communication"} <= set(unchecked(report))


def test_even_work_on_the_gpus_rules_out_a_straggler_but_not_slow_exchanges():
    report = report_of_ranks({"gradients_ms": 10}, {"gradients_ms": 11})
    assert report.verdict == "inconclusive" and "ranks.straggler" not in unchecked(report)


def test_uneven_work_on_the_gpus_is_a_straggler():
    report = report_of_ranks({"gradients_ms": 9}, {"gradients_ms": 19})
    assert problems(report) == ["ranks.straggler"]
    assert report.findings[0].evidence == {"rank": 1, "extra_ms": 10, "cause": None}


def test_a_rank_whose_forward_pass_waits_for_a_late_one_is_not_blamed():
    late = {"gradients_ms": 15, "gpu_ms": 16, "columns": {"gap_ms": 4}}
    assert problems(report_of_ranks({"gradients_ms": 19}, late)) == []


def fit_with_uneven_kernels():
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo")
    net = torch.nn.Linear(8, 8).to(f"cuda:{dist.get_rank()}")
    torch.cuda.set_device(dist.get_rank())
    own_ns = (50_000_000, 200_000_000)[dist.get_rank()]
    with gpu_callbacks.GPUDiag(out="run") as diag:
        for x in diag.track([torch.ones(4, 8, device="cuda")] * 10, model=net):
            torch.cuda._sleep(own_ns)
            net(x).sum().backward()
            torch.cuda._sleep(210_000_000 - own_ns)  # The simulator has no NCCL, whose kernel would wait like this.
            torch.cuda.synchronize()
        assert not pickle.loads(pickle.dumps(copy.deepcopy(net))).weight._backward_hooks
    assert not net.weight._backward_hooks
    dist.destroy_process_group()


@pytest.mark.timed
def test_events_show_the_rank_with_more_work_on_its_gpu(gpu, tmp_path):
    def job():
        assert run_two_ranks(on_one_node=True, program=fit_with_uneven_kernels) == [0, 0]

    gpu(job, gpus=2)
    report = gpu_callbacks.load(tmp_path / "run").report
    assert problems(report) == ["ranks.straggler"]
    assert report.findings[0].evidence == {"rank": 1, "extra_ms": pytest.approx(150, abs=25), "cause": None}
