"""Each finding in a real fit, live or replayed, with a wide margin. The scoreboard has the close cases."""

import time

import pytest
from helpers import FRAMEWORKS, diagnosed, finding, ids, problems

from gpu_callbacks import GPUDiag

SHORT = {"samples": 400, "epochs": 2}


def source_line(location):
    with open(location.file) as file:
        return file.readlines()[location.line - 1].strip()


@pytest.mark.any_gpu
@pytest.mark.parametrize(
    ("framework", "settings"),
    [
        ("loop", {"io_ms": 20}),
        ("loop", {"reads_loss": True}),
        ("lightning", {"gpu_ms": 120, "frozen_epochs": 2, "model": "tabular"}),
        ("pytorch_lightning", {"reads_loss": True, "valid_samples": 48}),
        ("fastai", {"valid_samples": 48}),
    ],
    ids=["hidden-wait", "item", "frozen-but-full", "lightning-item", "fastai-no-workers"],
)
def test_a_busy_gpu_raises_no_alarm(replayed, framework, settings):
    report = replayed(diagnosed(framework, **{"gpu_ms": 40, **SHORT, **settings})).report
    assert (report.verdict, problems(report)) == ("healthy", [])
    assert report.time["data"] < 0.1 * report.wall_s


@pytest.mark.timed
@pytest.mark.any_gpu
@pytest.mark.parametrize(
    ("verdict", "function", "framework", "settings"),
    [
        ("data.io-bound", "read_remote", "lightning", {"io_ms": 100, "num_workers": 2, "iterable": True}),
        ("data.no-cores", "decode", "fastai", {"cpu_ms": 40, "num_workers": 3, "cores": 1}),
        ("data.transfer", "copy_batch", "loop", {"wide_mib": 256}),
        ("loop.sync", "read_back", "fastai", {"syncs": 5000}),
        ("loop.cache-clearing", "free_memory", "loop", {"collects": True}),
        ("loop.callbacks", "upload_metrics", "lightning", {"callback_ms": 40}),
    ],
)
def test_the_cause_and_its_line(gpu, verdict, function, framework, settings):
    report = gpu(diagnosed(framework, **{"gpu_ms": 10, **SHORT, **settings}))
    found = report.findings[0]
    assert (report.verdict, found.severity, found.location.function) == (verdict, "problem", function)
    assert found.location.source == source_line(found.location)
    assert found.speedup > 1.2
    assert found.speedup <= found.speedup_limit and report.plan[0].id == verdict
    assert verdict != "loop.callbacks" or "Uploader" in found.title


@pytest.mark.any_gpu
@pytest.mark.parametrize(
    ("verdict", "change", "framework", "settings"),
    [
        (
            "data.worker-restart",
            {"persistent_workers": True},
            "lightning",
            {"worker_start_ms": 400, "num_workers": 1, "samples": 160, "epochs": 4},
        ),
        (
            "data.worker-restart",
            {"num_workers": 0},
            "fastai",
            {"worker_start_ms": 400, "num_workers": 1, "samples": 160, "epochs": 4},
        ),
        ("gpu.small-batches", None, "loop", {"model": "tabular", "gpu_ms": 0, "samples": 12000, "batch_size": 8}),
    ],
    ids=["lightning-restart", "fastai-restart", "small-batches"],
)
def test_the_cause_and_its_setting(replayed, verdict, change, framework, settings):
    report = replayed(diagnosed(framework, **{"gpu_ms": 10, **settings})).report
    found = report.findings[0]
    assert report.verdict == verdict and found.speedup > 1.2
    assert found.change["batch_size"] > 8 and "optimisation" in found.fix if change is None else found.change == change


