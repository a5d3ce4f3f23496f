"""Each finding, with a wide margin, in a real fit that was recorded once. The scoreboard has the close cases."""

import json
import time

import pytest
import torch
from fits import Points, network, quiet
from helpers import diagnosed, finding, ids, problems, unchecked
from torch.utils.data import DataLoader, IterableDataset

from gpu_callbacks import GPUDiag
from gpu_callbacks.record.stacks import in_worker, training

SHORT = {"samples": 400, "epochs": 2}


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


@pytest.mark.any_gpu
@pytest.mark.parametrize(
    ("verdict", "function", "framework", "settings"),
    [
        ("data.io-bound", "read_remote", "lightning", {"io_ms": 100, "num_workers": 2, "iterable": True}),
        ("data.no-cores", "decode", "fastai", {"cpu_ms": 40, "num_workers": 3, "cores": 1}),
        ("data.transfer", "copy_batch", "loop", {"wide_mib": 256}),
        ("loop.cache-clearing", "free_memory", "loop", {"collects": True}),
        ("loop.callbacks", "upload_metrics", "lightning", {"callback_ms": 40}),
    ],
    ids=["stream", "no-cores", "transfer", "cache", "callback"],
)
def test_the_cause_and_its_line(replayed, verdict, function, framework, settings):
    report = replayed(diagnosed(framework, **{"gpu_ms": 10, **SHORT, **settings})).report
    found = report.findings[0]
    assert (report.verdict, found.severity, found.location.function) == (verdict, "problem", function)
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
        torch.empty(torch.cuda.mem_get_info()[0] // 2, dtype=torch.uint8, device="cuda")
        return diagnosed("loop", "tabular", 3, io_ms=40, **SHORT)()

    report = replayed(job).report
    slow = finding(report, "data.io-bound")
    assert ids(report) == ["data.io-bound", "memory.cached"] and report.gpu_util_pct < 20
    assert slow.change["num_workers"] >= 4 and slow.speedup > 3 and slow.location.function == "read_remote"


def test_utilisation_is_within_five_points_of_the_kernels_time(replayed):
    def job():
        net = torch.nn.Linear(1, 1).cuda()
        with GPUDiag() as diag:
            for _ in diag.track(range(70), model=net):
                time.sleep(0.03)
                torch.cuda._sleep(25 * 10**6)
                net.weight.item()

    report = replayed(job).report
    assert report.gpu_util_pct == pytest.approx(100 * 70 * 0.025 / report.wall_s, abs=5)


def read_from_afar(rows):
    time.sleep(0.1)
    return rows


def upload_metrics():
    time.sleep(0.2)


def write_log():
    time.sleep(0.05)


def test_a_cause_that_begins_once_stack_samples_are_at_their_rarest(replayed):
    early_steps, late_steps = 180, 180

    def job():
        net = torch.nn.Linear(1, 1).cuda()
        loader = DataLoader(range(early_steps + late_steps), num_workers=1, collate_fn=read_from_afar)
        with GPUDiag() as diag:
            for step, _ in enumerate(diag.track(loader, model=net)):
                torch.cuda._sleep(250 * 10**6)
                net.weight.item()
                if step >= early_steps:
                    upload_metrics()
                    write_log()

    run = replayed(job)
    report, began_s = run.report, run.steps.time_s[early_steps] - run.steps.time_s[0]
    assert all(schedule.period_s(began_s) == schedule.longest_s for schedule in (training.SCHEDULE, in_worker.SCHEDULE))
    slow = report.findings[0]
    assert (problems(report), slow.location.function) == (["loop.host-code"], "upload_metrics")
    assert slow.cost_s == pytest.approx(late_steps * 0.25, rel=0.1)
    assert slow.speedup == pytest.approx(report.wall_s / (report.wall_s - late_steps * 0.25), rel=0.1)
    # Only about 90 samples fall on the line, so chance alone moves its time by 8%. The worker's are as few.
    facts = run._data.fits[0]
    uploading_s = sum(site.seconds for site in facts.sites if site.function == "upload_metrics")
    assert uploading_s == pytest.approx(late_steps * 0.2, rel=0.2)
    assert facts.loaders["train"].worker_batch_ms == pytest.approx(100, rel=0.2)


@pytest.mark.any_gpu
def test_calls_that_wait_for_the_gpu_are_found(replayed):
    report = replayed(diagnosed("fastai", gpu_ms=10, syncs=5000, **SHORT)).report
    found = report.findings[0]
    assert (report.verdict, found.severity, found.location.function) == ("loop.sync", "problem", "read_back")
    assert 1.2 < found.speedup <= found.speedup_limit and report.plan[0].id == "loop.sync"


def test_another_process_takes_the_cards_time(replayed):
    def job():
        from jobs import neighbour

        with neighbour(share=0.95):
            diagnosed(gpu_ms=30, reads_loss=True, samples=240)()

    report = replayed(job).report
    assert problems(report) == ["gpu.shared"] and report.findings[0].title.endswith("time")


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
def test_a_frameworks_mixed_precision_is_not_advised(replayed, framework):
    report = replayed(diagnosed(framework, "tabular", 120, precision="bf16-mixed", **SHORT)).report
    assert report.gpu_util_pct > 70 and ids(report) == []


def test_a_loops_mixed_precision_is_not_advised(replayed):
    def job():
        with GPUDiag() as diag:
            net, x = torch.nn.Linear(4096, 4096).cuda(), torch.zeros(8192, 4096, device="cuda")
            for _ in diag.track(range(150), model=net):
                with torch.autocast("cuda"):
                    net(x).sum().item()

    report = replayed(job).report
    assert report.gpu_util_pct > 70 and ids(report) == []


@pytest.mark.parametrize(
    ("throttle", "slowdown", "verdict"), [(0x20, 2, "gpu.throttled"), (0x4, 1.2, "healthy")], ids=["heat", "power"]
)
def test_heat_throttles_but_the_power_cap_does_not(replayed, throttle, slowdown, verdict):
    assert replayed(diagnosed(gpu_ms=30, **SHORT), throttle=throttle, slowdown=slowdown).report.verdict == verdict


@pytest.mark.parametrize(
    ("mib", "pid_offset", "found"), [(8000, 5000, ["gpu.shared"]), (1, 0, [])], ids=["much", "little"]
)
def test_an_idle_process_counts_only_if_it_holds_memory(replayed, mib, pid_offset, found):
    def job():
        from jobs import neighbour

        with neighbour(mib=mib):
            diagnosed(gpu_ms=30, reads_loss=True, **SHORT)()

    report = replayed(job, pid_offset=pid_offset).report
    assert problems(report) == found
    assert not found or report.findings[0].title.endswith("memory")


def test_in_a_container_with_reordered_cards_we_are_no_neighbour_of_ours(replayed):
    report = replayed(diagnosed(gpu_ms=40, samples=400), gpus=3, pid_offset=7000, CUDA_VISIBLE_DEVICES="2,0").report
    assert report.gpu_util_pct > 70 and "gpu.shared" not in ids(report)
    assert finding(report, "gpu.unused").evidence["idle_gpus"] == [0]


def test_without_utilisation_the_loader_is_still_diagnosed(replayed):
    report = replayed(diagnosed(gpu_ms=10, io_ms=40, samples=320), nvml_fail="UtilizationRates=3,Processes=4").report
    assert (report.verdict, report.gpu_util_pct) == ("data.io-bound", None)
    assert "NVML" in unchecked(report)["gpu.underused"]


@pytest.mark.parametrize(
    "refused", ["UtilizationRates=3", "PowerUsage=3,Temperature=3,ClockInfo=3"], ids=["mig", "rest"]
)
def test_refused_queries_leave_a_busy_gpu_healthy(replayed, refused):
    assert replayed(diagnosed(gpu_ms=30, samples=320), nvml_fail=refused).report.verdict == "healthy"


def test_a_gpu_lost_midway_is_not_read_as_idle(replayed):
    def job():
        import gpusim

        net = torch.nn.Linear(1, 1).cuda()
        with GPUDiag() as diag:
            for step in diag.track(range(100), model=net):
                torch.cuda._sleep(4 * 10**7)
                net.weight.item()
                if step == 60:
                    gpusim.configure(nvml_fail="Device=15")

    run = replayed(job)
    assert run.report.steps == 100 and run.report.gpu_util_pct > 80 and problems(run.report) == []
    assert run.samples.gpu_util_pct.tail(5).isna().all() and "NVML" in unchecked(run.report)["gpudiag"]


@pytest.mark.any_gpu
def test_a_loop_without_a_model_or_any_synchronisation(replayed):
    def job():
        with GPUDiag() as diag:
            x = torch.zeros(4096, 4096, device="cuda")
            for _ in diag.track(range(120)):
                x @ x
            torch.cuda.synchronize()

    report = replayed(job).report
    assert (report.device, report.steps, problems(report)) == ("cuda:0", 120, [])
    assert report.time["compute"] > 5 * report.time["other"]


def on_the_cpu(dataset, **arguments):
    def job():
        with quiet(**arguments) as diag:
            list(diag.track(DataLoader(dataset, 8), model=network()))

    return job


class Parsed(Points):
    def __getitem__(self, index):
        return len(json.dumps(list(range(5000)), indent=1))


class Patchy(Points):
    def __getitem__(self, index):
        if index % 80 == 40:
            time.sleep(0.1)
        return index


class Unsharded(IterableDataset):
    def __iter__(self):
        return map(Points(delay_s=0.005).__getitem__, range(240))


def test_time_in_a_library_names_the_call_and_the_function_under_it(replayed):
    location = finding(replayed(on_the_cpu(Parsed(800))).report, "data.cpu-bound").location
    assert (location.function, location.library) == ("__getitem__", "json.dumps")


def test_a_rare_slow_read_among_fast_ones_is_still_waiting(replayed):
    assert replayed(on_the_cpu(Patchy(800))).report.verdict == "data.io-bound"


def test_a_stream_that_does_not_shard_is_never_given_several_workers(replayed):
    slow = finding(replayed(on_the_cpu(Unsharded())).report, "data.io-bound")
    assert slow.change.get("num_workers", 0) <= 1 and "get_worker_info" in slow.fix


def test_ignore_leaves_a_family_out(replayed):
    report = replayed(on_the_cpu(Points(240, delay_s=0.005), ignore="data")).report
    assert report.findings == [] and "data.io-bound" in report.summary