@pytest.mark.any_gpu
def test_a_loader_that_reads_from_afar_with_a_full_cache(replayed):
    def job():
        import torch

        torch.empty(torch.cuda.mem_get_info()[0] // 2, dtype=torch.uint8, device="cuda")
        return diagnosed("loop", "tabular", 3, io_ms=40, **SHORT)()

    report = replayed(job).report
    slow = finding(report, "data.io-bound")
    assert ids(report) == ["data.io-bound", "memory.cached"] and report.gpu_util_pct < 20
    assert slow.change["num_workers"] >= 4 and slow.speedup > 3 and slow.location.function == "read_remote"


@pytest.mark.timed
@pytest.mark.any_gpu
def test_a_hook_on_autograds_thread_is_found_and_numpys_tolist_is_no_sync(gpu):
    def job():
        import numpy as np
        import torch

        net, values = torch.nn.Linear(1, 1).cuda(), np.zeros(1_500_000)

        def watch(gradient):
            torch.cuda._sleep(10**7)
            values.tolist()

        net.weight.register_hook(watch)
        with GPUDiag() as diag:
            for x in diag.track([torch.zeros(4, 1, device="cuda")] * 60, model=net):
                net(x).sum().backward()
        return diag.report

    report = gpu(job)
    assert problems(report) == ["loop.host-code"] and report.findings[0].location.function == "watch"


@pytest.mark.any_gpu
def test_two_causes_are_listed_by_their_cost(replayed):
    report = replayed(diagnosed("loop", gpu_ms=5, io_ms=20, host_ms=45, reads_loss=True, samples=320)).report
    assert problems(report) == ["loop.host-code", "data.io-bound"]


@pytest.mark.any_gpu
@pytest.mark.parametrize("framework", ["fastai", "lightning"])
def test_frozen_and_unfrozen_stand_side_by_side(replayed, framework):
    job = diagnosed(framework, "tabular", 40, samples=720, frozen_epochs=1, io_ms=36, num_workers=1)
    reports = replayed(job).reports
    frozen, unfrozen = reports[-1].stretches
    assert frozen.trainable_pct < 1 and frozen.gpu_util_pct < 65 and unfrozen.gpu_util_pct > 75
    assert reports[0].verdict == "gpu.frozen-layers" and problems(reports[0]) == []
    assert reports[0].findings[0].evidence["unfrozen"] == "measured"
    assert "100% trainable · GPU busy" in str(reports[-1])


@pytest.mark.any_gpu
@pytest.mark.parametrize(("io_ms", "verdict"), [(36, "gpu.frozen-layers"), (120, "data.io-bound")])
def test_a_wait_leads_only_if_unfreezing_would_not_hide_it(replayed, io_ms, verdict):
    report = replayed(
        diagnosed("loop", gpu_ms=40, samples=22000 // io_ms * 2, epochs=1, frozen_epochs=1, io_ms=io_ms, num_workers=1)
    ).report
    assert report.verdict == verdict and report.findings[0].change["num_workers"] > 1
    assert verdict != "gpu.frozen-layers" or report.findings[0].evidence["unfrozen"] == "estimated"


def test_seven_of_eight_gpus_are_idle(replayed):
    report = replayed(diagnosed("fastai", gpu_ms=40, **SHORT), gpus=8).report
    assert report.verdict == "healthy" and sorted(ids(report)) == ["gpu.fp32", "gpu.unused"]
    unused = finding(report, "gpu.unused")
    assert unused.evidence["idle_gpus"] == [1, 2, 3, 4, 5, 6, 7] and "distrib_ctx" in unused.fix


@pytest.mark.parametrize("framework", ["fastai", "lightning"])
def test_the_frameworks_mixed_precision_is_seen(gpu, framework):
    report = gpu(diagnosed(framework, "tabular", 120, precision="bf16-mixed", **SHORT))
    assert report.gpu_util_pct > 70 and ids(report) == []


@pytest.mark.timed
def test_mixed_precision_is_not_advised_twice(gpu):
    def job():
        import torch

        with GPUDiag() as diag:
            net, x = torch.nn.Linear(4096, 4096).cuda(), torch.zeros(8192, 4096, device="cuda")
            for _ in diag.track(range(150), model=net):
                with torch.autocast("cuda"):
                    net(x).sum().item()
        return diag.report

    report = gpu(job)
    assert report.gpu_util_pct > 70 and ids(report) == []


@pytest.mark.parametrize(("throttle", "slowdown", "verdict"), [(0x20, 2, "gpu.throttled"), (0x4, 1.2, "healthy")])
def test_heat_throttles_but_the_power_cap_does_not(gpu, throttle, slowdown, verdict):
    assert gpu(diagnosed(gpu_ms=30, **SHORT), throttle=throttle, slowdown=slowdown).verdict == verdict


@pytest.mark.parametrize(
    ("share", "mib", "pid_offset", "title"),
    [pytest.param(0.95, 1, 0, "time", marks=pytest.mark.timed), (0, 8000, 5000, "memory"), (0, 1, 0, None)],
)
def test_another_process_counts_only_if_it_takes_something(gpu, share, mib, pid_offset, title):
    def job():
        from jobs import neighbour

        with neighbour(share, mib):
            return diagnosed(gpu_ms=30, reads_loss=True, **SHORT)()

    report = gpu(job, pid_offset=pid_offset)
    assert problems(report) == ["gpu.shared"] * bool(title)
    assert not title or report.findings[0].title.endswith(title)


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_utilisation_is_within_five_points_of_the_truth(gpu, framework):
    def job():
        import gpusim
        from jobs import repeats_per_ms

        repeats_per_ms("conv")
        before = gpusim.counters()["busy_ns"]
        report = diagnosed(framework, gpu_ms=25, io_ms=25, reads_loss=True, samples=880, valid_samples=64)()
        return report, (gpusim.counters()["busy_ns"] - before) / 1e7 / report.wall_s

    report, truth = gpu(job)
    assert report.wall_s > 3 and report.gpu_util_pct == pytest.approx(truth, abs=5)


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_no_synchronisation_is_added(gpu, framework):
    def syncs(watched):
        import gpusim
        from jobs import Job, run

        run(Job(framework, gpu_ms=0, samples=960, valid_samples=64), GPUDiag() if watched else None)
        return gpusim.counters()["syncs"]

    assert gpu(lambda: syncs(True)) == gpu(lambda: syncs(False)) > 0


@pytest.mark.any_gpu
def test_a_loop_without_a_model_or_any_synchronisation(gpu):
    def job():
        import torch

        with GPUDiag() as diag:
            x = torch.zeros(4096, 4096, device="cuda")
            for _ in diag.track(range(120)):
                x @ x
            torch.cuda.synchronize()
        return diag.report

    report = gpu(job)
    assert (report.device, report.steps, problems(report)) == ("cuda:0", 120, [])
    assert report.time["compute"] > 5 * report.time["other"]


@pytest.mark.timed
def test_a_long_fit_hears_the_diagnosis_once_and_again_when_it_changes(gpu):
    def job():
        import torch

        from gpu_callbacks.live import alerts

        alerts.FIRST_ADVICE_S, alerts.STUCK_S, alerts.RECENT_STEPS = 1.5, 1.0, 60

        def download(step):
            time.sleep(2.2 if step == 1 else 0.03 if step < 110 else 0)

        def batches():
            for step in range(260):
                yield download(step)

        net = torch.nn.Linear(1, 1).cuda()
        with GPUDiag() as diag:
            for step, _ in enumerate(diag.track(batches(), model=net)):
                torch.cuda._sleep(2 * 10**7 if step >= 110 else 1000)
                net.weight.item()

    gpu(job)
    early = gpu.output.partition("GPUDiag  ")[0]
    assert early.count("has given no batch") == 1 and "in download" in early.partition("so far")[0]
    assert early.count("data.io-bound") == 1 and early.count("healthy") == 1
